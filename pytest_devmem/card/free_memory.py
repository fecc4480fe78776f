"""Notices when the user's code learns how much of the simulated card is free.

A real card's context takes a share that is only known within a range, so a size that is derived
from that figure has a range too. Only the Python entry points are watched: the libraries' own
native calls serve their pools and their messages.
"""

import ctypes
import functools
import gc
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, final

from pytest_devmem.card import doubts
from pytest_devmem.measure import runtime
from pytest_devmem.measure.imports import when_imported

# Each of PyTorch's entry points: its package, and its name there and in the module `memory`.
_OF_TORCH = {"torch.cuda": "mem_get_info", "torch.accelerator": "get_memory_info"}


class _Ranged:
    """A number, with what it would be beside the smallest context and beside the largest.

    Arithmetic carries those two along, so that a branch which they would decide differently shows.
    """

    variants: tuple[Any, Any, Any]  # its own plain value comes first

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return type(self.variants[0]), self.variants[:1]

    def __hash__(self) -> int:
        return hash(self.variants[0])


class _Int(_Ranged, int):
    pass


class _Float(_Ranged, float):
    pass


def _ranged(*variants: Any) -> Any:
    if len(set(variants)) == 1:
        return variants[0]
    number = (_Int if isinstance(variants[0], int) else _Float)(variants[0])
    number.variants = variants
    return number


def _operation(function: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    def operate(self: _Ranged, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        theirs = other.variants if isinstance(other, _Ranged) else (other,) * 3
        operands = (theirs, self.variants) if reflected else (self.variants, theirs)
        results = [*map(function, *operands)]
        if len(set(results)) > 1 and isinstance(results[0], bool):
            doubts.note_free_memory_read(None)
            return results[0]
        if len(set(results)) > 1 and function is operator.floordiv and not reflected:
            # This may count batches, and one batch more or less moves the peak by its whole size.
            doubts.note_free_memory_read(int((max(results) - min(results)) * abs(theirs[0])))
        return _ranged(*results)

    return operate


for _name in ("add", "sub", "mul", "truediv", "floordiv"):
    setattr(_Ranged, f"__{_name}__", _operation(getattr(operator, _name)))
    setattr(_Ranged, f"__r{_name}__", _operation(getattr(operator, _name), reflected=True))
for _name in ("lt", "le", "gt", "ge"):
    setattr(_Ranged, f"__{_name}__", _operation(getattr(operator, _name)))


@final
class _FreeAndTotal(tuple[int, ...]):
    """Printing or comparing the pair, or taking only the total, derives no size from it."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        return (*self,)[index] if index not in (1, -1) else super().__getitem__(index)

    def __iter__(self) -> Iterator[int]:
        free, total = super().__iter__()
        estimate, low, high = runtime.room().context
        if low < high:
            doubts.note_free_memory_read(max(estimate - low, high - estimate))
        return iter((_ranged(free, free + estimate - low, max(0, free + estimate - high)), total))


def _watched(query: Callable[..., tuple[int, int]]) -> Callable[..., tuple[int, ...]]:
    @functools.wraps(query)
    def watched(*args: Any, **kwargs: Any) -> tuple[int, ...]:
        __tracebackhide__ = True
        pair = query(*args, **kwargs)
        is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("pytest_devmem.")
        return pair if is_ours or isinstance(pair, _FreeAndTotal) else _FreeAndTotal(pair)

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
