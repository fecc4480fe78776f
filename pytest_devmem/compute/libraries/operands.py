"""The operands of a library call, as NumPy views of the memory that its pointers lead to.

Making a view touches no memory. So a stand-in first describes every operand, and then hands the
views and its arithmetic to a `Runner`, which checks them before anything is read or written.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy
from numpy.typing import DTypeLike, NDArray

from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.compute.views import view

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = numpy.dtype[Any]

# By cudaDataType. NumPy knows bfloat16 once ml_dtypes is imported, as it is if such arrays exist.
CUDA_TYPES = {
    0: "f4",
    1: "f8",
    2: "f2",
    3: "i1",
    4: "c8",
    5: "c16",
    8: "u1",
    10: "i4",
    14: "bfloat16",
}
TRANSPOSE, CONJUGATE_TRANSPOSE = 1, 2  # of both cublasOperation_t and cusparseOperation_t


class BadOperand(RuntimeError):
    """A library call was given sizes, addresses or indices that a card would fail on."""


def cuda_dtype(code: int) -> DType:
    """The NumPy type of a `cudaDataType`."""
    if code not in CUDA_TYPES:
        raise not_simulated(f"a library call on cudaDataType {code}")
    return numpy.dtype(CUDA_TYPES[code])


def real_dtype(dtype: DType) -> DType:
    """The type of one part of a complex number. A real type is its own."""
    return numpy.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def wide_dtype(dtype: DType) -> DType:
    """The type to sum products in. Halves take single precision, and integers stay exact."""
    if dtype.kind in "iu":
        return numpy.dtype(numpy.float64)
    return numpy.dtype(numpy.float32) if dtype.itemsize < 4 else dtype


def strided(address: int, shape: Sequence[int], dtype: DTypeLike, steps: Sequence[int]) -> Array:
    """A view whose `steps` count items, as the libraries' strides do."""
    if min(shape, default=0) < 0:
        raise BadOperand(f"the size {min(shape)} is negative")
    if not address and 0 not in shape:
        raise BadOperand("a pointer is null")
    itemsize = numpy.dtype(dtype).itemsize
    try:
        return view(address, shape, dtype, [step * itemsize for step in steps])
    except (OverflowError, ValueError):
        raise BadOperand(f"no memory holds the shape {tuple(shape)} at {address:#x}") from None


def vector(address: int, length: int, dtype: DTypeLike, step: int = 1) -> Array:
    """A BLAS vector. With a negative step, its last item is the one at `address`."""
    items = strided(address, [length], dtype, [abs(step)])
    return items[::-1] if step < 0 else items


def matrix(address: int, rows: int, columns: int, leading: int, dtype: DTypeLike) -> Array:
    """A column-major matrix whose columns start `leading` items apart."""
    return matrices(address, 1, 0, rows, columns, leading, dtype)[0]  # type: ignore[no-any-return]


def matrices(
    address: int, count: int, step: int, rows: int, columns: int, leading: int, dtype: DTypeLike
) -> Array:
    """A stack of column-major matrices that start `step` items apart."""
    if leading < rows and columns > 1:
        raise BadOperand(f"the leading dimension {leading} is less than the {rows} rows")
    return strided(address, [count, rows, columns], dtype, [step, 1, leading])


def stored_shape(operation: int, rows: int, columns: int) -> tuple[int, int]:
    """The shape in memory of a matrix that is `rows` by `columns` after the operation."""
    return (columns, rows) if operation else (rows, columns)


def operate(operation: int, values: Array) -> Array:
    """Applies a `cublasOperation_t` or `cusparseOperation_t` to a matrix, or a stack of them."""
    if operation == CONJUGATE_TRANSPOSE and values.dtype.kind == "c":
        values = values.conj()
    return values.swapaxes(-1, -2) if operation >= TRANSPOSE else values


def update(target: Array, alpha: Array, values: Array, beta: Array) -> None:
    """Sets `target` to `alpha * values + beta * target`. A factor of 0 also hides a NaN."""
    if alpha != 1:
        values = numpy.zeros_like(values) if alpha == 0 else alpha * values
    if beta != 0:
        values = values + (target if beta == 1 else beta * target)
    target[...] = values
