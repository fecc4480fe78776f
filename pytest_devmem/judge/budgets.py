"""Which figure a budget is about, and the one decision on whether that is within its bounds."""

from collections import Counter
from collections.abc import Iterable, Sequence

from pytest_devmem.judge import fitting, guesses
from pytest_devmem.model.budgets import Budget, Outcome, Verdict
from pytest_devmem.model.devices import CPU, EACH_GPU, NAMES
from pytest_devmem.model.measurement import HOST_SLACK, Figure, Leak, Measurement, Usage

_BREACHES = 3  # The workers of a pool mostly fail alike.


def bounds(figure: Figure, *, trusted: bool) -> tuple[int, int | None]:
    """The range to judge by. A trusted estimate counts as exact."""
    return (figure.value, figure.value) if trusted else (figure.low, figure.high)


def decide(
    figure: Figure, limit: int | None, at_least: int | None = None, *, trusted: bool = False
) -> Outcome:
    """A bound holds or is exceeded only if that is so for every value in the figure's range."""
    low, high = bounds(figure, trusted=trusted)
    too_high = limit is not None and low > limit
    too_low = at_least is not None and high is not None and high < at_least
    if too_high or too_low:
        return "exceeded"
    under = limit is None or (high is not None and high <= limit)
    over = at_least is None or low >= at_least
    return "held" if under and over else "undecided"


def devices_of(budget: Budget, measurement: Measurement) -> tuple[str, ...]:
    """The devices that a budget applies to, each on its own."""
    if budget.kind == "fits":
        return tuple(each.device for each in measurement.occupied) or NAMES[1:2]
    if budget.device == EACH_GPU:
        return NAMES[1 : max(measurement.gpus, 1) + 1]
    if budget.device:
        return (budget.device,)
    if budget.kind == "max_transfer":
        # The suite's default device may be the host, where no transfer is counted.
        copied = tuple(usage.device for usage in measurement.usages if usage.transferred)
        return copied or tuple(d for d in measurement.judged if d != CPU) or (CPU,)
    if budget.kind == "max_leak":
        leaks = [leak for leak in measurement.leaks if leak.size.value]
        return with_judged(measurement, [leak.device for leak in leaks if not _is_slack(leak)])
    if budget.op:
        ran = [u for u in measurement.usages if any(op.name == budget.op for op in u.ops)]
        return with_work(measurement, ran)
    return measurement.judged


def with_work(measurement: Measurement, usages: Iterable[Usage]) -> tuple[str, ...]:
    """As `with_judged`, for those of the `usages` that are more than the host's scalars."""
    busy = (usage for usage in usages if usage.device != CPU or not usage.is_only_scalars)
    return with_judged(measurement, [usage.device for usage in busy])


def with_judged(measurement: Measurement, others: Iterable[str]) -> tuple[str, ...]:
    """The judged devices, and the `others` too unless the user has chosen the device."""
    if measurement.device_named:
        return measurement.judged
    return tuple(dict.fromkeys([*measurement.judged, *others]))


def _is_slack(leak: Leak) -> bool:
    return leak.device == CPU and leak.size.value <= HOST_SLACK


def figure_for(budget: Budget, measurement: Measurement, device: str) -> Figure:
    """The figure that a budget bounds on one device, with the range of a real run's."""
    usage = measurement.on(device)
    # A real run may have taken another way, and kept, freed or copied anything there.
    unknown = measurement.doubt or any(guess.steers for guess in usage.guesses)
    if budget.kind == "fits":
        return fitting.figure(measurement, device)
    if budget.kind == "max_reserved":
        return _reserved(usage)
    if budget.kind == "max_leak":
        value, low, high = size = measurement.leak_on(device).size
        spread = next((guess.size.high for guess in usage.guesses if guess.steers), 0)
        if measurement.doubt or spread is None or high is None:
            return Figure(value, 0, None) if unknown else size
        return Figure(value, max(0, low - spread), high + spread)
    if budget.kind == "max_allocations":
        count = usage.allocations
        most = count + sum(guess.allocations for guess in usage.guesses)
        is_bounded = usage.peak_high is not None and not unknown
        return Figure(count, usage.allocations_low, most if is_bounded else None)
    if budget.kind == "max_transfer":
        moved = usage.transferred
        most = moved + sum(guess.transferred for guess in usage.guesses)
        return Figure(moved, usage.transferred_low, None if unknown else most)
    if budget.op:
        none = Figure(0, 0, None if unknown else 0)
        return next((op.peak for op in usage.ops if op.name == budget.op), none)
    return usage.peak_range


