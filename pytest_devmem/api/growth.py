"""Checks that call a function several times: growth per call, and growth with size."""

from collections.abc import Callable, Iterable

from pytest_devmem.api.check import Check, Policy
from pytest_devmem.judge import growth
from pytest_devmem.judge.budgets import with_judged, with_work
from pytest_devmem.measure.registry import registry
from pytest_devmem.model.budgets import Budget, Verdict
from pytest_devmem.model.measurement import Measurement


def checked_call(
    policy: Policy, fn: Callable[[int], object], n: int, budget: Budget, device: str | None
) -> Check:
    """Calls `fn(n)` under a budget, apart from earlier calls. The caller closes the check."""
    __tracebackhide__ = True
    registry.settle()
    check = Check(policy, f"n={n}", [budget], device)
    try:
        fn(n)
    except BaseException:
        check.discard()
        raise
    return check


def no_growth(
    policy: Policy, fn: Callable[[], object], repeats: int, device: str | None
) -> list[Verdict]:
    """The verdicts of `Devmem.assert_no_growth`."""
    __tracebackhide__ = True
    calls = repeats + 1  # The first pays the first-use costs.
    check = Check(policy, "assert_no_growth", device=device, samples=calls)
    kept = []
    try:
        for _ in range(calls):
            fn()
            kept.append(check.window.sample_leaks())
    except BaseException:
        check.discard()
        raise
    grown = [name for name in kept[-1] if growth.growth(kept, name)]

    def judge(measurement: Measurement) -> list[Verdict]:
        devices = with_judged(measurement, grown)
        return [growth.judge_repeats(kept, measurement, name) for name in devices]

    return check.close(judge, leaks=bool(grown))


def growth_law(
    policy: Policy,
    fn: Callable[[int], object],
    sizes: Iterable[int],
    at_most: str,
    tolerance: float,
    device: str | None,
) -> list[Verdict]:
    """The verdicts of `Devmem.assert_scaling`."""
    __tracebackhide__ = True
    growth.parse_law(at_most)  # A bad law is refused before any work is done.
    ordered = sorted(set(sizes))
    if len(ordered) < 2 or ordered[0] <= 0:
        raise ValueError(f"sizes must hold at least two different positive numbers, not {ordered}")
    fn(ordered[0])  # First-use costs would flatten the curve.
    *smaller, largest = ordered
    no_limit_yet = Budget("scaling", None, device)
    runs: dict[int, Measurement] = {}
    for n in smaller:
        check = checked_call(policy, fn, n, no_limit_yet, device)
        check.close()
        runs[n] = check.measurement

    def judge(last: Measurement) -> list[Verdict]:
        every = runs | {largest: last}
        devices = with_work(last, last.usages)
        return [growth.judge_scaling(every, at_most, tolerance, name) for name in devices]

    return checked_call(policy, fn, largest, no_limit_yet, device).close(judge)
