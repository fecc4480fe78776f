"""The free blocks that PyTorch's CUDA allocator keeps, and its limit."""

from collections.abc import Callable
from typing import Any, final

import torch

from pytest_devmem import _native
from pytest_devmem.backends.torch.private import never_compiled
from pytest_devmem.measure.registry import gpus_ever_used

_LARGEST_SMALL_BLOCK = 1 << 20  # A larger request goes to the allocator's other pool.


def _is_running() -> bool:
    return bool(torch.cuda.is_initialized() and _native.torch_allocator_is_observed())


def _telling_the_ledger(empty: Callable[..., Any]) -> Callable[..., Any]:
    """The allocator reports its total with each block, but not when it gives memory back."""

    @never_compiled
    def empty_cache(*args: Any) -> None:
        empty(*args)
        for gpu in gpus_ever_used() if _is_running() else ():
            if gpu < torch.cuda.device_count():
                totals = torch._C._cuda_memoryStats(gpu)["reserved_bytes"]["all"]
                _native.set_torch_pool(gpu + 1, totals["current"])

    return empty_cache


@final
class Cache:
    """None of its methods starts CUDA."""

    _limit: int | None = None

    def __init__(self) -> None:
        self._users_fractions: dict[int, float] = {}  # by GPU, while our limit applies
        for name in ("_cuda_emptyCache", "_accelerator_emptyCache"):
            if hasattr(torch._C, name):
                setattr(torch._C, name, _telling_the_ledger(getattr(torch._C, name)))

    def empty(self) -> None:
        """Gives the segments that are wholly free back to the cards."""
        if _is_running() and not torch.cuda.is_current_stream_capturing():
            torch._C._cuda_emptyCache()

    def fill(self) -> Callable[[], None]:
        """Takes every free block of the ordinary pools, until the result is called."""
        segments = torch.cuda.memory_snapshot() if _is_running() else ()
        taken = []
        for segment in (each for each in segments if not any(each["segment_pool_id"])):
            for free in (each["size"] for each in segment["blocks"] if each["state"] == "inactive"):
                if segment["segment_type"] == "small":
                    whole, rest = divmod(free, _LARGEST_SMALL_BLOCK)
                    sizes = [*[_LARGEST_SMALL_BLOCK] * whole, *filter(None, [rest])]
                else:
                    sizes = [free] if free > _LARGEST_SMALL_BLOCK else []
                place = segment["device"], segment["stream"]
                taken += [torch.cuda.caching_allocator_alloc(size, *place) for size in sizes]

        def release() -> None:
            while taken:
                torch.cuda.caching_allocator_delete(taken.pop())

        return release

    def limit(self, size: int | None) -> None:
        """A lower limit of the user's stays. None puts the user's back."""
        self._limit = size
        if size or self._users_fractions:
            torch.cuda._lazy_call(self._apply_limit)

    def _apply_limit(self) -> None:
        while self._users_fractions:
            gpu, fraction = self._users_fractions.popitem()
            torch._C._cuda_setMemoryFraction(fraction, gpu)
        for gpu in range(torch.cuda.device_count()) if self._limit else ():
            self._users_fractions[gpu] = own = torch._C._cuda_getMemoryFraction(gpu)
            total = torch.cuda.get_device_properties(gpu).total_memory
            torch._C._cuda_setMemoryFraction(min(own, self._limit / total), gpu)