def _reserved(usage: Usage) -> Figure:
    """A pool keeps a workspace's block, so each guess counts, and not only those at the peak."""
    value = max(usage.reserved, usage.peak)
    sizes = [guess.size for guess in usage.guesses if guess.kind != "communicators"]
    if usage.peak_high is None:
        return Figure(value, usage.peak_low, None)
    less = max(usage.peak - usage.peak_low, sum(size.value - size.low for size in sizes))
    more = max(usage.peak_high - usage.peak, sum((size.high or 0) - size.value for size in sizes))
    return Figure(value, max(usage.peak_low, value - less), value + more)


def why_unmeasured(budget: Budget, measurement: Measurement, device: str) -> str:
    """The reason why memory that this budget covers went unseen, or ""."""
    processes = measurement.processes if budget.kind == "fits" else [measurement]
    for unseen in (unseen for process in processes for unseen in process.unmeasured):
        # With no device named, unseen GPU memory also hides which device to judge.
        on_a_gpu = unseen.device == EACH_GPU and (device != CPU or not budget.device)
        affected = unseen.only in ("", "op" if budget.op else budget.kind)
        if (unseen.device == device or on_a_gpu) and affected:
            return unseen.reason
    return ""


def heed_unseen(verdict: Verdict) -> Verdict:
    """Unseen memory could only add to a figure, so a breach stands and nothing else does."""
    if verdict.over_limit:
        return verdict
    reason = why_unmeasured(verdict.budget, verdict.measurement, verdict.device)
    return verdict._replace(outcome="undecided", unmeasured=reason) if reason else verdict


def explained(verdict: Verdict) -> Verdict:
    """Names the guesses behind an undecided verdict. After a doubt, that is the reason."""
    if verdict.outcome != "undecided" or verdict.unmeasured or verdict.measurement.doubt:
        return verdict
    return verdict._replace(because=guesses.behind(verdict))


def judge(
    budget: Budget, measurement: Measurement, device: str, figure: Figure | None = None
) -> Verdict:
    """`figure` is for checks that work out their own, such as growth per call."""
    figure = figure or figure_for(budget, measurement, device)
    outcome = decide(figure, budget.limit, budget.at_least, trusted=measurement.trusted)
    verdict = Verdict(budget, device, figure, outcome, measurement)
    may_overflow = measurement.on(device).may_overflow and not measurement.trusted
    if outcome == "held" and budget.kind in ("max_peak", "max_reserved") and may_overflow:
        text = f"{device} stays within {budget.kind}, but may run out of memory"
        verdict = verdict._replace(outcome="undecided", text=text)
    verdict = heed_unseen(verdict)
    return explained(fitting.worded(verdict) if budget.kind == "fits" else verdict)


def applying(budgets: Sequence[Budget], measurement: Measurement) -> list[tuple[Budget, str]]:
    """Each budget with each device that it bounds. Of two alike on a device, the first counts."""
    chosen: dict[tuple[str, str | None, str], Budget] = {}
    for budget in budgets:
        for device in devices_of(budget, measurement):
            chosen.setdefault((budget.kind, budget.op, device), budget)
    return [(budget, device) for (_, _, device), budget in chosen.items() if not budget.opts_out]


def judge_each(budgets: Sequence[Budget], measurement: Measurement) -> list[Verdict]:
    """A verdict for each budget and device that `applying` gives, in each process on its own."""
    verdicts = [
        judge(budget, process, device)
        for process in measurement.processes
        for budget, device in applying(budgets, process)
        if not (process.child and budget.kind == "fits")  # That one adds the processes up.
    ]
    if not measurement.children:
        return verdicts
    alike = ([v for v in verdicts if v.budget is budget] for budget in budgets)
    return [verdict for group in alike if group for verdict in worst_of(_floor_once(group))]


def _floor_once(verdicts: list[Verdict]) -> list[Verdict]:
    """Only the process that does the most has to reach `at_least`."""
    busiest = max(verdicts, key=lambda verdict: verdict.figure.value).measurement
    eased = verdicts[0].budget._replace(at_least=None)
    return [
        each if each.measurement is busiest else judge(eased, each.measurement, each.device)
        for each in verdicts
        if each.measurement is busiest or not eased.opts_out
    ]


def worst_of(verdicts: Sequence[Verdict]) -> list[Verdict]:
    """One budget's verdicts: the parent's, and of the children's the worst few on each device."""
    kept = [verdict for verdict in verdicts if not verdict.measurement.child]
    shown = Counter[str]()
    for each in sorted(verdicts, key=lambda v: (not v.fails, v.outcome == "held", -v.figure.value)):
        if each.measurement.child and shown[each.device] < (_BREACHES if each.fails else 1):
            shown[each.device] += 1
            kept.append(each)
    return kept
