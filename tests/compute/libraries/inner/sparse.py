"""cuSPARSE and cuSOLVER's sparse solves, against NumPy and SciPy."""

import cupy as cp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from cupy_backends.cuda.libs import cusparse as library
from cupy_backends.cuda.libs.cusolver import dcsrlsvchol
from cupyx import cusolver, cusparse
from cupyx.scipy import sparse
from numpy.testing import assert_allclose, assert_array_equal

FORMATS = pytest.mark.parametrize("form", ["csr", "csc", "coo"])


def sample(*shape, dtype="f8", density=0.5):
    numbers = np.random.default_rng(sum(shape))
    real, imaginary = numbers.normal(size=(2, *shape)) * (numbers.random(shape) < density)
    return (real + 1j * imaginary if dtype[0] == "c" else real).astype(dtype)


def upload(dense, form="csr"):
    matrix = getattr(sparse, f"{form}_matrix")(scipy.sparse.coo_matrix(dense).asformat(form))
    matrix.has_canonical_format = True
    return matrix


def by_columns(a):
    return cp.asarray(np.asfortranarray(a))


def close(found, expected):
    found = found.get().toarray() if sparse.issparse(found) else found.get(order="A")
    assert_allclose(found, expected, atol=1e-12)


def handle():
    return cp.cuda.device.get_cusparse_handle()


@FORMATS
@pytest.mark.parametrize("transposed", [False, True])
def test_passed_products_with_dense(form, transposed):
    a, b, c = sample(5, 5, dtype="c16"), sample(5, 3, dtype="c16"), sample(5, 3, dtype="c16") * 1j
    left = a.T if transposed else a
    found = cusparse.spmm(upload(a, form), by_columns(b), by_columns(c), 2, 3j, transposed)
    close(found, 2 * left @ b + 3j * c)
    found = cusparse.spmv(
        upload(a, form), by_columns(b[:, 0]), by_columns(c[:, 0]), 2, 0, transposed
    )
    close(found, 2 * left @ b[:, 0])


def test_passed_a_product_with_one_row():
    a, b = sample(1, 4, density=1), sample(4, 1, density=1)
    close(cusparse.spmm(upload(a, "coo"), by_columns(b), by_columns(np.ones((1, 1)))), a @ b)


def test_passed_sparse_products():
    a, b = sample(5, 4), sample(4, 6)
    close(cusparse.spgemm(upload(a), upload(b), alpha=2), 2 * a @ b)


def test_passed_entries_that_cancel_stay_stored():
    a, b = np.array([[1.0, 1], [0, 2]]), np.array([[1.0, 3], [-1, 0]])
    product = cusparse.spgemm(upload(a), upload(b)).get()
    assert (product.indices.tolist(), product.data.tolist()) == ([0, 1, 0], [0, 3, -2])
    total = cusparse.csrgeam2(upload(a), upload(b), 1, -1).get()
    assert (total.indptr.tolist(), total.data.tolist()) == ([0, 2, 4], [0, -2, 1, 2])


def test_passed_conversions_between_formats():
    a = sample(5, 7)
    close(cusparse.csr2cscEx2(upload(a)), a)
    close(cusparse.csc2csrEx2(upload(a, "csc")), a)
    close(cusparse.coo2csr(upload(a, "coo")), a)
    x = upload(a)
    close(cusparse.csr2coo(x, x.data, x.indices), a)
    close(cusparse.csr2csr_compress(x, 0.5), np.where(abs(a) > 0.5, a, 0))


@pytest.mark.parametrize("form", ["csr", "csc"])
def test_passed_to_and_from_dense(form):
    a = sample(5, 7)
    found, expected = cusparse.denseToSparse(by_columns(a), form), upload(a, form)
    for name in ("indptr", "indices", "data"):
        assert getattr(found, name).tolist() == getattr(expected, name).tolist()
    close(cusparse.sparseToDense(found, by_columns(np.ones((5, 7)))), a)


