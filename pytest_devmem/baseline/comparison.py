"""A test against its entry in a baseline. Only figures that reach equally far are compared."""

import enum
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from pytest_devmem.baseline.changes import (
    change,
    grown_ops,
    grown_sites,
    growth_lines,
    in_model_terms,
    moved_bytes,
)
from pytest_devmem.baseline.entries import (
    UNKNOWN_MODELS,
    Entry,
    Guard,
    figures_up_to,
    why_no_figure,
    why_unseen,
)
from pytest_devmem.model import next_steps
from pytest_devmem.model.devices import CPU
from pytest_devmem.model.measurement import HOST_SLACK
from pytest_devmem.model.results import (
    NO_MEMORY,
    BaselineResult,
    CallFigures,
    ChangeResult,
    DeviceResult,
    Part,
    Stop,
    StopPlace,
    TestResult,
)
from pytest_devmem.model.sizes import format_size
from pytest_devmem.model.tolerance import Tolerance

STATUSES = ("grew", "unmeasured", "lost", "undecided", "improved", "new", "same")  # worst first
# Threads that race can move a peak by this share of it. It is well short of a doubling.
_RACE = 0.5
_NOTHING = Guard(0)


class Reach(enum.Enum):
    """Where a test's figures end now, against where the stored ones did."""

    SAME = enum.auto()
    SAME_LINE = enum.auto()  # but by way of other callers, so it may be an earlier visit
    EARLIER = enum.auto()
    FURTHER = enum.auto()
    UNKNOWN = enum.auto()


class Comparison(NamedTuple):
    result: BaselineResult
    blame: Mapping[str, tuple[str, ...]] = {}  # by each subject that grew, the lines that say where


class Rules(NamedTuple):
    tolerance: Tolerance
    models: str | None = None  # identifies the workspace models of this run
    still_in_source: Callable[[StopPlace], bool] = lambda place: False
    host_slack: int = 0  # the growth that the host is always allowed


def reach(old: StopPlace | None, new: StopPlace | None, rules: Rules) -> Reach:
    if new is None:
        return Reach.FURTHER if old else Reach.SAME
    if old is None:
        return Reach.EARLIER
    # A line keeps its text when the function is edited, and its number when it is edited itself.
    same_line = old.source == new.source or (
        old.line_in_function == new.line_in_function and not rules.still_in_source(old)
    )
    if (old.file, old.function) == (new.file, new.function) and same_line:
        return Reach.SAME if old.callers == new.callers else Reach.SAME_LINE
    # The old line would stop the test again, so the new one has come before it.
    return Reach.EARLIER if rules.still_in_source(old) else Reach.UNKNOWN


def _status(before: int, after: int, slack: int, extent: Reach) -> str:
    if after > before + slack:
        return "undecided" if extent in (Reach.FURTHER, Reach.UNKNOWN) else "grew"
    if extent is Reach.EARLIER:
        return "lost"
    if after < before - slack:
        return "improved" if extent in (Reach.SAME, Reach.FURTHER) else "lost"
    return "same"


def _change(
    device: str,
    old: Guard,
    usage: DeviceResult,
    extent: Reach,
    rules: Rules,
    part: Part | None = None,
) -> ChangeResult:
    before, after, figure = old.peak, usage.peak, "peak"
    remodelled = _is_remodelled(old, rules)
    if remodelled:
        before = old.peak if old.unmodelled_peak is None else old.unmodelled_peak
        after = usage.peak if usage.unmodelled_peak is None else usage.unmodelled_peak
        figure = "peak without workspaces"
    slack = rules.tolerance.slack(before)
    if old.thread_peaks is not None:
        # Threads reach a peak by chance, but what they allocate in all is the same each time.
        asks_for_more = usage.total > (old.total or 0) + rules.tolerance.slack(old.total or 0)
        slack += max(int(_RACE * before), old.thread_peaks - before)
        if asks_for_more and after <= before + slack and not remodelled:
            before, after = old.thread_peaks, usage.thread_peaks or usage.peak
            figure, slack = "sum of the threads' peaks", rules.tolerance.slack(before)
    slack = max(slack, rules.host_slack if device == CPU else 0)
    status, limit = _status(before, after, slack, extent), before + slack
    if status == "improved" and remodelled and old.models == UNKNOWN_MODELS:
        status = "same"  # `before` still holds its workspaces, which may be all of the difference.
    found = ChangeResult(device, status, before, after, limit, part=part)
    if status != "grew":
        return found
    where = f" in the test's {part}" if part else ""
    headline = (
        f"{device} {figure}{where} grew from {format_size(before)} to {format_size(after)} "
        f"({change(before, after)}; {after:,} > {limit:,} B allowed)"
    )
    return replace(found, headline=headline)


def _is_remodelled(old: Guard, rules: Rules) -> bool:
    """True if this run's workspaces must be left out, since other models made the guard's."""
    if not (old.peak and old.models):
        return False
    return rules.models not in (None, UNKNOWN_MODELS, old.models)


def _fallback(stored: Entry, now: Mapping[str, DeviceResult]) -> ChangeResult | None:
    """Work that has left the GPU for the host is a regression at any size."""
    was_on_gpu = any(old.peak for device, old in stored.items() if device != CPU)
    is_on_gpu = any(usage.peak for device, usage in now.items() if device != CPU)
    before, after = stored.get(CPU, _NOTHING).peak, now.get(CPU, NO_MEMORY).peak
    if is_on_gpu or not was_on_gpu or after <= before:
        return None
    headline = (
        f"{CPU} peak grew to {format_size(after)}, and the GPU is no longer used: "
        "the code seems to have fallen back to the host"
    )
    return ChangeResult(CPU, "grew", before, after, before, headline)


