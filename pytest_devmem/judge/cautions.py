"""Warnings about budgets that held, but may not be checking what their author meant."""

from pytest_devmem.judge.budgets import devices_of, figure_for
from pytest_devmem.model.budgets import Verdict
from pytest_devmem.model.devices import CPU
from pytest_devmem.model.sizes import format_size

# Code for a GPU makes small host arrays all the time, for scalars, shapes and filter weights.
HOST_NOISE = 64 << 10


def saw_nothing(verdict: Verdict) -> str | None:
    """A budget that saw nothing is probably looking at the wrong thing."""
    budget, measurement = verdict.budget, verdict.measurement
    # Elsewhere a limit of 0 asks for no allocation. A law's limit is 0 only if none was seen.
    expects_memory = budget.kind == "scaling" or (budget.limit and budget.kind != "max_leak")
    written_for_it = not budget.suite_wide and budget.kind != "baseline"
    if verdict.outcome != "held" or not (expects_memory and written_for_it):
        return None
    if measurement.child:  # The parent's verdict speaks for all.
        return None
    usages = [each.on(name) for each in measurement.processes for name in devices_of(budget, each)]
    names = sorted({op.name for usage in usages for op in usage.ops})
    where = ", ".join(devices_of(budget, measurement))
    if budget.op and budget.op not in names:
        return f"max_peak saw no op {budget.op!r} on {where}, only: {', '.join(names) or 'none'}"
    if any(usage.allocations or usage.transferred for usage in usages):
        return None
    return f"{budget.kind} saw no allocation on {where}: is this the right device and window?"


def missed_the_host(verdict: Verdict) -> str | None:
    """In a window that allocates on a GPU, a peak with no device is that of the GPU alone."""
    budget, measurement = verdict.budget, verdict.measurement
    if budget.device or budget.limit is None or budget.kind != "max_peak":
        return None
    if verdict.outcome != "held" or CPU in measurement.judged:
        return None
    host = figure_for(budget, measurement, CPU).value
    gpu = max(figure_for(budget, measurement, device).value for device in measurement.judged)
    if host <= max(budget.limit, 2 * gpu, HOST_NOISE):
        return None
    return (
        f"{budget.kind} {format_size(budget.limit)} was judged on {', '.join(measurement.judged)}, "
        "where the test allocated, but the host's peak was "
        f"{format_size(host)}. Add a budget with device='cpu' (or --devmem-device=cpu) to bound "
        "the host, or name device='GPU' to leave it out"
    )
