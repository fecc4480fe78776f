"""The interface between the ledger and an array library."""

import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from pytest_devmem import _native
from pytest_devmem.model.caveats import Unseen
from pytest_devmem.model.devices import NAMES, parse_device
from pytest_devmem.model.locations import Location
from pytest_devmem.model.sizes import parse_count


class Settings(NamedTuple):
    """How the next test wants its memory served: from the BFC, and with which debug allocators."""

    bfc: bool = False
    guard: bool = False
    nan: bool = False


class ExternalBlock(NamedTuple):
    """One allocation in a library's own records: the user's line, the op's name and the size."""

    location: Location
    op: str
    bytes: int


class External(NamedTuple):
    """A window's memory on one device, from a library's own records and not from `track_block`.

    `peak`, `total` and `allocations` cover only what was allocated while the window was open.
    `at_peak` lists the blocks that were live at the peak, which become the sites. `retained`
    lists those that are still live, which `max_leak` judges.
    """

    device: str
    peak: int
    total: int
    allocations: int
    at_peak: tuple[ExternalBlock, ...] = ()
    retained: tuple[ExternalBlock, ...] = ()


class Overwrite(NamedTuple):
    """A damaged guard, `before` or `after` the block that was allocated at `location`."""

    location: Location
    size: int
    before: bool
    after: bool


class Program(NamedTuple):
    """A kernel that was compiled or loaded, or an FFT plan that was built."""

    kind: str  # "kernel" or "fft_plan"
    name: str
    op: str
    size: int | None
    compile_time_ps: int | None
    cached: bool | None  # loaded from a cache on disk, and not compiled


class DeviceClock(Protocol):
    """Events on a device's current stream."""

    def mark(self) -> Any:
        """Records an event, behind the work that is queued so far."""

    def reached(self, mark: Any) -> bool:
        """True if the device has passed the event. It does not wait."""

    def picoseconds(self, start: Any, end: Any) -> int | None:
        """Waits for `end`. None if the device cannot tell, as after a fault."""


class Backend:
    """Makes one library's memory visible. Return instances from `pytest_devmem_backends`.

    A subclass needs `module` and `start`. It then reports memory in one of two ways: it calls
    `track_block` for each allocation, or it reads the library's own records in `watch`. Its own
    methods, and functions defined inside them, are never blamed for an allocation.
    """

    module: str  # `start` is called once this module has been imported
    devices: tuple[str, ...] = ("CPU:0",)  # where it allocates: "CPU:0", "GPU" or both

    def start(self) -> None:
        """Begins to book the library's blocks. If it raises, budgets on `devices` fail."""
        raise NotImplementedError

    def source_files(self) -> Iterable[str | os.PathLike[str]]:
        """The library's own files and folders. It is asked once, just before `start`.

        An allocation inside them is blamed on the line that called the library, and its op is
        named after the function that this line called.
        """
        return ()

    def gpus(self) -> list[str]:
        """The names of the GPUs that the library sees."""
        return []

    def configure(self, settings: Settings) -> None:
        """Called before each measured test, and with the defaults after it."""

    def clear_caches(self) -> None:
        """Drops what would make a peak depend on earlier tests."""

    def empty_pools(self) -> None:
        """Gives the pool's free blocks back to the card, where no capture or fault forbids it."""

    def fill_pools(self) -> Callable[[], None] | None:
        """Takes up the free blocks that are left after that, until the result is called."""
        return None

    def limit_pools(self, size: int | None) -> None:
        """Keeps the pool on each real GPU to `size` bytes. None puts the user's own limit back."""

    def mark_caches(self) -> Callable[[], None] | None:
        """Called before a test's call phase, in a run that saves or compares a baseline.

        The result, unless it is None, is called after the test. It drops the arrays that the
        library has cached since, so that each test that needs them allocates them itself.
        """
        return None

    def watch(self) -> Callable[[], Iterable[External | Unseen]] | None:
        """Called as a window opens. The result, unless it is None, is called as it closes.

        That second call gives an `External` for each device on which the library's records show
        memory, and an `Unseen` for whatever the backend could not see. Windows nest, so several
        watches can be open. If either call raises, budgets on `devices` fail as unmeasured.
        """
        return None

    def address_of(self, candidate: object) -> int | None:
        """Where the data of `candidate` lies, if it is one of the library's arrays."""
        return None

    def kept_by(self, candidate: object) -> tuple[list[object], list[object]]:
        """What an object keeps alive unseen by the collector: as its parts, and as a graph."""
        return [], []

    def cached_blocks(self) -> dict[int, str]:
        """Addresses that the library keeps on purpose, with a label. They are no leaks."""
        return {}

    def reserved(self, device: str) -> int | None:
        """The bytes that the library's pool holds on `device`, in use or not."""
        return None

    def driver_free(self) -> dict[str, int]:
        """The driver's free bytes on each real GPU that is already in use."""
        return {}

    def overwrites(self) -> list[Overwrite]:
        """The guards that were damaged since the last call. Raises Unmeasured if it cannot tell."""
        return []

    def clock(self) -> DeviceClock | None:
        """A source of device times for the profiler."""
        return None

    def program_cache_hits(self) -> int:
        """A running count of programs that were reused from memory."""
        return 0

    def unload_programs(self) -> None:
        """Empties the caches of kernels and plans."""


def track_block(size: int, device: object = "CPU:0", address: int = 0) -> _native.Booking:
    """Books a block of `size` bytes at the user's current line, in every open window.

    The block ends when the result dies, or when its `release()` is called. On a GPU, the size is
    rounded up to 512 bytes. `address` lets a leak's holder be found, through
    `Backend.address_of`. Raises ValueError unless `device` names exactly one device.
    """
    name = parse_device(device)
    if name not in NAMES:
        raise ValueError(f"a block lies on one device, such as 'GPU:0', not on {device!r}")
    return _native.Booking(NAMES.index(name), address, parse_count(size))
