"""What CUDA 12 keeps of cuSPARSE's legacy API: conversions, sorts and sums."""

from typing import Any, final

import numpy

from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.compute.libraries.cusparse.matrices import (
    INDEX,
    SparseMatrix,
    check_base,
    compress,
    expand,
    fill_pattern,
    legacy_csr,
)
from pytest_devmem.compute.libraries.operands import (
    Array,
    DType,
    cuda_dtype,
    matrix,
    vector,
)
from pytest_devmem.compute.libraries.wrappers import Routines

_BY_ROW = 0  # cusparseDirection_t
_PATTERN = numpy.dtype(bool)  # the type given for a matrix whose values are not used


def _kept(values: Array, tolerance: complex) -> Array:
    return ~(abs(values) <= tolerance.real)


@final
class Legacy(Routines):
    """A matrix's descriptor can only say that it is general and counts from 0, so none is kept."""

    def setMatIndexBase(self, descriptor: int, base: int) -> None:
        check_base(base)

    def setMatType(self, descriptor: int, kind: int) -> None:
        if kind:
            raise not_simulated("a sparse matrix that is stored as one triangle")

    # Conversions

    def xcoo2csr(self, handle: int, rows: int, nnz: int, m: int, offsets: int, base: int) -> None:
        check_base(base)
        source, out = vector(rows, nnz, INDEX), vector(offsets, m + 1, INDEX)
        self._runner.run(lambda: compress(source, out), reads=[source], writes=[out])

    def xcsr2coo(self, handle: int, offsets: int, nnz: int, m: int, rows: int, base: int) -> None:
        check_base(base)
        source, out = vector(offsets, m + 1, INDEX), vector(rows, nnz, INDEX)

        def work() -> None:
            expanded = expand(source, nnz)
            out[: expanded.size] = expanded

        self._runner.run(work, reads=[source], writes=[out])

    def csr2cscEx2(self, handle: int, m: int, n: int, nnz: int, *rest: int) -> None:
        values, offsets, columns, new_values, new_offsets, new_rows, kind, numeric, base, *_ = rest
        check_base(base)
        if not numeric:
            raise not_simulated("cusparse.csr2cscEx2 of the structure alone")
        a = legacy_csr(m, n, nnz, offsets, columns, values, cuda_dtype(kind))
        transpose = legacy_csr(n, m, nnz, new_offsets, new_rows, new_values, a.dtype)

        def work() -> None:
            row, column = a.coordinates()
            order = numpy.argsort(column, kind="stable")
            transpose.store(column[order], row[order], a.values[order])

        self._runner.run(work, reads=a.operands(), writes=transpose.operands())

    def nnz(self, dtype: DType, handle: int, direction: int, m: int, n: int, *rest: int) -> None:
        _, a, lda, per_line, total = rest
        values, by_row = matrix(a, m, n, lda, dtype), direction == _BY_ROW
        counts, result = vector(per_line, m if by_row else n, INDEX), vector(total, 1, INDEX)

        def work() -> None:
            counts[...] = numpy.count_nonzero(values, axis=int(by_row))
            result.fill(counts.sum())

        self._runner.run(work, reads=[values], writes=[counts, result])

    def nnz_compress(self, dtype: DType, handle: int, m: int, *rest: Any) -> int:
        _, values, offsets, per_row, tolerance = rest
        starts, counts = vector(offsets, m + 1, INDEX), vector(per_row, m, INDEX)
        # Only the last offset says how many values there are.
        nnz = self._runner.fetch(lambda: int(starts[-1]), reads=[starts]) or 0
        items = vector(values, nnz, dtype)

        def work() -> int:
            counts[...] = numpy.bincount(expand(starts, nnz)[_kept(items, tolerance)], minlength=m)
            return int(counts.sum())

        return self._runner.fetch(work, reads=[starts, items], writes=[counts]) or 0

    def csr2csr_compress(self, dtype: DType, handle: int, m: int, n: int, *rest: Any) -> None:
        _, values, columns, offsets, nnz, per_row, *results, tolerance = rest
        new_values, new_columns, new_offsets = results
        a = legacy_csr(m, n, nnz, offsets, columns, values, dtype)
        counts = vector(per_row, m, INDEX)
        total = self._runner.fetch(lambda: int(counts.sum()), reads=[counts]) or 0
        out = legacy_csr(m, n, total, new_offsets, new_columns, new_values, dtype)

        def work() -> None:
            row, column = a.coordinates()
            kept = numpy.flatnonzero(_kept(a.values[: row.size], tolerance))
            out.store(row[kept], column[kept], a.values[kept])

        self._runner.run(work, reads=[counts, *a.operands()], writes=out.operands())

    # Sorts. Each also reorders a permutation, by which CuPy then gathers the values.

    def createIdentityPermutation(self, handle: int, n: int, permutation: int) -> None:
        out = vector(permutation, n, INDEX)
        self._runner.run(lambda: numpy.copyto(out, numpy.arange(n, dtype=INDEX)), writes=[out])

    def xcsrsort(self, handle: int, m: int, n: int, nnz: int, descriptor: int, *rest: int) -> None:
        offsets, columns, permutation, _ = rest
        starts = vector(offsets, m + 1, INDEX)
        minor, positions = vector(columns, nnz, INDEX), vector(permutation, nnz, INDEX)

        def work() -> None:
            major = expand(starts, nnz)
            order = numpy.lexsort([minor[: major.size], major])
            minor[: major.size], positions[: major.size] = minor[order], positions[order]

        self._runner.run(work, reads=[starts], updates=[minor, positions])

    def xcscsort(self, handle: int, m: int, n: int, *rest: int) -> None:
        self.xcsrsort(handle, n, m, *rest)

    def xcoosortByRow(self, handle: int, m: int, n: int, nnz: int, *rest: int) -> None:
        rows, columns, positions = arrays = [vector(address, nnz, INDEX) for address in rest[:3]]

        def work() -> None:
            order = numpy.lexsort([columns, rows])
            rows[...], columns[...], positions[...] = rows[order], columns[order], positions[order]

        self._runner.run(work, updates=arrays)

    def xcoosortByColumn(self, handle: int, m: int, n: int, nnz: int, *rest: int) -> None:
        rows, columns, *tail = rest
        self.xcoosortByRow(handle, n, m, nnz, columns, rows, *tail)

    # Sums

    def xcsrgeam2Nnz(self, handle: int, m: int, n: int, *rest: int) -> None:
        _, nnz_a, offsets_a, columns_a, _, nnz_b, offsets_b, columns_b, _, offsets, total, _ = rest
        a = legacy_csr(m, n, nnz_a, offsets_a, columns_a, 0, _PATTERN)
        b = legacy_csr(m, n, nnz_b, offsets_b, columns_b, 0, _PATTERN)
        starts, result = vector(offsets, m + 1, INDEX), vector(total, 1, INDEX)

        def work() -> None:
            starts[...] = (a.pattern() + b.pattern()).tocsr().indptr
            result.fill(starts[-1])

        self._runner.run(work, reads=[*a.structure(), *b.structure()], writes=[starts, result])

    def csrgeam2(self, dtype: DType, handle: int, m: int, n: int, *rest: int) -> None:
        def term(
            factor: int, descriptor: int, nnz: int, values: int, offsets: int, columns: int
        ) -> tuple[Array, SparseMatrix]:
            a = legacy_csr(m, n, nnz, offsets, columns, values, dtype)
            return self._runner.scalar(factor, dtype), a

        (alpha, a), (beta, b) = term(*rest[:6]), term(*rest[6:12])
        _, values, offsets, columns, _ = rest[12:]
        starts = vector(offsets, m + 1, INDEX)
        nnz = self._runner.fetch(lambda: int(starts[-1]), reads=[starts]) or 0
        out = legacy_csr(m, n, nnz, offsets, columns, values, dtype)

        def work() -> None:
            total = a.load() * alpha[()] + b.load() * beta[()]
            out.store(*fill_pattern(a.pattern() + b.pattern(), total))

        reads = [alpha, beta, starts, *a.operands(), *b.operands()]
        self._runner.run(work, reads=reads, writes=out.operands())
