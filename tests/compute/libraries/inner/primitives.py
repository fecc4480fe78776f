"""CUB's reductions, scans and histograms, and Thrust's sorts, against NumPy."""

import cupy as cp
import numpy as np
import pytest
from cupy.cuda import cub
from numpy.testing import assert_allclose, assert_array_equal

NAN = np.nan


def sample(*shape, dtype):
    real, imaginary = np.random.default_rng(sum(shape)).integers(1, 4, (2, *shape))
    return (real + 1j * imaginary if dtype[0] == "c" else real).astype(dtype)


@pytest.mark.parametrize("name", ["sum", "prod", "min", "max"])
@pytest.mark.parametrize("dtype", ["i8", "u8", "f4", "c16"])
@pytest.mark.parametrize("axis", [None, 1])
def test_passed_reductions(name, dtype, axis):
    a = sample(3, 5, dtype=dtype)
    assert_allclose(getattr(cp.asarray(a), name)(axis).get(), getattr(a, name)(axis))


def test_passed_positions_are_the_first_and_a_nan_wins():
    assert int(cp.asarray([1.0, 3, 0, 3, 0]).argmax()) == 1
    assert int(cp.asarray([1.0, 3, 0, 3, 0]).argmin()) == 2
    assert int(cp.asarray([1.0, NAN, 9]).argmax()) == 1
    assert np.isnan(cp.asarray([1.0, NAN, 9]).min().get())


@pytest.mark.parametrize("dtype", ["i8", "f4", "c16"])
def test_passed_a_long_sum_in_place(dtype):
    a = sample(150_000, dtype=dtype)
    x = cp.asarray(a)
    cub.device_scan(x, cub.CUPY_CUB_CUMSUM)
    assert_array_equal(x.get(), a.cumsum())


def test_passed_scans():
    x = cp.asarray([1, 2, 3, 4])
    assert (x.cumsum().tolist(), x.cumprod().tolist()) == ([1, 3, 6, 10], [1, 2, 6, 24])


def test_passed_a_scan_keeps_the_accuracy_of_a_tree():
    x = cp.asarray(np.full(2**20, 0.1, "f4"))
    cub.device_scan(x, cub.CUPY_CUB_CUMSUM)
    assert float(x[-1]) == pytest.approx(0.1 * 2**20, rel=1e-6)


def test_passed_histograms():
    a = sample(100_000, dtype="i4")
    assert cp.bincount(cp.asarray(a)).tolist() == np.bincount(a).tolist()
    counts, samples = cp.empty(2, "i8"), cp.asarray([-1, 0, 0.5, 1, 2.9, 3, NAN])
    cub.device_histogram(samples, counts, cp.asarray([0.0, 1, 3]))
    assert counts.tolist() == [2, 2]


@pytest.mark.parametrize("dtype", ["?", "i2", "f2", "f8", "c8"])
@pytest.mark.parametrize("shape", [(50,), (4, 30)])
def test_passed_sorts(dtype, shape):
    a = sample(*shape, dtype=dtype)
    if a.dtype.kind in "fc":
        a[..., 3] = NAN
    x = cp.asarray(a)
    x.sort()
    assert_array_equal(x.get(), np.sort(a))


def test_passed_zeros_of_either_sign_keep_their_order():
    a = np.tile([0.0, -0.0, -0.0], 100)
    assert_array_equal(np.signbit(cp.sort(cp.asarray(a)).get()), np.signbit(a))


def test_passed_orders_are_stable():
    a = sample(3, 40, dtype="f8")
    assert_array_equal(cp.asarray(a).argsort().get(), a.argsort(kind="stable"))
    assert_array_equal(cp.lexsort(cp.asarray(a)).get(), np.lexsort(a))


if "descending" in cp.ndarray.sort.__doc__:  # from CuPy 14.3

    def test_passed_a_descending_order_is_stable_and_ends_in_nans():
        x = cp.asarray([1, NAN, 2, 1, 2])
        assert x.argsort(descending=True).tolist() == [2, 4, 0, 3, 1]
