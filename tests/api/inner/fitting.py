"""CuPy on two RTX 4090s. Each reports 23.64 GiB, of which 0.38 to 0.87 GiB cannot be used."""

import gc
import subprocess
import sys

import cupy as cp
import numpy as np
import pytest

from pytest_devmem import BudgetExceeded, Undecided

MiB, GiB = 2**20, 2**30


def block(gib):
    return cp.empty(int(gib * GiB), "u1")


def in_a_child(gib, *, gpu=0, check=True):
    source = f"import cupy; cupy.empty({int(gib * GiB)}, 'u1')"
    command = ["env", f"CUDA_VISIBLE_DEVICES={gpu}", sys.executable, "-c", source]
    subprocess.run(command, check=check, capture_output=True)


@pytest.mark.fits("rtx-4090")
def test_passed_below_the_range():
    block(22.7)


@pytest.mark.fits("NVIDIA GeForce RTX 4090")
def test_skipped_inside_the_range():  # says: because of CUDA's context (about 625 MiB
    block(23)


@pytest.mark.fits("rtx-4090")
def test_failed_above_the_range():  # says: OutOfMemoryError
    block(23.3)


@pytest.mark.fits("rtx-4090")
def test_failed_in_small_steps_through_the_range():  # says: OutOfMemoryError
    _ = [block(1 / 16) for _ in range(16 * 24)]


@pytest.mark.max_peak("24 GiB")
def test_skipped_any_budget_inside_the_range():  # says: may run out of memory
    block(23)


@pytest.mark.fits("l4")
def test_skipped_another_card():  # says: this run is on the RTX-4090: add --devmem-gpu=l4
    block(1)


@pytest.mark.fits("10 GiB")
def test_failed_a_size_includes_the_context():  # says: OutOfMemoryError
    block(9.7)


@pytest.mark.fits("512 MiB")
def test_passed_a_size_too_small_for_a_context_is_for_the_pools():
    block(0.5)


@pytest.mark.fits("40 GiB")
def test_failed_no_size_is_more_than_the_runs_card():  # says: OutOfMemoryError
    block(24)


@pytest.mark.fits("10 GiB")
def test_passed_the_allocator_gives_up_its_cache_before_the_range():
    block(4.5)
    block(5)


@pytest.mark.fits("10 GiB")
def test_failed_fragmented():  # says: OutOfMemoryError
    block(8)
    pins_the_segment = block(0.01)
    block(8.5)
    del pins_the_segment


@pytest.mark.fits("10 GiB")
def test_passed_the_program_recovers():
    with pytest.raises(MemoryError):
        block(11)
    assert cp.cuda.Device().mem_info[0] < 10 * GiB
    block(5)


@pytest.mark.fits("10 GiB")
def test_failed_nothing_on_a_gpu():  # says: unmeasured: nothing was allocated on a GPU
    np.empty(MiB)


class TestAFixtureOfTheClass:
    @pytest.fixture(scope="class")
    @classmethod
    def weights(cls):
        return block(15)

    @pytest.mark.fits("10 GiB")
    def test_failed_too_large_by_itself(self, weights):  # says: exceeds fits 10.0 GiB
        pass

    @pytest.mark.fits("rtx-4090")
    def test_failed_beside_it(self, weights):  # says: OutOfMemoryError
        block(9)

    @pytest.mark.fits("rtx-4090")
    def test_passed_beside_it(self, weights):
        block(7)

    def test_passed_the_search_counts_it(self, weights, devmem):
        fit = devmem.largest_fit(block)
        assert (fit, fit.likely) == (7, 8)


@pytest.fixture
def too_large():
    return block(11)


@pytest.mark.fits("10 GiB")
def test_error_a_fixture_runs_out(too_large):  # says: OutOfMemoryError
    pass


def test_passed_the_limit_is_gone_afterwards():
    block(20)


@pytest.mark.fits("10 GiB")
def test_failed_a_child_shares_the_card():  # says: CalledProcessError
    own = block(5)
    in_a_child(4.5)
    del own


@pytest.mark.fits("10 GiB")
def test_skipped_a_childs_context_counts():  # says: CUDA's context
    own = block(5)
    in_a_child(4)
    del own


