"""Checks that call a function several times: growth per call, and growth with size."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from pytest_devmem.api.check import Check, Policy
from pytest_devmem.judge import growth
from pytest_devmem.judge.budgets import with_judged, with_work, worst_of
from pytest_devmem.measure.registry import registry
from pytest_devmem.model.budgets import Budget, Verdict
from pytest_devmem.model.measurement import Leak, Measurement


def _checked_call(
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
    kept, children = [], check.children
    assert children
    try:
        for _ in range(calls):
            fn()
            kept.append(check.window.sample_leaks())
            children.sample()
    except BaseException:
        check.discard()
        raise

    def judge(measurement: Measurement) -> list[Verdict]:
        verdicts = []
        for process in measurement.processes:
            # A child that did not live through all the calls kept nothing.
            samples = children.samples.get(process.child, [{}] * calls) if process.child else kept
            devices = with_judged(process, _grown(samples))
            verdicts += [growth.judge_repeats(samples, process, name) for name in devices]
        return worst_of(verdicts)

    return check.close(judge, leaks=bool(_grown(kept)))


def _grown(kept: Sequence[Mapping[str, Leak]]) -> list[str]:
    return [name for name in kept[-1] if growth.growth(kept, name)]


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
        check = _checked_call(policy, fn, n, no_limit_yet, device)
        check.close()
        runs[n] = check.measurement

    def judge(last: Measurement) -> list[Verdict]:
        every = runs | {largest: last}
        devices = with_work(last, last.usages)
        verdicts = [growth.judge_scaling(every, at_most, tolerance, name) for name in devices]
        for name in dict.fromkeys(
            d for child in last.children for d in with_work(child, child.usages)
        ):
            largest_child = {n: _largest_child(run, name) for n, run in every.items()}
            verdicts.append(growth.judge_scaling(largest_child, at_most, tolerance, name))
        return verdicts

    return _checked_call(policy, fn, largest, no_limit_yet, device).close(judge)


def _largest_child(run: Measurement, device: str) -> Measurement:
    """One that was not measured comes first. Where `fn` started none, it did the work itself."""
    return max(
        run.children, key=lambda c: (c.basis == "unmeasured", c.on(device).peak), default=run
    )
