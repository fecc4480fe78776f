"""How emulated tests end, under a limit of 1 MiB. Each test's name says how it must."""

import cupy as cp
import numpy as np
import pytest

MiB = 2**20
POKE = cp.RawKernel('extern "C" __global__ void poke(char* x, int at) { x[at] = 0; }', "poke")


def kept_half():
    """Half of 1,024 float64 items pass the mask, so the result takes 4,096 bytes."""
    x = cp.asarray(np.arange(1024.0))
    return cp.empty(int(cp.count_nonzero(x > 511.0)))


def test_passed_the_fixture_knows(devmem):
    assert (devmem.dry_run, devmem.emulated) == (True, True)


@pytest.mark.devmem_emulate(False)
def test_passed_the_fixture_knows_of_the_marker(devmem):
    assert (devmem.dry_run, devmem.emulated) == (True, False)


@pytest.mark.devmem_emulate("no")
def test_error_a_bad_marker():  # says: devmem_emulate: it takes no argument
    raise AssertionError("it must not run")


def test_passed_traced_until_a_value_is_read(devmem):
    with devmem.measure() as before:
        y = cp.asarray([1.0]) + 1.0
    with devmem.measure() as after:
        cp.empty(64 * int(y[0]))
    assert (before.basis, after.basis, after.peak) == ("traced", "emulated", 1024)


def test_passed_a_budget_on_a_computed_size(devmem):
    size = kept_half().size
    with devmem.max_peak(4096, at_least=4096):
        cp.empty(size)


def test_failed_a_budget_on_a_computed_size(devmem):  # says: exceeds max_peak
    size = kept_half().size
    with devmem.max_peak(4095):
        cp.empty(size)


@pytest.fixture(scope="module")
def computed_size():
    return kept_half().size


@pytest.mark.parametrize("turn", [1, 2])
def test_passed_a_cached_fixtures_read_counts(devmem, computed_size, turn):
    with devmem.measure() as window:
        cp.empty(computed_size)
    assert window.basis == "emulated"


@pytest.fixture(scope="module")
def noise():
    return cp.random.random(4)


def test_failed_an_assertion_on_random_numbers():  # says: > 1
    assert cp.random.random(4).get()[0] > 1


def test_failed_with_random_numbers_in_a_fixture(noise):  # says: 45 == 44
    assert int(cp.arange(10).sum()) == 44


def test_passed_an_assertion_that_any_numbers_meet(noise):
    assert noise.get().max() < 1


def test_failed_no_random_number_was_read(noise):  # says: ) is None
    assert noise is None


def test_failed_an_error_that_is_no_assertion(noise):  # says: IndexError
    noise.tolist()[4]


def test_failed_a_bad_address():  # says: the kernel poke failed
    POKE((1,), (1,), (np.uint64(0), np.int32(0)))


def test_failed_a_compile_error():  # says: CompileException
    cp.RawKernel("not C++", "k").compile()


def test_skipped_an_instruction_that_is_not_served():  # says: pmevent is not simulated
    source = 'extern "C" __global__ void k() { asm volatile("pmevent 1;"); }'
    cp.RawKernel(source, "k")((1,), (1,), ())


def test_skipped_a_call_that_is_not_served():  # says: malloc3DArray is not simulated
    channels = cp.cuda.texture.ChannelFormatDescriptor(32, 0, 0, 0, 2)
    cp.cuda.texture.CUDAarray(channels, 4, 4)


@pytest.mark.parametrize("offset", [-1, 100])
@pytest.mark.devmem_debug("guard")
def test_failed_a_kernel_writes_one_byte_outside(offset):  # says: memory was overwritten
    POKE((1,), (1,), (cp.zeros(100, "u1"), np.int32(offset)))


@pytest.mark.devmem_debug("guard", "nan")
@pytest.mark.max_transfer(0)
def test_passed_guards_are_neither_reads_nor_transfers(devmem):
    with devmem.measure() as window:
        POKE((1,), (1,), (cp.zeros(100, "u1"), np.int32(99)))
    assert window.basis == "traced"


@pytest.mark.parametrize("size", [2 * MiB, 2**50])
@pytest.mark.devmem_debug("guard", "nan")
def test_passed_guards_of_a_block_past_the_limit(size):
    POKE((1,), (1,), (cp.empty(size, "u1"), np.int32(0)))


@pytest.mark.filterwarnings("error")
@pytest.mark.max_peak(1024, device="CPU")
def test_passed_the_card_takes_nothing_from_the_host():
    np.empty(1)  # A budget that sees no allocation warns, and on NumPy 1.26 CuPy makes none here.
    arrays = [cp.ones(MiB // 8) for _ in range(100)]
    cp.sort(arrays[0])
