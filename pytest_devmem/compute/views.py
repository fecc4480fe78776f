"""NumPy's views of emulated memory. That is mapped host memory, so any address can be viewed."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy
from numpy.typing import DTypeLike, NDArray

from pytest_devmem.card.memory import ByteRange


def view(
    address: int, shape: Sequence[int], dtype: DTypeLike, strides: Sequence[int] | None = None
) -> NDArray[Any]:
    """A writable NumPy array on the memory at `address`. Strides are in bytes; C order if None.

    Raises ValueError if part of it would lie outside the range of addresses.
    """
    item = numpy.dtype(dtype)
    if 0 in shape:
        return numpy.empty(shape, item)
    if strides is None:
        steps = [item.itemsize]
        for length in reversed(shape[1:]):
            steps.append(steps[-1] * length)
        strides = steps[::-1][: len(shape)]
    low, high = _reach(shape, strides, item.itemsize)
    if address + low < 1 or address + high > len(_ALL_MEMORY):
        raise ValueError(f"no array of the shape {tuple(shape)} fits at {address:#x}")
    buffer = memoryview(_ALL_MEMORY)[address + low - 1 : address + high - 1]
    return numpy.ndarray(shape, item, buffer, -low, strides)


def span_of(array: NDArray[Any]) -> ByteRange:
    """The bytes that a view covers, with the gaps between its items."""
    low, high = _reach(array.shape, array.strides, array.itemsize)
    return ByteRange(array.__array_interface__["data"][0] + low, high - low)


def _reach(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """The offsets, from the first item, of an array's lowest byte and of the one past its last."""
    steps = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(step for step in steps if step < 0), sum(s for s in steps if s > 0) + itemsize


# One buffer over every address but 0. ctypes would keep a new type for each size of view.
_ALL_MEMORY = (ctypes.c_char * ((1 << 63) - 1)).from_address(1)
