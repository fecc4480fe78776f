"""Where a plan's input and output lie in memory, and the transform between them.

It is NumPy's FFT that computes. SciPy's would not do, since a test may have made CuPy its backend.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy

from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.compute.libraries.operands import (
    Array,
    BadOperand,
    DType,
    strided,
)

_FORWARD, _INVERSE = -1, 1
_REAL_TYPES = {0: "f4", 1: "f8", 2: "f2", 14: "bfloat16"}  # by cudaDataType
_COMPLEX_TYPES = {4: "c8", 5: "c16"}
_PAIRS = {6: "f2", 15: "bfloat16"}  # NumPy has no such complex types, so records stand for them


class Side(NamedTuple):
    """How the input or the output of a plan lies in memory, counted in items."""

    cuda_type: int
    embedding: Sequence[int] | None = None  # None: packed, whatever the two numbers below say
    stride: int = 1
    distance: int = 0

    @property
    def dtype(self) -> DType:
        """The type of one item."""
        if part := _PAIRS.get(self.cuda_type):
            return numpy.dtype([("real", part), ("imag", part)])
        if name := (_REAL_TYPES | _COMPLEX_TYPES).get(self.cuda_type):
            return numpy.dtype(name)
        raise not_simulated(f"an FFT of cudaDataType {self.cuda_type}")

    @property
    def is_real(self) -> bool:
        """Whether the items are real numbers."""
        return self.cuda_type in _REAL_TYPES


@dataclasses.dataclass(frozen=True)
class Layout:
    """A batch of transforms of one shape."""

    shape: Sequence[int]
    batch: int
    source: Side
    target: Side

    def view(self, side: Side, address: int, in_place: bool) -> Array:
        """The batch as the first axis, followed by the axes that are transformed."""
        *outer, last = self.shape
        half = last // 2 + 1
        if (self.source.is_real or self.target.is_real) and not side.is_real:
            last = half
        embedding, stride, distance = side.embedding, side.stride, side.distance
        if embedding is None:
            # In place, each real row is padded to the length of its complex half.
            embedding, stride = [*outer, 2 * half if in_place and side.is_real else last], 1
            distance = math.prod(embedding)
        steps = [stride * math.prod(embedding[axis + 1 :]) for axis in range(len(self.shape))]
        return strided(address, [self.batch, *outer, last], side.dtype, [distance, *steps])

    def transform(self, values: Array, direction: int) -> Array:
        """cuFFT scales in neither direction. A real transform has only one."""
        if values.dtype.names:
            values = numpy.stack([values["real"], values["imag"]], -1).astype("f4", order="C")
            values = values.view(numpy.complex64)[..., 0]
        elif values.itemsize < 4:
            values = values.astype(numpy.float32)
        axes = range(1, values.ndim)
        if self.source.is_real:
            return numpy.fft.rfftn(values, self.shape, axes)
        if self.target.is_real:
            return numpy.fft.irfftn(values, self.shape, axes, norm="forward")
        if direction == _FORWARD:
            return numpy.fft.fftn(values, self.shape, axes)
        if direction == _INVERSE:
            return numpy.fft.ifftn(values, self.shape, axes, norm="forward")
        raise BadOperand(f"{direction} is not the direction of an FFT")


def store(out: Array, result: Array) -> None:
    """Writes the result of `Layout.transform` to the view of the output."""
    if out.dtype.names:
        out["real"], out["imag"] = result.real, result.imag
    else:
        out[...] = result