@pytest.mark.fits("10 GiB")
def test_skipped_a_childs_failure_is_ignored():  # says: a child process ran out of memory
    in_a_child(11, check=False)


@pytest.mark.fits("10 GiB")
def test_passed_children_on_another_card_or_in_turn():
    own = block(9)
    in_a_child(9, gpu=1)
    in_a_child(9, gpu=1)
    del own


def test_passed_blocks(devmem):
    with devmem.fits("rtx-4090") as outer:
        with pytest.raises(MemoryError), devmem.measure():
            block(24)
        with devmem.fits("4 GiB") as inner:
            block(3)
        block(12)
    context = round(0.49 * 1024) * MiB
    assert inner.occupied[0].figure.value == 3 * GiB + context
    assert outer.occupied[0].figure.value == (3 + 12) * GiB + context + round(0.12 * 1024) * MiB


class Job:
    """It is in a reference cycle that has survived a collection, as any long job is."""

    def __init__(self, n):
        self.me, self.weights, self.activations = self, block(15), block(n)
        gc.collect(1)


def test_passed_garbage_goes_between_trials(devmem):
    fit = devmem.largest_fit(Job, within="24 GiB")
    assert (fit, fit.likely) == (7, 8)


def test_passed_few_trials(devmem):
    tried = []

    def step(n):
        tried.append(n)
        return block(4), cp.empty((n, MiB), "u1")

    fit = devmem.largest_fit(step, within="rtx-4090")
    total, most, usual = (round(gib * 1024) for gib in (23.52, 0.75, 0.49))
    assert (fit, fit.likely) == (total - most - 4096, total - usual - 4096)
    assert len(tried) <= 10


def test_passed_the_search_on_another_card_is_refused():
    from pytest_devmem import Devmem

    with pytest.raises(ValueError, match="add --devmem-gpu=t4"):
        Devmem().largest_fit(block, within="t4")


# What the pools take

left_behind = []


def test_passed_an_earlier_one_leaves_a_gap():
    block(8)
    left_behind.append(block(0.01))


@pytest.mark.max_reserved("3 GiB", at_least="3 GiB")
def test_passed_reserved_is_what_it_would_be_alone():
    block(1)
    block(2)


@pytest.mark.max_reserved("2.5 GiB")
def test_failed_reserved():  # says: GPU:0 reserved memory 3.00 GiB exceeds max_reserved 2.50 GiB
    block(1)
    block(2)


def test_passed_an_earlier_one_leaves_a_cache():
    left_behind.clear()
    block(8)


def test_passed_reserved_on_a_measurement(devmem):
    with devmem.measure() as m:
        block(1)
        block(2)
    assert (m.peak, m.reserved, m["GPU:0"].reserved) == (2 * GiB, 3 * GiB, 3 * GiB)
    with devmem.max_reserved("1 GiB"):
        block(1)
    with pytest.raises(BudgetExceeded), devmem.max_reserved("1 GiB"):
        block(1.5)


# The free memory, which may be 235 MiB more or 266 MiB less on a card


@pytest.mark.max_peak("13 GiB")
def test_passed_sized_by_the_free_memory():
    cp.empty(cp.cuda.Device().mem_info[0] // 2, "u1")


@pytest.mark.max_peak("11.6 GiB")
def test_skipped_close_to_a_size_from_it():  # says: the free memory read at
    cp.empty(cp.cuda.Device().mem_info[0] // 2, "u1")


@pytest.mark.max_peak("10 GiB")
def test_failed_sized_by_the_free_memory():  # says: exceeds max_peak
    cp.empty(cp.cuda.Device().mem_info[0] // 2, "u1")


def test_passed_only_a_branch_inside_the_range_is_unbounded(devmem):
    free, _ = cp.cuda.runtime.memGetInfo()
    with devmem.max_peak("2 GiB"):
        block(1 if 0.9 * free > 20 * GiB else 20)
    with devmem.measure() as m:
        block(1 if free / GiB - 1 > 22 else 20)
    assert m.peak_high is None
    with pytest.raises(Undecided, match="change a branch"):
        devmem.largest_fit(block)
