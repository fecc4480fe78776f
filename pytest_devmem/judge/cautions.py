"""Warnings about budgets that held, but may not be checking what their author meant."""

from pytest_devmem.judge.budgets import devices_of, figure_for
from pytest_devmem.model.budgets import Verdict
from pytest_devmem.model.devices import CPU
from pytest_devmem.model.sizes import format_size
from pytest_devmem.model.text import printable

# Code for a GPU makes small host arrays all the time, for scalars, shapes and filter weights.
HOST_NOISE = 64 << 10
# The interpreter's own objects, thread stacks and BLAS buffers take about this much.
_RESIDENT_NOISE = 16 << 20


def saw_nothing(verdict: Verdict) -> str | None:
    """A budget that saw nothing is probably looking at the wrong thing."""
    budget, measurement = verdict.budget, verdict.measurement
    # Elsewhere a limit of 0 asks for no allocation. A law's limit is 0 only if none was seen.
    expects_memory = budget.kind == "scaling" or (budget.limit and budget.kind != "max_leak")
    written_for_it = not budget.suite_wide and budget.kind != "baseline"
    if verdict.outcome != "held" or not (expects_memory and written_for_it):
        return None
    usages = [measurement.on(device) for device in devices_of(budget, measurement)]
    names = sorted({op.name for usage in usages for op in usage.ops})
    where = ", ".join(usage.device for usage in usages)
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


def missed_other_memory(verdict: Verdict) -> str | None:
    """Only array data is counted, so say when the system saw far more than a host budget."""
    budget, process = verdict.budget, verdict.measurement.process
    if process is None or budget.limit is None or not budget.bounds_the_peak:
        return None
    if verdict.outcome != "held" or verdict.device != CPU:
        return None
    facts = []
    if process.resident_rise > 1.5 * budget.limit + _RESIDENT_NOISE:
        facts.append(
            f"resident memory rose by {format_size(process.resident_rise)}, so most of the memory "
            "is not in arrays that NumPy or PyTorch allocated, and is not counted"
        )
    if process.children:
        size = process.child_resident
        facts.append(
            f"a subprocess was started ({'; '.join(process.children)}), whose memory is not counted"
            + (f": it reached {format_size(size)} resident" if size else "")
        )
    if not facts:
        return None
    held = f"{format_size(budget.limit)} held with {format_size(verdict.figure.value)}"
    return printable(f"{budget.kind} {held} on {CPU}, but {'; and '.join(facts)}")
