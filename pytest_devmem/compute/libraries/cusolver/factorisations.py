"""cuSOLVER's Cholesky, LU, LDL and QR factorisations, and the solves that use them."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import final

import numpy

from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.card.simulated import StandIn
from pytest_devmem.compute.libraries import lapack
from pytest_devmem.compute.libraries.operands import (
    Array,
    BadOperand,
    DType,
    matrix,
    vector,
)
from pytest_devmem.compute.libraries.wrappers import PREFIXES, Routines

_BLOCK = 64  # columns of scratch for each row, with which LAPACK takes its blocked path


@final
class Factorisations(Routines):
    """Each routine reports in `info`, on the device. The workspaces are not used."""

    def find(self, name: str) -> StandIn | None:
        # The second letter is the precision of a first attempt, which is refined to the full one.
        if found := re.fullmatch(r"([sdcz])[a-z](gesv|gels)", name):
            return functools.partial(getattr(self, found[2]), PREFIXES[found[1]])
        return super().find(name)

    def _run(
        self,
        work: Callable[[], int | None],
        info: int,
        *,
        reads: Iterable[Array] = (),
        writes: Iterable[Array] = (),
        updates: Iterable[Array] = (),
    ) -> None:
        report = vector(info, 1, numpy.int32)
        self._runner.run(
            lambda: report.fill(work() or 0), reads=reads, writes=[*writes, report], updates=updates
        )

    def potrf(self, dtype: DType, handle: int, uplo: int, n: int, *rest: int) -> None:
        a, lda, _, _, info = rest
        values = matrix(a, n, n, lda, dtype)
        self._run(lambda: lapack.factor_cholesky(uplo, values), info, updates=[values])

    def potrs(self, dtype: DType, handle: int, uplo: int, n: int, *rest: int) -> None:
        nrhs, a, lda, b, ldb, info = rest
        factor, out = matrix(a, n, n, lda, dtype), matrix(b, n, nrhs, ldb, dtype)
        self._run(
            lambda: lapack.solve_cholesky(uplo, factor, out), info, reads=[factor], updates=[out]
        )

    def potrfBatched(self, dtype: DType, handle: int, uplo: int, n: int, *rest: int) -> None:
        a, lda, info, count = rest
        batch = self._runner.batch(a, count, n, n, lda, dtype)
        reports = vector(info, count, numpy.int32)

        def work() -> None:
            reports[...] = [lapack.factor_cholesky(uplo, values) for values in batch]

        self._runner.run(work, writes=[reports], updates=self._runner.changed(batch))

    def potrsBatched(self, dtype: DType, handle: int, uplo: int, n: int, *rest: int) -> None:
        nrhs, a, lda, b, ldb, info, count = rest
        factors = self._runner.batch(a, count, n, n, lda, dtype)
        results = self._runner.batch(b, count, n, nrhs, ldb, dtype)

        def work() -> None:
            for factor, out in zip(factors, results, strict=True):
                lapack.solve_cholesky(uplo, factor, out)

        self._run(work, info, reads=factors.memory, updates=self._runner.changed(results))

    def getrf(self, dtype: DType, handle: int, m: int, n: int, *rest: int) -> None:
        a, lda, _, ipiv, info = rest
        values = matrix(a, m, n, lda, dtype)
        pivots = vector(ipiv, min(m, n) if ipiv else 0, numpy.int32)
        self._run(lambda: lapack.factor_lu(values, pivots), info, writes=[pivots], updates=[values])

    def getrs(self, dtype: DType, handle: int, trans: int, n: int, *rest: int) -> None:
        nrhs, a, lda, ipiv, b, ldb, info = rest
        factors, out = matrix(a, n, n, lda, dtype), matrix(b, n, nrhs, ldb, dtype)
        pivots = vector(ipiv, n if ipiv else 0, numpy.int32)
        self._run(
            lambda: lapack.solve_lu(trans, factors, lapack.row_exchanges(pivots, n), out),
            info,
            reads=[factors, pivots],
            updates=[out],
        )

    def sytrf(self, dtype: DType, handle: int, uplo: int, n: int, *rest: int) -> None:
        a, lda, ipiv, _, _, info = rest
        if not ipiv:
            raise not_simulated("cusolver.sytrf without pivoting")
        values, pivots = matrix(a, n, n, lda, dtype), vector(ipiv, n, numpy.int32)

        def work() -> int:
            if not n:
                return 0
            factor, lower = lapack.routine("sytrf", values), uplo == lapack.LOWER
            values[...], pivots[...], singular = factor(values, lower=lower, lwork=_BLOCK * n)
            return int(singular)

        self._run(work, info, writes=[pivots], updates=[values])

    def geqrf(self, dtype: DType, handle: int, m: int, n: int, *rest: int) -> None:
        a, lda, tau, _, _, info = rest
        values, scales = matrix(a, m, n, lda, dtype), vector(tau, min(m, n), dtype)

        def work() -> None:
            if values.size:
                factor = lapack.routine("geqrf", values)
                values[...], scales[...], _, _ = factor(values, lwork=_BLOCK * n)

        self._run(work, info, writes=[scales], updates=[values])

    def orgqr(self, dtype: DType, handle: int, m: int, n: int, k: int, *rest: int) -> None:
        a, lda, tau, _, _, info = rest
        values, scales = matrix(a, m, n, lda, dtype), vector(tau, k, dtype)

        def work() -> None:
            if not k:
                values[...] = numpy.eye(m, n)
            elif values.size:
                expand = lapack.routine("orgqr", values)  # SciPy picks ungqr for a complex type
                values[...], _, _ = expand(values, scales, lwork=_BLOCK * n)

        self._run(work, info, reads=[scales], updates=[values])

    ungqr = orgqr

    def ormqr(self, dtype: DType, handle: int, side: int, trans: int, *rest: int) -> None:
        m, n, k, a, lda, tau, c, ldc, _, _, info = rest
        reflectors, scales = matrix(a, n if side else m, k, lda, dtype), vector(tau, k, dtype)
        out = matrix(c, m, n, ldc, dtype)
        operation = "N" if not trans else "C" if dtype.kind == "c" else "T"

        def work() -> None:
            if out.size and k:
                multiply, scratch = lapack.routine("ormqr", out), _BLOCK * (m if side else n)
                out[...], _, _ = multiply("LR"[side], operation, reflectors, scales, out, scratch)

        self._run(work, info, reads=[reflectors, scales], updates=[out])

    unmqr = ormqr

    def gesv(self, dtype: DType, handle: int, n: int, nrhs: int, *rest: int) -> int:
        """Gives the number of refinements, of which a solve at full precision needs none."""
        a, lda, ipiv, b, ldb, x, ldx, _, _, info = rest
        values, pivots = matrix(a, n, n, lda, dtype), vector(ipiv, n, numpy.int32)
        sides, out = matrix(b, n, nrhs, ldb, dtype), matrix(x, n, nrhs, ldx, dtype)
        report = vector(info, 1, numpy.int32)

        def work() -> None:
            factors = values.copy(order="F")
            report.fill(lapack.factor_lu(factors, pivots))
            out[...] = sides
            lapack.solve_lu(0, factors, lapack.row_exchanges(pivots, n), out)

        self._runner.fetch(work, reads=[values, sides], writes=[pivots, out, report])
        return 0

    def gels(self, dtype: DType, handle: int, m: int, n: int, nrhs: int, *rest: int) -> int:
        """As `gesv`, for least squares."""
        a, lda, b, ldb, x, ldx, _, _, info = rest
        values, sides = matrix(a, m, n, lda, dtype), matrix(b, m, nrhs, ldb, dtype)
        out, report = matrix(x, n, nrhs, ldx, dtype), vector(info, 1, numpy.int32)

        def work() -> None:
            q, r = numpy.linalg.qr(values)
            out[...] = q.conj().T @ sides
            lapack.solve_triangle(0, lapack.UPPER, 0, 0, numpy.array(1), r, out)
            report.fill(0)

        if m < n:
            raise BadOperand(f"gels needs at least as many rows as columns, not {m} and {n}")
        self._runner.fetch(work, reads=[values, sides], writes=[out, report])
        return 0
