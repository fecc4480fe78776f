"""cuSPARSE's incomplete LU and Cholesky factorisations, which add no entries and do not pivot."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import final

import numpy

from pytest_devmem.compute.libraries.cusparse.matrices import INDEX, SparseMatrix, legacy_csr
from pytest_devmem.compute.libraries.operands import Array, DType, vector
from pytest_devmem.compute.libraries.runner import LeftOut, Runner
from pytest_devmem.compute.libraries.wrappers import Handles, Routines

_ZERO_PIVOT = 9  # cusparseStatus_t
Rows = list[dict[int, int]]  # for each row, the positions of its entries by their sorted columns


def _rows(a: SparseMatrix) -> Rows:
    columns = a.coordinates()[1].tolist()
    return [
        dict(zip(columns[start:end], range(start, end), strict=True))
        for start, end in itertools.pairwise(a.major.tolist())
    ]


def _factor_lu(rows: Rows, values: Array) -> None:
    for row, entries in enumerate(rows):
        for k in (column for column in entries if column < row):
            values[entries[k]] /= values[rows[k][k]] if k in rows[k] else 0
            for column, above in rows[k].items():
                if column > k and column in entries:
                    values[entries[column]] -= values[entries[k]] * values[above]


def _factor_cholesky(rows: Rows, values: Array) -> None:
    """Reads and writes only the lower triangle. A pivot that is not positive becomes 0."""
    for row, entries in enumerate(rows):
        for k in (column for column in entries if column <= row):
            shared = (column for column in entries if column < k and column in rows[k])
            rest = values[entries[k]] - sum(
                values[entries[column]] * values[rows[k][column]].conj() for column in shared
            )
            if k == row:
                values[entries[k]] = numpy.sqrt(max(rest.real, 0))
            else:
                values[entries[k]] = rest / (values[rows[k][k]] if k in rows[k] else 0)


def _first_missing(present: Array, rows: int) -> int:
    missing = numpy.setdiff1d(numpy.arange(rows), present)
    return int(missing[0]) if missing.size else -1


@dataclasses.dataclass
class _Info:
    """What the latest call found. It is on the device until the host asks for it."""

    zero_pivot: int | None = -1  # the first row with one, -1 for none, or None if it is unknown


@final
class IncompleteFactors(Routines):
    """An analysis looks for a missing pivot, and the factorisation also for a pivot of 0."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._infos: Handles[_Info] = Handles()

    def createCsrilu02Info(self) -> int:
        return self._infos.add(_Info())

    def destroyCsrilu02Info(self, info: int) -> None:
        self._infos.pop(info, None)

    def csrilu02_analysis(self, dtype: DType, handle: int, m: int, nnz: int, *rest: int) -> None:
        _, values, offsets, columns, info, _, _ = rest
        a, found = legacy_csr(m, m, nnz, offsets, columns, values, dtype), self._infos[info]

        def work() -> None:
            row, column = a.coordinates()
            found.zero_pivot = _first_missing(row[row == column], m)

        found.zero_pivot = None
        self._runner.run(work, reads=a.structure())

    def _factor(
        self, factor: Callable[[Rows, Array], None], dtype: DType, handle: int, *rest: int
    ) -> None:
        m, nnz, _, values, offsets, columns, info, _, _ = rest
        a, found = legacy_csr(m, m, nnz, offsets, columns, values, dtype), self._infos[info]

        def work() -> None:
            factor(_rows(a), a.values)
            row, column = a.coordinates()
            found.zero_pivot = _first_missing(row[(row == column) & (a.values[: row.size] != 0)], m)

        found.zero_pivot = None
        self._runner.run(work, reads=a.structure(), updates=[a.values])

    csrilu02 = functools.partialmethod(_factor, _factor_lu)
    csric02 = functools.partialmethod(_factor, _factor_cholesky)

    def xcsrilu02_zeroPivot(self, handle: int, info: int, position: int) -> None:
        from cupy_backends.cuda.libs import cusparse

        found, out = self._infos[info], vector(position, 1, INDEX)

        def work() -> int:
            if found.zero_pivot is None:
                raise LeftOut
            out.fill(found.zero_pivot)
            return found.zero_pivot

        row = self._runner.fetch(work, writes=[out])
        if row is not None and row >= 0:
            raise cusparse.CuSparseError(_ZERO_PIVOT)

    createCsric02Info, destroyCsric02Info = createCsrilu02Info, destroyCsrilu02Info
    csric02_analysis, xcsric02_zeroPivot = csrilu02_analysis, xcsrilu02_zeroPivot
