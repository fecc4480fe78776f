"""The search for the largest n for which a function runs in some memory."""

import gc
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, final

from pytest_devmem.api.check import Check, Policy, warn
from pytest_devmem.errors import Undecided, Unmeasured
from pytest_devmem.judge import messages
from pytest_devmem.judge.budgets import bounds, judge_each
from pytest_devmem.measure import room, scope
from pytest_devmem.measure.registry import registry
from pytest_devmem.measure.sites import here
from pytest_devmem.model.budgets import Budget, Verdict
from pytest_devmem.model.devices import CPU, EACH_GPU
from pytest_devmem.model.measurement import Measurement
from pytest_devmem.model.sizes import format_size

_HIGHEST = 2**48
_MOST_GROWTH, _BLIND_GROWTH = 16, 4  # of n, from one trial to the next
_SLOW_SECONDS = 2.0


@final
class Fit(int):
    """The largest n that surely fits. It is an int.

    `likely` is the largest n that fits if each estimate is right. Where nothing is estimated, the
    two are equal.
    """

    likely: int


class _Answer(NamedTuple):
    fits: bool
    used: int | None = None  # unknown if it ran out of memory


class _Trial(NamedTuple):
    surely: _Answer
    likely: _Answer
    why_not: str = ""
    unbounded: bool = False  # No n can be shown to fit, so `why_not` is the reason to give up.
    doubted: bool = False  # Not even the estimate means anything.
    verdicts: Sequence[Verdict] = ()

    @property
    def saw_nothing(self) -> bool:
        return self.surely.fits and not any(verdict.figure.value for verdict in self.verdicts)


_NO = _Answer(False)


class _NoBound(Exception):
    """Ends the search for the certain answer. Its argument is the n that has no high bound."""


@final
class Trials:
    """Runs the function at most once for each n. `budget` is a `fits`."""

    def __init__(
        self, policy: Policy, fn: Callable[[int], object], budget: Budget, device: str | None
    ) -> None:
        self.policy, self._fn, self.budget, self._device = policy, fn, budget, device
        self.within = budget.limit or 0
        self.results: dict[int, _Trial] = {}
        self.on_host = False  # Nothing stops a trial there before it takes the machine down.

    def surely(self, n: int) -> _Answer:
        """Whether it fits at `n` on any such card. It ends the search if no bound is known."""
        __tracebackhide__ = True
        trial = self._at(n)
        if trial.unbounded:
            raise _NoBound(n)
        return trial.surely

    def likely(self, n: int) -> _Answer:
        """Whether it fits at `n` if every estimate is right."""
        try:
            return self._at(n).likely
        except Exception:  # It goes past the certain answer, to sizes that `fn` may refuse.
            return _NO

    def _at(self, n: int) -> _Trial:
        __tracebackhide__ = True
        if n in self.results:
            return self.results[n]
        start = time.monotonic()
        with scope.joined() as current:
            outer, current.overflows = current.overflows, []
            try:
                trial = self._run(n)
                if current.overflows and not current.trusted:
                    trial = trial._replace(surely=_NO, why_not=str(current.overflows[0]))
            finally:
                current.overflows = outer
        self.results[n] = trial
        if (seconds := time.monotonic() - start) > _SLOW_SECONDS:
            result = trial.why_not or f"it fits, and takes {format_size(trial.likely.used or 0)}"
            self.policy.progress(f"n={n:,}: {result} ({seconds:.0f} s)")
        return trial

    def _run(self, n: int) -> _Trial:
        __tracebackhide__ = True
        registry.settle()
        on_gpus = self._device != CPU and registry.gpu_count()
        check = Check(self.policy, f"n={n}", [self.budget] if on_gpus else [], self._device)
        try:
            self._fn(n)
        except Exception as error:
            verdicts = check.close(error=error)
            found = check.measurement
            if found.doubt and not found.trusted and not any(v.over_limit for v in verdicts):
                return _Trial(_NO, _NO, messages.skip_reason((), found.doubt), True, True)
            ran_out = room.ran_out(error) or any(each.ran_out for each in found.occupied)
            if not ran_out:
                raise
        except BaseException:
            check.discard()
            raise
        else:
            return self._judged(self._relevant(check.close(), check.measurement))
        gc.collect()  # The error's frames held the arrays.
        return _Trial(_NO, _NO, "it runs out of memory")

    def _relevant(self, of_gpus: list[Verdict], found: Measurement) -> list[Verdict]:
        """The host has no pool and no context, so work that stays there is judged by its peak."""
        usages = [usage for process in found.processes for usage in process.usages]
        used = {usage.device for usage in usages if usage.allocations} - {CPU}
        named = self._device or (EACH_GPU if used or self.budget.card else CPU)
        self.on_host = named == CPU
        verdicts = [v for v in of_gpus if v.device in used and named in (EACH_GPU, v.device)]
        return verdicts or judge_each([Budget("max_peak", self.budget.limit, named)], found)

    def _judged(self, verdicts: list[Verdict]) -> _Trial:
        if unmeasured := [verdict for verdict in verdicts if verdict.unmeasured]:
            raise Unmeasured(messages.failure(unmeasured[0]))
        found, self.within = verdicts[0].measurement, verdicts[0].budget.limit or 0
        estimate = max(verdict.figure.value for verdict in verdicts)
        likely = _Answer(estimate <= self.within, estimate)
        highs = [bounds(verdict.figure, trusted=found.trusted)[1] for verdict in verdicts]
        misses = [verdict for verdict in verdicts if verdict.outcome != "held"]
        if any(each.outcome == "undecided" and each.figure.high is None for each in misses):
            reason = messages.skip_reason(verdicts, found.doubt)
            return _Trial(_NO, likely, reason, True, found.doubt is not None)
        surely = _Answer(not misses, max(high or estimate for high in highs))
        why = misses and (misses[0].text or f"it takes {messages.describe_range(misses[0].figure)}")
        return _Trial(surely, likely, why or "", verdicts=verdicts)


