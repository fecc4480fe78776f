"""Notices when the user's code learns how much of the simulated card is free.

A real card's context takes an unknown share, so a size that is derived from that figure is not
the one that a card would give. Only the Python entry points are watched: the libraries' own
native calls serve their pools and their messages.
"""

import ctypes
import functools
import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any, final

from pytest_devmem.card import doubts
from pytest_devmem.measure.imports import when_imported

# Each of PyTorch's entry points: its package, and its name there and in the module `memory`.
_OF_TORCH = {"torch.cuda": "mem_get_info", "torch.accelerator": "get_memory_info"}


def _note() -> None:
    if not sys._getframe(2).f_globals.get("__name__", "").startswith("pytest_devmem."):
        doubts.note_free_memory_read()


@final
class _FreeAndTotal(tuple[int, ...]):
    """Printing or comparing the pair, or taking only the total, derives no size from it."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        if index not in (1, -1):
            _note()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[int]:
        _note()
        return super().__iter__()


def _watched(query: Callable[..., tuple[int, int]]) -> Callable[..., tuple[int, ...]]:
    @functools.wraps(query)
    def watched(*args: Any, **kwargs: Any) -> tuple[int, ...]:
        __tracebackhide__ = True
        return _FreeAndTotal(query(*args, **kwargs))

    return watched


def watch_cupy() -> None:
    """Wraps `memGetInfo` and `Device.mem_info` of an imported CuPy."""
    cupy: Any = sys.modules["cupy"]
    api: Any = sys.modules["cupy_backends.cuda.api.runtime"]
    api.memGetInfo = cupy.cuda.runtime.memGetInfo = _watched(api.memGetInfo)
    # A compiled class refuses new attributes, so its namespace is changed directly.
    device = cupy.cuda.Device
    (namespace,) = gc.get_referents(vars(device))
    original = namespace["mem_info"]
    namespace["mem_info"] = property(_watched(original.__get__), doc=original.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(device))


def watch_torch() -> None:
    """Wraps each of PyTorch's entry points as its package is imported."""
    for package, name in _OF_TORCH.items():
        when_imported(package, functools.partial(_watch_function, package, name))


def _watch_function(package: str, name: str) -> None:
    if query := getattr(sys.modules[package], name, None):  # Older releases have only one.
        watched = _watched(query)
        for module in (package, f"{package}.memory"):
            setattr(sys.modules[module], name, watched)
