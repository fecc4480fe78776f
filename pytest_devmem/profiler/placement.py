"""Which buffers to park in host memory, and when, to fit a smaller device."""

import heapq
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

from pytest_devmem.model.sizes import format_size
from pytest_devmem.model.text import counted, printable
from pytest_devmem.profiler.trace import (
    EXPORTED,
    GRAPH,
    POINTERS,
    RESULT,
    TRANSFER,
    Buffer,
    Step,
    Trace,
)

_LISTED, _SMALL_HEAP = 12, 256
_REASONS = {
    POINTERS: "it is a pointer table, or one points at it",
    TRANSFER: "it is in a host transfer",
    GRAPH: "a graph depends on it",
    EXPORTED: "its address was exported",
}
_PINNING = sum(_REASONS)
# The ticks between which a buffer is idle, the buffer, and the steps that use it before and after.
_Span = tuple[int, int, Buffer, int, int | None]


class Move(NamedTuple):
    """`buffer` is off the device for the ticks from `evict` up to `prefetch`."""

    buffer: Buffer
    evict: int
    prefetch: int
    evict_after: Step
    prefetch_before: Step | None  # None: the window does not use it again

    @property
    def bytes_moved(self) -> int:
        return self.buffer.size * (2 if self.prefetch_before else 1)


class Pinned(NamedTuple):
    buffer: Buffer
    reason: str


class Plan(NamedTuple):
    capacity: int
    peak_before: int
    peak: int
    moves: tuple[Move, ...]
    pinned: tuple[Pinned, ...]  # of the buffers that are live while the device is too full

    @property
    def fits(self) -> bool:
        return self.peak <= self.capacity

    @property
    def bytes_moved(self) -> int:
        return sum(move.bytes_moved for move in self.moves)

    def __str__(self) -> str:
        lines = [
            f"{'fits' if self.fits else 'cannot fit'} in {format_size(self.capacity)}: the peak "
            f"goes from {format_size(self.peak_before)} to {format_size(self.peak)}, with "
            f"{format_size(self.bytes_moved)} moved in {counted(len(self.moves), 'eviction')}"
        ]
        for move in self.moves[:_LISTED]:
            after, before = move.evict_after, move.prefetch_before
            back = f"prefetch before {before.name} at {before.location}" if before else "leave it"
            lines.append(
                f"  {_name(move.buffer)}: evict after {after.name} at {after.location}, {back}"
            )
        lines += [f"  {_name(p.buffer)} stays: {p.reason}" for p in self.pinned[:_LISTED]]
        if more := len(self.moves[_LISTED:]) + len(self.pinned[_LISTED:]):
            lines.append(f"  and {more:,} more")
        return "\n".join(map(printable, lines))


def _name(buffer: Buffer) -> str:
    return f"{buffer.array or 'buffer'} ({format_size(buffer.size)}) from {buffer.location}"


def why_pinned(buffer: Buffer) -> str | None:
    """A use of any view counts for the whole buffer, so shared storage moves as one."""
    array = buffer.array
    if array is None:
        return "it is a library's workspace, whose uses are not seen"
    if array.shape.count(1) == len(array.shape):
        return "it is a scalar"
    # This runs for every buffer, so one pass finds out whether a closer look is needed.
    flags, on_a_stream, is_aliased = 0, False, False
    for _, step, use_flags, stream in buffer.uses:
        flags |= use_flags
        if stream is not None:
            on_a_stream = True
        if use_flags & RESULT and step != buffer.step:
            is_aliased = True
    if flags & _PINNING:
        return next(reason for flag, reason in _REASONS.items() if flags & flag)
    if on_a_stream and buffer.crosses_streams:
        return "another stream depends on it"
    return "it is an output that aliases an operand" if is_aliased else None


def _idle_spans(trace: Trace, buffers: list[Buffer], over: list[int]) -> list[_Span]:
    """The stretches between a buffer's uses in which the device is too full at some point."""
    firsts = [step.first for step in trace.steps]
    lasts = [step.last for step in trace.steps]
    spans: list[_Span] = []
    for buffer in buffers:
        _, start, end, before, uses, _, _, _ = buffer
        idle_from = (lasts[before] if lasts[before] > start else start) + 1
        for tick, index, _, _ in uses:
            if index >= 0:
                first = firsts[index]
                if first > idle_from and over[first] > over[idle_from]:
                    spans.append((idle_from, first, buffer, before, index))
                before = index
                tick = lasts[index] if lasts[index] > tick else tick
            idle_from = tick + 1 if tick >= idle_from else idle_from
        if idle_from < end and over[end] > over[idle_from]:
            spans.append((idle_from, end, buffer, before, None))
    return sorted(spans, key=itemgetter(0))


def plan(trace: Trace, capacity: int) -> Plan:
    """Sweeps through time. Whenever the device is too full, evicts what is needed last."""
    levels, steps = trace.levels, trace.steps
    over = [0, *accumulate([level > capacity for level in levels])]  # ticks so far that were over
    movable, pinned = [], []
    for buffer in trace.buffers:
        if over[buffer.end] == over[buffer.start]:
            continue
        if reason := why_pinned(buffer):
            pinned.append(Pinned(buffer, reason))
        elif buffer.step >= 0:
            movable.append(buffer)
    spans = _idle_spans(trace, movable, over)

    moves: list[Move] = []
    idle: list[tuple[int, int, int]] = []
    returning = [0] * len(levels)
    away = begun = prune_at = 0
    for tick, level in enumerate(levels):
        away -= returning[tick]
        if level - away <= capacity:
            continue
        while begun < len(spans) and (span := spans[begun])[0] <= tick:
            if span[1] > tick:
                heapq.heappush(idle, (-span[1], -span[2].size, begun))
            begun += 1
        if len(idle) > prune_at:  # Spans that are over sink to the bottom, and are never popped.
            idle = sorted(entry for entry in idle if -entry[0] > tick)
            prune_at = 2 * len(idle) + _SMALL_HEAP
        while level - away > capacity and idle and -idle[0][0] > tick:
            evict, prefetch, buffer, before, after = spans[heapq.heappop(idle)[2]]
            user = None if after is None else steps[after]
            moves.append(Move(buffer, evict, prefetch, steps[before], user))
            away += buffer.size
            returning[prefetch] += buffer.size

    changes = [c for m in moves for c in ((m.evict, -m.buffer.size), (m.prefetch, m.buffer.size))]
    return Plan(
        capacity,
        trace.peak,
        trace.peak_with(changes),
        tuple(sorted(moves, key=lambda move: move.evict)),
        tuple(sorted(pinned, key=lambda entry: -entry.buffer.size)),
    )
