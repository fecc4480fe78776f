"""The work area of a cuFFT plan, in bytes. cuFFT answers no size query without a card.

NVIDIA's manual gives 8 complex items a point as the worst case, and lays it to large primes. Cards
have shown 1 item a point for lengths with prime factors up to 13. The manual of cuFFTMp, its
variant for several cards, allows up to 2.
"""

import math
from collections.abc import Sequence

from pytest_devmem.card.workspaces.models import Workspace

_LARGEST_RADIX = 127  # A length with a larger prime factor takes Bluestein's algorithm.
_LARGEST_FAST_RADIX = 7
_LARGEST_RADIX_SEEN = 13  # in a figure from a card
_WORST_CASE, _WORST_SMOOTH_CASE = 8, 2  # complex items a point
_TABLES = 1 << 20  # No figure rules out a fixed cost, which would dwarf a small plan's data.
_ONE_KERNEL = 32 << 10  # the bytes of the longest transform that cuFFT can do with no work area
# The complex type of the same precision, by cudaDataType. nvmath may name a real one.
_COMPLEX_SIZES = {2: 4, 6: 4, 14: 4, 15: 4, 0: 8, 4: 8, 1: 16, 5: 16}


def plan(batch: int, shape: Sequence[int], complex_size: int, real: bool) -> Workspace:
    """For `batch` transforms of this logical shape. `real` is true of R2C and C2R."""
    size = batch * math.prod(shape) * complex_size
    high = _WORST_CASE * size
    if all(_is_smooth(length, _LARGEST_RADIX_SEEN) for length in shape):
        high = min(high, _WORST_SMOOTH_CASE * size + _TABLES)
    # A batch of short lines needs almost nothing. One line's worth is left to carry the bounds.
    lines = 1 if not real and _fits_one_kernel(shape, complex_size) else batch
    return Workspace(lines * _items(shape, real) * complex_size, 0, high, "cuFFT")


def xt_plan(batch: int, shape: Sequence[int], source: int, target: int, kind: int) -> Workspace:
    """For a plan whose input, output and arithmetic each have a cudaDataType."""
    return plan(batch, shape, _COMPLEX_SIZES.get(kind, 16), real=source != target)


def _fits_one_kernel(shape: Sequence[int], complex_size: int) -> bool:
    is_short_line = len(shape) == 1 and shape[0] * complex_size <= _ONE_KERNEL
    return is_short_line and _is_smooth(shape[0], _LARGEST_FAST_RADIX)


def _items(shape: Sequence[int], real: bool) -> int:
    """What one transform needs. The axes are done in turn, so the costliest one decides."""
    lengths = list(shape)
    if real and lengths[-1] % 2 == 0:  # Pairs of real points are transformed as complex ones.
        lengths[-1] //= 2
    points = math.prod(lengths)
    return max(points // length * _line(length) for length in lengths)


def _line(length: int) -> int:
    """Bluestein's algorithm convolves in two buffers, each padded to a power of two.

    That takes 4 to 8 items a point, of which the second is NVIDIA's worst case.
    """
    if _is_smooth(length, _LARGEST_RADIX):
        return length
    return 2 << (2 * length - 2).bit_length()


def _is_smooth(length: int, largest_factor: int) -> bool:
    for factor in range(2, largest_factor + 1):
        while length > 1 and length % factor == 0:
            length //= factor
    return length == 1
