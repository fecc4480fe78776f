"""Library calls that are left out above a limit of 1 MiB, are not served, or have bad operands."""

import resource
import sys
import time

import cupy as cp
import cupyx.scipy.fft
import numpy as np
import pytest
import scipy.sparse
from cupy.cuda import cufft
from cupy_backends.cuda.libs import cublas, curand, cusolver
from cupyx import cusparse
from cupyx.scipy import sparse

GiB = 2**30
SIDE = 2**15  # such a matrix takes 8 GiB
ON_A_MATRIX = {
    "matmul": lambda x: x @ x,
    "solve": lambda x: cp.linalg.solve(x, x),
    "cholesky": cp.linalg.cholesky,
    "eigvalsh": cp.linalg.eigvalsh,
    "svd": lambda x: cp.linalg.svd(x)[1],
    "fft": cp.fft.rfft,
    "sum": cp.sum,
    "cumsum": cp.cumsum,
    "sort": cp.sort,
    "argsort": cp.argsort,
}
LARGE = {
    **{name: lambda f=f: f(cp.empty((SIDE, SIDE))) for name, f in ON_A_MATRIX.items()},
    # Each matrix of these batches is within the limit.
    "batched_inv": lambda: cp.linalg.inv(cp.empty((2**14, 256, 256))),
    "batched_qr": lambda: cp.linalg.qr(cp.empty((2**14, 256, 256)), "r"),
    "batched_svd": lambda: cp.linalg.svd(cp.empty((2**14, 256, 256)), compute_uv=False),
    "curand": lambda: cp.random.standard_normal(GiB),
    "default_rng": lambda: cp.random.default_rng(1).random(GiB),
}


def first_item(x):
    return x[(0,) * x.ndim].item()


def upload(matrix):
    uploaded = sparse.csr_matrix(scipy.sparse.csr_matrix(matrix))
    uploaded.has_canonical_format = True
    return uploaded


def unknown(*shape):
    """A small array, from a product that was too large to compute."""
    return cp.empty((shape[0], 2**20)) @ cp.empty((2**20, shape[1]))


@pytest.mark.parametrize("name", LARGE)
def test_skipped_a_large_result(name):  # says: --devmem-emulate-limit is 1.00 MiB
    assert first_item(LARGE[name]()) is not None


@pytest.mark.parametrize("name", LARGE)
def test_passed_large_work_takes_no_time_and_spares_small_arrays(name):
    small, start = cp.asarray([1.0, 2]), time.process_time()
    LARGE[name]()
    assert time.process_time() - start < 1  # the test above has compiled its kernels
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 < GiB
    assert small.tolist() == [1, 2]


@pytest.mark.parametrize("name", ON_A_MATRIX)
def test_skipped_a_result_of_unknown_values(name):  # says: not computed were read
    assert first_item(ON_A_MATRIX[name](unknown(3, 3))) is not None


def test_skipped_a_number_for_the_host():  # says: not computed were read
    assert cp.cublas.nrm2(unknown(3, 1).ravel(), out=np.empty(())) is not None


def test_skipped_an_unknown_factor():  # says: not computed were read
    x = cp.asarray([1.0])
    cp.cublas.scal(unknown(2, 2)[0, 0], x)
    assert x.tolist()


def test_passed_a_product_overwrites_unknown_values():
    a, out = cp.asarray(np.eye(2)).T, unknown(2, 2).T
    assert cp.cublas.gemm("N", "N", a, a, out, 1, 0).tolist() == [[1, 0], [0, 1]]


def test_skipped_a_product_adds_to_unknown_values():  # says: not computed were read
    a, out = cp.asarray(np.eye(2)).T, unknown(2, 2).T
    assert cp.cublas.gemm("N", "N", a, a, out, 1, 1).tolist()


def test_skipped_a_sparse_product_with_unknown_values():  # says: not computed were read
    assert cusparse.spmv(upload(np.eye(3)), unknown(3, 1).ravel()).tolist()


def test_skipped_the_pivots_of_unknown_values():  # says: not computed were read
    a = upload(np.eye(3))
    a.data = unknown(3, 1).ravel()
    cusparse.csrilu02(a)


def test_skipped_a_product_of_too_many_terms():  # says: not computed were read
    cusparse.spgemm(upload(np.ones((2**16, 1))), upload(np.ones((1, 2**16))))


