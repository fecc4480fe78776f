"""cuSOLVER's singular values and eigenvalues.

Every variant, Jacobi's included, is computed by LAPACK to full precision. A vector is defined
only up to its sign or phase, which may differ from a card's.
"""

from typing import final

import numpy

from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.compute.libraries import lapack
from pytest_devmem.compute.libraries.operands import (
    CONJUGATE_TRANSPOSE,
    Array,
    DType,
    cuda_dtype,
    matrices,
    matrix,
    operate,
    real_dtype,
    strided,
    vector,
)
from pytest_devmem.compute.libraries.wrappers import Routines


def _without_failures(stack: Array) -> tuple[Array, Array]:
    """Zeroes each matrix that holds a NaN or an infinity, and says which ones those are.

    NumPy would raise for the whole stack. A card gives NaNs for that matrix, and reports that it
    did not converge.
    """
    failed = numpy.logical_not(numpy.isfinite(stack).all(axis=(1, 2)))
    return numpy.where(failed[:, None, None], 0, stack) if failed.any() else stack, failed


def _singular(stack: Array, vectors: bool, full: bool) -> tuple[Array, Array, Array, Array]:
    """U, the singular values, V's adjoint and the failures. Without `vectors`, two are empty."""
    stack, failed = _without_failures(stack)
    if vectors:
        u, s, vh = numpy.linalg.svd(stack, full_matrices=full)
    else:
        s = numpy.linalg.svd(stack, compute_uv=False)
        u, vh = stack[:, :, :0].copy(), stack[:, :0].copy()
    u[failed] = s[failed] = vh[failed] = numpy.nan
    return u, s, vh, failed


