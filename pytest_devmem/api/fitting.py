"""The search for the largest n for which a function stays within a size."""

import gc
from collections.abc import Callable, Sequence
from typing import NamedTuple, final

from pytest_devmem.api.check import Policy
from pytest_devmem.api.growth import checked_call
from pytest_devmem.errors import Undecided, Unmeasured, is_out_of_memory
from pytest_devmem.judge import messages
from pytest_devmem.measure import scope
from pytest_devmem.measure.sites import here
from pytest_devmem.model.budgets import Budget, Verdict
from pytest_devmem.model.sizes import format_size

_HIGHEST = 2**48


@final
class Fit(int):
    """The largest n that surely fits. It is an int.

    `likely` is the largest n that fits if each estimate of a simulated card is right. Where
    nothing is estimated, as on a real card, the two are equal.
    """

    likely: int


class _Trial(NamedTuple):
    surely: bool
    likely: bool
    why_not: str = ""
    unbounded: bool = False  # No n can be shown to fit, so `why_not` is the reason to give up.
    doubted: bool = False  # Not even the estimate means anything.
    verdicts: Sequence[Verdict] = ()

    @property
    def saw_nothing(self) -> bool:
        return self.surely and not any(verdict.figure.value for verdict in self.verdicts)


@final
class Trials:
    """Runs the function at most once for each n."""

    def __init__(
        self, policy: Policy, fn: Callable[[int], object], budget: Budget, device: str | None
    ) -> None:
        self.policy, self._fn, self._budget, self._device = policy, fn, budget, device
        self.within = budget.limit or 0
        self.results: dict[int, _Trial] = {}

    def surely(self, n: int) -> bool:
        """Whether the budget holds at `n` on any card. It ends the search if no bound is known."""
        __tracebackhide__ = True
        trial = self._at(n)
        if trial.unbounded:
            raise _NoBound(n)
        return trial.surely

    def likely(self, n: int) -> bool:
        """Whether the budget holds at `n` if every estimate is right."""
        try:
            return self._at(n).likely
        except Exception:  # It goes past the certain answer, to sizes that `fn` may refuse.
            return False

    def _at(self, n: int) -> _Trial:
        __tracebackhide__ = True
        if n not in self.results:
            with scope.joined() as current:
                outer, current.overflows = current.overflows, []
                try:
                    trial = self._run(n)
                    if current.overflows and not current.trusted:
                        trial = trial._replace(surely=False, why_not=str(current.overflows[0]))
                finally:
                    current.overflows = outer
            self.results[n] = trial
        return self.results[n]

    def _run(self, n: int) -> _Trial:
        __tracebackhide__ = True
        try:
            check = checked_call(self.policy, self._fn, n, self._budget, self._device)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            why = f"it runs out of memory: {str(error).splitlines()[:1]}"
        else:
            verdicts, measurement = check.close(), check.measurement
            if unmeasured := [verdict for verdict in verdicts if verdict.unmeasured]:
                raise Unmeasured(messages.failure(unmeasured[0]))
            likely = all(verdict.figure.value <= self.within for verdict in verdicts)
            misses = [verdict for verdict in verdicts if verdict.outcome != "held"]
            if any(v.outcome == "undecided" and v.figure.high is None for v in misses):
                reason = messages.skip_reason(verdicts, measurement.doubt)
                return _Trial(False, likely, reason, True, measurement.doubt is not None)
            why = f"it peaks at {messages.describe_range(misses[0].figure)}" if misses else ""
            return _Trial(not misses, likely, why, verdicts=verdicts)
        gc.collect()  # the error's frames held the arrays
        return _Trial(False, False, why)


class _NoBound(Exception):
    """Ends the search for the certain answer. Its argument is the n that has no high bound."""


def _search(fits: Callable[[int], bool], low: int, high: int | None) -> int | None:
    """None if even `low` does not fit."""
    __tracebackhide__ = True
    if not fits(low):
        return None
    # Doubling first: on real memory, starting from `high` could take the machine down.
    good, bad = low, None
    while bad is None and good != high:
        if high is None and good > _HIGHEST:
            raise ValueError(f"n={good:,} still fits, so memory does not grow with n: give high=")
        n = max(2 * good, good + 1) if high is None else min(max(2 * good, good + 1), high)
        good, bad = (n, None) if fits(n) else (good, n)
    while bad is not None and bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if fits(middle) else (good, middle)
    return good


def _by_estimates(likely: int | None) -> str:
    return "" if likely is None else f"; by the estimates, the likely answer is n={likely:,}"


def largest_fit(trials: Trials, low: int, high: int | None) -> Fit:
    """The search behind `Devmem.largest_fit`."""
    __tracebackhide__ = True
    if high is not None and high < low:
        raise ValueError(f"high ({high}) is below low ({low})")
    try:
        certain, unbounded = _search(trials.surely, low, high), None
    except _NoBound as stop:
        certain, unbounded = None, stop.args[0]
    doubted = any(trial.doubted for trial in trials.results.values())
    likely = None if doubted else _search(trials.likely, low, high)
    if unbounded is not None:
        undecided = Undecided(
            f"largest_fit cannot tell whether n={unbounded:,} fits: "
            f"{trials.results[unbounded].why_not}{_by_estimates(likely)}"
        )
        undecided.likely = likely
        raise undecided
    if certain is None:
        why = f"{trials.results[low].why_not}{_by_estimates(likely)}"
        raise ValueError(f"even n={low:,} does not fit within {format_size(trials.within)}: {why}")
    verdicts = trials.results[certain].verdicts
    if all(trial.saw_nothing for trial in trials.results.values()):
        where = ", ".join(verdict.device for verdict in verdicts)
        raise Unmeasured(f"largest_fit saw no allocation on {where} for any n up to {certain:,}")
    trials.policy.caution(verdicts, here())
    fit = Fit(certain)
    fit.likely = max(certain, likely or 0)
    return fit
