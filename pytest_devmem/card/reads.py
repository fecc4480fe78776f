"""What a read of device memory yields, whichever library makes it."""

import ctypes
import mmap

from pytest_devmem.card import doubts
from pytest_devmem.card.contents import Contents
from pytest_devmem.card.frames import explaining_a_failure
from pytest_devmem.card.memory import Memory


class Reads:
    """The card's memory, and what is known of its contents. CuPy and PyTorch share one."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.contents = Contents()

    def lend(self, address: int) -> None:
        """A tensor now shares this block. PyTorch's kernels do not say what they write."""
        self.contents.lend(address)

    def unknown(self, source: int = 0, *, patience: int | None = None) -> None:
        """The host is about to see a value that no kernel has computed."""
        __tracebackhide__ = True
        if not explaining_a_failure():
            doubts.read_unknown(self._cause_of_doubt(source), patience=patience)

    def _cause_of_doubt(self, source: int) -> str | None:
        """Why the values are unknown, if that needs more than a dry run's usual words."""
        return None


def zero(address: int, size: int) -> None:
    """Writing zeros to a 64 GiB download would take all the machine's memory."""
    page = 1 << 16
    start, end = -(-address // page) * page, (address + size) // page * page
    if size > 1 << 20 and _is_private(start, end):
        pages = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
        if not ctypes.CDLL(None).madvise(*pages, mmap.MADV_DONTNEED):
            ctypes.memset(address, 0, start - address)
            ctypes.memset(end, 0, address + size - end)
            return
    ctypes.memset(address, 0, size)


def _is_private(start: int, end: int) -> bool:
    """Only anonymous private pages read as zeros once they are dropped."""
    with open("/proc/self/maps", encoding="utf-8", errors="replace") as maps:
        for line in maps:
            span, permissions, _, _, inode = line.split()[:5]
            low, high = (int(part, 16) for part in span.split("-"))
            if low < end and start < high and (permissions[3] != "p" or inode != "0"):
                return False
    return True
