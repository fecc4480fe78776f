"""Whether a job fits: the figure of a `fits` budget, and its verdict in words."""

from pytest_devmem.model.budgets import Verdict
from pytest_devmem.model.measurement import Figure, Measurement
from pytest_devmem.model.sizes import format_size

NOTHING_RAN = "nothing was allocated on a GPU"


def figure(measurement: Measurement, device: str) -> Figure:
    """All that the device held, widened by what the simulated card had to guess in each process."""
    occupied = measurement.occupied_on(device)
    if occupied is None:
        return Figure(0, 0, None if measurement.doubt else 0)
    value, low, high = occupied.figure
    for usage in (process.on(device) for process in measurement.processes):
        # Whether an estimate made it run out has been looked at, and is then a doubt.
        if measurement.doubt or not occupied.ran_out:
            low -= usage.peak - usage.peak_low
        is_bounded = high is not None and usage.peak_high is not None
        high = (high or 0) + (usage.peak_high or 0) - usage.peak if is_bounded else None
    if measurement.doubt and occupied.ran_out:
        low = min(low, max(each.on(device).peak_low for each in measurement.processes))
    return Figure(value, max(low, 0), high)


def worded(verdict: Verdict) -> Verdict:
    """Gives the verdicts that their figures would not explain a text of their own."""
    occupied, budget = verdict.measurement.occupied_on(verdict.device), verdict.budget
    if occupied is None:
        is_certain = verdict.outcome == "held" and not verdict.measurement.doubt
        return (
            verdict._replace(outcome="undecided", unmeasured=NOTHING_RAN) if is_certain else verdict
        )
    if occupied.ran_out and verdict.outcome == "exceeded":
        text = f"{verdict.device} ran out of the {format_size(budget.limit or 0)} of {budget.title}"
        return verdict._replace(text=text + _context_share(occupied.context))
    if occupied.child_ran_out and verdict.outcome != "exceeded":
        text = f"a child process ran out of memory on {verdict.device}, and may not have recovered"
        return verdict._replace(outcome="undecided", text=text)
    return verdict


def _context_share(context: Figure) -> str:
    size = format_size(context.value)
    return f", of which each process's CUDA context takes about {size}" if context.value else ""
