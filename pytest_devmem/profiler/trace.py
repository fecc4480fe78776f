"""Buffer intervals: each block's allocation, uses and free, in the order of the ops.

Time is in ticks. Every allocation, free, op start and use has a tick of its own.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, final

from pytest_devmem.model.devices import CPU
from pytest_devmem.model.locations import ArrayType, Location

READ, WRITE, RESULT, VIEW, EXPORTED, TRANSFER, GRAPH, POINTERS = (1 << n for n in range(8))

Change = tuple[int, int]  # a tick, and the bytes that are added from it on


class Step(NamedTuple):
    """One occurrence of an op."""

    name: str
    category: str
    location: Location
    first: int
    last: int
    stack: tuple[Location, ...] = ()  # the user's frames, innermost first
    inputs: tuple[ArrayType, ...] = ()
    output: ArrayType | None = None
    composite: bool = False
    thread: int = 0


class Use(NamedTuple):
    tick: int
    step: int  # an index into Trace.steps, or -1
    flags: int
    stream: int | None = None


class Buffer(NamedTuple):
    """One block. Arrays that share storage are one buffer."""

    size: int
    start: int
    end: int  # Trace.length if it was never freed
    step: int  # that allocated it, or -1
    uses: tuple[Use, ...]
    location: Location
    op: str = ""
    array: ArrayType | None = None

    @property
    def flags(self) -> int:
        flags = 0
        for use in self.uses:
            flags |= use.flags
        return flags

    @property
    def crosses_streams(self) -> bool:
        home = None
        for _, _, _, stream in self.uses:
            if stream is not None and stream != (home := stream if home is None else home):
                return True
        return False


class Moment(NamedTuple):
    """What is live at one tick."""

    tick: int
    step: int  # that made the latest of the live buffers, or -1
    live: list[Buffer]  # largest first


@final
@dataclass(frozen=True)
class Trace:
    """One device's buffers, by start, and all steps, by their first tick."""

    device: str
    buffers: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    length: int

    @property
    def on_host(self) -> bool:
        return self.device == CPU

    @cached_property
    def _deltas(self) -> list[int]:
        deltas = [0] * (self.length + 1)
        for buffer in self.buffers:
            deltas[buffer.start] += buffer.size
            deltas[buffer.end] -= buffer.size
        return deltas

    @cached_property
    def levels(self) -> list[int]:
        """The live bytes after each tick."""
        return list(accumulate(self._deltas))

    @cached_property
    def peak(self) -> int:
        return max(self.levels)

    def levels_with(self, changes: Iterable[Change]) -> list[int]:
        deltas = self._deltas.copy()
        for tick, delta in changes:
            deltas[tick] += delta
        return list(accumulate(deltas))

    def peak_with(self, changes: Iterable[Change]) -> int:
        return max(self.levels_with(changes))

    def moment(self, tick: int) -> Moment:
        live = [buffer for buffer in self.buffers if buffer.start <= tick < buffer.end]
        step = live[-1].step if live else -1
        return Moment(tick, step, sorted(live, key=lambda buffer: -buffer.size))

    @cached_property
    def first_peak(self) -> Moment:
        return self.moment(self.levels.index(self.peak))

    @property
    def at_peak(self) -> list[Buffer]:
        """The buffers live at the first peak, largest first."""
        return self.first_peak.live