def _has_left_the_gpus(stored: Entry, result: TestResult | CallFigures) -> bool:
    """A test that only stopped allocating there still lists the GPU that its fixtures use."""
    was_on_gpu = any(old.peak for device, old in stored.items() if device != CPU)
    return was_on_gpu and result.devices.keys() == {CPU}


def _of_arrays(usage: DeviceResult) -> DeviceResult:
    """The figures that a guard which counts only arrays is compared with."""
    if (peak := usage.arrays_peak) is None:
        return usage
    unmodelled = usage.unmodelled_peak and min(usage.unmodelled_peak, peak)
    return replace(usage, peak=peak, unmodelled_peak=unmodelled)


def _parts(
    result: TestResult | CallFigures, stored: Entry
) -> Iterator[tuple[Part, str, Guard, DeviceResult]]:
    """The old and new figures of the test's fixtures and children, where both were measured."""
    first = next(iter(stored.values()))
    if result.fixtures is not None and not first.plain:
        for device in dict.fromkeys([*stored, *result.fixtures]):
            old = stored.get(device, _NOTHING).fixtures or _NOTHING
            yield "fixtures", device, old, result.fixtures.get(device, NO_MEMORY)
    for device in () if first.arrays_only else dict.fromkeys([*stored, *result.children]):
        if (guard := stored.get(device, _NOTHING).children) or device in result.children:
            usage = result.children.get(device, NO_MEMORY)
            yield "child processes", device, guard or _NOTHING, usage


def _explain(status: str, old: StopPlace | None, new: Stop | None) -> str | None:
    was = f"ended at {old}" if old else "covered the whole test"
    now = f"ends at {new}" if new else "covers the whole test"
    moved = f"the guard {was}, and now {now}"
    return {"lost": moved, "undecided": f"the peak is higher, but {moved}"}.get(status)


def _result(status: str, peaks: dict[str, int], reason: str | None = None) -> BaselineResult:
    return BaselineResult(status, peaks, reason, next_step=next_steps.BY_STATUS[status])


def compare(
    result: TestResult | CallFigures, stored: Entry | None, rules: Rules
) -> Comparison | None:
    """None if there is neither an entry nor anything to make one from."""
    arrays_only = any(old.arrays_only for old in (stored or {}).values())
    problem = why_no_figure(result, arrays_only=arrays_only)
    if not stored or result.exempt:
        return None if problem else Comparison(_result("new", {}))
    peaks = {device: old.peak for device, old in stored.items() if old.recorded}
    first = next(iter(stored.values()))
    if unseen := why_unseen(result, arrays_only=arrays_only):
        return Comparison(_result("unmeasured", peaks, "; ".join(unseen)))
    if problem:
        where = f"it ends at {result.until}" if result.until else "it did not run"
        why = f"the test has no figure now: {where}"
        return Comparison(BaselineResult("lost", peaks, why, next_step=next_steps.RESTORE))

    # A test that has become trusted still has its figures up to the read that used to stop it.
    stop = result.until
    if first.until and not first.trusted and result.trusted_read:
        stop = result.trusted_read
    now = figures_up_to(result, stop)
    if arrays_only:
        now = {device: _of_arrays(usage) for device, usage in now.items()}
    extent = reach(first.until, stop.place if stop else None, rules)
    devices = [*peaks, *(device for device in now if device not in stored)]
    if any(device != CPU for device in [*devices, *(result.fixtures or ())]):
        rules = rules._replace(host_slack=HOST_SLACK)
    pairs = {d: (stored.get(d, _NOTHING), now.get(d, NO_MEMORY)) for d in devices}
    by_device = {device: _change(device, *pair, extent, rules) for device, pair in pairs.items()}
    if fallback := _fallback(stored, now):
        by_device[CPU] = fallback
    changes = list(by_device.values())
    for part, device, old, usage in _parts(result, stored):
        item = _change(
            device, old, usage, Reach.SAME if part == "fixtures" else extent, rules, part
        )
        pairs[item.subject] = old, usage
        changes += [item] if item.before or item.after else []
    blame = {}
    for index, item in enumerate(changes):
        if item.status == "grew":
            old, usage = pairs.get(item.subject) or (_NOTHING, now[item.device])
            changes[index] = replace(
                item,
                sites=grown_sites(usage, old),
                ops=grown_ops(usage, old),
                notes=in_model_terms(usage, old),
                moved=moved_bytes(usage, old),
            )
            blame[item.subject] = tuple(growth_lines(usage, old))
    status = min((item.status for item in changes), key=STATUSES.index, default="new")
    reason = _explain(status, first.until, stop)
    if status == "improved" and _has_left_the_gpus(stored, result):
        status, reason = "lost", "the test used a GPU, and now uses none"
    remodelled = any(_is_remodelled(old, rules) for old in stored.values())
    step = next_steps.BY_STATUS.get(status, "")
    found = BaselineResult(status, peaks, reason, remodelled, tuple(changes), step)
    return Comparison(found, blame)


def cannot_fail(stored: Entry | None, peak: int, fixtures_peak: int, rules: Rules) -> bool:
    """True if `compare` would find no more than a gain, in a test that used only the host.

    It knows only the plainest guards. For any other it says no, and they are compared at once.
    """
    old = stored.get(CPU) if stored and len(stored) == 1 else None
    if old is None or old.until or old.children or old.arrays_only or old.thread_peaks:
        return False
    theirs, slack = old.fixtures or _NOTHING, rules.tolerance.slack
    is_plain = old.recorded and not theirs.thread_peaks
    fixtures_hold = fixtures_peak <= theirs.peak + slack(theirs.peak)
    return is_plain and fixtures_hold and peak <= old.peak + slack(old.peak)
