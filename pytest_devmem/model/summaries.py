"""From measurements and verdicts, which hold everything, to the results that reports keep."""

import functools
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from pytest_devmem.model import next_steps
from pytest_devmem.model.budgets import Budget, Verdict
from pytest_devmem.model.caveats import Doubt
from pytest_devmem.model.devices import CPU
from pytest_devmem.model.locations import Location
from pytest_devmem.model.measurement import IDLE, Blocks, Measurement, Site, Stack, Timeline, Usage
from pytest_devmem.model.results import (
    NO_MEMORY,
    ArrayResult,
    BudgetResult,
    DeviceResult,
    FrameResult,
    OpResult,
    ProcessResult,
    SiteResult,
    StackResult,
    TestResult,
    TimelineResult,
    WindowResult,
)
from pytest_devmem.model.text import printable

_PARTS, _STACKS, _CHILDREN, _MODULES, SOURCE_LENGTH = 8, 32, 16, 100, 200


@functools.lru_cache(maxsize=1 << 14)
def _frame(place: Location) -> FrameResult:
    """A suite's tests run the same lines again and again, so they share these."""
    file, source = place.path or place.file, place.text.strip()[:SOURCE_LENGTH]
    return FrameResult(
        printable(file), place.line, printable(place.function), printable(source), place.installed
    )


def _stacks(stacks: Sequence[Stack]) -> tuple[StackResult, ...]:
    kept = [StackResult(s.bytes, tuple(map(_frame, s.frames))) for s in stacks[:_STACKS]]
    if rest := stacks[_STACKS:]:
        kept.append(StackResult(sum(s.bytes for s in rest), kept[0].frames[:1], len(rest)))
    return tuple(kept)


def _timeline(timeline: Timeline) -> TimelineResult:
    length, lines, by_line, events, origins, origin_of, freed = timeline
    named = tuple([(_frame(place), op) for place, op in origins])
    frames = tuple(map(_frame, lines))
    return TimelineResult(length, frames, by_line, events, named, origin_of, freed)


def _array(part: Blocks) -> ArrayResult:
    return ArrayResult(part.op, str(part.array) if part.array else None, part.bytes, part.holder)


def _site(site: Site) -> SiteResult:
    frame = _frame(site.parts[0].location)
    return SiteResult(
        frame.file,
        site.line,
        site.bytes,
        site.blocks,
        frame.source,
        tuple(map(_array, site.parts[:_PARTS])),
        _stacks(site.stacks) if site.stacks else (),
    )


def device_result(usage: Usage) -> DeviceResult:
    if usage is IDLE:
        return NO_MEMORY
    ops = tuple(
        OpResult(
            name=op.name,
            category=op.category,
            occurrences=op.occurrences,
            flops=op.flops,
            bytes_accessed=op.bytes_accessed,
            bytes_allocated=op.bytes_allocated,
            workspace_bytes=op.workspace_bytes,
            peak_bytes=op.peak.value,
        )
        for op in usage.ops
    )
    return DeviceResult(
        peak=usage.peak,
        peak_low=usage.peak_low,
        peak_high=usage.peak_high,
        retained=usage.retained,
        total=usage.total,
        allocations=usage.allocations,
        basis=usage.basis,
        sites=tuple(map(_site, usage.sites)),
        transferred=usage.transferred,
        retained_sites=tuple(map(_site, usage.retained_sites[:_PARTS])),
        ops=ops,
        curve=usage.curve,
        unmodelled_peak=usage.unmodelled_peak if usage.unmodelled_peak < usage.peak else None,
        composition=dict(usage.composition),
        timeline=_timeline(usage.timeline) if usage.timeline.events else None,
        thread_peaks=usage.thread_peaks,
        arrays_peak=usage.arrays_peak if usage.arrays_peak != usage.peak else None,
        reserved=None if usage.device == CPU else max(usage.reserved, usage.peak),
        modules={printable(path): dict(roles) for path, roles in usage.modules[:_MODULES]},
        never_used=usage.never_used,
    )


def device_results(measurement: Measurement, named: Iterable[str] = ()) -> dict[str, DeviceResult]:
    """The figures of each device that was judged or used, or that a budget has `named`."""
    used = [u.device for u in measurement.usages if u.allocations or u.basis == "unmeasured"]
    names = dict.fromkeys((*measurement.judged, *named, *used))
    return {name: device_result(measurement.on(name)) for name in names}


def largest_children(measurement: Measurement) -> dict[str, DeviceResult]:
    """For each device that a child process allocated on, the figures of the largest."""
    usages = [usage for child in measurement.children for usage in child.usages if usage.peak]
    largest = {usage.device: usage for usage in sorted(usages, key=lambda usage: usage.peak)}
    return {device: device_result(largest[device]) for device in sorted(largest)}


