"""cuBLAS's triangular solves, and its batched LU routines."""

from typing import final

import numpy

from pytest_devmem.compute.libraries import lapack
from pytest_devmem.compute.libraries.operands import Array, DType, matrix, strided, vector
from pytest_devmem.compute.libraries.wrappers import Routines


def _pivot_table(address: int, count: int, n: int) -> Array:
    """A row for each matrix. A null pointer, which turns pivoting off, gives empty rows."""
    return strided(address, [count, n if address else 0], numpy.int32, [n, 1])


@final
class Solves(Routines):
    """A batched routine takes tables of pointers, and reports on each matrix in `info`."""

    def trsm(self, dtype: DType, handle: int, *arguments: int) -> None:
        side, uplo, trans, diag, m, n, alpha, a, lda, b, ldb = arguments
        order = n if side else m
        triangle, out = matrix(a, order, order, lda, dtype), matrix(b, m, n, ldb, dtype)
        factor = self._runner.scalar(alpha, dtype)
        self._runner.run(
            lambda: lapack.solve_triangle(side, uplo, trans, diag, factor, triangle, out),
            reads=[factor, triangle],
            updates=[out],
        )

    def trsmBatched(self, dtype: DType, handle: int, *arguments: int) -> None:
        side, uplo, trans, diag, m, n, alpha, a, lda, b, ldb, count = arguments
        order = n if side else m
        triangles = self._runner.batch(a, count, order, order, lda, dtype)
        results = self._runner.batch(b, count, m, n, ldb, dtype)
        factor = self._runner.scalar(alpha, dtype)

        def work() -> None:
            for triangle, out in zip(triangles, results, strict=True):
                lapack.solve_triangle(side, uplo, trans, diag, factor, triangle, out)

        reads = [factor, *triangles.memory]
        self._runner.run(work, reads=reads, updates=self._runner.changed(results))

    def getrfBatched(self, dtype: DType, handle: int, *arguments: int) -> None:
        n, a, lda, ipiv, info, count = arguments
        batch = self._runner.batch(a, count, n, n, lda, dtype)
        pivots, reports = _pivot_table(ipiv, count, n), vector(info, count, numpy.int32)

        def work() -> None:
            reports[...] = list(map(lapack.factor_lu, batch, pivots))

        self._runner.run(work, writes=[pivots, reports], updates=self._runner.changed(batch))

    def getrsBatched(self, dtype: DType, handle: int, *arguments: int) -> None:
        trans, n, nrhs, a, lda, ipiv, b, ldb, info, count = arguments
        batch, pivots = self._runner.batch(a, count, n, n, lda, dtype), _pivot_table(ipiv, count, n)
        results = self._runner.batch(b, count, n, nrhs, ldb, dtype)
        self._runner.on_host(info, 1, numpy.int32).fill(0)  # it only reports bad arguments

        def work() -> None:
            steps = zip(batch, lapack.row_exchanges(pivots, n), results, strict=True)
            for factors, exchanges, out in steps:
                lapack.solve_lu(trans, factors, exchanges, out)

        reads = [pivots, *batch.memory]
        self._runner.run(work, reads=reads, updates=self._runner.changed(results))

    def getriBatched(self, dtype: DType, handle: int, *arguments: int) -> None:
        n, a, lda, ipiv, c, ldc, info, count = arguments
        batch, pivots = self._runner.batch(a, count, n, n, lda, dtype), _pivot_table(ipiv, count, n)
        inverses = self._runner.batch(c, count, n, n, ldc, dtype)
        reports = vector(info, count, numpy.int32)

        def work() -> None:
            identity, diagonals = numpy.eye(n, dtype=dtype), numpy.empty((count, n), dtype)
            steps = zip(batch, lapack.row_exchanges(pivots, n), inverses, diagonals, strict=True)
            for factors, exchanges, out, diagonal in steps:
                out[...], diagonal[...] = identity, factors.diagonal()
                lapack.solve_lu(0, factors, exchanges, out)
            reports[...] = lapack.first_zeros(diagonals) if n else 0

        self._runner.run(
            work,
            reads=[pivots, *batch.memory],
            writes=[reports],
            updates=self._runner.changed(inverses),
        )
