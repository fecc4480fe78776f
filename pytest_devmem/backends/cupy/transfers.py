"""Counts the bytes that CuPy copies between host and device."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from cupy.cuda import runtime

from pytest_devmem import _native
from pytest_devmem.backends.cupy import private
from pytest_devmem.measure import own_calls
from pytest_devmem.measure.registry import registry

_HOST_TO_DEVICE, _DEVICE_TO_HOST, _BY_ADDRESS = 1, 2, 4
_TABLE_BYTES = 8192  # the largest upload that is searched for pointers


def watch() -> bool:
    """False if any kind of copy would go uncounted."""
    hooked = []
    for name in ("memcpy", "memcpyAsync", "memcpy2D", "memcpy2DAsync"):
        flat = "2D" not in name
        copy = _counting(getattr(runtime, name), flat=flat)
        callers = private.intercept(private.RUNTIME, name, copy)
        # CuPy's arrays call the flat ones. The others need have no caller in compiled code.
        hooked.append(bool(callers) if flat else callers is not None)
        for module in (runtime, sys.modules[private.RUNTIME]):
            setattr(module, name, copy)
    return all(hooked)


def _on_device(address: int) -> bool:
    kind = runtime.pointerGetAttributes(address).type
    return kind in (runtime.memoryTypeDevice, runtime.memoryTypeManaged)


def _counting(copy: Callable[..., None], *, flat: bool) -> Callable[..., None]:
    def counted(*args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        names = "dst src size kind" if flat else "dst dpitch src spitch width height kind"
        given = dict(zip(names.split(), args, strict=False)) | kwargs
        target, source, kind = given["dst"], given["src"], given["kind"]
        size = given["size"] if flat else given["width"] * given["height"]
        if kind == _BY_ADDRESS:
            ends = (_on_device(source), _on_device(target))
            kind = {(False, True): _HOST_TO_DEVICE, (True, False): _DEVICE_TO_HOST}.get(ends)
        if kind not in (_HOST_TO_DEVICE, _DEVICE_TO_HOST) or own_calls.active():
            return copy(*args, **kwargs)
        device = runtime.getDevice() + 1
        # Before the copy: in a dry run a download ends what is known for certain.
        _native.track_transfer(device, size, source, target, 0)
        start = _native.now_ns()
        copy(*args, **kwargs)
        if _native.recording():
            end = _native.now_ns()
            _native.track_transfer(device, 0, 0, 0, end - start)
            if kind == _HOST_TO_DEVICE:
                for listener in registry.upload_listeners:
                    listener(start, end)
                with own_calls.Ignored():
                    if flat and not _on_device(source):
                        _mark_pointer_table(target, source, size)
        return None

    return counted


def _mark_pointer_table(target: int, source: int, size: int) -> None:
    if not 0 < size <= _TABLE_BYTES or size % 8:
        return
    words = set(memoryview(ctypes.string_at(source, size)).cast("Q"))
    if sum(map(_native.mark_pointer_use, words)):
        _native.mark_pointer_use(target)
