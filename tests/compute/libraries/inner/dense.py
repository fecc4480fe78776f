"""cuBLAS and cuSOLVER, against NumPy and SciPy."""

import cupy as cp
import cupy.cublas
import cupyx.cusolver
import cupyx.lapack
import cupyx.scipy.linalg
import numpy as np
import pytest
import scipy.linalg
from cupy_backends.cuda.libs import cublas, cusolver
from numpy.testing import assert_allclose, assert_array_equal

TYPES = pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
LETTERS = {"f4": "s", "f8": "d", "c8": "c", "c16": "z"}
LOWER = cublas.CUBLAS_FILL_MODE_LOWER


def sample(*shape, dtype="f8"):
    real, imaginary = np.random.default_rng(sum(shape)).normal(size=(2, *shape))
    return (real + 1j * imaginary if dtype[0] == "c" else real).astype(dtype)


def positive(*shape, dtype="f8"):
    a = sample(*shape, dtype=dtype)
    return a @ adjoint(a) + np.eye(shape[-1], dtype=dtype)


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def by_columns(a):
    return cp.asarray(np.asfortranarray(a))


def close(found, expected):
    found = found.get(order="A") if isinstance(found, cp.ndarray) else found
    tolerance = 1000 * np.finfo(found.dtype).eps
    assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def table(arrays):
    return cp.asarray([array.data.ptr for array in arrays], "u8")


def blas():
    return cp.cuda.device.get_cublas_handle()


def solver():
    return cp.cuda.device.get_cusolver_handle()


@TYPES
@pytest.mark.parametrize("batch", [(), (3,)])
def test_passed_products(dtype, batch):
    a, b = sample(*batch, 4, 5, dtype=dtype), sample(*batch, 5, 2, dtype=dtype)
    close(cp.asarray(a) @ cp.asarray(b), a @ b)


def test_passed_halves_are_summed_in_single_precision():
    ones = np.ones((2, 4096), "f2")  # in half precision, the sum would stop at 2048
    assert (cp.asarray(ones) @ cp.asarray(ones.T.copy())).tolist() == [[4096] * 2] * 2


def test_passed_a_product_of_bytes_is_exact():
    a, out = np.full((4, 2048), 127, "i1"), cp.empty((4, 4), "i4")
    a[0, 0] = 126
    x, one, zero = cp.asarray(a), np.array(1, "i4"), np.array(0, "i4")
    int8, int32, compute_int32 = 3, 10, 72
    operand = x.data.ptr, int8, 2048
    result = out.data.ptr, int32, 4
    factors = one.ctypes.data, zero.ctypes.data
    cublas.gemmEx(
        blas(), 1, 0, 4, 4, 2048, factors[0], *operand * 2, factors[1], *result, compute_int32, -1
    )
    assert_array_equal(out.get(), a.astype(int) @ a.T)


@pytest.mark.parametrize("transa", "NTH")
@pytest.mark.parametrize("on_device", [False, True])
def test_passed_gemm_with_factors(transa, on_device):
    a, b, c = (sample(3, 3, dtype="c16") * k for k in (1, 2j, 3))
    alpha, beta = (cp.asarray(x) if on_device else x for x in (2 + 1j, 0.5 + 0j))
    found = cp.cublas.gemm(transa, "N", by_columns(a), by_columns(b), by_columns(c), alpha, beta)
    close(found, (2 + 1j) * {"N": a, "T": a.T, "H": adjoint(a)}[transa] @ b + 0.5 * c)


def test_passed_a_factor_of_zero_hides_nans():
    a, nans = sample(3, 3), np.full((3, 3), np.nan)
    x = by_columns(a)
    close(cp.cublas.gemm("N", "N", x, x, by_columns(nans), 1, 0), a @ a)
    close(cp.cublas.gemm("N", "N", by_columns(nans), x, by_columns(a), 0, 1), a)
    close(cp.cublas.geam("T", "N", 2, x, 0, by_columns(nans)), 2 * a.T)


def test_passed_an_overflow_gives_no_warning():
    large = cp.asarray(np.full((2, 2), 6e4, "f2"))
    with np.errstate(all="raise"):
        assert (large @ large).tolist() == [[np.inf] * 2] * 2


@pytest.mark.parametrize("scattered", [False, True])
def test_passed_products_through_tables_of_pointers(scattered):
    a = sample(3, 2, 2)
    inputs = [cp.asarray(each) for each in a] if scattered else list(cp.asarray(a))
    out, one, zero = cp.empty((3, 2, 2)), np.array(1.0), np.array(0.0)
    tables = table(inputs), table(inputs[::-1]), table(out)
    left, right, result = ((pointers.data.ptr, 2) for pointers in tables)
    cublas.dgemmBatched(
        blas(), 0, 0, 2, 2, 2, one.ctypes.data, *left, *right, zero.ctypes.data, *result, 3
    )
    close(out, a[::-1] @ a)