def _predict(used: dict[int, int], good: int, bad: int | None, limit: int) -> int | None:
    """Where a line through the two trials nearest to the answer meets the limit, if it rises."""
    smaller = [n for n in used if n < good and used[n] < used[good]]
    other = bad if bad in used else max(smaller, default=None)
    if other is None or used[other] == used[good]:
        return None
    return good + (limit - used[good]) * (other - good) // (used[other] - used[good])


def _search(
    trials: Trials, ask: Callable[[int], _Answer], low: int, high: int | None
) -> int | None:
    """None if even `low` does not fit. A peak is nearly linear in n, so few trials are needed."""
    __tracebackhide__ = True
    used: dict[int, int] = {}

    def fits(n: int) -> bool:
        __tracebackhide__ = True
        answer = ask(n)
        used.update({} if answer.used is None else {n: answer.used})
        return answer.fits

    if not fits(low):
        return None
    known = {n: fits(n) for n, trial in trials.results.items() if not trial.unbounded}
    bad = min((n for n in known if not known[n]), default=None)
    good = max((n for n in known if known[n] and (bad is None or n < bad)), default=low)
    stride, misses = 1, 0
    while good != high and bad != good + 1:
        if high is None and good > _HIGHEST:
            raise ValueError(f"n={good:,} still fits, so memory does not grow with n: give high=")
        guess = _predict(used, good, bad, trials.within)
        n = max(guess or 0, good + stride)
        stride *= 2 if guess is None or guess < n else 1
        if bad is None:
            reach = max(int(good * _growth(trials, used, good, guess)), good + 1)
            n = min(reach if guess is None else n, reach, high or reach)
        elif guess is None or n >= bad or misses > 1:
            n = (good + bad) // 2
        good, bad, misses = (n, bad, 0) if fits(n) else (good, n, misses + 1)
    return good


def _growth(trials: Trials, used: dict[int, int], good: int, guess: int | None) -> float:
    """How far the search may go beyond the largest n that fits, as a factor."""
    most = _MOST_GROWTH if guess else _BLIND_GROWTH if len(used) > 1 else 2
    if not trials.on_host:
        return most
    # Even a peak that is cubic in n then stays near the limit.
    return min(most, max(2.0, float((trials.within / max(used[good], 1)) ** (1 / 3))))


def _by_estimates(likely: int | None) -> str:
    return "" if likely is None else f"; by the estimates, the likely answer is n={likely:,}"


def largest_fit(trials: Trials, low: int, high: int | None) -> Fit:
    """The search behind `Devmem.largest_fit`."""
    __tracebackhide__ = True
    if high is not None and high < low:
        raise ValueError(f"high ({high}) is below low ({low})")
    try:
        certain, unbounded = _search(trials, trials.surely, low, high), None
    except _NoBound as stop:
        certain, unbounded = None, stop.args[0]
    doubted = any(trial.doubted for trial in trials.results.values())
    likely = None if doubted else _search(trials, trials.likely, low, high)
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
    warn(trials.policy.cautioned(verdicts), here())
    fit = Fit(certain)
    fit.likely = max(certain, likely or 0)
    return fit
