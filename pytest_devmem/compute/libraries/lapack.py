"""LAPACK's factorisations and solves, in place on views. cuBLAS and cuSOLVER both offer them.

Pivots count from 1 and a result of 0 means success, as in LAPACK. SciPy is imported on first use,
because it takes long to import.
"""

import functools
from typing import Any

import numpy

from pytest_devmem.compute.libraries.operands import Array, BadOperand, DType, operate

LOWER, UPPER = 0, 1  # cublasFillMode_t


def routine(name: str, values: Array) -> Any:
    """SciPy's wrapper of the LAPACK routine for the type of `values`."""
    return _routine(name, values.dtype)


@functools.cache
def _routine(name: str, dtype: DType) -> Any:
    import scipy.linalg

    return scipy.linalg.get_lapack_funcs(name, dtype=dtype)


def factor_lu(a: Array, pivots: Array) -> int:
    """With an empty `pivots`, rows are not exchanged."""
    if not a.size:
        return 0
    if pivots.size:
        a[...], exchanges, info = routine("getrf", a)(a)
        pivots[...] = exchanges + 1
        return int(info)
    for k in range(min(a.shape)):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= numpy.outer(a[k + 1 :, k], a[k, k + 1 :])
    return int(first_zeros(a.diagonal()))


def first_zeros(diagonals: Array) -> Array:
    """Along the last axis, the position of the first zero, counting from 1, or 0 for none."""
    zeros = diagonals == 0
    return numpy.where(zeros.any(axis=-1), zeros.argmax(axis=-1) + 1, 0)


def row_exchanges(pivots: Array, rows: int) -> Array:
    """Pivots as SciPy takes them, for one matrix or a stack. With none, each row stays in place."""
    if not pivots.shape[-1]:
        return numpy.tile(numpy.arange(rows, dtype=numpy.int32), (*pivots.shape[:-1], 1))
    if pivots.size and (pivots.min() < 1 or pivots.max() > rows):  # LAPACK would trust them
        raise BadOperand(f"a pivot is outside the {rows} rows of the matrix")
    return pivots - 1


def solve_lu(operation: int, factors: Array, exchanges: Array, b: Array) -> None:
    """Replaces `b` with the solution, given what `factor_lu` left and its `row_exchanges`."""
    if b.size:
        b[...], _ = routine("getrs", b)(factors, exchanges, b, operation)


def factor_cholesky(fill: int, a: Array) -> int:
    """Reads and writes only the triangle that `fill` names."""
    if not a.size:
        return 0
    a[...], info = routine("potrf", a)(a, lower=fill == LOWER, clean=False)
    if info > 0:  # callers of cuSOLVER look for the NaNs that a negative pivot's root spreads
        rest = a[info - 1 :, info - 1 :]
        (rest if fill == LOWER else rest.T)[numpy.tri(len(rest), dtype=bool)] = numpy.nan
    return int(info)


def solve_cholesky(fill: int, factor: Array, b: Array) -> None:
    """Replaces `b` with the solution, given what `factor_cholesky` left."""
    if b.size:
        b[...], _ = routine("potrs", b)(factor, b, lower=fill == LOWER)


def solve_triangle(
    side: int, fill: int, operation: int, unit: int, alpha: Array, a: Array, b: Array
) -> None:
    """BLAS's `trsm`. A `side` of 1 puts the matrix to the right of the unknowns."""
    import scipy.linalg

    if b.size:
        lower = (fill == LOWER) != bool(operation)
        solve = scipy.linalg.get_blas_funcs("trsm", dtype=b.dtype)
        b[...] = solve(alpha.item(), operate(operation, a), b, side=side, lower=lower, diag=unit)