@TYPES
def test_passed_vectors(dtype):
    x, y = sample(7, dtype=dtype), sample(8, dtype=dtype)[:7]
    dx, dy, sizes = cp.asarray(x), cp.asarray(y), abs(x.real) + abs(x.imag)
    close(cp.cublas.asum(dx), sizes.sum())
    close(cp.cublas.nrm2(dx), np.linalg.norm(x))
    close(cp.cublas.dotc(dx, dy), np.vdot(x, y))
    close(cp.cublas.dotu(dx, dy, out=np.empty((), dtype)), x @ y)
    assert cp.cublas.iamax(dx, out=np.empty((), "i4")) == sizes.argmax() + 1
    assert cp.cublas.iamin(dx, out=np.empty((), "i4")) == sizes.argmin() + 1
    cp.cublas.axpy(2, dx, dy)
    cp.cublas.scal(3, dy)
    close(dy, 3 * (2 * x + y))


def test_passed_matrices_with_vectors():
    a, x, y = sample(3, 4, dtype="c16"), sample(3, dtype="c16"), sample(4, dtype="c16")
    matrix, out = by_columns(a), cp.asarray(y)
    close(cp.cublas.dgmm("L", matrix, cp.asarray(x)), x[:, None] * a)
    cp.cublas.gemv("H", 2, matrix, cp.asarray(x), 3, out)
    close(out, 2 * adjoint(a) @ x + 3 * y)
    cp.cublas.gerc(2, cp.asarray(x), cp.asarray(y), matrix)
    close(matrix, a + 2 * np.outer(x, y.conj()))


def test_passed_symmetric_and_banded_products():
    a, x = sample(4, 4), sample(4)
    close(cp.cublas.syrk("N", by_columns(a), by_columns(a * 0), lower=True), np.tril(a @ a.T))
    whole = np.diag(a[0]) + np.diag(a[1, :3], 1) + np.diag(a[1, :3], -1)
    out = cp.asarray(x)
    cp.cublas.sbmv(1, 1.0, by_columns(a[:2]), cp.asarray(x), 0.0, out, lower=True)
    close(out, whole @ x)


@pytest.mark.parametrize("trans", [0, 1, 2])
@pytest.mark.parametrize("lower", [False, True])
def test_passed_triangular_solves(trans, lower):
    a, b = positive(4, 4, dtype="c16"), sample(4, 2, dtype="c16")
    found = cupyx.scipy.linalg.solve_triangular(by_columns(a), by_columns(b), trans, lower)
    close(found, scipy.linalg.solve_triangular(a, b, trans, lower))


if hasattr(cublas, "dtrsmBatched"):  # from CuPy 14

    def test_passed_a_batch_of_triangular_solves():
        a, b = positive(2, 3, 3), sample(2, 3, 3)
        triangles, x, two = cp.asarray(a), cp.asarray(b), np.array(2.0)
        tables = table(triangles), table(x)
        operands = tables[0].data.ptr, 3, tables[1].data.ptr, 3
        right = cublas.CUBLAS_SIDE_RIGHT  # cuBLAS sees transposes, so sides and triangles swap
        cublas.dtrsmBatched(blas(), right, LOWER, 0, 0, 3, 3, two.ctypes.data, *operands, 2)
        close(x, 2 * np.linalg.solve(np.triu(a), b))


def test_passed_packed_triangles():
    a, packed = np.arange(1.0, 10).reshape(3, 3), cp.empty(6)
    whole, out = by_columns(a), by_columns(-a)
    cublas.dtrttp(blas(), LOWER, 3, whole.data.ptr, 3, packed.data.ptr)
    assert packed.tolist() == [1, 4, 7, 5, 8, 9]
    cublas.dtpttr(blas(), LOWER, 3, packed.data.ptr, out.data.ptr, 3)
    close(out, np.tril(a) - np.triu(a, 1))


@pytest.mark.parametrize("batch", [(), (3,)])
def test_passed_solves_and_inverses(batch):
    a, b = sample(*batch, 4, 4), sample(*batch, 4, 2)
    close(cp.linalg.solve(cp.asarray(a), cp.asarray(b)), np.linalg.solve(a, b))
    close(cp.linalg.inv(cp.asarray(a)), np.linalg.inv(a))


@TYPES
def test_passed_lu(dtype):
    a, b = sample(4, 4, dtype=dtype), sample(4, 2, dtype=dtype)
    factors, pivots = by_columns(a), cp.empty(4, "i4")
    x, info = by_columns(b), cp.empty(1, "i4")
    place = factors.data.ptr, 4
    getrf, getrs = (getattr(cusolver, LETTERS[dtype] + name) for name in ("getrf", "getrs"))
    getrf(solver(), 4, 4, *place, 0, pivots.data.ptr, info.data.ptr)
    expected, exchanges = scipy.linalg.lu_factor(a)
    close(factors, expected)
    assert (pivots.tolist(), info.tolist()) == ((exchanges + 1).tolist(), [0])
    getrs(solver(), 2, 4, 2, *place, pivots.data.ptr, x.data.ptr, 4, info.data.ptr)
    close(x, np.linalg.solve(adjoint(a), b))


