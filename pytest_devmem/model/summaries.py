"""From measurements and verdicts, which hold everything, to the results that reports keep."""

import functools
from collections.abc import Sequence

from pytest_devmem.model.budgets import Verdict
from pytest_devmem.model.devices import CPU
from pytest_devmem.model.locations import Location
from pytest_devmem.model.measurement import IDLE, Measurement, Site, Stack, Usage
from pytest_devmem.model.results import (
    NO_MEMORY,
    ArrayResult,
    BudgetResult,
    DeviceResult,
    FrameResult,
    OpResult,
    SiteResult,
    StackResult,
    TestResult,
    TimelineResult,
    WindowResult,
)
from pytest_devmem.model.text import printable
from pytest_devmem.model.timeline import Timeline

_PARTS, _STACKS, SOURCE_LENGTH = 8, 32, 200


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
    events, _, by_line, places, ops, freed = zip(*timeline.points, strict=True)
    origins: dict[tuple[FrameResult, str], int] = {}
    origin_of = [
        origins.setdefault(origin, len(origins))
        for origin in zip(map(_frame, places), ops, strict=True)
    ]
    sizes: dict[int, int] = {}  # A line keeps its size over many points, so they share the object.
    return TimelineResult(
        timeline.events,
        tuple(map(_frame, timeline.lines)),
        tuple(tuple(map(sizes.setdefault, row, row)) for row in zip(*by_line, strict=True)),
        events,
        tuple(origins),
        tuple(origin_of),
        freed,
    )


def _site(site: Site) -> SiteResult:
    return SiteResult(
        printable(site.parts[0].location.path or site.file),
        site.line,
        site.bytes,
        site.blocks,
        printable(site.source[:SOURCE_LENGTH]),
        tuple(
            ArrayResult(part.op, str(part.array) if part.array else None, part.bytes, part.holder)
            for part in site.parts[:_PARTS]
        ),
        _stacks(site.stacks),
    )


def device_result(usage: Usage) -> DeviceResult:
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
        timeline=_timeline(usage.timeline) if usage.timeline.points else None,
    )


def device_results(
    measurement: Measurement, verdicts: Sequence[Verdict] = ()
) -> dict[str, DeviceResult]:
    used = (u.device for u in measurement.usages if u.allocations or u.basis == "unmeasured")
    names = dict.fromkeys((*measurement.judged, *(verdict.device for verdict in verdicts), *used))
    return {name: device_result(measurement.on(name)) for name in names}


def budget_result(verdict: Verdict, *, of_block: bool = False) -> BudgetResult:
    budget = verdict.budget
    return BudgetResult(
        kind=budget.kind,
        device=verdict.device,
        limit=budget.limit,
        value=verdict.figure.value,
        verdict=verdict.outcome,
        at_least=budget.at_least,
        op=budget.op,
        window=verdict.measurement.label if of_block else None,
        unmeasured=verdict.unmeasured or None,
        because=verdict.because or None,
    )


def window_result(measurement: Measurement) -> WindowResult:
    return WindowResult(measurement.label, device_results(measurement))


def result_of_call(
    nodeid: str, measurement: Measurement, verdicts: Sequence[Verdict] = ()
) -> TestResult:
    """A result with the call phase's figures and its markers' verdicts, as if it had passed."""
    if measurement.usages == (IDLE,) and not (
        verdicts or measurement.assumptions or measurement.unmeasured
    ):
        return TestResult(nodeid, "passed", (), {CPU: NO_MEMORY}, (), measurement.judged)
    return TestResult(
        nodeid,
        "passed",
        tuple(map(budget_result, verdicts)),
        device_results(measurement, verdicts),
        (),
        measurement.judged,
        printable(str(measurement.doubt)) if measurement.doubt else None,
        tuple([printable(str(item)) for item in measurement.assumptions]),
        tuple(sorted({unseen.reason for unseen in measurement.unmeasured if not unseen.only})),
    )