def listed_children(
    measurements: Iterable[Measurement], verdicts: Sequence[Verdict]
) -> list[Measurement]:
    """The children that a report lists as windows: those with a verdict, and the largest few."""
    judged = {id(verdict.measurement) for verdict in verdicts}
    return [
        child
        for measurement in measurements
        for rank, child in enumerate(sorted(measurement.children, key=lambda each: -each.peak))
        if rank < _CHILDREN or id(child) in judged
    ]


def script_result(name: str, measurement: Measurement, verdicts: Sequence[Verdict]) -> TestResult:
    """A script's one window, as the result of a test that has passed."""
    listed, children = listed_children([measurement], verdicts), largest_children(measurement)
    unseen = (each for process in measurement.processes for each in process.unmeasured)
    return TestResult(
        name,
        "passed",
        budget_results(verdicts, listed),
        device_results(measurement, [*(verdict.device for verdict in verdicts), *children]),
        window_results(listed, verdicts),
        measurement.judged,
        printable(str(measurement.doubt)) if measurement.doubt else None,
        unmeasured=tuple(sorted({each.reason for each in unseen if not each.only})),
        children=children,
    )


def budget_results(
    verdicts: Sequence[Verdict], windows: Sequence[Measurement] = (), *, of_blocks: bool = False
) -> tuple[BudgetResult, ...]:
    """`windows` are the test's, among which each verdict's measurement is looked up."""
    places = {id(window): index for index, window in enumerate(windows)}
    return tuple(_budget(v, places.get(id(v.measurement)), of_blocks) for v in verdicts)


def _budget(verdict: Verdict, window_index: int | None, of_block: bool) -> BudgetResult:
    budget, measurement, (value, low, high) = verdict.budget, verdict.measurement, verdict.figure
    # A baseline's explanation is kept with the comparison, and a budget that held needs none.
    explained = verdict.outcome != "held" and budget.kind != "baseline"
    leaked = measurement.leak_on(verdict.device).sites if verdict.over_limit else ()
    return BudgetResult(
        kind=budget.kind,
        device=verdict.device,
        limit=budget.limit,
        value=value,
        verdict=verdict.outcome,
        at_least=budget.at_least,
        op=budget.op,
        window=measurement.label if of_block else None,
        unmeasured=verdict.unmeasured or None,
        because=verdict.because or None,
        bounds=None if measurement.trusted or low == high == value else (low, high),
        window_index=window_index,
        text=verdict.text if explained else "",
        causes=verdict.causes,
        advice=verdict.advice,
        leaked=tuple(map(_site, leaked)) if budget.kind in ("max_leak", "no_growth") else (),
        child=printable(str(measurement.child)) if measurement.child else None,
        card=budget.card,
        lines=tuple(map(_site, verdict.blamed[:_PARTS])) if explained else (),
        trusted=measurement.trusted and not low == high == value,
        caution="; ".join(verdict.cautions),
        next_step=next_steps.after_verdict(verdict),
    )


def unjudged_result(budget: Budget, doubt: Doubt | None, why: str) -> BudgetResult:
    """A declared budget that got no verdict. With a `doubt`, that is the reason."""
    return BudgetResult(
        budget.kind,
        budget.device or "any device",
        budget.limit,
        0,
        "undecided",
        budget.at_least,
        budget.op,
        card=budget.card,
        unjudged=printable(str(doubt)) if doubt else why,
        next_step=(doubt and next_steps.after_doubt(doubt)) or next_steps.REACH_THE_END,
    )


def window_results(
    windows: Sequence[Measurement], verdicts: Sequence[Verdict]
) -> tuple[WindowResult, ...]:
    """A window lists each device that a budget judged in it, even one that it did not use."""
    judged: dict[int, list[Verdict]] = {}
    for verdict in verdicts:
        judged.setdefault(id(verdict.measurement), []).append(verdict)
    return tuple(_window(window, judged.get(id(window), ())) for window in windows)


def _window(measurement: Measurement, verdicts: Sequence[Verdict]) -> WindowResult:
    spans = {span.device: (span.begin, span.end) for span in measurement.spans}
    named = [verdict.device for verdict in verdicts]
    label, devices = measurement.label, device_results(measurement, named)
    if all(verdict.outcome == "held" for verdict in verdicts):  # The call's chart is enough.
        devices = {name: replace(d, curve=(), timeline=None) for name, d in devices.items()}
    if child := measurement.child:
        label = printable(str(child) if label == "call" else f"{label}, in {child}")
        return WindowResult(label, devices, {}, ProcessResult(printable(child.name), child.pid))
    return WindowResult(label, devices, spans)
