"""Simulated device memory, and the real host memory that CUDA would hand out."""

import bisect
import ctypes
import mmap
import threading
from typing import NamedTuple

from pytest_devmem import _native
from pytest_devmem.measure import scope
from pytest_devmem.measure.sites import here
from pytest_devmem.model.caveats import Doubt
from pytest_devmem.model.locations import Location

# No host address is this high, so an address alone tells which side it is on.
_TORCH_ADDRESSES = range(1 << 59, 1 << 60)  # The native card hands these out.
_DEVICE_BASE, _DEVICE_END = _TORCH_ADDRESSES.stop, 1 << 63
MEMORY_TYPES = {"pinned": 1, "device": 2, "async": 2, "module": 2, "managed": 3}  # CUDA's numbers
NO_RESERVE = 0x4000


class ByteRange(NamedTuple):
    """Adjacent bytes, in device or host memory."""

    address: int
    size: int

    @property
    def end(self) -> int:
        """The first address past the range."""
        return self.address + self.size


class Allocation(NamedTuple):
    """One allocation of the driver's. CuPy's pools divide it into blocks."""

    start: int
    size: int
    device: int
    kind: str  # "device", "async", "managed", "pinned", or "module" for a module's variables
    mapping: mmap.mmap | None = None
    where: Location | None = None


def _of_torch(row: _native.AllocationRow) -> Allocation:
    kind = "device" if row.kind == MEMORY_TYPES["device"] else "pinned"
    return Allocation(row.start, row.size, row.device, kind)


class Memory:
    """Hands out device addresses that have no memory behind them.

    PyTorch gets its own from `shared`, which also keeps the count of what both libraries use.
    An engine's subclass places allocations in an `arena`, whose addresses are real.
    """

    arena = range(0)
    for_torch = range(0)  # the part of the arena that `shared` hands out

    def __init__(self, shared: _native.SharedCard) -> None:
        self.shared = shared
        self._ranges: dict[int, Allocation] = {}
        self._starts: list[int] = []
        self._managed: set[int] = set()
        self._abandoned: set[int] = set()  # managed allocations that hold no values
        self._lock = threading.RLock()  # the collector may free inside an allocation

    def allocate(self, size: int, kind: str = "device") -> int | None:
        """Device memory on the current device. None when the card is full."""
        size, device = -(-size // 512) * 512, _native.simulated_device()
        with self._lock:
            if size >= _DEVICE_END or not self.shared.charge(device, size):
                return None
            address = self._place(size)
            if address is None:
                self.shared.refund(device, size)
                return None
            if kind == "async":
                self.shared.add_to_pool(device, size)
            return self._add(Allocation(address, size, device, kind))

    def allocate_variables(self, size: int) -> int:
        """Memory for a module's variables, which does not count towards the card's capacity."""
        with self._lock:
            address = self._place(size)
            if address is None or (self.arena and address not in self.arena):
                raise MemoryError(f"no room for {size} bytes of a module's variables")
            return self._add(Allocation(address, size, _native.simulated_device(), "module"))

    def _place(self, size: int) -> int | None:
        """Finds the address for a new allocation."""
        top = self._starts[-1] if self._starts else 0
        address = top + self._ranges[top].size + 512 if top >= _DEVICE_BASE else _DEVICE_BASE
        return address if address + size <= _DEVICE_END else None

    def map(self, size: int, kind: str) -> int | None:
        """Real pages, which cost nothing until the host touches them."""
        try:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | NO_RESERVE
            mapping = mmap.mmap(-1, max(size, 1), flags)
        except (OSError, OverflowError):
            return None
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        with self._lock:
            if kind == "managed":
                self._managed.add(address)
                if not self.arena:
                    self._abandoned.add(address)
            device = _native.simulated_device()
            return self._add(Allocation(address, size, device, kind, mapping, here()))

    def register(self, address: int, size: int) -> None:
        """Makes some of the host's own memory count as pinned."""
        with self._lock:
            self._add(Allocation(address, size, _native.simulated_device(), "pinned"))

    def _add(self, entry: Allocation) -> int:
        self._ranges[entry.start] = entry
        bisect.insort(self._starts, entry.start)
        self.shared.add(entry.start, entry.size, entry.device, MEMORY_TYPES[entry.kind])
        return entry.start

    def free(self, address: int) -> bool:
        """False if no allocation starts at the address."""
        with self._lock:
            if address not in self._ranges:
                return False
            if address in self._abandoned:
                self._check_managed(address)
            self._managed.discard(address)
            self._abandoned.discard(address)
            del self._starts[bisect.bisect_left(self._starts, address)]
            entry = self._ranges.pop(address)
            self.shared.remove(address)
            if entry.kind in ("device", "async"):
                self.shared.refund(entry.device, entry.size)
            if entry.kind == "async":
                self.shared.add_to_pool(entry.device, -entry.size)
            return True

    def find(self, address: int) -> Allocation | None:
        """The allocation that holds an address, whichever library made it."""
        row = self.shared.find(address) if 0 <= address < 1 << 64 else None
        return (self._ranges.get(row.start) or _of_torch(row)) if row else None

    def on_device(self, address: int) -> bool:
        """Whether the address is in device or managed memory."""
        if address >= _TORCH_ADDRESSES.start or address in self.arena:
            return True
        entry = self.find(address) if self._managed else None
        return entry is not None and entry.kind == "managed"

    def is_torchs(self, address: int) -> bool:
        """Whether a device address is one that PyTorch's allocator was given."""
        return address in self.for_torch or address in _TORCH_ADDRESSES

    def holds_values(self, entry: Allocation) -> bool:
        """Whether work may touch the allocation's memory."""
        if entry.kind in ("managed", "pinned"):
            return entry.start not in self._abandoned
        return entry.start in self.arena

    def allocations(self) -> list[Allocation]:
        """All that CuPy has allocated, and PyTorch's device memory."""
        return [*self._ranges.values(), *map(_of_torch, self.shared.placed())]

    def abandon(self, entry: Allocation) -> None:
        """Empties a managed allocation for good, so that any use of it by the host shows."""
        with self._lock:
            if entry.mapping is not None and entry.start not in self._abandoned:
                entry.mapping.madvise(mmap.MADV_DONTNEED)
                self._abandoned.add(entry.start)

    def poll(self) -> None:
        """Adds a doubt if the host has used managed memory that holds no values."""
        with self._lock:
            for address in list(self._abandoned):
                self._check_managed(address)

    def _check_managed(self, address: int) -> None:
        """The host reads managed memory with no call. A resident page gives it away."""
        entry = self._ranges.get(address)
        if entry is None or entry.mapping is None or entry.where is None:
            return
        pages = ctypes.create_string_buffer(-(-entry.size // mmap.PAGESIZE))
        failed = ctypes.CDLL(None).mincore(
            ctypes.c_void_p(address), ctypes.c_size_t(entry.size), pages
        )
        if failed or pages.raw.strip(b"\0"):
            current = scope.current()
            current.add_doubt(
                Doubt("the host used managed memory allocated", entry.where, late=True)
            )
            current.given_zeros = current.given_zeros or entry.where
            entry.mapping.madvise(mmap.MADV_DONTNEED)