def test_passed_sorts():
    data, columns = np.array([1.0, 2, 3, 4]), np.array([2, 0, 2, 1], "i4")
    offsets, rows = np.array([0, 2, 4], "i4"), np.array([1, 1, 0, 0], "i4")
    csr = sparse.csr_matrix(scipy.sparse.csr_matrix((data, columns, offsets)))
    cusparse.csrsort(csr)
    assert (csr.indices.tolist(), csr.data.tolist()) == ([0, 2, 1, 2], [2, 1, 4, 3])
    coo = sparse.coo_matrix(scipy.sparse.coo_matrix((data, (rows, columns))))
    cusparse.coosort(coo)
    assert (coo.col.tolist(), coo.data.tolist()) == ([1, 2, 0, 2], [4, 3, 2, 1])
    cusparse.coosort(coo, "c")
    assert (coo.row.tolist(), coo.data.tolist()) == ([1, 0, 0, 1], [2, 4, 3, 1])


@pytest.mark.parametrize("trans", "NTH")
@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("unit", [False, True])
def test_passed_triangular_solves(trans, lower, unit):
    a, b = sample(5, 5, dtype="c16") + 4 * np.eye(5), sample(5, 2, dtype="c16")
    found = cusparse.spsm(upload(a), by_columns(b), 2, lower, unit, trans)
    expected = scipy.linalg.solve_triangular(a, b, "NTH".index(trans), lower, unit)
    close(found, 2 * expected)


def test_passed_indices_of_64_bits():
    a, b = np.tril(sample(5, 5)) + 4 * np.eye(5), sample(5, 2)
    x = upload(a)
    x.indices, x.indptr = (cp.asarray(each.get().astype("i8")) for each in (x.indices, x.indptr))
    close(cusparse.spsm(x, by_columns(b)), np.linalg.solve(a, b))
    close(cusparse.spmm(x, by_columns(b)), a @ b)


def test_passed_a_zero_pivot_spoils_only_the_rows_that_depend_on_it():
    a = np.array([[2.0, 0, 0], [1, 0, 0], [2, 0, 4]])
    assert cusparse.spsm(upload(a), cp.asarray([2.0, 2, 6])).tolist() == [1, np.inf, 1]


def test_passed_incomplete_lu_matches_the_matrix_on_its_pattern():
    a = sample(6, 6) + 4 * np.eye(6)
    x = upload(a)
    cusparse.csrilu02(x)
    factors = x.get().toarray()
    assert_allclose(((np.tril(factors, -1) + np.eye(6)) @ np.triu(factors))[a != 0], a[a != 0])


@pytest.mark.parametrize(
    ("last", "text"), [(0.0, r"a\(1,1\) is missing"), (1, r"u\(1,1\) is zero")]
)
def test_passed_incomplete_lu_reports_its_pivots(last, text):
    with pytest.raises(ValueError, match=text):
        cusparse.csrilu02(upload(np.array([[1.0, 1], [1, last]])))


def test_passed_incomplete_cholesky_matches_the_matrix_on_its_pattern():
    half = sample(6, 6, dtype="c16", density=0.3)
    a = half + half.conj().T + 8 * np.eye(6)
    x, info, position = upload(a), library.createCsric02Info(), np.zeros(1, "i4")
    arrays = x.data.data.ptr, x.indptr.data.ptr, x.indices.data.ptr
    for step in library.zcsric02_analysis, library.zcsric02:
        step(handle(), 6, x.nnz, x._descr.descriptor, *arrays, info, 0, 0)
    library.xcsric02_zeroPivot(handle(), info, position.ctypes.data)
    factor = np.tril(x.get().toarray())
    assert_allclose((factor @ factor.conj().T)[a != 0], a[a != 0])
    assert position[0] == -1


