"""cuSPARSE's solves of tridiagonal and pentadiagonal systems."""

from collections.abc import Sequence
from typing import final

import numpy

from pytest_devmem.compute.libraries import lapack
from pytest_devmem.compute.libraries.operands import Array, DType, matrix, strided, vector
from pytest_devmem.compute.libraries.wrappers import Routines


def _solve(diagonals: Sequence[Array], x: Array) -> None:
    """In place. The diagonals run from the lowest up, and item `i` of each is in row `i`."""
    width, rows = len(diagonals) // 2, len(x)
    # LAPACK's form has a diagonal in each row, from the highest down, below room for pivoting.
    bands = numpy.zeros((3 * width + 1, rows), x.dtype)
    for offset, diagonal in enumerate(diagonals, -width):
        length = max(rows - abs(offset), 0)
        first_row, first_column = max(-offset, 0), max(offset, 0)
        bands[2 * width - offset, first_column:][:length] = diagonal[first_row:][:length]
    if x.size:
        _, _, solution, singular = lapack.routine("gbsv", x)(width, width, bands, x)
        x[...] = numpy.nan if singular else solution


@final
class BandedSolves(Routines):
    """Every variant is computed with pivoting. A singular system gives NaNs."""

    def gtsv2(self, dtype: DType, handle: int, m: int, n: int, *rest: int) -> None:
        *pointers, b, ldb, _ = rest
        diagonals, out = [vector(p, m, dtype) for p in pointers], matrix(b, m, n, ldb, dtype)
        self._runner.run(lambda: _solve(diagonals, out), reads=diagonals, updates=[out])

    gtsv2_nopivot = gtsv2

    def gtsv2StridedBatch(self, dtype: DType, handle: int, m: int, *rest: int) -> None:
        *pointers, count, step, _ = rest
        self._solve_each([strided(p, [count, m], dtype, [step, 1]) for p in pointers])

    def gtsvInterleavedBatch(
        self, dtype: DType, handle: int, algorithm: int, m: int, *rest: int
    ) -> None:
        *pointers, count, _ = rest
        self._solve_each([strided(p, [count, m], dtype, [1, count]) for p in pointers])

    gpsvInterleavedBatch = gtsvInterleavedBatch

    def _solve_each(self, operands: list[Array]) -> None:
        """Each operand has a row for each system. The last is their right-hand sides."""

        def work() -> None:
            for *diagonals, x in zip(*operands, strict=True):
                _solve(diagonals, x)

        self._runner.run(work, reads=operands[:-1], updates=operands[-1:])
