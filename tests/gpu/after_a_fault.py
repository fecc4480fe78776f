"""Runs under `as_a_card`. Each name says how the test must end."""

import gc
import sys

import cupy as cp
import numpy as np
import pytest
from as_a_card import errors
from cupy.cuda import cufft, driver, runtime

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")

WILD = cp.RawKernel('extern "C" __global__ void wild(char* x) { *x = 0; }', "wild")
# CUDA does not say whether the calls that do no work fail too, so both answers are tried.
SPARED = {"strict": (), "lenient": ("getDevice", "setDevice", "_ensure_context")}


def fault():
    WILD((1,), (1,), (np.int64(8),))


@pytest.fixture(scope="module", autouse=True, params=SPARED)
def rule(request):
    errors.spared = SPARED[request.param]


def repair():
    errors.clear()
    for name in ("last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)
    gc.collect(1)


class TestTheFault:
    @pytest.fixture(autouse=True)
    def working_card(self):
        cp.zeros(9)
        yield
        repair()

    def test_passed_every_later_call_fails(self, monkeypatch):
        # CuPy 13 cannot raise where it looks up the current stream, and reports the error instead.
        monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
        x, event = cp.zeros(9), cp.cuda.Event()
        fault()
        for call in (runtime.deviceSynchronize, runtime.memGetInfo, x.get, event.record) * 2:
            with pytest.raises(runtime.CUDARuntimeError, match="cudaErrorIllegalAddress"):
                call()
        with pytest.raises(driver.CUDADriverError, match="ILLEGAL_ADDRESS"):
            driver.moduleLoadData(b"")
        assert runtime.streamQuery(0) == 700
        assert runtime.runtimeGetVersion() > 0
        errors.clear()

    def test_passed_it_never_waits(self):
        fault()

    @pytest.mark.max_leak(0)
    def test_passed_it_never_waits_under_a_budget(self):
        cp.zeros(9)
        fault()

    @pytest.mark.max_peak("1 GiB")
    @pytest.mark.devmem_debug("guard", "nan")
    def test_failed_with_its_own_message(self, devmem):  # says: Failed: its own message
        with devmem.max_peak("1 GiB"), devmem.profile():
            _kept = cp.zeros(9)
            fault()
            pytest.fail("its own message")

    @pytest.mark.devmem_debug("guard")
    def test_failed_guards_that_cannot_be_checked(self):
        # says: could not be checked: cudaErrorIllegalAddress
        _kept = cp.zeros(9)
        fault()

    @pytest.mark.max_peak(511)
    def test_failed_a_breach_before_it(self):  # says: exceeds max_peak
        cp.zeros(9)
        fault()

    def test_passed_device_times_are_unknown(self, devmem):
        with devmem.profile() as p:
            x = cp.zeros(9)
            fault()
            x.reshape(3, 3)
        assert (p.ops["zeros"].time_ps, p.ops["zeros"].min_time_ps) == (None, None)
        assert p.ops["zeros"].bytes_allocated == 512


class TestLaterTests:
    @pytest.fixture(scope="class")
    @staticmethod
    def kept():
        arrays = []
        yield arrays
        repair()

    @pytest.mark.max_peak("1 GiB")
    @pytest.mark.devmem_debug("guard", "nan")
    def test_passed_it_leaves_a_guarded_block(self, kept):
        kept.append(cp.zeros(9))

    def test_passed_it_leaves_a_plan_and_faults(self, kept):
        cp.fft.config.get_plan_cache()[64, cufft.CUFFT_C2C, 1, None] = cufft.Plan1d(
            64, cufft.CUFFT_C2C, 1
        )
        cp.empty(9)
        fault()

    def test_passed_no_arrays(self):
        pass

    @pytest.mark.max_leak(0)
    @pytest.mark.max_peak(800, at_least=800, device="CPU:0")
    @pytest.mark.devmem_debug("guard", "nan")
    def test_passed_on_the_host(self):
        np.empty(100)

    @pytest.mark.devmem_debug("guard")
    def test_passed_it_frees_the_guarded_block(self, kept):
        kept.clear()

    @pytest.mark.max_peak(0, device="GPU:0")
    def test_passed_a_budget_for_the_card(self):
        pass

    def test_passed_a_profile(self, devmem):
        with devmem.profile() as p:
            np.zeros(100)
        assert p.ops["zeros"].bytes_allocated == 800

    @pytest.mark.max_peak("1 GiB")
    @pytest.mark.devmem_debug("guard", "nan")
    def test_failed_with_cudas_error(self):  # says: CUDARuntimeError: cudaErrorIllegalAddress
        cp.zeros(9)

    def test_passed_the_plan_was_left_alone(self):
        errors.clear()
        assert cp.fft.config.get_plan_cache().get_curr_size() == 1
