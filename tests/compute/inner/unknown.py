"""What is left out above a limit of 1 MiB. Each test's name says how it must end."""

import resource

import cupy as cp
import numpy as np
import pytest

MiB, GiB = 2**20, 2**30
FOLLOW = """extern "C" __global__ void follow(double** table) { *table[0] = *table[1] + 1; }"""


@pytest.fixture(scope="module")
def shared():
    return {"unknown": cp.ones(MiB).sum(keepdims=True), "known": cp.arange(3.0)}


@pytest.mark.max_peak(128 * GiB + 1024, at_least=128 * GiB)
def test_passed_small_arrays_beside_64_gib():
    large, small = cp.ones(8 * GiB), cp.arange(3.0)
    doubled = large * 2
    assert (small + 1).tolist() == [1, 2, 3]
    assert doubled.shape == large.shape
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 < GiB


def test_passed_more_than_can_be_mapped():
    assert (cp.ones(2**47) + 1).nbytes == 2**50
    cp.get_default_memory_pool().free_all_blocks()


def test_passed_at_the_limit():
    assert cp.ones(MiB, "u1").get().all()


def test_skipped_past_the_limit():  # says: --devmem-emulate-limit is 1.00 MiB
    assert cp.ones(MiB + 1, "u1").get().all()


def test_skipped_a_large_download_of_unset_memory():  # says: not computed were read
    cp.empty(2 * MiB, "u1").get()


def test_skipped_a_large_upload():  # says: not computed were read
    assert cp.asarray(np.ones(MiB))[:1].tolist() == [1]


def test_skipped_a_large_broadcast():  # says: not computed were read
    assert float(cp.broadcast_to(cp.ones(1), (MiB, MiB)).sum()) == MiB * MiB


def test_skipped_a_result_of_an_unknown_result():  # says: not computed were read
    assert (cp.ones(MiB).max(keepdims=True).copy() + 1).tolist() == [2]


def test_passed_an_input_keeps_its_values():
    small = cp.arange(4.0)
    cp.ones((MiB, 4)) * small
    assert small.tolist() == [0, 1, 2, 3]


def test_passed_a_new_block_at_the_same_address():
    unknown = cp.ones(MiB).sum(keepdims=True)
    address = unknown.data.ptr
    del unknown
    blocks = [cp.full(1, 5.0) for _ in range(50)]
    [reused] = [block for block in blocks if block.data.ptr == address]
    assert reused.tolist() == [5]


def test_passed_an_upload_makes_its_bytes_known():
    x = cp.ones((MiB, 2)).sum(axis=0)
    x[:1].set(np.array([3.0]))
    assert x[:1].tolist() == [3]


def test_skipped_but_not_their_neighbours():  # says: not computed were read
    x = cp.ones((MiB, 2)).sum(axis=0)
    x[:1].set(np.array([3.0]))
    assert x.tolist() == [3, MiB]


def test_passed_making_the_fixture(shared):
    assert shared["known"].tolist() == [0, 1, 2]


def test_skipped_it_is_still_unknown_in_the_next_test(shared):  # says: not computed were read
    assert shared["unknown"].tolist() == [MiB]


def test_skipped_unknown_behind_a_table_of_pointers(shared):  # says: not computed were read
    assert cp.concatenate([shared["known"]] * 9 + [shared["unknown"]]).tolist()[-1] == MiB


def test_passed_the_rest_is_still_known(shared):
    assert cp.concatenate([shared["known"]] * 10).tolist() == [0, 1, 2] * 10


def leave_behind(address):
    """Frees many small blocks that are full of this address, for the next arrays to reuse."""
    blocks = [cp.asarray(np.full(64, address, "u8")) for _ in range(100)]
    del blocks


def test_passed_old_addresses_in_reused_memory_are_no_pointers(shared):
    leave_behind(shared["unknown"].data.ptr)
    assert cp.concatenate([shared["known"]] * 10).tolist() == [0, 1, 2] * 10


def test_skipped_written_through_a_table_of_pointers(shared):  # says: not computed were read
    target = cp.zeros(1)
    table = cp.asarray([target.data.ptr, shared["unknown"].data.ptr], "u8")
    cp.RawKernel(FOLLOW, "follow")((1,), (1,), (table,))
    assert target.tolist() == [MiB + 1]


@pytest.mark.devmem_emulate(False)
def test_skipped_when_marked():  # says: device values were read
    assert (cp.ones(1) + 1).tolist() == [2]


@pytest.mark.devmem_emulate(False)
def test_passed_an_upload_is_read_back_when_marked():
    assert cp.asarray([1, 2]).tolist() == [1, 2]


def managed(items):
    x = cp.ndarray(items, "f8", cp.cuda.malloc_managed(8 * items))
    x.fill(1)
    return x, np.ctypeslib.as_array(
        (np.ctypeslib.as_ctypes_type("f8") * 1).from_address(x.data.ptr)
    )


def test_passed_the_host_reads_managed_memory():
    _owner, seen = managed(4)
    assert seen[0] == 1


def test_skipped_the_host_reads_unknown_managed_memory():  # says: the host used managed memory
    _owner, seen = managed(MiB)
    assert seen[0] == 1


def test_failed_a_wrong_value():  # says: [2.0] == [3]
    assert (cp.ones(1) + 1).tolist() == [3]


@pytest.mark.parametrize("broadcast", [False, True])
def test_skipped_a_kernel_that_has_run_on_small_arrays(broadcast):  # says: were not computed
    small = cp.ones(4, "f4")
    assert [float((small + small)[0]) for _ in range(2)] == [2, 2]
    large = cp.broadcast_to(small[:1], 2**26) if broadcast else cp.empty(2**26, "f4")
    float((large + large)[0])
