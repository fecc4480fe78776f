"""How small a pool could be, given every buffer's life in advance."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import add, itemgetter
from typing import NamedTuple

from pytest_devmem import _native
from pytest_devmem.model.sizes import format_size

Interval = tuple[int, int, int]  # start, end (exclusive) and size


class Floor(NamedTuple):
    """`live` near `reserved` means too much data. `packed` far below it means fragmentation."""

    live: int
    packed: int
    reserved: int | None  # None where there is no pool to ask

    def __str__(self) -> str:
        reserved = "unknown" if self.reserved is None else format_size(self.reserved)
        return (
            f"live peak {format_size(self.live)}, packed {format_size(self.packed)}, "
            f"pool reserved {reserved}"
        )


def floor(intervals: Sequence[Interval], reserved: int | None = None) -> Floor:
    """The packing puts the largest first, each into the tightest gap that is free all along."""
    deltas = [0] * (max(map(itemgetter(1), intervals), default=0) + 1)
    for start, end, size in intervals:
        deltas[start] += size
        deltas[end] -= size
    ends = map(add, _native.pack(list(intervals)), map(itemgetter(2), intervals))
    return Floor(max(accumulate(deltas)), max(ends, default=0), reserved)


def intervals_of(history: Iterable[tuple[int, int]]) -> list[Interval]:
    """From (block, size) events: a block's first is its allocation, and its second its free."""
    opened: dict[int, tuple[int, int]] = {}
    intervals = []
    tick = 0
    for tick, (block, size) in enumerate(history):
        if block in opened:
            intervals.append((opened.pop(block)[0], tick, size))
        else:
            opened[block] = tick, size
    return intervals + [(start, tick + 1, size) for start, size in opened.values()]
