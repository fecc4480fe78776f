"""A test does the same on the BFC as on the allocator that CuPy had."""

import contextlib
import gc
import random
import weakref

import pytest

from pytest_devmem.measure.backend import Settings
from pytest_devmem.measure.registry import registry

KiB, MiB = 2**10, 2**20


@pytest.fixture
def install(cp):
    """Sets an allocator as a conftest.py would, before the plugin chooses for the test."""
    old = cp.cuda.get_allocator()
    gc.collect()
    cp.get_default_memory_pool().free_all_blocks()  # Earlier tests' blocks may fill the card.

    def install(upstream, *, bfc):
        cp.cuda.set_allocator(upstream)
        registry.configure(Settings(bfc=bfc))

    yield install
    cp.cuda.set_allocator(old)


@pytest.fixture(params=[True, False], ids=["bfc", "native"])
def pool(request, cp, install):
    pool = cp.cuda.MemoryPool()
    install(pool.malloc, bfc=request.param)
    assert (type(cp.cuda.alloc(1).mem).__name__ == "TrackedMemory") == request.param
    pool.free_all_blocks()
    return pool


@pytest.mark.usefixtures("no_collections")
def test_free_all_blocks_gives_the_memory_back_to_the_card(cp, pool):
    free = cp.cuda.runtime.memGetInfo()[0]
    x, small = cp.empty(50 * MiB + 1, "u1"), cp.empty(8, "u1")
    del x
    pool.free_all_blocks()
    assert free - cp.cuda.runtime.memGetInfo()[0] == small.data.mem.size == 512


def test_survivors_do_not_hold_their_neighbours(cp, pool):
    kept = [cp.empty(MiB, "u1") for _ in range(300)][::10]
    with pytest.warns(DeprecationWarning, match="free_all_free"):
        pool.free_all_free()
    assert pool.total_bytes() == len(kept) * MiB


def test_only_the_named_streams_blocks_are_freed(cp, pool):
    cp.empty(512, "u1")
    with cp.cuda.Stream() as stream:
        cp.empty(KiB, "u1")
    pool.free_all_blocks(stream=stream)
    assert pool.total_bytes() == 512


def test_the_pool_counts_arrays(cp, pool):
    cp.empty(4 * KiB, "u1")
    x = cp.empty(KiB, "u1")
    with cp.cuda.Device(1):
        assert (pool.used_bytes(), pool.free_bytes()) == (0, 0)
    assert (pool.used_bytes(), pool.free_bytes(), pool.total_bytes()) == (KiB, 3 * KiB, 4 * KiB)
    assert isinstance(x.data.mem, cp.cuda.memory.PooledMemory)
    del x
    assert (pool.n_free_blocks(), pool.used_bytes()) == (1, 0)


def test_a_direct_call_of_the_pool_reuses_an_arrays_block(cp, pool):
    address = cp.empty(MiB, "u1").data.ptr
    assert pool.malloc(MiB).ptr == address


@pytest.mark.parametrize("limit_first", [True, False])
def test_a_limit_can_be_used_to_its_last_byte(cp, pool, limit_first):
    pool.set_limit(10 * MiB * limit_first)
    with cp.cuda.Stream():
        cp.empty(5 * MiB, "u1")
    small = cp.empty(8, "u1")
    pool.set_limit(10 * MiB)
    large = cp.empty(10 * MiB - 512, "u1")
    with pytest.raises(cp.cuda.memory.OutOfMemoryError, match="limit set to: 10,485,760 bytes"):
        cp.empty(1, "u1")
    assert pool.total_bytes() == small.data.mem.size + large.nbytes


def test_many_small_arrays_take_no_spare_bytes_under_a_limit(cp, pool):
    pool.set_limit(10 * MiB)
    arrays = [cp.empty(8, "u1") for _ in range(300)]
    assert pool.total_bytes() == len(arrays) * 512


@pytest.mark.usefixtures("no_collections")
@pytest.mark.parametrize("size", [8, 4 * MiB])
@pytest.mark.parametrize("others", [0, 300])
def test_a_capture_in_global_mode_needs_no_cudamalloc_after_a_warm_up(cp, dm, pool, size, others):
    with cp.cuda.Stream(non_blocking=True) as stream:
        arrays = [cp.ones(size, "u1"), *(cp.empty(8) for _ in range(others))]
        arrays[0] * 2 + 1
        with dm.measure() as m:
            stream.begin_capture(cp.cuda.runtime.streamCaptureModeGlobal)
            y = arrays[0] * 2 + 1
            stream.end_capture().launch()
    assert m.peak == 2 * y.data.mem.size


@pytest.mark.usefixtures("no_collections")
def test_a_capture_is_served_from_what_the_pool_had_cached(cp, pool):
    with cp.cuda.Stream(non_blocking=True) as stream:
        pool.malloc(300 * 512)
        stream.begin_capture(cp.cuda.runtime.streamCaptureModeGlobal)
        arrays = [cp.empty(8) for _ in range(300)]
        stream.end_capture()
    assert pool.total_bytes() == len(arrays) * 512


