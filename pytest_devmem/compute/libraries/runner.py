"""Checks the operands of a library call, and runs its work or leaves it out."""

import ctypes
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar, final

import numpy
from numpy.typing import DTypeLike

from pytest_devmem import _native
from pytest_devmem.card import doubts
from pytest_devmem.card.copies import zero
from pytest_devmem.card.memory import ByteRange
from pytest_devmem.card.simulated import SimulatedCard
from pytest_devmem.compute.libraries.operands import (
    Array,
    BadOperand,
    matrices,
    matrix,
    strided,
    update,
    vector,
)
from pytest_devmem.compute.views import span_of

T = TypeVar("T")

_LARGEST_NUMBER = 16  # bytes. The libraries accept one number in host memory, but no array.
_MS_ASYNC = 1
_libc = ctypes.CDLL(None)
_libc.msync.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class LeftOut(Exception):
    """Raised by work that finds, once it has begun, that it must be left out after all."""


@final
@dataclass(frozen=True)
class Batch:
    """The matrices of a batched call. Iterating gives a view of each."""

    each: Callable[[], Iterator[Array]]
    memory: list[Array]  # what they cover, or else the table of pointers, which is unknown
    known: bool = True

    def __iter__(self) -> Iterator[Array]:
        return self.each()


@final
class Runner:
    """Runs the libraries' arithmetic on the emulated card.

    Each method takes the views that the work `reads`, those that it `writes` in full, and those
    that it `updates`: reads and writes, or writes only in part. It raises BadOperand for a view
    that leaves its allocation, on which NumPy would crash the process.
    """

    def __init__(self, card: SimulatedCard) -> None:
        self._card, self._values, self._on_device = card, card.values, card.memory.on_device

    def run(
        self,
        work: Callable[[], object],
        *,
        reads: Iterable[Array] = (),
        writes: Iterable[Array] = (),
        updates: Iterable[Array] = (),
    ) -> None:
        """Does the work, or marks what it would have changed as unknown.

        It is left out if an operand is over the limit, if one that it reads is unknown, or if it
        raises LeftOut. Writing to host memory counts as a read by the host. While the current
        stream is being captured, all of this happens at each launch of the graph instead.
        """
        __tracebackhide__ = True
        read, written = self._spans(reads, writes, updates)
        stream = sys.modules["cupy"].cuda.get_current_stream().ptr
        self._card.queue(stream, lambda: self._do(work, read, written))

    def fetch(
        self,
        work: Callable[[], T],
        *,
        reads: Iterable[Array] = (),
        writes: Iterable[Array] = (),
        updates: Iterable[Array] = (),
    ) -> T | None:
        """As `run`, for work whose result goes to the host. None if it was left out."""
        __tracebackhide__ = True
        results: list[T] = []
        if self._do(lambda: results.append(work()), *self._spans(reads, writes, updates)):
            doubts.note_computed_read()
            return results[0]
        self._values.read_unknown()
        return None

    def _do(
        self, work: Callable[[], object], reads: list[ByteRange], writes: list[ByteRange]
    ) -> bool:
        """False if the work was left out."""
        __tracebackhide__ = True
        done = False
        try:
            done = self._values.allows(reads, writes) and _attempt(work)
        finally:
            for span in writes:
                if done:
                    self._values.learn(span)
                elif self._on_device(span.address):
                    self._values.forget(span)
        if done:
            self._values.note_written(writes)
            return True
        for span in writes:
            if not self._on_device(span.address):
                self._values.read_unknown()
                zero(span)
        return False

    def accumulate(
        self, target: Array, alpha: Array, work: Callable[[], Array], beta: Array, *reads: Array
    ) -> None:
        """Runs `target = alpha * work() + beta * target`, which a beta of 0 does not read."""
        self.run(
            lambda: update(target, alpha, work(), beta),
            reads=[alpha, beta, *reads, *([] if is_host_zero(beta) else [target])],
            writes=[target],
        )

    def scalar(self, address: int, dtype: DTypeLike) -> Array:
        """A factor such as alpha: a view if it is on the device, and a copy if on the host."""
        value = self.checked(strided(address, [], dtype, []))
        return value if self._on_device(address) else value.copy()

    def checked(self, operand: Array) -> Array:
        """The operand, once it is certain that touching it cannot crash."""
        self._span(operand)
        return operand

    def on_host(self, address: int, count: int, dtype: DTypeLike) -> Array:
        """A vector that the library expects in host memory, to be used at once."""
        items = vector(address, count, dtype)
        if count and not self._is_host_memory(span_of(items)):
            raise BadOperand(f"{address:#x} is not an address in host memory")
        return items

    def rest_of_block(self, address: int) -> Array:
        """The bytes from a device address to the end of its block."""
        return vector(address, self._block_end(address) - address, numpy.uint8)

    def integers(self, address: int, count: int) -> Array | None:
        """A table of 64-bit pointers or sizes that describes operands. None if it is unknown."""
        table = vector(address, count, numpy.int64)
        return table.copy() if not count or self._values.readable(self._span(table)) else None

    def batch(
        self, table: int, count: int, rows: int, columns: int, leading: int, dtype: DTypeLike
    ) -> Batch:
        """The matrices that a device table of `count` pointers leads to."""
        addresses = self.integers(table, count)
        if addresses is None:
            return Batch(lambda: iter(()), [vector(table, count, numpy.int64)], known=False)

        def one_by_one() -> Iterator[Array]:
            return (matrix(int(start), rows, columns, leading, dtype) for start in addresses)

        if not (count and rows and columns):
            return Batch(one_by_one, [])
        low, high = int(addresses.min()), int(addresses.max())
        end = span_of(matrix(high, rows, columns, leading, dtype)).end
        itemsize = numpy.dtype(dtype).itemsize
        if end > self._block_end(low) or ((addresses - low) % itemsize).any():
            return Batch(one_by_one, list(one_by_one()))

        def in_one_block() -> Iterator[Array]:
            # Indexing one view, with a matrix at every item, is far quicker than making views.
            starts = (high - low) // itemsize + 1
            every = matrices(low, starts, 1, rows, columns, leading, dtype)
            return map(every.__getitem__, (addresses - low) // itemsize)

        # The limit applies to the array as a whole, and not to each of its matrices.
        return Batch(in_one_block, [vector(low, end - low, numpy.uint8)])

    def changed(self, batch: Batch) -> list[Array]:
        """What to list as updated for a batch. Through unknown pointers, that is anything."""
        if not batch.known:
            self._values.forget_everything()
        return batch.memory

    def _block_end(self, address: int) -> int:
        return self._values.block(address).end

    def _spans(
        self, reads: Iterable[Array], writes: Iterable[Array], updates: Iterable[Array]
    ) -> tuple[list[ByteRange], list[ByteRange]]:
        # An array that owns its data is a copy of a host scalar, and not an operand in memory.
        read = [self._span(a) for a in reads if a.size and not a.flags.owndata]
        written = [self._span(a) for a in updates if a.size]
        read += written
        for operand in writes:
            if operand.size:
                written.append(self._span(operand))
                if operand.nbytes < written[-1].size:  # the gaps between its items stay
                    read.append(written[-1])
        return read, written

    def _span(self, operand: Array) -> ByteRange:
        span = span_of(operand)
        block = self._values.block(span.address)
        if block.size and span.end > block.end:
            raise BadOperand(f"an operand ends {span.end - block.end} B past its allocation")
        if not block.size and not (span.size <= _LARGEST_NUMBER and self._is_host_memory(span)):
            raise BadOperand(f"{span.address:#x} is not an address in device memory")
        return span

    def _is_host_memory(self, span: ByteRange) -> bool:
        if self._on_device(span.address):
            return False
        # With this flag, msync does nothing but fail on a page that is not mapped.
        start = span.address - span.address % mmap.PAGESIZE
        return not _libc.msync(start, span.end - start, _MS_ASYNC)


def _attempt(work: Callable[[], object]) -> bool:
    __tracebackhide__ = True
    try:
        # A card neither warns nor raises on an overflow, a NaN or a division by zero.
        with _native.Untracked(), numpy.errstate(all="ignore"):
            work()
    except LeftOut:
        return False
    return True


def is_host_zero(factor: Array) -> bool:
    """Whether a factor from `Runner.scalar` is known to be 0 without a look at device memory."""
    return bool(factor.flags.owndata and factor == 0)
