"""cuFFT's work sizes. A query makes a plan, whose only block is its work area, and runs nothing."""

import math

SETUP = """
import cupy as cp
from cupy.cuda import cufft

def plan(kind, shape, batch):
    code = getattr(cufft, "CUFFT_" + kind)
    if len(shape) == 1:
        return cufft.Plan1d(shape[0], code, batch)
    # With no embedding, cuFFT takes the data to be packed, and ignores strides and distances.
    return cufft.PlanNd(shape, None, 1, 1, None, 1, 1, code, batch, "C", len(shape) - 1, None)
"""
_MOST_POINTS = 1 << 27  # NVIDIA's worst case for these is 16 GiB.
_LENGTHS = [
    *(2**k for k in (4, 8, 10, 12, 13, 14, 15, 16, 18, 20, 22, 24, 27)),
    *(2**k + 1 for k in (6, 10, 12, 16, 20, 24)),
    *(100, 1000, 3**7, 5**6, 7**5, 44100, 10**5, 10**6, 3**13, 10**7, 10**8),  # smooth
    *(11 * 1024, 13 * 10**4, 127 * 1024, 131 * 1024, 2 * 10007),  # one larger prime factor
    *(17, 127, 131, 1009, 4099, 10007, 1000003, 10000019, 100000007),  # primes
]
_SHAPES = [
    *((n, n) for n in (64, 100, 127, 131, 512, 1000, 1009, 1025, 2048, 4096, 8192)),
    *((n, n, n) for n in (32, 100, 131, 256, 257, 512)),
    *((100, 700), (100, 1100), (1009, 1024), (1024, 1009), (16, 2**20), (2**20, 16)),
    *((32, 512, 512), (131, 256, 256), (256, 256, 131)),
]
QUERIES = [
    f"plan({kind!r}, {shape}, {batch})"
    for shape in [*((n,) for n in _LENGTHS), *_SHAPES]
    for batch in (1, 3, 32, 1000, 65536)
    for kind in ("C2C", "R2C", "C2R", "Z2Z", "D2Z", "Z2D")
    if batch * math.prod(shape) <= _MOST_POINTS
]
