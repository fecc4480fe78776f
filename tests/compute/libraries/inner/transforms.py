"""cuFFT, against NumPy. From CuPy 14.3, `cupy.fft` takes nvmath's path and `cupyx` CuPy's own."""

import cupy as cp
import cupyx.scipy.fft
import numpy as np
import pytest
import scipy.fft
from cupy.cuda import cufft
from numpy.testing import assert_allclose

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated in CuPy 14.3:DeprecationWarning")
PATHS = pytest.mark.parametrize("fft", [cp.fft, cupyx.scipy.fft], ids=["cupy", "cupyx"])
WINDOW = """
#include <cufftXt.h>
__device__ cufftDoubleReal window(void* x, unsigned long long offset, void* weights, void*) {
  return ((double*)x)[offset] * ((double*)weights)[offset % 8];
}
"""
CONJUGATE = """
#include <cufftXt.h>
__device__ void conjugate(void* y, unsigned long long offset, cufftDoubleComplex z, void*, void*) {
  ((cufftDoubleComplex*)y)[offset] = cuConj(z);
}
"""


def sample(*shape, dtype="c16"):
    real, imaginary = np.random.default_rng(sum(shape)).normal(size=(2, *shape))
    return (real + 1j * imaginary if dtype[0] == "c" else real).astype(dtype)


def close(found, expected):
    tolerance = 100 * np.finfo(found.dtype).eps
    assert_allclose(found.get(), expected, rtol=tolerance, atol=tolerance)


@PATHS
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "fftn", "rfftn", "irfftn"])
@pytest.mark.parametrize("shape", [(7,), (3, 4, 6)])
def test_passed_each_transform(fft, name, shape):
    a = sample(*shape, dtype="f8" if name[0] == "r" else "c16")
    close(getattr(fft, name)(cp.asarray(a)), getattr(np.fft, name)(a))


@PATHS
@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1), (1, 2), (2, 0)])
@pytest.mark.parametrize("order", "CF")
def test_passed_axes_and_orders(fft, axes, order):
    a = sample(3, 4, 5).copy(order)
    close(fft.ifftn(cp.asarray(a), axes=axes, norm="ortho"), np.fft.ifftn(a, None, axes, "ortho"))


@PATHS
def test_passed_single_precision(fft):
    a = sample(2, 16, dtype="f4")
    found = fft.rfft(cp.asarray(a))
    assert found.dtype == "c8"
    close(found, np.fft.rfft(a))


def test_passed_an_odd_real_inverse():
    a = sample(2, 5)
    close(cp.fft.irfft(cp.asarray(a), 9), np.fft.irfft(a, 9))


def test_passed_in_place():
    a = sample(2, 8)
    x = cp.asarray(a)
    cufft.Plan1d(8, cufft.CUFFT_Z2Z, 2).fft(x, x, cufft.CUFFT_INVERSE)
    close(x, 8 * np.fft.ifft(a))


def test_passed_half_precision():
    a = sample(16, dtype="f2")  # the parts of 8 complex numbers
    x, out = cp.asarray(a), cp.empty(16, "f2")
    plan = cufft.XtPlanNd(
        (8,), (8,), 1, 8, "E", (8,), 1, 8, "E", 1, "E", order="C", last_axis=-1, last_size=None
    )
    plan.fft(x, out, cufft.CUFFT_FORWARD)
    assert_allclose(out.get(), np.fft.fft(a.astype("f8").view("c16")).view("f8"), atol=0.01)


def test_passed_as_the_backend_of_scipy():
    a = sample(8)
    with scipy.fft.set_backend(cupyx.scipy.fft, only=True):
        close(scipy.fft.fft(cp.asarray(a)), np.fft.fft(a))


def test_passed_a_graph_transforms_at_each_launch():
    x, out, plan = cp.empty(8, "c16"), cp.empty(8, "c16"), cufft.Plan1d(8, cufft.CUFFT_Z2Z, 1)
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        plan.fft(x, out, cufft.CUFFT_FORWARD)
        graph = stream.end_capture()
        for a in sample(2, 8):
            x.set(a)
            graph.launch()
            close(out, np.fft.fft(a))


if hasattr(cufft, "setJITCallback"):  # from CuPy 14

    def test_passed_callbacks():
        a, weights = sample(3, 8, dtype="f8"), np.hanning(8)
        data = cp.asarray(weights).data
        names = {"cb_load_name": "window", "cb_store_name": "conjugate"}
        with cp.fft.config.set_cufft_callbacks(
            WINDOW, CONJUGATE, cb_load_data=data, cb_ver="jit", **names
        ):
            close(cp.fft.rfft(cp.asarray(a)), np.fft.rfft(a * weights).conj())

    def test_skipped_a_callback_whose_data_is_unknown():  # says: not computed were read
        weights = cp.empty(2**30)
        with cp.fft.config.set_cufft_callbacks(
            WINDOW, cb_load_name="window", cb_load_data=weights.data, cb_ver="jit"
        ):
            found = cp.fft.rfft(cp.asarray(sample(8, dtype="f8")))
        assert found.get().any()
