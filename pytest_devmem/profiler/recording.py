"""A stopped session's raw rows, and their reading as metrics and traces."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, final

from pytest_devmem import _native
from pytest_devmem.analysis.trace import Buffer, Step, Trace, Use
from pytest_devmem.core.devices import CPU, NAMES
from pytest_devmem.core.locations import ArrayType, Location, array_type, location, op_name
from pytest_devmem.core.windows import CATEGORIES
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

if TYPE_CHECKING:
    from pytest_devmem._native import _VariantRow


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
    def _rows(self) -> list["_VariantRow"]:
        return self.recorder.variants()

    @cached_property
    def variants(self) -> list[OpMetrics]:
        modules = {program.op: number for number, program in enumerate(self.programs, 1)}
        return [self._variant(index, row, modules) for index, row in enumerate(self._rows)]

    def _variant(self, index: int, row: "_VariantRow", modules: dict[str, int]) -> OpMetrics:
        number, site, _, device, eager, _, inputs, output, totals, time, shortest, stall = row
        category, occurrences, flops, read, written, allocated, workspace, peak = totals
        name, result = op_name(number), array_type(output)
        arguments = ", ".join(str(array_type(shape)) for shape in inputs)
        space = DEVICE_SPACE if device else HOST_SPACE
        own = self.times.total.get(index) if device else 1000 * time
        blocked = time if CATEGORIES[category] == "transfer" else stall
        return OpMetrics(
            name,
            f"{name}({arguments})" + (f" -> {result}" if result else ""),
            CATEGORIES[category],
            str(location(site)),
            NAMES[device],
            occurrences,
            own,
            own,
            self.times.shortest.get(index) if device else 1000 * shortest,
            1000 * time,
            None if device and self.simulated else 1000 * blocked,
            eager,
            flops,
            (MemoryAccessed(READ, space, read), MemoryAccessed(WRITE, space, written)),
            Layout(tuple(map(Dimension, reversed(result.shape))) if result else ()),
            modules.get(name, 0) if device else 0,
            allocated,
            peak[0],
            workspace,
        )

    @cached_property
    def region_metrics(self) -> dict[int, OpMetrics]:
        members: defaultdict[int, list[OpMetrics]] = defaultdict(list)
        for row, variant in zip(self._rows, self.variants, strict=True):
            members[row[2]].append(variant)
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
        ops = [op for row, op in zip(self._rows, self.variants, strict=True) if row[2] not in known]
        return ops + [op for number, op in known.items() if regions[number].parent not in known]

    def timeline(self) -> list[TimedOp]:
        ops = [
            TimedOp(self.variants[variant], thread, start - self.start, end - self.start, serial)
            for serial, variant, start, end, _, _, thread, _ in self.recorder.ops()
            if start >= self.start  # one that was under way has no start
        ]
        ops += [
            TimedOp(self.region_metrics[number], thread, start - self.start, end - self.start)
            for number, thread, start, end in self.regions.spans
            if start >= self.start
        ]
        return sorted(ops, key=lambda op: (op.start, -op.end))

    def memory(self) -> list[MemoryEvent]:
        rows = {row[0]: row for row in (*self.recorder.memory(), *self.recorder.peaks())}
        return [
            MemoryEvent(
                time - self.start,
                NAMES[device],
                freed,
                address,
                size,
                live,
                op_name(op),
                array_type(shape),
                serial,
            )
            for _, time, device, freed, _, serial, address, size, live, _, op, shape in sorted(
                rows.values()
            )
        ]

    def trace(self, device: str) -> Trace:
        number = NAMES.index(device)
        events = [row for row in self.recorder.memory() if row[2] == number]
        ops = sorted((row for row in self.recorder.ops() if row[4]), key=lambda row: row[4])
        use_rows = self.recorder.uses()
        ticks = [row[0] for row in events[:1] + events[-1:]]
        ticks += [row[2] for row in use_rows[:1] + use_rows[-1:]]
        ticks += [ops[0][4], max(row[5] for row in ops)] if ops else []
        base = min(ticks, default=0)
        length = max(ticks, default=0) - base + 1

        @cache
        def frames(stack: int) -> tuple[Location, ...]:
            return tuple(map(location, _native.stack(stack)))

        heads = [
            (op.name, op.category, location(row[1]))
            for row, op in zip(self._rows, self.variants, strict=True)
        ]
        tails = [
            (tuple(filter(None, map(array_type, row[6]))), array_type(row[7]), row[5])
            for row in self._rows
        ]
        new: Any = tuple.__new__  # half the cost of a NamedTuple's own constructor
        steps = [
            new(Step, (*heads[k], first - base, last - base, frames(stack), *tails[k], thread))
            for _, k, _, _, first, last, thread, stack in ops
        ]
        index = {row[0]: position for position, row in enumerate(ops)}
        uses: defaultdict[int, list[Use]] = defaultdict(list)
        for block, serial, tick, stream, flags in use_rows:
            uses[block].append(new(Use, (tick - base, index.get(serial, -1), flags, stream)))
        ends = {row[4]: row[0] - base for row in events if row[3]}
        buffers = [
            Buffer(
                size,
                tick - base,
                ends.get(block, length),
                index.get(serial, -1),
                tuple(uses.get(block, ())),
                location(site),
                op_name(op),
                array_type(shape),
            )
            for tick, _, _, freed, block, serial, _, size, _, site, op, shape in events
            if not freed
        ]
        return Trace(device, tuple(buffers), tuple(steps), length)
