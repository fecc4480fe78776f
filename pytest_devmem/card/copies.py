"""Copies and memsets. They move real bytes where those are known, and else note what is not."""

import ctypes
import mmap
from collections.abc import Callable
from typing import NamedTuple, final

from pytest_devmem.card import doubts
from pytest_devmem.card.memory import ByteRange
from pytest_devmem.card.reads import Reader, explaining_a_failure
from pytest_devmem.card.values import LARGEST_UPLOAD, Values
from pytest_devmem.measure import own_calls, scope

_INVALID_VALUE = 1


class Rows(NamedTuple):
    """One side of a copy in two dimensions. Its rows start `pitch` bytes apart."""

    address: int
    pitch: int

    def at(self, row: int) -> int:
        """The address of a row."""
        return self.address + row * self.pitch


@final
class Copies:
    """Each method queues its work on a stream, and gives CUDA's status.

    The addresses decide the direction, since a library often passes "default" as the kind.
    """

    def __init__(self, values: Values, queue: Callable[[int, Callable[[], object]], int]) -> None:
        self._values, self._memory, self._queue = values, values.memory, queue

    def copy(self, target: int, source: int, size: int, stream: int, reader: Reader) -> int:
        """A copy of adjacent bytes. `reader` hears of any device values that reach the host."""
        __tracebackhide__ = True
        written, read = ByteRange(target, size), ByteRange(source, size)
        return self._submit(stream, lambda: self._copy(written, read, reader), written, read)

    def copy_unknown(self, target: int, source: int, size: int, stream: int, reader: Reader) -> int:
        """A copy to the host of bytes that work which is still under way has yet to write."""
        __tracebackhide__ = True
        written, read = ByteRange(target, size), ByteRange(source, size)
        return self._submit(stream, lambda: _deliver(written, reader.answer(read)), written, read)

    def copy_rows(self, rows: int, width: int, target: Rows, source: Rows, stream: int) -> int:
        """A copy in two dimensions."""
        __tracebackhide__ = True
        written, read = (
            ByteRange(side.address, side.pitch * (rows - 1) + width if rows and width else 0)
            for side in (target, source)
        )

        def work() -> None:
            __tracebackhide__ = True
            if self._can_copy(written, read):
                for row in range(rows):
                    self._move(ByteRange(target.at(row), width), source.at(row))
            elif self._memory.on_device(written.address):
                self._values.forget(written)
            else:
                self._values.read_unknown(read.address)
                for row in range(rows):
                    zero(ByteRange(target.at(row), width))

        return self._submit(stream, work, written, read)

    def fill(self, target: int, byte: int, size: int, stream: int) -> int:
        """A memset."""
        __tracebackhide__ = True
        written = ByteRange(target, size)

        def work() -> None:
            if self._values.allows((), [written]) or not self._memory.on_device(target):
                ctypes.memset(target, byte, size)
                self._values.learn(written)
            else:
                self._values.forget(written)

        return self._submit(stream, work, written)

    def _submit(self, stream: int, work: Callable[[], None], *spans: ByteRange) -> int:
        __tracebackhide__ = True
        if not spans[0].size:
            return self._queue(stream, lambda: None)
        for address, size in spans:
            if self._memory.on_device(address) or not address:
                entry = self._memory.find(address)
                if entry is None or address + size > entry.start + entry.size:
                    return _INVALID_VALUE
        return self._queue(stream, work)

    def _copy(self, written: ByteRange, read: ByteRange, reader: Reader) -> None:
        __tracebackhide__ = True
        values, on_device = self._values, self._memory.on_device
        if own_calls.active():
            if values.usable(written) and values.usable(read):
                ctypes.memmove(written.address, *read)
        elif self._can_copy(written, read):
            if self._move(written, read.address):
                reader.received(written)
        elif on_device(written.address):
            # Placeholders travel as values do, so that a loop's count of its rounds stays whole.
            placeholders = values.holds_placeholders(read) and values.usable(written)
            if placeholders:
                ctypes.memmove(written.address, *read)
            values.forget(written, values.why_unknown(read), placeholders=placeholders)
            if not (on_device(read.address) or values.host_may_be_made_up()):
                values.keep_upload(written, read.address)
        else:
            _deliver(written, values.upload_at(read) or reader.answer(read))

    def _can_copy(self, written: ByteRange, read: ByteRange) -> bool:
        from_device = self._memory.on_device(read.address)
        if not self._memory.on_device(written.address):
            return not from_device or self._values.readable(read)
        if not self._memory.arena:
            return False
        # A training loop that logs an unknown loss must still know the masks of its next batch.
        is_a_batch = scope.current().trusted and self._memory.is_torchs(written.address)
        if not (from_device or is_a_batch) and self._values.host_may_be_made_up():
            return False
        if not from_device and not scope.current().computes:  # It knows what a dry run would.
            return read.size <= LARGEST_UPLOAD and self._values.usable(written)
        return self._values.allows([read] if from_device else [], [written])

    def _move(self, written: ByteRange, source: int) -> bool:
        """Copies real bytes. True if that shows computed values to the host."""
        ctypes.memmove(written.address, source, written.size)
        if self._memory.on_device(written.address):
            self._values.learn(written)
        if written.address in self._memory.arena or not self._memory.on_device(source):
            return False
        current = scope.current()
        if current.computes and not (current.computed.read or explaining_a_failure()):
            doubts.note_computed_read()
        return current.computes


def _deliver(written: ByteRange, data: bytes) -> None:
    if len(data) < written.size:
        zero(written)
    ctypes.memmove(written.address, data, len(data))


def zero(span: ByteRange) -> None:
    """Clears host memory. Writing zeros to a 64 GiB download would take all that there is."""
    page = 1 << 16
    start, end = -(-span.address // page) * page, span.end // page * page
    if span.size > 1 << 20 and _is_private(start, end):
        pages = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
        if not ctypes.CDLL(None).madvise(*pages, mmap.MADV_DONTNEED):
            ctypes.memset(span.address, 0, start - span.address)
            ctypes.memset(end, 0, span.end - end)
            return
    ctypes.memset(span.address, 0, span.size)


def _is_private(start: int, end: int) -> bool:
    """Only anonymous private pages read as zeros once they are dropped."""
    with open("/proc/self/maps", encoding="utf-8", errors="replace") as maps:
        for line in maps:
            span, permissions, _, _, inode = line.split()[:5]
            low, high = (int(part, 16) for part in span.split("-"))
            if low < end and start < high and (permissions[3] != "p" or inode != "0"):
                return False
    return True
