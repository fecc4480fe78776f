"""Workspace models: what a compiled library would ask CuPy for. Pure functions, in bytes."""

import zlib
from typing import NamedTuple

from pytest_devmem.model.cards import Card


class Workspace(NamedTuple):
    """A model's answer. `high` is None if no upper bound is known."""

    estimate: int
    low: int
    high: int | None
    name: str  # what a message calls it, such as "cuSOLVER syevd"


_ALIGNMENT = 1024  # CUB pads each of its sub-buffers to 256 B
_SMALLEST_TILE, _USUAL_TILE = 256, 4096  # items that one block handles


def _tiles(items: int, tile: int) -> int:
    return -(-items // tile)


def cub_reduce(card: Card, items: int, accumulator: int) -> Workspace:
    """One accumulator per block, for up to 5 waves of blocks. A single tile asks for 1 B."""
    usual = card.multiprocessors * (card.threads_per_multiprocessor // 256) * 5
    most = card.multiprocessors * card.blocks_per_multiprocessor * 5
    blocks = min(usual, _tiles(items, _USUAL_TILE))
    high = min(most, _tiles(items, _SMALLEST_TILE)) * accumulator + 256
    return Workspace(blocks * accumulator + 255 if blocks > 1 else 1, 1, high, "CUB reduction")


def cub_segmented_reduce() -> Workspace:
    """It needs none, and asks for 1 B so that its pointer is not null."""
    return Workspace(1, 1, 1, "CUB reduction")


def cub_scan(items: int, itemsize: int) -> Workspace:
    """One status record per tile, and 32 more as padding."""
    record = 2 * max(itemsize, 4) + (4 if itemsize > 8 else 0)
    usual, most = (_tiles(items, tile) + 32 for tile in (_USUAL_TILE // 2, _SMALLEST_TILE))
    return Workspace(usual * record + 255, 1, most * 2 * record + _ALIGNMENT, "CUB scan")


def cub_histogram(card: Card, items: int, itemsize: int, bins: int) -> Workspace:
    """A private copy of the 8 B counters for each resident block.

    Samples of 1 B are counted by their value, in 256 counters, however many bins there are.
    """
    counters = 256 if itemsize == 1 else bins
    usual = min(card.multiprocessors * 4, _tiles(items, _USUAL_TILE))
    most = min(card.multiprocessors * card.blocks_per_multiprocessor, _tiles(items, _SMALLEST_TILE))
    high = most * max(counters, bins) * 8 + _ALIGNMENT
    return Workspace(usual * counters * 8 + 255, 0, high, "CUB histogram")


def thrust_radix_sort(items: int, key: int, value: int) -> Workspace:
    """A second copy of keys and values, and 256 counters of up to 8 B for each tile."""
    copy = items * (key + value)
    usual, most = _tiles(items, _USUAL_TILE) * 1024, _tiles(items, 1024) * 2048
    low = copy if items > _USUAL_TILE else 0
    return Workspace(copy + usual, low, copy + most + (32 << 10), "Thrust sort")


def thrust_merge_sort(items: int, key: int, value: int) -> Workspace:
    """A second copy of keys and values, and an offset for each tile."""
    copy = items * (key + value)
    usual, most = (8 * (_tiles(items, tile) + 1) for tile in (1024, 64))
    low = copy if items > _USUAL_TILE else 0
    return Workspace(copy + usual, low, copy + most + _ALIGNMENT, "Thrust sort")


def cusparse(operands: int) -> Workspace:
    """For any routine but the sparse product, given the bytes of the arrays that it is passed.

    Of those that answer with no card, the greediest are the sorts and the tridiagonal solvers.
    """
    return Workspace(512, 0, 8 * operands + (1 << 20) if operands else None, "cuSPARSE")


def sparse_product(terms: int, itemsize: int) -> Workspace:
    """cuSPARSE's default algorithm stores each product of two entries, with its place.

    No bound is published. The 16 B for the place are fitted to one figure from a card.
    """
    return Workspace(terms * (itemsize + 16) + 512, 0, None, "cuSPARSE SpGEMM")


def recognisable(workspace: Workspace) -> Workspace:
    """Adds up to 17 KiB to the estimate, so that the size of a request tells its bounds.

    The result is odd, as the size of a tensor seldom is. It leaves 1 when divided by 4 if the
    high bound is none or the estimate. Otherwise it leaves 3, and a checksum of the bounds sets
    it apart.
    """
    estimate, low, high, name = workspace
    aligned = _tiles(estimate, 4) * 4
    if high in (None, estimate):
        return Workspace(aligned + 4093, low, None if high is None else aligned + 4093, name)
    request = aligned + 1027 + zlib.crc32(f"{low} {high}".encode()) % 4096 * 4
    return Workspace(request, low, max(request, high), name)