def test_passed_a_large_sparse_product_has_its_true_size(devmem):
    a, b = upload(np.ones((1000, 1))), upload(np.ones((1, 1000)))
    with devmem.measure(device="GPU:0") as m:
        assert cusparse.spgemm(a, b).nnz == 10**6
    # Each of a million terms takes its value and 16 B for its place.
    assert m.peak - m.peak_low == pytest.approx(24 * 10**6, rel=0.001)
    assert m.peak_high is None


def test_passed_a_generator_goes_on_after_a_large_draw():
    generator = cp.random.default_rng(1)
    generator.random(GiB)
    assert len(set(generator.random(5).tolist())) == 5


def test_skipped_a_call_that_is_not_served():  # says: cusolver.dgebrd is not simulated
    cusolver.dgebrd(*[0] * 12)


def test_skipped_a_product_by_nvmath():  # says: nvmath-python other than its FFT
    a = cp.asarray(np.eye(2))
    pytest.importorskip("nvmath").linalg.advanced.matmul(a, a)  # says: could not import


def test_skipped_a_handle_from_nvmath():  # says: cublas.create is not simulated
    pytest.importorskip("nvmath.bindings.cublas").create()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_skipped_a_legacy_fft_callback():  # says: a legacy callback of cuFFT is not simulated
    cp.fft.config.set_cufft_callbacks("d_loadCallbackPtr")


def test_skipped_parameters_on_which_a_card_gives_junk():  # says: drawing from poisson
    cp.random.default_rng(1).poisson(-1.0, 2)


class Interrupt(BaseException):
    """As KeyboardInterrupt, which would end the whole run."""


@pytest.mark.parametrize("name", ["draw", "svd", "fft", "scan"])
def test_passed_an_interrupt_gets_through_the_c_code(name):
    x, generator = cp.asarray(np.ones((64, 40, 40))), cp.random.default_rng(1)
    call = {
        "draw": lambda: generator.random(x.size),
        "svd": lambda: cp.linalg.svd(x, compute_uv=False),
        "fft": lambda: cupyx.scipy.fft.rfft(x),
        "scan": x.cumsum,
    }[name]

    def interrupt_the_arithmetic(frame, event, argument):
        if frame.f_code.co_name == "work":
            raise Interrupt

    previous = sys.getprofile()
    sys.setprofile(interrupt_the_arithmetic)
    try:
        with pytest.raises(Interrupt):
            call()
    finally:
        sys.setprofile(previous)


BAD_OPERANDS = {
    "null": lambda x, host: (4, 0),
    "unmapped": lambda x, host: (4, 0x1000),
    "host": lambda x, host: (4, host.ctypes.data),
    "too_long": lambda x, host: (10**5, x.data.ptr),
    "negative": lambda x, host: (-1, x.data.ptr),
    "beyond_any_address": lambda x, host: (4, 2**64 - 8),
}


@pytest.mark.parametrize("kind", BAD_OPERANDS)
def test_failed_a_bad_operand(kind):  # says: BadOperand: cublas.ddot
    x, host = cp.asarray(np.ones(4)), np.ones(4)
    count, address = BAD_OPERANDS[kind](x, host)
    cublas.ddot(cp.cuda.device.get_cublas_handle(), count, address, 1, address, 1, x.data.ptr)


def test_failed_a_bad_address_for_a_result():  # says: 0x1000 is not an address
    x = cp.asarray(np.ones(4))
    cublas.dnrm2(cp.cuda.device.get_cublas_handle(), 4, x.data.ptr, 1, 0x1000)


def test_failed_an_fft_of_too_short_an_array():  # says: cufftExecC2C: an operand ends
    x = cp.asarray(np.ones(4, "c8"))
    cufft.Plan1d(2**16, cufft.CUFFT_C2C, 1).fft(x, x, cufft.CUFFT_FORWARD)


def test_failed_a_sparse_index_out_of_range():  # says: an index outside 0 to 1
    a = upload(np.eye(2))
    a.indices.set(np.array([0, 2**30], "i4"))
    cusparse.spmv(a, cp.asarray([1.0, 1]))


def test_failed_a_destroyed_generator():  # says: was destroyed
    generator, out = curand.createGenerator(curand.CURAND_RNG_PSEUDO_DEFAULT), cp.empty(2, "u4")
    curand.destroyGenerator(generator)
    curand.generate(generator, out.data.ptr, 2)


def test_passed_the_card_works_after_those_errors():
    a = cp.asarray([[1.0, 2], [3, 4]])
    assert (a @ a).tolist() == [[7, 10], [15, 22]]
