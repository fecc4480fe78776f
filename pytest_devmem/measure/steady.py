"""Takes out of a test's figures what depends on chance, or on the tests that ran before it."""

import functools
import gc
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any, final

from pytest_devmem import _native
from pytest_devmem.measure.explain.leaks import block_finder
from pytest_devmem.measure.registry import gpus_ever_used, registry

_FIRST_COLLECTION = 256 << 20  # bytes of arrays
_MOST_OBJECTS = 5_000_000  # Python's own trigger, put off as far as a small machine can bear.
_NOTABLE_GARBAGE = 1 << 20
_LRU_CACHE = type(functools.lru_cache(len))
_SHARED = (type, ModuleType, FunctionType)  # These lead to everything, and belong to no result.
_SEARCHED = 10_000  # the most objects of one cache that are looked at


def hold_collector(window: _native.Window) -> Callable[[], None]:
    """Has the window's own arrays set off collections, until the result is called.

    Python collects after so many new objects, and our compiler and every first use of a library
    make thousands. Arrays in reference cycles would then be freed at other moments in each run.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(_MOST_OBJECTS if thresholds[0] else 0, *thresholds[1:])
    window.collect_when_doubled(_FIRST_COLLECTION)
    return lambda: gc.set_threshold(*thresholds)


def forget_last_failure() -> bool:
    """Drops pytest's last exception, whose frames hold arrays. True if there was one."""
    held = [vars(sys).pop(f"last_{name}", None) for name in ("type", "value", "traceback", "exc")]
    return any(each is not None for each in held)


@final
class Garbage:
    """Keeps the garbage of earlier tests from filling a card."""

    _level = 0  # the live bytes on all GPUs, when they were last known to be no garbage

    def sweep(self) -> None:
        """Call it between tests. A full collection is slow, so it comes only if memory was left."""
        for generation in (1, 2):
            if _live_on_gpus() <= self._level + _NOTABLE_GARBAGE:
                self._level = min(self._level, _live_on_gpus())
                return
            forget_last_failure()
            gc.collect(generation)
        self._level = _live_on_gpus()


def _live_on_gpus() -> int:
    return sum(_native.memory_info(gpu + 1).current for gpu in gpus_ever_used())


@final
class FunctionCaches:
    """Empties the `functools` caches that a test filled with arrays, so that each test pays."""

    _modules = 0  # how many were loaded when the caches were listed
    _caches: Iterable[Any] = ()

    def empty(self, windows: Iterable[_native.Window]) -> None:
        """A cache that also holds an array from before the closed `windows` is left as it is."""
        left = {row.address: row.size.bytes for each in windows for row in each.survivors()}
        if not left:
            return
        block_of = block_finder(left)
        for cache in self._listed():
            if cache.cache_info().currsize:
                blocks = [block_of(array) for array in _arrays_in(cache)]
                if blocks and None not in blocks:
                    cache.cache_clear()

    def _listed(self) -> Iterable[Any]:
        if self._modules != len(sys.modules):
            self._modules = len(sys.modules)
            found = (each for each in gc.get_objects() if type(each) is _LRU_CACHE)
            self._caches = [each for each in found if _is_of_the_suite(each)]
        return self._caches


def _is_of_the_suite(cache: Any) -> bool:
    package = str(getattr(cache, "__module__", "")).partition(".")[0]
    return package not in sys.stdlib_module_names and package not in ("pytest_devmem", "_pytest")


def _arrays_in(cache: Any) -> list[object]:
    arrays, queue = [], gc.get_referents(cache)
    seen = set(map(id, queue))
    for item in queue:
        if any(backend.address_of(item) for backend in registry.active):
            arrays.append(item)
        elif len(queue) < _SEARCHED and not issubclass(type(item), _SHARED):
            fresh = [child for child in gc.get_referents(item) if id(child) not in seen]
            seen.update(map(id, fresh))
            queue += fresh
    return arrays
