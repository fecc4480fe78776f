"""Checks that call a function several times: growth per call, and growth with size."""

from collections.abc import Callable, Iterable

from pytest_devmem.judge import growth
from pytest_devmem.measure.explain.leaks import find_leaks
from pytest_devmem.measure.registry import registry
from pytest_devmem.measure.window import Window
from pytest_devmem.model.budgets import Verdict
from pytest_devmem.model.measurement import Measurement


def measured(fn: Callable[[int], object], n: int, device: str | None) -> Measurement:
    __tracebackhide__ = True
    registry.settle()
    window = Window(f"n={n}", stacks=True)
    try:
        fn(n)
    finally:
        measurement = window.close(device)
    return measurement


def no_growth(fn: Callable[[], object], repeats: int, device: str | None) -> list[Verdict]:
    __tracebackhide__ = True
    window = Window("assert_no_growth", stacks=True)
    kept = []
    try:
        for _ in range(repeats + 1):  # The first call pays the first-use costs.
            fn()
            kept.append({leak.device: leak for leak in find_leaks(window.native, explain=False)})
    except BaseException:
        window.close()
        raise
    measurement = window.close(device, leaks=any(growth.growth(kept, name) for name in kept[-1]))
    return [growth.judge_repeats(kept, measurement, name) for name in measurement.judged]


def growth_law(
    fn: Callable[[int], object],
    sizes: Iterable[int],
    at_most: str,
    tolerance: float,
    device: str | None,
) -> list[Verdict]:
    __tracebackhide__ = True
    growth.parse_law(at_most)  # A bad law is refused before any work is done.
    ordered = sorted(set(sizes))
    if len(ordered) < 2 or ordered[0] <= 0:
        raise ValueError(f"sizes must hold at least two different positive numbers, not {ordered}")
    fn(ordered[0])  # First-use costs would flatten the curve.
    runs = {n: measured(fn, n, device) for n in ordered}
    judged = runs[ordered[-1]].judged
    return [growth.judge_scaling(runs, at_most, tolerance, name) for name in judged]
