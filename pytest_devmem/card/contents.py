"""The few device bytes that a dry run does know: small uploads that nothing has written to."""

import bisect
import ctypes
import threading
from typing import NamedTuple, final

from pytest_devmem import _native
from pytest_devmem.card.memory import TORCH_ADDRESSES

LARGEST_UPLOAD = 64 << 10
_MOST = 4096


class _Upload(NamedTuple):
    block: int  # the ledger's serial: the address alone may since have been reused
    size: int  # of the block
    offset: int
    data: bytes


@final
class Contents:
    def __init__(self) -> None:
        self._uploads: dict[int, _Upload] = {}  # by the block's address, oldest first
        self._starts: list[int] = []
        self._lent: set[int] = set()  # the serials of blocks that PyTorch's kernels can write
        self._lock = threading.RLock()

    def __bool__(self) -> bool:
        return bool(self._uploads)

    def upload(self, address: int, source: int, size: int) -> None:
        block = _native.gpu_block_at(address) if size <= LARGEST_UPLOAD else None
        with self._lock:
            self.forget(address, size)
            if block is None or block.serial in self._lent or address in TORCH_ADDRESSES:
                return
            serial, start, length = block.serial, block.address, block.size
            self.forget(start, length)
            if len(self._uploads) >= _MOST:
                self.forget(next(iter(self._uploads)))
            data = ctypes.string_at(source, size)
            self._uploads[start] = _Upload(serial, length, address - start, data)
            bisect.insort(self._starts, start)

    def read(self, address: int, size: int) -> bytes | None:
        block = _native.gpu_block_at(address) if self._uploads else None
        upload = self._uploads.get(block.address) if block else None
        if not block or not upload or upload.block != block.serial:
            return None
        offset = address - block.address - upload.offset
        inside = 0 <= offset <= len(upload.data) - size
        return upload.data[offset : offset + size] if inside else None

    def forget(self, address: int, size: int = 1) -> None:
        """Something wrote to this range, and so perhaps anywhere in the blocks that it meets."""
        with self._lock:
            index = bisect.bisect_left(self._starts, address + size)
            while index:
                index -= 1
                start = self._starts[index]
                if start + self._uploads[start].size <= address:
                    break
                del self._starts[index], self._uploads[start]

    def lend(self, address: int) -> None:
        """From now on, the block at this address may be written with no word to us."""
        self.forget(address)
        if block := _native.gpu_block_at(address):
            self._lent.add(block.serial)

    def forget_all(self) -> None:
        with self._lock:
            self._uploads.clear()
            self._starts.clear()
