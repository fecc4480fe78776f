"""BLAS levels 1 and 2: vectors with vectors, and matrices with vectors."""

import functools
import re
from collections.abc import Callable
from typing import Any, final

import numpy

from pytest_devmem.card.simulated import StandIn
from pytest_devmem.compute.libraries.lapack import LOWER
from pytest_devmem.compute.libraries.operands import (
    Array,
    DType,
    matrix,
    operate,
    real_dtype,
    stored_shape,
    vector,
)
from pytest_devmem.compute.libraries.wrappers import PREFIXES, Routines

_ONE = numpy.array(True)  # as a factor, it changes no type


def _forwards(address: int, n: int, dtype: DType, step: int) -> Array:
    """A routine that takes one vector treats it as empty unless its size and step are positive."""
    return vector(address, n if min(n, step) > 0 else 0, dtype, step)


def _magnitudes(x: Array) -> Array:
    """BLAS measures a complex number by the sum of its parts' sizes."""
    return abs(x.real) + abs(x.imag) if x.dtype.kind == "c" else abs(x)


@final
class Vectors(Routines):
    """A call that ends in a `result` pointer writes to the host or to the device."""

    def find(self, name: str) -> StandIn | None:
        # These names have a second letter, for the result's or the factor's type.
        if found := re.fullmatch(r"(?:i|s(?=c)|d(?=z))([sdcz])(amax|amin|asum|nrm2)", name):
            return functools.partial(getattr(self, found[2]), PREFIXES[found[1]])
        if name in ("csscal", "zdscal"):
            return functools.partial(self._scale, PREFIXES[name[1]], PREFIXES[name[0]])
        return super().find(name)

    def _reduce(self, result: int, dtype: DType, work: Callable[[], Any], *reads: Array) -> None:
        out = vector(result, 1, dtype)
        self._runner.run(lambda: out.fill(work()), reads=reads, writes=[out])

    def _position(self, find: Callable[[Array], Any], x: Array, result: int) -> None:
        self._reduce(result, numpy.dtype("i4"), lambda: x.size and find(_magnitudes(x)) + 1, x)

    def amax(self, dtype: DType, handle: int, n: int, x: int, incx: int, result: int) -> None:
        self._position(numpy.argmax, _forwards(x, n, dtype, incx), result)

    def amin(self, dtype: DType, handle: int, n: int, x: int, incx: int, result: int) -> None:
        self._position(numpy.argmin, _forwards(x, n, dtype, incx), result)

    def asum(self, dtype: DType, handle: int, n: int, x: int, incx: int, result: int) -> None:
        items = _forwards(x, n, dtype, incx)
        self._reduce(result, real_dtype(dtype), lambda: _magnitudes(items).sum(), items)

    def nrm2(self, dtype: DType, handle: int, n: int, x: int, incx: int, result: int) -> None:
        items = _forwards(x, n, dtype, incx)

        def norm() -> Any:
            import scipy.linalg  # unlike NumPy's, its norm does not overflow on the squares

            return scipy.linalg.norm(items, check_finite=False) if items.size else 0

        self._reduce(result, real_dtype(dtype), norm, items)

    def dot(
        self, dtype: DType, handle: int, n: int, x: int, incx: int, y: int, incy: int, result: int
    ) -> None:
        left, right = vector(x, n, dtype, incx), vector(y, n, dtype, incy)
        self._reduce(result, dtype, lambda: left @ right, left, right)

    dotu = dot

    def dotc(
        self, dtype: DType, handle: int, n: int, x: int, incx: int, y: int, incy: int, result: int
    ) -> None:
        left, right = vector(x, n, dtype, incx), vector(y, n, dtype, incy)
        self._reduce(result, dtype, lambda: numpy.vdot(left, right), left, right)

    def axpy(
        self, dtype: DType, handle: int, n: int, alpha: int, x: int, incx: int, y: int, incy: int
    ) -> None:
        items, factor = vector(x, n, dtype, incx), self._runner.scalar(alpha, dtype)
        self._runner.accumulate(vector(y, n, dtype, incy), factor, lambda: items, _ONE, items)

    def scal(self, dtype: DType, *arguments: int) -> None:
        self._scale(dtype, dtype, *arguments)

    def _scale(
        self, factor_type: DType, dtype: DType, handle: int, n: int, alpha: int, x: int, incx: int
    ) -> None:
        items, factor = _forwards(x, n, dtype, incx), self._runner.scalar(alpha, factor_type)
        self._runner.run(
            lambda: numpy.multiply(items, factor, out=items), reads=[factor], updates=[items]
        )

    def gemv(self, dtype: DType, handle: int, trans: int, m: int, n: int, *rest: int) -> None:
        alpha, a, lda, x, incx, beta, y, incy = rest
        rows, columns = stored_shape(trans, m, n)
        left, right = matrix(a, m, n, lda, dtype), vector(x, columns, dtype, incx)
        self._runner.accumulate(
            vector(y, rows, dtype, incy),
            self._runner.scalar(alpha, dtype),
            lambda: operate(trans, left) @ right,
            self._runner.scalar(beta, dtype),
            left,
            right,
        )

    def ger(self, dtype: DType, *arguments: int) -> None:
        self._add_outer_product(False, dtype, *arguments)

    geru = ger

    def gerc(self, dtype: DType, *arguments: int) -> None:
        self._add_outer_product(True, dtype, *arguments)

    def _add_outer_product(self, conjugate: bool, dtype: DType, handle: int, *rest: int) -> None:
        m, n, alpha, x, incx, y, incy, a, lda = rest
        left, right = vector(x, m, dtype, incx), vector(y, n, dtype, incy)
        self._runner.accumulate(
            matrix(a, m, n, lda, dtype),
            self._runner.scalar(alpha, dtype),
            lambda: numpy.outer(left, right.conj() if conjugate else right),
            _ONE,
            left,
            right,
        )

    def sbmv(self, dtype: DType, handle: int, uplo: int, n: int, k: int, *rest: int) -> None:
        alpha, a, lda, x, incx, beta, y, incy = rest
        bands, items = matrix(a, k + 1, n, lda, dtype), vector(x, n, dtype, incx)

        def product() -> Array:
            total: Array = bands[0 if uplo == LOWER else k] * items
            for offset in range(1, min(k + 1, n)):
                band = bands[offset, :-offset] if uplo == LOWER else bands[k - offset, offset:]
                total[offset:] += band * items[:-offset]
                total[:-offset] += band * items[offset:]
            return total

        factors = self._runner.scalar(alpha, dtype), self._runner.scalar(beta, dtype)
        out = vector(y, n, dtype, incy)
        self._runner.accumulate(out, factors[0], product, factors[1], bands, items)
