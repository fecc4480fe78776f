"""Children on the emulator, with two cards."""

import multiprocessing
import os
import subprocess
import sys

import cupy as cp
import pytest

MiB, UNKNOWN = 2**20, 2**27
fork, spawn = map(multiprocessing.get_context, ["fork", "spawn"])


def total(size):
    return int(cp.ones(size, "u1").sum())


def take_on(visible, size):
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    cp.empty(size, "u1")
    return cp.cuda.runtime.getDeviceCount()


def put_total(queue, size):
    queue.put(total(size))


def save_total(path, size):
    with open(path, "w") as file:
        print(total(size), file=file)


# These come first, while this process has not used CUDA.
@pytest.mark.max_peak("1 MiB", device="GPU:1")
def test_failed_a_childs_first_gpu_is_the_one_that_it_chose():  # says: GPU:1 peak 8.00 MiB
    with fork.Pool(1) as pool:
        assert pool.apply(take_on, ("1", 8 * MiB)) == 1


def test_passed_no_gpu_is_visible():
    with fork.Pool(1) as pool, pytest.raises(cp.cuda.runtime.CUDARuntimeError, match="NoDevice"):
        pool.apply(take_on, ("", 1))


def test_skipped_a_read_in_a_pool():  # says: in a child process
    with fork.Pool(1) as pool:
        assert pool.apply(total, (UNKNOWN,)) == UNKNOWN


def test_skipped_a_read_that_leaves_the_parent_waiting():  # says: in a child process
    queue = fork.Queue()
    fork.Process(target=put_total, args=(queue, UNKNOWN)).start()
    queue.get()


def test_skipped_a_read_that_the_parent_does_not_notice():  # says: in a child process
    child = fork.Process(target=save_total, args=("result.txt", UNKNOWN))
    child.start()
    child.join()


def test_skipped_a_read_in_each_new_worker():  # says: in a child process
    with fork.Pool(1, total, (UNKNOWN,)) as pool:
        pool.apply(abs, (1,))


@pytest.fixture(scope="module")
def pool():
    with spawn.Pool(1) as pool:
        yield pool


def test_skipped_a_read_in_a_shared_pool(pool):  # says: in a child process
    pool.apply(total, (UNKNOWN,))


@pytest.mark.max_peak("2 KiB", at_least=1000)
def test_passed_which_still_computes_for_the_next_test(pool):
    assert pool.apply(total, (1000,)) == 1000


@pytest.mark.devmem_trust_estimates
@pytest.mark.max_peak("131 MiB", at_least="128 MiB")
def test_passed_trust_reaches_the_child(pool):
    assert pool.apply(total, (UNKNOWN,)) == 0


def test_passed_a_subprocess_has_the_same_cards():
    code = "import cupy; print(cupy.cuda.runtime.getDeviceCount(), cupy.arange(4).sum())"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"2 6\n"


def test_passed_a_fork_after_the_first_use_is_refused():
    cp.empty(1)
    with fork.Pool(1) as pool, pytest.raises(cp.cuda.runtime.CUDARuntimeError, match="Initializ"):
        pool.apply(total, (5,))
