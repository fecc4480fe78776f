"""One launch of a kernel: which memory it may touch, and whether it is computed."""

import math
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, final

import numpy

from pytest_devmem import _native
from pytest_devmem.card.cupy.kernels import Request
from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.card.memory import ByteRange
from pytest_devmem.card.values import Values
from pytest_devmem.compute import scans
from pytest_devmem.compute.memory import MappedMemory
from pytest_devmem.compute.modules import CardModule
from pytest_devmem.compute.ptx.interface import KernelInfo
from pytest_devmem.compute.views import view

_WORD = 8
_FEW_WORDS = 512  # These are quicker to look up one by one than to sort the allocations for.


class Launch(NamedTuple):
    """All that a launch needs, so that a graph can repeat it."""

    module: CardModule
    kernel: KernelInfo
    request: Request
    arguments: Sequence[bytes]


class _Footprint(NamedTuple):
    reads: list[ByteRange]
    writes: list[ByteRange]


@final
class Launcher:
    """Computes a launch, or marks each block that it may write as unknown."""

    def __init__(self, values: Values, memory: MappedMemory) -> None:
        self._values, self._memory = values, memory

    def run(self, launch: Launch) -> bool:
        """False if it is left out. Raises KernelError if the kernel faults or never ends."""
        __tracebackhide__ = True
        # Whole allocations are quicker to find than blocks, and mostly they settle it.
        footprint = self._footprint(launch, self._allocation)
        indirect = launch.kernel.loads_anywhere or launch.kernel.stores_anywhere
        may_reach_more = indirect and (
            self._memory.largest_allocation() > self._values.limits.array
            or self._memory.shared.placed()
        )
        settled = self._values.all_known and not may_reach_more
        if not (settled and self._allows(launch, footprint)):
            footprint = self._blocks(launch)
            if not self._allows(launch, footprint):
                self._forget(launch, footprint)
                return False
        grid, block, shared_bytes, _, cooperative = launch.request
        if cooperative and math.prod(grid) > 1:
            raise not_simulated("a cooperative launch of several blocks")
        try:
            name, source, arguments = launch.kernel.name, launch.module.source, launch.arguments
            if not (source and scans.compute(name, source.text, grid[0], block[0], arguments)):
                kernel = launch.module.kernel(name, aliased=self._is_aliased(launch))
                kernel.launch(grid, block, shared_bytes, launch.arguments)
        except BaseException:
            self.spoil(launch)
            raise
        self._values.note_written(footprint.writes)
        return True

    def spoil(self, launch: Launch) -> None:
        """The kernel did not run to its end, so all that it may have written is unknown."""
        for span in self._blocks(launch).writes:
            self._values.forget(span)

    def plain(self, launch: Launch, function: int) -> _native.PlainLaunch | None:
        """The quick way to launch this kernel again, if its arguments show all that it touches."""
        module, kernel, memory = launch.module, launch.kernel, self._memory
        is_indirect = kernel.loads_anywhere or kernel.stores_anywhere
        is_large = module.variables.size > self._values.limits.array
        if is_indirect or is_large or module.source is None or kernel.name in scans.KERNELS:
            return None
        return _native.PlainLaunch(
            memory.shared,
            function,
            *module.kernel(kernel.name, aliased=False).addresses,
            [*{*kernel.loads_through, *kernel.stores_through}],
            kernel.max_threads,
            (memory.arena.start, memory.for_torch.start),
            self._values.limits.array,
            _may_alias(kernel),
        )

    def _is_aliased(self, launch: Launch) -> bool:
        """Whether the kernel writes through one argument to a block that another one points to."""
        kernel = launch.kernel
        if _may_alias(kernel):
            return False
        blocks = {
            (index, offset): self._values.block(_word(launch.arguments[index], offset))
            for index, offset in {*kernel.loads_through, *kernel.stores_through}
        }
        written = [blocks[place] for place in kernel.stores_through]
        return any(block.size and [*blocks.values()].count(block) > 1 for block in written)

    def _allows(self, launch: Launch, footprint: _Footprint) -> bool:
        limit = self._values.limits.array
        return self._values.allows(*footprint) and all(
            _items_of_array(argument) <= limit for argument in launch.arguments
        )

    def _forget(self, launch: Launch, footprint: _Footprint) -> None:
        if launch.kernel.stores_anywhere and not all(map(self._values.readable, footprint.reads)):
            self._values.forget_everything()  # its pointers may lie in what is unknown
        self._values.leave_out(footprint.writes)

    def _footprint(self, launch: Launch, span_at: Callable[[int], ByteRange]) -> _Footprint:
        """The spans that the kernel's arguments point into, and its module's variables."""
        kernel, arguments = launch.kernel, launch.arguments

        def spans(places: Iterable[tuple[int, int]], anywhere: bool) -> list[ByteRange]:
            if anywhere:
                addresses = {word for argument in arguments for word in _words(argument)}
            else:
                addresses = {_word(arguments[index], offset) for index, offset in places}
            return [span for span in map(span_at, addresses) if span.size]

        reads = spans(kernel.loads_through, kernel.loads_anywhere or kernel.stores_anywhere)
        writes = spans(kernel.stores_through, kernel.stores_anywhere)
        if (variables := launch.module.variables).size:
            reads.append(variables)
            if launch.module.info.writes_variables:
                writes.append(variables)
        return _Footprint(reads, writes)

    def _allocation(self, address: int) -> ByteRange:
        entry = self._memory.find(address)
        return ByteRange(entry.start, entry.size) if entry else ByteRange(address, 0)

    def _blocks(self, launch: Launch) -> _Footprint:
        """The footprint by blocks, with those that the kernel can reach through stored pointers."""
        reads, writes = self._footprint(launch, self._values.block)
        if launch.kernel.loads_anywhere or launch.kernel.stores_anywhere:
            # A new output still holds its memory's last contents, which may be old addresses.
            tables = set(reads) - self._only_written(launch)
            waiting = list(tables)
            while waiting:
                found = set(self._pointed_to_from(waiting.pop())) - tables
                tables |= found
                waiting += found
            reads = list(tables.union(reads))
        return _Footprint(reads, reads if launch.kernel.stores_anywhere else writes)

    def _only_written(self, launch: Launch) -> set[ByteRange]:
        """The blocks that the kernel is seen to write through its arguments, and never to read."""

        def blocks(places: Iterable[tuple[int, int]]) -> set[ByteRange]:
            return {self._values.block(_word(launch.arguments[i], at)) for i, at in places}

        return blocks(launch.kernel.stores_through) - blocks(launch.kernel.loads_through)

    def _pointed_to_from(self, table: ByteRange) -> list[ByteRange]:
        """The blocks that any word in a block, but for its padding, could be the address of."""
        if not self._values.readable(table):
            return []
        with _native.Untracked():
            array = _native.gpu_array_at(table.address)
            size = min(table.size, math.prod(array.dims) * array.itemsize if array else table.size)
            words = view(table.address, [size // _WORD], numpy.uint64)
            if words.size > _FEW_WORDS:
                spans = sorted((e.start, e.start + e.size) for e in self._memory.allocations())
                edges = numpy.array(spans, numpy.uint64).ravel()
                words = words[numpy.searchsorted(edges, words, side="right") % 2 == 1]
            addresses = numpy.unique(words).tolist()
        blocks: list[ByteRange] = []
        for address in addresses:
            if not blocks or address >= blocks[-1].end:
                blocks.append(self._values.block(address))
        return [block for block in blocks if block.size]


def _may_alias(kernel: KernelInfo) -> bool:
    """CuPy's own kernels are right in any order of threads, and often work in place."""
    return kernel.name.startswith(("cupy_", "cupyx_"))


def _word(argument: bytes, offset: int) -> int:
    return int.from_bytes(argument[offset : offset + _WORD], "little")


def _words(argument: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f"{len(argument) // _WORD}Q", argument)


def _items_of_array(argument: bytes) -> int:
    """The items of CuPy's CArray, which broadcasting can make far more than its block holds.

    It is laid out as a pointer, that number, the shape and the strides. Anything else gives 0.
    """
    dimensions, rest = divmod(len(argument) - 2 * _WORD, 2 * _WORD)
    if dimensions < 1 or rest:
        return 0
    words = _words(argument)
    return words[1] if words[1] == math.prod(words[2 : 2 + dimensions]) else 0
