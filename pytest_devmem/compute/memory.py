"""Device memory that holds values: one large mapping, whose pages cost nothing until written."""

import bisect
import collections
import ctypes
import mmap
from typing import final

from pytest_devmem import _native
from pytest_devmem.card.memory import NO_RESERVE, Allocation, Memory

_ARENA_BYTES = 32 << 40
_PAGE = mmap.PAGESIZE
# An allocation of this size gets as much inaccessible space after it, and is inaccessible once
# freed. Smaller ones lie side by side, since Linux limits the number of a process's mappings.
_LARGE = 2 << 20
_NO_ACCESS = 0

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.mprotect.argtypes = _libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def _reserve() -> tuple[int, int]:
    """The start and the size of an inaccessible mapping, as large as the process may have."""
    size, flags = _ARENA_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | NO_RESERVE
    while size and (start := _libc.mmap(None, size, _NO_ACCESS, flags, -1, 0)) == -1:
        size //= 4
    return start, size


def _accessible_bytes(size: int) -> int:
    """An allocation's pages, and one on each side: on a card too, a near miss does not fault."""
    return -(-size // _PAGE) * _PAGE + 2 * _PAGE


def _slot_bytes(size: int) -> int:
    return _accessible_bytes(size) + (_LARGE if size >= _LARGE else 0)


@final
class MappedMemory(Memory):
    """What does not fit in the mapping gets a bare address, as in a dry run."""

    def __init__(self, shared: _native.SharedCard) -> None:
        super().__init__(shared)
        start, size = _reserve()
        self.arena = range(start, start + size)
        # The margins make a wild index fault, where it would otherwise reach the host's data.
        self._usable = range(start + size // 4, start + size // 2)
        self.for_torch = range(self._usable.stop, start + size - size // 4)
        # A tensor is mostly written whole, and large pages make that quicker.
        _libc.madvise(self.for_torch.start, len(self.for_torch), mmap.MADV_HUGEPAGE)
        shared.back_with(self.for_torch.start, self.for_torch.stop)
        self._sizes: collections.Counter[int] = collections.Counter()

    def _place(self, size: int) -> int | None:
        slot = self._free_slot(_slot_bytes(size))
        read_write = mmap.PROT_READ | mmap.PROT_WRITE
        if slot is None or _libc.mprotect(slot, _accessible_bytes(size), read_write):
            return super()._place(size)
        return slot + _PAGE

    def _add(self, entry: Allocation) -> int:
        self._sizes[entry.size] += 1
        return super()._add(entry)

    def largest_allocation(self) -> int:
        """The size of the largest live allocation."""
        with self._lock:
            return max(list(self._sizes), default=0)

    def _free_slot(self, size: int) -> int | None:
        """The highest gap that is large enough, which is nearly always the one at the top."""
        first = bisect.bisect_left(self._starts, self._usable.start)
        last = bisect.bisect_left(self._starts, self._usable.stop)
        ceiling = self._usable.stop
        for index in reversed(range(first, last)):
            below = self._ranges[self._starts[index]]
            floor = below.start - _PAGE + _slot_bytes(below.size)
            if ceiling - floor >= size:
                return floor
            ceiling = below.start - _PAGE
        return self._usable.start if ceiling - self._usable.start >= size else None

    def free(self, address: int) -> bool:
        with self._lock:
            entry = self._ranges.get(address)
            if entry and address in self.arena:
                slot, size = address - _PAGE, _accessible_bytes(entry.size)
                _libc.madvise(slot, size, mmap.MADV_DONTNEED)
                if entry.size >= _LARGE:
                    _libc.mprotect(slot, size, _NO_ACCESS)
            if entry:
                self._sizes[entry.size] -= 1
                if not self._sizes[entry.size]:
                    del self._sizes[entry.size]
            return super().free(address)