def test_a_memory_hook_sees_each_array(cp, pool):
    class Hook(cp.cuda.MemoryHook):
        name = "sizes"

        def malloc_postprocess(self, size, **_):
            seen.append(size)

        def free_postprocess(self, mem_size, **_):
            seen.append(-mem_size)

    seen, earlier = [], cp.empty(KiB, "u1")
    cp.empty(100, "u1")
    with Hook():
        cp.empty(100, "u1")
        del earlier
        registry.configure(registry.settings)
        cp.empty(100, "u1"), cp.empty(0)
        cp.empty(100, "u1")
    assert [size for size in seen if size] == [100, -512, -KiB, 100, -512, 100, -512]


def test_a_pool_dies_with_the_users_last_reference(cp, install):
    class Allocator:
        __call__ = staticmethod(cp.cuda.memory._malloc)

    inner = Allocator()
    alive = weakref.ref(inner)
    install(cp.cuda.MemoryPool(inner).malloc, bfc=True)
    cp.empty(8)
    del inner
    install(None, bfc=False)
    gc.collect(1)
    assert alive() is None


@pytest.mark.usefixtures("no_collections")
def test_with_no_pool_each_array_is_its_own_cudamalloc(cp, install):
    install(None, bfc=True)
    free = cp.cuda.runtime.memGetInfo()[0]
    arrays = [cp.empty(512, "u1") for _ in range(2)]
    assert all(isinstance(x.data.mem, cp.cuda.Memory) for x in arrays)
    assert free - cp.cuda.runtime.memGetInfo()[0] == 2 * 512
    del arrays
    assert cp.cuda.runtime.memGetInfo()[0] == free


@pytest.mark.parametrize("kind", ["function", "subclass"])
def test_any_other_allocator_is_called_for_each_array(cp, install, kind):
    class Pool(cp.cuda.MemoryPool):
        def malloc(self, size):
            sizes.append(size)
            return super().malloc(size)

    sizes, pool = [], Pool()
    install(pool.malloc if kind == "subclass" else lambda size: pool.malloc(size), bfc=True)
    for _ in range(2):
        cp.empty(1000)
    assert sizes == [8000, 8000]


@pytest.mark.parametrize("seed", range(5))
def test_any_history_uses_the_same_bytes_as_on_the_pool(cp, install, seed):
    def history(bfc):
        pool, choices, live, counts = cp.cuda.MemoryPool(), random.Random(seed), [], []
        install(pool.malloc, bfc=bfc)
        streams = [contextlib.nullcontext(), cp.cuda.Stream()]
        for step in range(1500):
            if live and choices.random() < 0.25:
                live.pop(choices.randrange(len(live)))
            else:
                with choices.choice(streams):
                    live.append(cp.empty(int(2 ** choices.uniform(0, 22)), "u1"))
            if step % 50 == 0:
                counts.append(pool.used_bytes())
        assert len({x.data.ptr for x in live}) == len(live)
        live.clear()
        pool.free_all_blocks()
        return counts, pool.total_bytes()

    assert history(True) == history(False)


def test_a_marker_changes_no_outcome(run):
    source = """
        marked = pytest.param(1, marks=pytest.mark.max_peak("16 GiB"))
        pytestmark = pytest.mark.parametrize("_", [0, marked])
        pool = cp.get_default_memory_pool()
        free_all_blocks = pool.free_all_blocks  # bound before the plugin has looked at CuPy

        def test_passed_room_for_the_next_library(_):
            cp.empty(10 * GiB, "u1")
            free_all_blocks()
            cp.cuda.runtime.free(cp.cuda.runtime.malloc(10 * GiB))

        def test_failed_no_room_while_the_pool_keeps_it(_):  # says: cudaErrorMemoryAllocation
            cp.empty(10 * GiB, "u1")
            cp.cuda.runtime.malloc(10 * GiB)

        @pytest.fixture
        def stream():
            with cp.cuda.Stream(non_blocking=True) as stream:
                yield stream

        def capture(stream, x):
            stream.begin_capture(cp.cuda.runtime.streamCaptureModeGlobal)
            try:
                x * 2 + 1
            finally:
                stream.end_capture()

        def test_passed_capture_after_a_warm_up(_, stream):
            x = cp.ones(MiB, "f4")
            x * 2 + 1
            capture(stream, x)

        def test_failed_capture_with_no_warm_up(_, stream):  # says: StreamCaptureInvalidated
            capture(stream, cp.ones(8, "f4"))
        """
    result = run(source, "--devmem-gpu-memory=16GiB", cupy=True)
    result.assert_named_outcomes()
    assert "StreamCaptureInvalidated" in result.messages["test_failed_capture_with_no_warm_up[1]"]
