"""Measures the free memory of a CuPy pool, or takes it up.

CuPy has no call for a pool's largest free block, and its free lists differ between versions. So
this tries requests on the pool, with a hook that stops any that would take memory from the card.
"""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, final

from cupy.cuda import memory_hook, runtime

from pytest_devmem.measure import runtime as running
from pytest_devmem.measure.explain.out_of_memory import FreeSpace
from pytest_devmem.model.devices import NAMES

_UNIT = 512  # Every block is a multiple of it.
# A request that fits is cheap. One that does not runs a collection, if the pool has a limit. So the
# search climbs in many steps, and misses only once for each digit to this base.
_BASE = 64


class _NeedsTheCard(Exception):
    pass


@final
class _NoGrowth(memory_hook.MemoryHook):  # type: ignore[misc]
    name = "pytest-devmem"

    def __enter__(self) -> None:
        # A user's hook retires the BFC, but its free chunks are among what is being measured.
        inspect.unwrap(memory_hook.MemoryHook.__enter__)(self)

    def alloc_preprocess(self, **request: object) -> NoReturn:
        raise _NeedsTheCard


def free_space(pool: Any, obtain: Callable[[int], object] | None) -> FreeSpace:
    """Of the current device. `obtain` allocates from `pool` unrecorded; None forbids trying."""
    is_endless = running.current().simulated and not running.room().bytes
    free = pool.free_bytes()
    return FreeSpace(
        NAMES[runtime.getDevice() + 1],
        free,
        _largest(obtain, free) if obtain else None,
        None if is_endless else runtime.memGetInfo()[0],
        pool.get_limit() or None,
        pool.total_bytes(),
    )


def _largest(obtain: Callable[[int], object], free: int) -> int:
    def fits(size: int) -> bool:
        try:
            obtain(size)
        except (_NeedsTheCard, MemoryError):
            return False
        return True

    with _NoGrowth():
        if not free or fits(free):
            return free
        size, step = 0, _UNIT
        while step * _BASE < free:
            step *= _BASE
        while step >= _UNIT:
            while size + step < free and fits(size + step):
                size += step
            step //= _BASE
        return size


def fill(pool: Any) -> list[object]:
    """Takes all of a pool's free blocks that the current stream can use, and none from the card."""
    taken: list[object] = []
    with _NoGrowth():
        for bits in reversed(range(_UNIT.bit_length() - 1, pool.free_bytes().bit_length())):
            with contextlib.suppress(_NeedsTheCard, MemoryError):
                while pool.free_bytes() >> bits:
                    taken.append(pool.malloc(1 << bits))
    return taken
