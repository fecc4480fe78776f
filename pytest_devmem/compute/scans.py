"""CuPy's prefix sums of many integers, done by NumPy. Every boolean mask needs one.

Their kernels wait at a dozen barriers for each item, which is the emulator's slowest kind of work.
A sum of integers is the same in any order, so nothing is lost.
"""

import re
import struct
from collections.abc import Sequence
from typing import Any

import numpy
from numpy.typing import NDArray

from pytest_devmem import _native
from pytest_devmem.compute.views import view

_FEWEST_BLOCKS, _CHUNK = 32, 512
_TYPES = {"bool": "?", "int": "i", "unsigned int": "I", "long long": "q", "unsigned long long": "Q"}
# By each kernel's name: its threads in a block, and the statement that shows it to be a sum.
KERNELS = {
    "cupy_bsum_shfl": (_CHUNK // 2, "x += a[2*i + 1];"),
    "cupy_scan_naive": (_CHUNK, "x += b[block_id - 1];"),
}
_VECTOR = struct.Struct("Qqqq")  # a CArray of one dimension: its address, size, shape and stride


def _vector(argument: bytes, dtype: str) -> NDArray[Any]:
    address, size, _, stride = _VECTOR.unpack(argument)
    return view(address, [size], dtype, [stride])


def compute(name: str, source: str, blocks: int, threads: int, arguments: Sequence[bytes]) -> bool:
    """Does a launch of one of those kernels. False if it is any other, or too small to matter."""
    if blocks < _FEWEST_BLOCKS or name not in KERNELS:
        return False
    types = {alias: _TYPES.get(c) for c, alias in re.findall(r"typedef ([a-z ]+) ([TO]);", source)}
    given, summed, arrays = types.get("T"), types.get("O"), arguments[:-1]
    is_known = threads == KERNELS[name][0] and KERNELS[name][1] in source and summed != "?"
    if not (is_known and given and summed) or any(len(each) != _VECTOR.size for each in arrays):
        return False
    with _native.Untracked():
        if name == "cupy_bsum_shfl":
            items, sums = map(_vector, arrays, (given, summed))
            sums[:] = _in_chunks(items, blocks, summed).sum(1, summed)
        else:
            sums, items, result = map(_vector, arrays, (summed, given, summed))
            chunks = _in_chunks(items, blocks, summed)
            chunks[1:, 0] += sums[: blocks - 1]
            result[:] = chunks.cumsum(1, summed, chunks).ravel()[: items.size]
    return True


def _in_chunks(items: NDArray[Any], count: int, dtype: str) -> NDArray[Any]:
    """A copy with a row for each block, and zeros after the last item."""
    padded = numpy.zeros(count * _CHUNK, dtype)
    padded[: items.size] = items
    return padded.reshape(count, _CHUNK)
