"""Gathers what it takes to name the causes of a breach. A budget that holds pays nothing."""

from collections.abc import Sequence

from pytest_devmem.judge.causes import peak_too_high, with_causes
from pytest_devmem.measure.explain.cycles import find_cycles, frames_of_test, saved_garbage
from pytest_devmem.measure.window import Window
from pytest_devmem.model.budgets import Verdict
from pytest_devmem.model.measurement import by_line


def blame(verdicts: Sequence[Verdict], window: Window) -> list[Verdict]:
    """Adds the causes to the verdicts on `window`, which was closed under the same `no_collection`.

    If a peak is too high and some blocks are still live, it runs the garbage collector, since
    nothing else tells garbage from data.
    """
    if not any(peak_too_high(v) and v.measurement.on(v.device).retained for v in verdicts):
        return [*map(with_causes, verdicts)]
    with saved_garbage() as garbage:
        completed = window.with_garbage(verdicts[0].measurement)  # what the finalizers free
    cycles = {}
    if garbage:
        cycles = find_cycles(window.native, garbage)
        garbage[:] = frames_of_test(garbage)  # They outlive the next collection.
        completed = window.with_garbage(completed)

    def explained(verdict: Verdict) -> Verdict:
        usage = completed.on(verdict.device)
        parts = (part for site in usage.collected for part in site.parts)
        held = by_line(part._replace(holder=cycles.get(part.location, "")) for part in parts)
        return with_causes(verdict, usage._replace(collected=held))

    return [*map(explained, verdicts)]
