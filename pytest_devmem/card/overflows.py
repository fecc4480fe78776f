"""Tells a card that is certainly full from one that only an estimate has filled."""

import sys
from collections.abc import Callable
from typing import Any

from pytest_devmem import _native
from pytest_devmem.card import doubts
from pytest_devmem.card.simulated import SimulatedCard
from pytest_devmem.judge import guesses
from pytest_devmem.measure import own_calls
from pytest_devmem.measure.explain import out_of_memory
from pytest_devmem.measure.usages import guess_of

_ROUNDING = 32 << 20  # A pool may ask the card for this much more than the request.


def watch(card: SimulatedCard) -> None:
    """From now on, judges each request that an allocator refuses."""

    def refused(request: _native.GuessRow, library: str) -> None:
        if card.shared.obstacle():
            return
        gpu, occupancy = _native.simulated_device(), card.shared.occupancy
        physical, wanted = card.shared.physical(gpu), request.size.bytes + _ROUNDING
        capacity, held = occupancy.room.bytes, occupancy.held(physical, True)[1]
        pooled, limit = _native.pooled(gpu + 1), _LIMITS[library](gpu, card.total)
        # With room to spare, the refusal is the allocator's own affair.
        if capacity and held + wanted > capacity:
            occupancy.note_refusal(physical, request.size.bytes)
            _judge(request, gpu, capacity - (held - pooled))
        elif limit and pooled + wanted > limit:
            _judge(request, gpu, limit)

    out_of_memory.listen(refused)


def _judge(request: _native.GuessRow, gpu: int, room: int) -> None:
    blocks = [request, *_native.live_guesses(gpu + 1)]
    uncertain = [block for block in blocks if block.size.low < block.size.bytes]
    wanted = _native.memory_info(gpu + 1).current + request.size.bytes
    if uncertain and wanted - sum(b.size.bytes - b.size.low for b in uncertain) <= room:
        named = guesses.describe(map(guess_of, uncertain))
        doubts.note_overflow(f"; whether a card would is undecided, because of {named}")


def _limit_of_cupy(gpu: int, total: int) -> int:
    cupy: Any = sys.modules["cupy"]
    pool = getattr(cupy.cuda.get_allocator(), "__self__", None)
    with own_calls.Ignored():  # After a fault every call fails, which is why we are here.
        if isinstance(pool, cupy.cuda.MemoryPool):
            return int(pool.get_limit())
    return 0


def _limit_of_torch(gpu: int, total: int) -> int:
    fraction = sys.modules["torch._C"]._cuda_getMemoryFraction(gpu)
    return int(fraction * total) if fraction < 1 else 0


# The limit that the user has set on each library's allocator, or 0.
_LIMITS: dict[str, Callable[[int, int], int]] = {"cupy": _limit_of_cupy, "torch": _limit_of_torch}
