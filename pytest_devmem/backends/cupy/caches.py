"""The arrays and FFT plans that CuPy caches. Only the first test to need one would allocate it."""

import functools
import gc
import re
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, final

import cupy

from pytest_devmem.backends.cupy import state
from pytest_devmem.measure import own_calls
from pytest_devmem.measure.imports import when_imported
from pytest_devmem.measure.registry import gpus_ever_used


@functools.cache
def _memos() -> list[dict[object, object]]:
    """CuPy's list of all memos is no attribute, so it is traced back from a value of our own."""
    value: list[None] = []  # The collector does not track a dict of simpler values.
    cupy.memoize()(lambda: value)()
    memos = [each for each in gc.get_referrers(value) if type(each) is dict]
    lists = (each for each in gc.get_referrers(*memos) if type(each) is list and each is not memos)
    return next(lists, [])


def _holds_array(value: Any) -> bool:
    parts = value.values() if type(value) is dict else value if type(value) in (tuple, list) else ()
    return issubclass(type(value), cupy.ndarray) or any(map(_holds_array, parts))


def mark() -> Callable[[], None]:
    """The result drops the arrays that have been memoized since. Kernels stay."""
    memos = _memos()
    sizes = list(map(len, memos))

    def drop_new_arrays() -> None:
        for memo, size in zip(list(memos), sizes + [0] * len(memos), strict=False):
            for key, value in list(memo.items())[size:] if len(memo) > size else ():
                if _holds_array(value):
                    memo.pop(key, None)

    return drop_new_arrays


# The modules that put plans into the cache. The second exists from CuPy 14.3.
_USERS = ("cupy.fft._fft", "cupy.fft._fft_nvmath", "cupyx.scipy.fftpack._fft")


def work_areas(plan: Any) -> list[Any]:
    """The device memory that a plan keeps."""
    # An nvmath plan gives its workspace back after each call, but keeps its scale factor.
    scale = getattr(plan, "_cupy_normalization_scalar", None)
    areas = plan.work_area if scale is None else scale.data
    return [] if areas is None else areas if isinstance(areas, list) else [areas]


@final
class _OfOneThread:
    def __init__(self) -> None:
        self.caches: dict[int, Any] = {}  # by their id


@final
class PlanCaches:
    """CuPy gives a thread only its own caches, so each is noted when its thread asks for it.

    A pool's worker outlives a test. Unless its plans are cleared too, the next test finds them.
    """

    def __init__(self) -> None:
        self._local = threading.local()  # It alone keeps a thread's entry alive.
        self._threads: weakref.WeakSet[_OfOneThread] = weakref.WeakSet()
        self._lock = threading.RLock()
        for name in _USERS:
            when_imported(name, functools.partial(self._watch, name))

    def _watch(self, name: str) -> None:
        module: Any = sys.modules[name]
        original = module.get_plan_cache
        module.get_plan_cache = lambda: self._note(original())

    def _note(self, cache: Any) -> Any:
        if not hasattr(self._local, "mine"):
            self._local.mine = _OfOneThread()
            with self._lock:
                self._threads.add(self._local.mine)
        self._local.mine.caches[id(cache)] = cache
        return cache

    def _all(self) -> list[Any]:
        # This thread may have filled its caches before we watched, or by hand.
        if "cupy.cuda.cufft" in sys.modules or _USERS[1] in sys.modules:
            for number in gpus_ever_used():
                with own_calls.Ignored(), cupy.cuda.Device(number):
                    self._note(cupy.fft.config.get_plan_cache())
        with self._lock:
            return [cache for thread in self._threads for cache in list(thread.caches.values())]

    def clear(self) -> None:
        # From CuPy 14.3, clearing even an empty cache runs a full collection.
        filled = [cache for cache in self._all() if cache.get_curr_size()]
        # On a card that has faulted, a plan's destructor would fail where no one can catch it.
        if filled and not state.has_faulted():
            for cache in filled:
                cache.clear()

    def hits(self) -> int:
        """The caches show this count only in their text."""
        found = (re.search(r"hits / misses *: (\d+)", repr(cache)) for cache in self._all())
        return sum(int(match[1]) for match in found if match)

    def addresses(self) -> list[int]:
        plans = [node.plan for cache in self._all() for _, node in cache]
        return [area.ptr for plan in plans for area in work_areas(plan)]
