"""What a program takes from CUDA through CuPy, but not as an array."""

import itertools

import numpy as np
import pytest

MiB = 2**20
WAYS = {
    "pool": lambda cp: cp.get_default_memory_pool().malloc,
    "own pool": lambda cp: cp.cuda.MemoryPool().malloc,
    "managed pool": lambda cp: cp.cuda.MemoryPool(cp.cuda.malloc_managed).malloc,
    "managed": lambda cp: cp.cuda.malloc_managed,
    "async": lambda cp: cp.cuda.malloc_async,
    "memory": lambda cp: lambda size: cp.cuda.MemoryPointer(cp.cuda.Memory(size), 0),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_direct_allocation_counts_once(dm, cp, allocator, way):
    allocate = WAYS[way](cp)
    with dm.measure() as m:
        cp.ndarray(3 * MiB, "u1", allocate(3 * MiB))
        with cp.cuda.using_allocator(allocate):
            cp.empty(2 * MiB, "u1")
    usage = m["GPU:0"]
    assert (usage.peak, usage.total, usage.retained) == (3 * MiB, 5 * MiB, 0)
    assert usage.arrays_peak == 2 * MiB


def test_the_runtimes_block_lives_until_it_is_freed(dm, cp):
    with dm.measure() as whole:
        with dm.measure() as first, cp.cuda.Device(1):
            address = cp.cuda.runtime.malloc(size=1000)
        cp.cuda.runtime.free(address)
    assert (first["GPU:1"].retained, whole["GPU:1"].retained) == (1024, 0)


def test_arrays_in_a_slab_count_only_where_the_slab_does_not(dm, cp):
    with dm.measure() as whole:
        slab, offsets = [cp.cuda.malloc_managed(8 * MiB)], itertools.count(0, MiB)
        with dm.measure() as part, cp.cuda.using_allocator(lambda size: slab[0] + next(offsets)):
            arrays = [cp.empty(MiB, "u1") for _ in range(3)]
        slab.clear(), arrays.clear()
    assert (whole.peak, whole.retained, part.peak) == (8 * MiB, 0, 3 * MiB)


def test_an_upload_is_staged_in_a_power_of_two(dm, cp):
    x = np.zeros(3 * MiB, "u1")
    with dm.measure() as m:
        cp.asarray(x), cp.asarray(x)
    assert (m["cpu"].peak, m["cpu"].retained) == (4 * MiB, 0)


def test_a_pinned_array_counts_while_it_lives(dm, cp):
    import cupyx

    with dm.measure() as whole:
        with dm.measure() as m:
            pinned = cupyx.empty_pinned(MiB, "u1")
            cp.asarray(pinned)
        del pinned
    assert (m["cpu"].peak, m["cpu"].retained, whole["cpu"].retained) == (MiB, MiB, 0)


def test_the_async_pool_keeps_its_high_water_mark(cp):
    runtime = cp.cuda.runtime
    pool, most = runtime.deviceGetDefaultMemPool(0), runtime.cudaMemPoolAttrUsedMemHigh
    before = runtime.memPoolGetAttribute(pool, runtime.cudaMemPoolAttrUsedMemCurrent)
    runtime.memPoolSetAttribute(pool, most, 0)
    cp.cuda.malloc_async(MiB)
    assert runtime.memPoolGetAttribute(pool, most) == before + MiB
