"""Runs under `as_a_card`, with a report. Each name says how the test must end."""

import cupy as cp
import numpy as np
import pytest
from as_a_card import MILLISECONDS
from cupy.cuda import cufft, driver, runtime
from on_hardware import POKE
from on_hardware import test_device_times_transfers_and_programs as test_passed_as_on_a_card  # noqa: F401

MiB, MILLISECOND = 2**20, 10**9  # in picoseconds


def test_passed_a_device_time_leaves_out_compiling(devmem):
    x = cp.zeros(9)
    kernel = cp.ElementwiseKernel("", "float64 x", "x += 1", "step")
    with devmem.profile() as p:
        for _ in range(3):
            kernel(x)
    assert p.programs.count == 1
    assert (p.ops["step"].time_ps, p.ops["step"].min_time_ps) == (3 * MILLISECOND, MILLISECOND)


def test_passed_a_device_time_keeps_the_work_before_compiling(devmem):
    x, y = cp.zeros((2, 3))[:, ::2], cp.empty((4, 2))
    y[:2] = x
    with devmem.profile() as p:
        cp.concatenate([x, x.view("i8")], out=y)  # Only the second copy needs a new kernel.
    assert p.programs.count == 1
    assert p.total_op_time_ps == 2 * MILLISECOND


def test_passed_a_device_time_leaves_out_building_a_plan(devmem):
    x = cp.empty(9)
    with cp.cuda.using_allocator(None), devmem.profile() as p:
        cufft.Plan1d(4096, cufft.CUFFT_C2C, 8)
        x.copy()
    assert p.ops["copy"].time_ps == (MILLISECONDS["malloc"] + 1) * MILLISECOND
    assert (p.ops["fft_plan"].bytes_allocated > 0, p.ops["fft_plan"].time_ps) == (True, 0)


@pytest.mark.devmem_debug("guard", "nan")
@pytest.mark.max_transfer(8, at_least=8)
def test_passed_guards_are_no_transfers():
    x = cp.zeros(1)
    cp.zeros(1000)
    assert x.get() == 0


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.devmem_debug("guard", "nan")
def test_passed_a_capture_on_another_stream_is_left_alone(devmem, non_blocking):
    x, dropped, stream = cp.zeros(9), cp.zeros(9), cp.cuda.Stream(non_blocking=non_blocking)
    x += 1
    with devmem.profile():
        x += 1
        stream.begin_capture(runtime.streamCaptureModeGlobal)
        del dropped
        x.reshape(3, 3)
    with stream:
        x += 1
    stream.end_capture().launch()
    assert x.get().tolist() == [3] * 9


@pytest.mark.devmem_debug("guard")
def test_failed_a_damaged_block_that_is_freed_during_a_capture():
    # says: overwritten after a block of 100 B
    x = cp.zeros(100, "u1")
    POKE((1,), (1,), (x, np.int32(100)))
    with cp.cuda.Stream() as stream:
        stream.begin_capture()
        del x
        stream.end_capture()


@pytest.fixture
def open_capture():
    stream = cp.cuda.Stream(non_blocking=True)
    stream.begin_capture()
    yield
    stream.end_capture()


@pytest.mark.devmem_debug("guard")
def test_failed_guards_under_a_capture_that_never_ends(open_capture):
    # says: could not be checked: a graph is still being captured
    cp.empty(9)


def test_passed_a_launch_that_a_capture_forbids():
    x, stream = cp.zeros(100, "u1"), cp.cuda.Stream()
    stream.begin_capture()
    with pytest.raises(driver.CUDADriverError, match="STREAM_CAPTURE_IMPLICIT"):
        POKE((1,), (1,), (x, np.int32(0)))
    with pytest.raises(runtime.CUDARuntimeError, match="StreamCaptureInvalidated"):
        stream.end_capture()


@pytest.fixture
def held():
    addresses = []
    yield addresses
    for address in addresses:
        runtime.free(address)


def test_passed_memory_outside_all_allocators(held):
    cp.empty(100 * MiB, "u1")
    held.append(runtime.malloc(6 * MiB))