def banded(diagonals):
    """Item `i` of each diagonal lies in row `i`."""
    rows = diagonals.shape[1]
    offsets = enumerate(diagonals, -(len(diagonals) // 2))
    return sum(diagonal[:, None] * np.eye(rows, k=offset) for offset, diagonal in offsets)


def test_passed_a_tridiagonal_solve():
    diagonals, b = sample(3, 5, density=1), sample(5, 2, density=1)
    bands, x = cp.asarray(diagonals), by_columns(b)
    library.dgtsv2(handle(), 5, 2, *[band.data.ptr for band in bands], x.data.ptr, 5, 0)
    close(x, np.linalg.solve(banded(diagonals), b))


@pytest.mark.parametrize(
    "name", ["dgtsv2StridedBatch", "dgtsvInterleavedBatch", "dgpsvInterleavedBatch"]
)
def test_passed_batches_of_banded_solves(name):
    systems = sample(2, 6 if "gpsv" in name else 4, 5, density=1)  # the diagonals, then a side
    interleaved = "Interleaved" in name
    arrays = cp.asarray(systems.transpose((1, 2, 0) if interleaved else (1, 0, 2)).copy())
    pointers = [array.data.ptr for array in arrays]
    arguments = (0, 5, *pointers, 2) if interleaved else (5, *pointers, 2, 5)
    getattr(library, name)(handle(), *arguments, 0)
    expected = np.array([np.linalg.solve(banded(system[:-1]), system[-1]) for system in systems])
    close(arrays[-1], expected.T if interleaved else expected)


def test_passed_direct_solves():
    a, b = sample(6, 6) + 4 * np.eye(6), sample(6, density=1)
    close(cusolver.csrlsvqr(upload(a), cp.asarray(b)), np.linalg.solve(a, b))
    a[2] = 0
    with pytest.warns(UserWarning, match="singular"):
        cusolver.csrlsvqr(upload(a), cp.asarray(b))


@pytest.mark.parametrize("sign", [1, -1])
def test_passed_a_cholesky_solve_reads_the_lower_triangle(sign):
    lower, b = np.tril(sample(6, 6), -1), sample(6, density=1)
    a = lower + lower.T + sign * 8 * np.eye(6)
    system, side, x, singularity = (
        upload(a + lower.T),
        cp.asarray(b),
        cp.empty(6),
        np.zeros(1, "i4"),
    )
    arrays = [each.data.ptr for each in (system.data, system.indptr, system.indices, side)]
    start = cp.cuda.device.get_cusolver_sp_handle(), 6, system.nnz, system._descr.descriptor
    dcsrlsvchol(*start, *arrays, 0, 1, x.data.ptr, singularity.ctypes.data)
    assert singularity[0] == (-1 if sign > 0 else 0)
    if sign > 0:
        close(x, np.linalg.solve(a, b))


def test_passed_counting_the_entries_of_a_dense_matrix():
    a, per_row, total = sample(4, 5), cp.empty(4, "i4"), np.zeros(1, "i4")
    x, descriptor = by_columns(a), cusparse.MatDescriptor.create()
    results = per_row.data.ptr, total.ctypes.data
    library.dnnz(handle(), 0, 4, 5, descriptor.descriptor, x.data.ptr, 4, *results)
    assert per_row.tolist() == np.count_nonzero(a, axis=1).tolist()
    assert total[0] == np.count_nonzero(a)


def test_passed_a_sparse_dot_product():
    indices, values, dense = cp.asarray([2, 0], "i4"), cp.asarray([2.0, 3]), cp.asarray([1.0, 5, 7])
    int32, float64, result = 2, 1, np.zeros(1)
    x = library.createSpVec(3, 2, indices.data.ptr, values.data.ptr, int32, 0, float64)
    y = cusparse.DnVecDescriptor.create(dense)
    library.spVV(handle(), 0, x, y.desc, result.ctypes.data, float64, 0)
    assert_array_equal(result, [17])


def test_passed_descriptors_give_back_what_they_hold():
    a, dense = upload(np.eye(2, 3)), by_columns(np.ones((4, 5), "f4"))
    found = cusparse.SpMatDescriptor.create(a)
    assert (found.rows, found.cols, found.nnz) == (2, 3, 2)
    assert (found.colIdx, found.valueType) == (a.indices.data.ptr, cp.cuda.runtime.CUDA_R_64F)
    found = cusparse.DnMatDescriptor.create(dense)
    assert (found.rows, found.cols, found.ld, found.values) == (4, 5, 4, dense.data.ptr)