@final
class Spectra(Routines):
    """`jobz`, `jobvl` and `jobvr` are 1 if vectors are wanted. The workspaces are not used."""

    def gesvd(self, dtype: DType, handle: int, jobu: int, jobvt: int, *rest: int) -> None:
        """A job is A for all vectors, S for the first ones, O to put those in `a`, N for none."""
        m, n, a, lda, s, u, ldu, vt, ldvt, _, _, _, info = rest
        left_job, right_job, k = chr(jobu & 0xFF), chr(jobvt & 0xFF), min(m, n)
        values, singular = matrix(a, m, n, lda, dtype), vector(s, k, real_dtype(dtype))
        left = matrix(u, m, {"A": m, "S": k}.get(left_job, 0), ldu, dtype)
        right = matrix(vt, {"A": n, "S": k}.get(right_job, 0), n, ldvt, dtype)
        report = vector(info, 1, numpy.int32)

        def work() -> None:
            jobs = left_job + right_job
            us, singular[None], vhs, report[...] = _singular(
                values[None], jobs != "NN", "A" in jobs
            )
            left_out = values[:, :k] if left_job == "O" else left
            right_out = values[:k] if right_job == "O" else right
            left_out[...] = us[0, :, : left_out.shape[1]]
            right_out[...] = vhs[0, : len(right_out)]

        self._runner.run(work, writes=[singular, left, right, report], updates=[values])

    def gesvdj(self, dtype: DType, handle: int, jobz: int, econ: int, *rest: int) -> None:
        m, n, a, lda, s, u, ldu, v, ldv, _, _, info, _ = rest
        k = min(m, n)
        self._decompose(
            matrices(a, 1, 0, m, n, lda, dtype),
            strided(s, [1, k], real_dtype(dtype), [k, 1]),
            matrices(u, 1, 0, m, (k if econ else m) if jobz else 0, ldu, dtype),
            matrices(v, 1, 0, n, (k if econ else n) if jobz else 0, ldv, dtype),
            info,
        )

    def gesvdjBatched(self, dtype: DType, handle: int, jobz: int, *rest: int) -> None:
        m, n, a, lda, s, u, ldu, v, ldv, _, _, info, _, count = rest
        self._decompose(
            matrices(a, count, lda * n, m, n, lda, dtype),
            strided(s, [count, min(m, n)], real_dtype(dtype), [min(m, n), 1]),
            matrices(u, count, ldu * m, m, m if jobz else 0, ldu, dtype),
            matrices(v, count, ldv * n, n, n if jobz else 0, ldv, dtype),
            info,
        )

    def gesvdaStridedBatched(self, dtype: DType, handle: int, jobz: int, *rest: int) -> None:
        rank, m, n, a, lda, step_a, s, step_s, u, ldu, step_u, v, ldv, step_v, *tail = rest
        _, _, info, residuals, count = tail
        if rank < min(m, n):
            raise not_simulated("cusolver.gesvdaStridedBatched below the full rank")
        # This is what the approximation leaves out, which at the full rank is nothing.
        self._runner.on_host(residuals, count if residuals else 0, numpy.float64).fill(0)
        self._decompose(
            matrices(a, count, step_a, m, n, lda, dtype),
            strided(s, [count, rank], real_dtype(dtype), [step_s, 1]),
            matrices(u, count, step_u, m, rank if jobz else 0, ldu, dtype),
            matrices(v, count, step_v, n, rank if jobz else 0, ldv, dtype),
            info,
        )

    def _decompose(self, stack: Array, s: Array, u: Array, v: Array, info: int) -> None:
        """Unlike `gesvd`, these routines give V and not its adjoint."""
        reports = vector(info, len(stack), numpy.int32)
        full = max(u.shape[2], v.shape[2]) > s.shape[1]

        def work() -> None:
            u[...], s[...], vh, reports[...] = _singular(stack, bool(u.size), full)
            v[...] = operate(CONJUGATE_TRANSPOSE, vh)

        self._runner.run(work, reads=[stack], writes=[s, u, v, reports])

    def syevd(self, dtype: DType, handle: int, *arguments: int) -> None:
        no_settings, count = 0, 1
        self.syevjBatched(dtype, handle, *arguments, no_settings, count)

    def syevj(self, dtype: DType, handle: int, *arguments: int) -> None:
        self.syevjBatched(dtype, handle, *arguments, 1)

    def xsyevd(self, handle: int, settings: int, jobz: int, uplo: int, *rest: int) -> None:
        n, type_a, a, lda, _, w, *_, info = rest
        self.syevd(cuda_dtype(type_a), handle, jobz, uplo, n, a, lda, w, 0, 0, info)

    def syevjBatched(self, dtype: DType, handle: int, jobz: int, uplo: int, *rest: int) -> None:
        n, a, lda, w, _, _, info, _, count = rest
        stack = matrices(a, count, lda * n, n, n, lda, dtype)
        values = strided(w, [count, n], real_dtype(dtype), [n, 1])
        reports = vector(info, count, numpy.int32)

        def work() -> None:
            lower = uplo == lapack.LOWER
            triangles, failed = _without_failures(numpy.tril(stack) if lower else numpy.triu(stack))
            if jobz:
                values[...], stack[...] = numpy.linalg.eigh(triangles, "L" if lower else "U")
            else:
                values[...] = numpy.linalg.eigvalsh(triangles, "L" if lower else "U")
            values[failed] = stack[failed] = numpy.nan
            reports[...] = failed

        self._runner.run(work, writes=[values, reports], updates=[stack])

    heevd, heevj, heevjBatched = syevd, syevj, syevjBatched

    def xgeev(self, handle: int, settings: int, jobvl: int, jobvr: int, *rest: int) -> None:
        """For a real matrix, a pair of columns holds the parts of two conjugate vectors."""
        n, type_a, a, lda, type_w, w, _, _, _, _, vr, ldvr, *_, info = rest
        dtype = cuda_dtype(type_a)
        if jobvl or cuda_dtype(type_w).kind != "c":
            raise not_simulated("cusolver.xgeev with left vectors or real eigenvalues")
        square, values = matrix(a, n, n, lda, dtype), vector(w, n, cuda_dtype(type_w))
        vectors, report = matrix(vr, n, n if jobvr else 0, ldvr, dtype), vector(info, 1, "i4")

        def work() -> None:
            report.fill(not numpy.isfinite(square).all())
            if report[0] or not n:
                values[...] = vectors[...] = numpy.nan
                return
            # NumPy too works in double precision, and so orders the values alike.
            wide = square.astype(numpy.promote_types(dtype, "f8"))
            solve = lapack.routine("geev", wide)
            *parts, _, right, report[0] = solve(wide, compute_vl=0, compute_vr=jobvr)
            values[...] = parts[0] if dtype.kind == "c" else parts[0] + 1j * parts[1]
            if jobvr:
                vectors[...] = right

        self._runner.run(work, reads=[square], writes=[values, vectors, report])
