"""A stopped session's raw rows, and their reading as metrics and traces."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple, final

from pytest_devmem import _native
from pytest_devmem.measure.sites import CATEGORIES, array_type, location, op_name
from pytest_devmem.model.devices import CPU, NAMES
from pytest_devmem.model.locations import ArrayType, Location
from pytest_devmem.profiler.metrics import (
    DEVICE_SPACE,
    HOST_SPACE,
    READ,
    WRITE,
    Dimension,
    Layout,
    MemoryAccessed,
    OpMetrics,
    OpMetricsDb,
    summed_accesses,
)
from pytest_devmem.profiler.programs import Programs
from pytest_devmem.profiler.regions import RegionLog, regions
from pytest_devmem.profiler.timing import DeviceTimes
from pytest_devmem.profiler.trace import Buffer, Step, Trace, Use


class TimedOp(NamedTuple):
    """Times are the host's, in nanoseconds from the session's start."""

    op: OpMetrics
    thread: int
    start: int
    end: int
    serial: int = 0


class MemoryEvent(NamedTuple):
    time: int
    device: str
    freed: bool
    address: int
    size: int
    live: int
    op: str
    array: ArrayType | None
    op_serial: int


@final
@dataclass(frozen=True)
class Recording:
    recorder: _native.Recorder
    start: int
    end: int
    regions: RegionLog
    times: DeviceTimes
    programs: Programs
    simulated: bool

    @cached_property
    def _rows(self) -> list[_native.VariantRow]:
        return self.recorder.variants()

    @cached_property
    def variants(self) -> list[OpMetrics]:
        modules = {program.op: number for number, program in enumerate(self.programs, 1)}
        return [self._variant(index, row, modules) for index, row in enumerate(self._rows)]

    def _variant(self, index: int, row: _native.VariantRow, modules: dict[str, int]) -> OpMetrics:
        totals, on_gpu = row.totals, row.device > 0
        name, category = op_name(row.name), CATEGORIES[totals.category]
        result = array_type(row.output)
        arguments = ", ".join(str(array_type(shape)) for shape in row.inputs)
        space = DEVICE_SPACE if on_gpu else HOST_SPACE
        own = self.times.total.get(index) if on_gpu else 1000 * row.time
        blocked = row.time if category == "transfer" else row.stall
        return OpMetrics(
            name,
            f"{name}({arguments})" + (f" -> {result}" if result else ""),
            category,
            str(location(row.site)),
            NAMES[row.device],
            totals.occurrences,
            own,
            own,
            self.times.shortest.get(index) if on_gpu else 1000 * row.min_time,
            1000 * row.time,
            None if on_gpu and self.simulated else 1000 * blocked,
            row.eager,
            totals.flops,
            (
                MemoryAccessed(READ, space, totals.read),
                MemoryAccessed(WRITE, space, totals.written),
            ),
            Layout(tuple(map(Dimension, reversed(result.shape))) if result else ()),
            modules.get(name, 0) if on_gpu else 0,
            totals.allocated,
            totals.peak.bytes,
            totals.workspace,
        )

    @cached_property
    def region_metrics(self) -> dict[int, OpMetrics]:
        members: defaultdict[int, list[OpMetrics]] = defaultdict(list)
        for row, variant in zip(self._rows, self.variants, strict=True):
            members[row.region].append(variant)
        found = {}
        # A child's number is higher than its parent's, so children come first.
        for number, totals in sorted(self.regions.totals.items(), reverse=True):
            parent, name = regions[number]
            children = members[number]
            own = max(0, 1000 * totals.time - sum(child.host_time_ps for child in children))
            found[number] = OpMetrics(
                name,
                name,
                "region",
                str(totals.location),
                max((child.device for child in children), default=CPU),
                totals.occurrences,
                own + sum(child.time_ps or 0 for child in children),
                own,
                1000 * totals.min_time,
                1000 * totals.time,
                flops=sum(child.flops for child in children),
                memory_accessed_breakdown=summed_accesses(children),
                bytes_allocated=sum(child.bytes_allocated for child in children),
                peak_bytes=totals.peak,
                workspace_bytes=sum(child.workspace_bytes for child in children),
                children=OpMetricsDb(children),
            )
            members[parent].append(found[number])
        return found

    def top_level(self) -> list[OpMetrics]:
        """What is inside no region of this session."""
        known = self.region_metrics
        ops = [
            op for row, op in zip(self._rows, self.variants, strict=True) if row.region not in known
        ]
        return ops + [op for number, op in known.items() if regions[number].parent not in known]

    def timeline(self) -> list[TimedOp]:
        ops = [
            TimedOp(
                self.variants[row.variant],
                row.thread,
                row.start - self.start,
                row.end - self.start,
                row.serial,
            )
            for row in self.recorder.ops()
            if row.start >= self.start  # An op that was already under way has no start.
        ]
        ops += [
            TimedOp(self.region_metrics[number], thread, start - self.start, end - self.start)
            for number, thread, start, end in self.regions.visits
            if start >= self.start
        ]
        return sorted(ops, key=lambda op: (op.start, -op.end))

    def memory(self) -> list[MemoryEvent]:
        rows = {row.tick: row for row in (*self.recorder.memory(), *self.recorder.peaks())}
        return [
            MemoryEvent(
                row.time - self.start,
                NAMES[row.device],
                row.freed,
                row.address,
                row.size,
                row.live,
                op_name(row.op),
                array_type(row.shape),
                row.op_serial,
            )
            for _, row in sorted(rows.items())
        ]

    def trace(self, device: str) -> Trace:
        @cache
        def frames(stack: int) -> tuple[Location, ...]:
            return tuple(map(location, _native.stack(stack)))

        def step(variant: int, stack: int) -> tuple[object, ...]:
            row = self._rows[variant]
            arrays = tuple(filter(None, map(array_type, row.inputs)))
            kind = op_name(row.name), CATEGORIES[row.totals.category], location(row.site)
            return *kind, frames(stack), arrays, array_type(row.output), row.composite

        def origin(site: int, op: int, shape: _native.Shape | None) -> tuple[object, ...]:
            return location(site), op_name(op), array_type(shape)

        parts = self.recorder.trace(NAMES.index(device), Step, Use, Buffer, step, origin)
        return Trace(device, *parts)