def test_passed_lu_without_pivoting():
    factors, x, info = by_columns([[1.0, 2], [3, 4]]), cp.asarray([5.0, 11]), cp.empty(1, "i4")
    cusolver.dgetrf(solver(), 2, 2, factors.data.ptr, 2, 0, 0, info.data.ptr)
    cusolver.dgetrs(solver(), 0, 2, 1, factors.data.ptr, 2, 0, x.data.ptr, 2, info.data.ptr)
    close(factors, [[1, 2], [3, -2]])
    close(x, [1, 2])


def test_passed_a_batch_reports_on_each_matrix():
    a, out = cp.asarray([[[1.0, 2], [3, 4]], [[1, 2], [2, 4]]]), cp.empty((2, 2, 2))
    factors, inverses, pivots, info = table(a), table(out), cp.empty(4, "i4"), cp.empty(2, "i4")
    start = blas(), 2, factors.data.ptr, 2, pivots.data.ptr
    cublas.dgetrfBatched(*start, info.data.ptr, 2)
    assert info.tolist() == [0, 2]
    cublas.dgetriBatched(*start, inverses.data.ptr, 2, info.data.ptr, 2)
    assert info.tolist() == [0, 2]
    close(out[0], [[-2, 1], [1.5, -0.5]])


def test_passed_a_singular_matrix_is_reported():
    singular = cp.asarray(np.ones((3, 3)))
    with cupyx.errstate(linalg="raise"), pytest.raises(np.linalg.LinAlgError):
        cp.linalg.inv(singular)


@pytest.mark.parametrize("batch", [(), (3,)])
def test_passed_cholesky(batch):
    a, b = positive(*batch, 4, 4), sample(*batch, 4, 1)
    close(cp.linalg.cholesky(cp.asarray(a)), np.linalg.cholesky(a))
    close(cupyx.lapack.posv(cp.asarray(a), cp.asarray(b)), np.linalg.solve(a, b))


def test_passed_cholesky_of_an_indefinite_matrix_has_nans():
    assert np.isnan(cp.linalg.cholesky(cp.asarray([[1.0, 2], [2, 1]])).get()[1, 1])


def test_passed_ldl():
    a = sample(4, 4) + sample(4, 4).T
    factors, pivots, info = by_columns(a), cp.empty(4, "i4"), cp.empty(1, "i4")
    cusolver.dsytrf(solver(), LOWER, 4, factors.data.ptr, 4, pivots.data.ptr, 0, 0, info.data.ptr)
    expected, exchanges, _ = scipy.linalg.lapack.dsytrf(a, lower=True)
    close(factors, expected)
    assert pivots.tolist() == exchanges.tolist()


@pytest.mark.parametrize("shape", [(5, 3), (3, 5), (2, 5, 3)])
def test_passed_qr(shape):
    a = sample(*shape)
    for found, expected in zip(cp.linalg.qr(cp.asarray(a)), np.linalg.qr(a), strict=True):
        close(found, expected)


def test_passed_least_squares_and_refined_solves():
    a, b = sample(6, 3), sample(6, 2)
    expected = np.linalg.lstsq(a, b, rcond=None)[0]
    close(cupyx.lapack.gels(cp.asarray(a), cp.asarray(b)), expected)
    close(cupyx.cusolver.gels(cp.asarray(a), cp.asarray(b)), expected)
    close(cupyx.cusolver.gesv(cp.asarray(a[:3]), cp.asarray(b[:3])), np.linalg.solve(a[:3], b[:3]))


# Past 32 rows, CuPy takes a batch through a loop in C.
@pytest.mark.parametrize("shape", [(5, 3), (3, 5), (2, 5, 3), (2, 34, 33)])
def test_passed_svd(shape):
    a = sample(*shape)
    u, s, vh = (x.get() for x in cp.linalg.svd(cp.asarray(a), full_matrices=False))
    close(s, np.linalg.svd(a, compute_uv=False))
    close(u * s[..., None, :] @ vh, a)


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("triangle", "LU")
def test_passed_symmetric_eigenvalues(batch, triangle):
    a = sample(*batch, 4, 4)
    w, v = (x.get() for x in cp.linalg.eigh(cp.asarray(a), triangle))
    close(w, np.linalg.eigvalsh(a, triangle))
    close((np.tril if triangle == "L" else np.triu)(v * w[..., None, :] @ adjoint(v) - a), 0)


if hasattr(cp.linalg, "eig"):  # from CuPy 14

    def test_passed_general_eigenvalues():
        a = sample(4, 4, dtype="c16")
        w, v = (x.get() for x in cp.linalg.eig(cp.asarray(a)))
        close(a @ v, v * w)
        close(np.sort(w), np.sort(np.linalg.eigvals(a)))


def test_passed_a_nan_spoils_only_its_own_matrix():
    a = positive(2, 3, 3)
    a[0, 1, 0] = np.nan
    found = cp.linalg.eigvalsh(cp.asarray(a)).get()
    assert np.isnan(found[0]).all()
    close(found[1], np.linalg.eigvalsh(a[1]))


def test_passed_cupy_rejects_a_product_while_it_captures():
    a = cp.asarray(sample(2, 2))
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(NotImplementedError, match="cuBLAS API during stream capture"):
            a @ a
        stream.end_capture()
