"""Keeps the ledger in front of whatever allocator CuPy is given, with or without the BFC.

A test must do the same on the BFC as without it. So the BFC lies only over CuPy's own pool, which
already caches and splits its blocks. Any other allocator may promise something about each call,
such as a cudaMalloc of its own for an IPC handle, and is only observed.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, final

import cupy
import numpy
from cupy.cuda import memory, memory_hook, runtime

from pytest_devmem import _native
from pytest_devmem._native import CupyAllocator
from pytest_devmem.backends.cupy import private, state
from pytest_devmem.backends.cupy.free_space import fill, free_space
from pytest_devmem.measure import own_calls
from pytest_devmem.measure.explain import out_of_memory
from pytest_devmem.measure.explain.out_of_memory import FreeSpace
from pytest_devmem.measure.registry import gpus_ever_used

Upstream = Callable[[int], Any]

# A region is one request, so that the pool holds what it would hold without the BFC. But once an
# arena has this many regions, small requests share one, which saves a call of the pool for each.
_MANY_REGIONS = 256
_SMALL_REQUEST = 16 << 10
_SHARED_REGION = 1 << 20  # the largest that an arena splits


def _unwrapped(allocator: Any) -> Any:
    return allocator.upstream if isinstance(allocator, CupyAllocator) else allocator


def _is_cupys_pool(upstream: Any) -> bool:
    pool: Any = getattr(upstream, "__self__", None)
    return type(pool) is memory.MemoryPool and bool(upstream == pool.malloc)


def _has_memory_hook() -> bool:
    # Listing the hooks makes the pool look for them at each later call, so that comes second.
    return bool(memory_hook._has_memory_hooks() and memory_hook.get_memory_hooks())


@final
class Allocators:
    def __init__(self) -> None:
        _native.connect_cupy(
            memory,
            cupy.ndarray,
            numpy.dtype,
            private.entry(private.RUNTIME, "getDevice"),
            private.entry("cupy_backends.cuda.stream", "get_current_stream_ptr"),
            private.entry(private.RUNTIME, "streamIsCapturing"),
        )
        self._bfc: CupyAllocator | None = None
        self._users_limits: dict[tuple[Any, int], int] = {}  # by pool and GPU, while ours applies
        # Users go on seeing their own allocator, under any name they imported these by.
        self._get = _native.redirect(memory.get_allocator, self.current)
        self._set = _native.redirect(memory.set_allocator, self._set_global)
        self._get_local = memory._get_thread_local_allocator
        self._set_local = memory._set_thread_local_allocator
        memory._set_thread_local_allocator = self._set_for_thread
        self._retire_at_memory_hooks()
        out_of_memory.free_space_of["cupy"] = self._free_space
        self._rewrap()

    def current(self) -> Upstream:
        return _unwrapped(self._get())  # type: ignore[no-any-return]

    def installed(self) -> bool:
        return isinstance(self._get(), CupyAllocator)

    def _free_space(self) -> FreeSpace | None:
        """Only CuPy's own pool is known to take trial requests without harm."""
        allocator = self._get()
        with own_calls.Ignored():  # After a fault every call fails, the refused one included.
            if self.installed() and _is_cupys_pool(allocator.upstream) and not state.under_way():
                # The user's hook would see the trials.
                obtain = None if _has_memory_hook() else allocator.obtain
                return free_space(allocator.upstream.__self__, obtain)
        return None

    def _pool(self) -> Any:
        """The pool of CuPy's own kind that serves arrays now, or else the default one."""
        current: Any = self.current()
        return current.__self__ if _is_cupys_pool(current) else cupy.get_default_memory_pool()

    def empty_pools(self) -> None:
        """Gives the free blocks of the current pool and of the default one back to the cards."""
        if self._bfc:
            self._bfc.release_free_regions()
        for gpu in gpus_ever_used():
            with cupy.cuda.Device(gpu):
                for pool in {self._pool(), cupy.get_default_memory_pool()}:
                    # On a card that has faulted, a free would fail where no one can catch it.
                    if pool.free_bytes() and not (state.under_way() or state.has_faulted()):
                        pool.free_all_blocks()

    def fill_pool(self) -> list[object]:
        """Blocks that take up all that is free in the pool."""
        taken: list[object] = []
        for gpu in () if _has_memory_hook() else gpus_ever_used():
            with cupy.cuda.Device(gpu):
                taken += fill(self._pool())
        return taken

    def limit_pool(self, size: int | None, gpus: int) -> None:
        """A lower limit of the user's stays. None puts all of the user's back."""
        for (pool, gpu), limit in self._users_limits.items():
            with cupy.cuda.Device(gpu):
                pool.set_limit(limit)
        self._users_limits, pool = {}, self._pool()
        for gpu in range(gpus) if size else ():
            with cupy.cuda.Device(gpu):
                self._users_limits[pool, gpu] = own = pool.get_limit()
                pool.set_limit(min(filter(None, (own, size))))

    def use_bfc(self, on: bool) -> None:
        """Puts the BFC over the current allocator. Any that is set later is only observed."""
        current = self.current()
        wanted = current if on and _is_cupys_pool(current) and not _has_memory_hook() else None
        if wanted != (self._bfc and self._bfc.upstream):
            self._retire_bfc()
            self._bfc = wanted and CupyAllocator(wanted, _take_region)
            self._rewrap()
        elif not self.installed():
            self._rewrap()

    def _retire_bfc(self) -> None:
        """It goes on as an observer wherever it is still installed, as in another thread."""
        bfc, self._bfc = self._bfc, None
        if bfc:
            bfc.retire()

    def _retire_at_memory_hooks(self) -> None:
        """A hook expects the pool to be called for each array."""
        enter = memory_hook.MemoryHook.__enter__

        @functools.wraps(enter)
        def enter_hook(hook: Any) -> Any:
            __tracebackhide__ = True
            self._retire_bfc()
            return enter(hook)

        memory_hook.MemoryHook.__enter__ = enter_hook

    def _wrapped(self, allocator: Any) -> CupyAllocator:
        upstream = _unwrapped(allocator)
        if self._bfc is not None and self._bfc.upstream == upstream:
            return self._bfc
        return CupyAllocator(upstream, None)

    def _rewrap(self) -> None:
        local = self._get_local()
        self._set_local(None)  # CuPy refuses to set the global one under a local one
        self._set(self._wrapped(self._get()))
        self._set_for_thread(local)

    def _set_global(self, allocator: Upstream | None = None) -> None:
        self._set(self._wrapped(memory._malloc if allocator is None else allocator))

    def _set_for_thread(self, allocator: Upstream | None) -> None:
        self._set_local(None if allocator is None else self._wrapped(allocator))


def _take_region(bfc: CupyAllocator, size: int, regions: int) -> Any:
    """Gives the pool's pointer to at least `size` bytes, for an arena with so many regions."""
    __tracebackhide__ = True
    if regions >= _MANY_REGIONS and size <= _SMALL_REQUEST and _may_take_more(bfc.upstream):
        with contextlib.suppress(MemoryError, runtime.CUDARuntimeError):
            return bfc.upstream(_SHARED_REGION)
    try:
        return bfc.upstream(size)
    except MemoryError:
        # The pool has collected garbage, but the chunks that this freed came here, and not to it.
        bfc.release_free_regions()
    try:
        return bfc.upstream(size)
    except memory.OutOfMemoryError as error:
        error.args = (f"{error}\nthe BFC allocator's part of the pool:\n{bfc.describe(size)}",)
        raise


def _may_take_more(malloc: Any) -> bool:
    """Spare bytes would count against a limit, and may need a cudaMalloc that a capture bars."""
    return not (malloc.__self__.get_limit() or state.under_way())
