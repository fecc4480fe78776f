"""Books what a program takes from CUDA through CuPy, but not as an array.

A direct call of a `MemoryPool` is booked in `_native/interpose/cupy_pool.cpp`.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any

from cupy.cuda import pinned_memory, runtime

from pytest_devmem import _native
from pytest_devmem._native import Booking, Source
from pytest_devmem.backends.cupy import private
from pytest_devmem.errors import Unsupported

_ON_A_GPU = ("malloc", "mallocAsync", "mallocFromPoolAsync")
_FREES = ("free", "freeAsync", "freeHost")
_bookings: dict[int, Booking] = {}  # by address
_taken: dict[int, tuple[int, int]] = {}  # the ledger's device and the size, for pools too


class _Thread(threading.local):
    in_pinned_pool = False


_thread = _Thread()


def watch() -> None:
    """Wraps the runtime's functions that allocate and free, and the pool of pinned memory."""
    for name in _ON_A_GPU:
        _wrap(private.RUNTIME, name, lambda allocate: _booking_on_a_gpu(_taking(allocate)))
    _wrap(private.RUNTIME, "mallocManaged", _booking_on_a_gpu)  # It need not lie on the card.
    for name in _FREES:
        _wrap(private.RUNTIME, name, _releasing)
    _wrap(private.RUNTIME, "hostAlloc", _booking_on_the_host)
    _wrap(pinned_memory.__name__, "alloc_pinned_memory", _booking_from_the_pool)
    _wrap(pinned_memory.__name__, "_add_to_watch_list", _ending_the_staging)


def _wrap(module: str, name: str, wrapper: Callable[[Any], Callable[..., object]]) -> None:
    original = getattr(sys.modules[module], name)
    wrapped = wrapper(original)
    if private.intercept(module, name, wrapped) is None:
        raise Unsupported(f"CuPy's {name} cannot be observed in this build")
    for each in (sys.modules[module], runtime, sys.modules["cupy.cuda"]):
        if getattr(each, name, None) is original:
            setattr(each, name, wrapped)


def _taking(allocate: Callable[..., int]) -> Callable[..., int]:
    def taking(size: int, *args: Any, **kwargs: Any) -> int:
        __tracebackhide__ = True
        if address := allocate(size, *args, **kwargs):
            _taken[address] = runtime.getDevice() + 1, size
            _native.add_to_other_pools(*_taken[address])
        return address

    return taking


def _booking_on_a_gpu(allocate: Callable[..., int]) -> Callable[..., int]:
    def booking(size: int, *args: Any, **kwargs: Any) -> int:
        __tracebackhide__ = True
        if address := allocate(size, *args, **kwargs):
            _bookings[address] = Booking(runtime.getDevice() + 1, address, size, Source.direct)
        return address

    return booking


def _booking_on_the_host(allocate: Callable[..., int]) -> Callable[..., int]:
    def booking(size: int, flags: int) -> int:
        __tracebackhide__ = True
        address = allocate(size, flags)
        if size >= _native.LEAST_NATIVE_BYTES and not _thread.in_pinned_pool:
            _bookings[address] = Booking(0, address, size, Source.native)
        return address

    return booking


def _releasing(free: Callable[..., None]) -> Callable[..., None]:
    def releasing(ptr: int, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        booking = _bookings.pop(ptr, None)  # Another thread may get the address once it is free.
        if booking is not None:
            booking.release()
        device, size = _taken.pop(ptr, (0, 0))
        _native.add_to_other_pools(device, -size)
        free(ptr, *args, **kwargs)

    return releasing


def _booking_from_the_pool(allocate: Callable[[int], Any]) -> Callable[[int], Any]:
    def booking(size: int) -> Any:
        __tracebackhide__ = True
        _thread.in_pinned_pool = True
        try:
            pointer = allocate(size)
        finally:
            _thread.in_pinned_pool = False
        memory = getattr(pointer, "mem", None)  # The pool has rounded its size up.
        if memory is not None and memory.size >= _native.LEAST_NATIVE_BYTES:
            memory._devmem_block = Booking(0, memory.ptr, memory.size, Source.native)
        return pointer

    return booking


def _ending_the_staging(keep: Callable[[object, Any], object]) -> Callable[[object, Any], object]:
    """CuPy keeps an upload's staging until it next looks whether the copy is done."""

    def ending(event: object, obj: Any) -> object:
        __tracebackhide__ = True
        if isinstance(obj, pinned_memory.PinnedMemoryPointer):
            vars(obj.mem).pop("_devmem_block", None)
        return keep(event, obj)

    return ending
