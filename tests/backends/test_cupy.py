"""The CuPy backend, on the real wheel over the simulated runtime."""

import gc
import threading

import pytest

from pytest_devmem.measure.backend import Settings
from pytest_devmem.measure.registry import registry

MiB, GiB = 2**20, 2**30
WORKLOADS = """
    cp.sqrt(x * x + 1); x @ x.T; x.sum(); x.T.sum(); x.std(axis=0); (x > 0).any(); cp.cumsum(x)
    cp.concatenate([x, x]); x[cp.arange(7)]; cp.pad(x, 3); cp.sort(x); cp.argsort(x.ravel())
    cp.fft.fft2(x); cp.linalg.svd(x); cp.einsum("ij,kj", x, x); cp.random.randn(999); cp.empty(0)
    cp.asarray([1, 2, 3]); x.astype("f8").T.copy(); cp.random.default_rng(0).random(5)
""".strip().replace("\n", ";")


def hook_peak(cp, work):
    """The home-made hook that users copy between projects."""

    class Hook(cp.cuda.MemoryHook):
        name = "peak"
        peak = 0

        def malloc_postprocess(self, mem_size, pmem_id, **_):
            live[pmem_id] = mem_size
            self.peak = max(self.peak, sum(live.values()))

        def free_postprocess(self, pmem_id, **_):
            live.pop(pmem_id, None)

    live = {}
    with Hook() as hook:
        work()
    return hook.peak


@pytest.mark.parametrize("code", [code.strip() for code in WORKLOADS.split(";")])
def test_the_peak_equals_a_memory_hook(cp, dm, allocator, code):
    names = {"cp": cp, "x": cp.ones((301, 177), "f4")}
    registry.settle()
    with dm.measure(device="GPU:0") as m:
        eval(code, names)
    registry.configure(Settings())
    registry.settle()
    assert m.peak == hook_peak(cp, lambda: eval(code, names))


def test_two_temporaries(cp, dm, allocator):
    x = cp.ones(GiB // 4, "f4")
    with dm.measure() as m:
        cp.sqrt(x * x + 1)
    assert (m.peak, m.peak_low, m.peak_high, m.basis) == (2 * GiB, 2 * GiB, 2 * GiB, "traced")
    assert {part.label for part in m.sites[0].parts} == {
        f"{op} float32[{x.size}]" for op in ("multiply", "add")
    }


def test_a_block_is_charged_its_request_whatever_the_history(cp, dm, allocator):
    hole, pin = cp.empty(2 * MiB, "u1"), cp.empty(1, "u1")
    del hole
    with dm.measure() as m:
        cp.empty(MiB + 1, "u1")
    assert (m.peak, pin.data.ptr % 512) == (MiB + 512, 0)


def test_devices_are_separate(cp, dm, allocator):
    with dm.measure() as m:
        a = cp.empty(1024, "u1")
        with cp.cuda.Device(1):
            b = cp.empty(4096, "u1")
    assert (m["GPU:0"].peak, m[1].peak, m["cpu"].peak, m.peak) == (1024, 4096, 0, 4096)
    assert (a.device.id, b.device.id) == (0, 1)


@pytest.mark.parametrize(
    ("device", "cause"),
    [("TPU:0", "cannot parse"), ("GPU:7", "no such"), ("CPU:1", "no such"), ("GPU", "several")],
)
def test_each_bad_device_has_its_own_error(cp, dm, device, cause):
    with pytest.raises(ValueError, match=cause):
        dm.get_memory_info(device)


def test_memory_info_after_a_reset(cp, dm, allocator):
    gc.collect()
    dm.reset_memory_stats("GPU:0")
    cp.ones(10**6, "f8")
    first = dm.get_memory_info("GPU:0")
    dm.reset_memory_stats("GPU:0")
    cp.ones(10**6, "f4")
    assert first["peak"] - dm.get_memory_info("GPU:0")["peak"] == 8_000_000 - 4_000_256


def test_the_observer_hands_out_the_pools_own_memory(cp, dm):
    pool = cp.get_default_memory_pool()
    before = pool.used_bytes()
    x = cp.empty(1000, "u1")
    assert type(x.data.mem) is cp.cuda.memory.PooledMemory
    assert pool.used_bytes() - before == 1024
    assert cp.cuda.get_allocator() == pool.malloc


@pytest.mark.parametrize(
    "make",
    [
        "cp.cuda.MemoryPool().malloc",
        "cp.cuda.MemoryAsyncPool().malloc",
        "cp.cuda.malloc_managed",
        "cp.cuda.PythonFunctionAllocator(lambda n, d: rt.malloc(n), lambda p, d: rt.free(p)).malloc",
        "lambda n, old=cp.cuda.get_allocator(): old(n)",
        "None",
    ],
)
@pytest.mark.parametrize("how", ["using", "set", "under the BFC"])
def test_any_allocator_is_measured(cp, dm, make, how):
    from cupy.cuda import set_allocator

    mine, old = eval(make, {"cp": cp, "rt": cp.cuda.runtime}), cp.cuda.get_allocator()
    try:
        with dm.measure() as m:
            if how == "using":
                with cp.cuda.using_allocator(mine):
                    cp.ones(1000, "f4") * 2
            else:
                set_allocator(mine)
                registry.configure(Settings(bfc=how != "set"))
                cp.ones(1000, "f4") * 2
    finally:
        set_allocator(old)
    assert (m.peak, m.retained, m.unmeasured, m.doubt) == (2 * 4096, 0, (), None)


def test_slices_of_one_slab_are_separate_blocks(cp, dm):
    slab, offsets = cp.cuda.alloc(MiB), iter(range(0, MiB, 1024))
    with dm.measure() as m, cp.cuda.using_allocator(lambda n: slab + next(offsets)):
        arrays = [cp.empty(1024, "u1") for _ in range(3)]
    assert m.retained == 3072
    assert arrays[2].data.ptr == slab.ptr + 2048


def test_a_wrapped_upstream_keeps_its_type_and_attributes(cp):
    with cp.cuda.using_allocator(cp.cuda.malloc_managed):
        memory = cp.empty(10).data.mem
    assert isinstance(memory, cp.cuda.ManagedMemory)
    assert callable(memory.prefetch)


@pytest.fixture
def regions(cp):
    """The BFC over a new pool, whose total bytes are then the BFC's regions."""
    pool, old = cp.cuda.MemoryPool(), cp.cuda.get_allocator()
    cp.cuda.set_allocator(pool.malloc)
    registry.configure(Settings(bfc=True))
    yield pool
    cp.cuda.set_allocator(old)


def test_many_small_arrays_share_regions_and_regions_go_back(cp, regions):
    arrays = [cp.empty(512, "u1") for _ in range(256 + 2048 + 1)]
    assert regions.total_bytes() == 256 * 512 + 2 * MiB
    assert not cp.may_share_memory(arrays[-3], arrays[-2])
    del arrays[:-1]
    registry.configure(Settings())
    regions.free_all_blocks()
    assert (regions.used_bytes(), regions.total_bytes()) == (512, MiB)
    arrays.clear()
    assert regions.free_bytes() == MiB


def test_a_chunk_is_reused_only_on_its_own_stream(cp, regions):
    address = cp.empty(100).data.ptr
    with cp.cuda.Stream():
        assert cp.empty(100).data.ptr != address
    assert cp.empty(100).data.ptr == address


def test_each_threads_default_stream_is_its_own(cp, regions):
    addresses = []

    def work():
        with cp.cuda.Stream.ptds:
            addresses.append(cp.empty(100).data.ptr)

    work()
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert len(set(addresses)) == 2


def test_what_a_capture_allocates_is_counted(cp, dm, regions):
    with cp.cuda.Stream(non_blocking=True) as stream, dm.measure() as m:
        stream.begin_capture()
        y = cp.ones(256, "f4")
        stream.end_capture().launch()
    assert m.peak == regions.used_bytes() == y.nbytes


def test_a_refusal_shows_the_allocators_map(cp, regions):
    regions.set_limit(5 * MiB)
    cp.empty(MiB, "u1")  # leaves a free region, which has to go
    x = cp.empty(5 * MiB, "u1")
    with pytest.raises(cp.cuda.memory.OutOfMemoryError, match="largest free chunk: 0 B"):
        cp.empty(1, "u1")
    assert regions.used_bytes() == x.nbytes


def test_garbage_is_collected_before_giving_up(cp, regions):
    regions.set_limit(4 * MiB)
    cycle = [cp.empty(4 * MiB, "u1")]
    cycle.append(cycle)
    del cycle
    assert cp.empty(4 * MiB, "u1").size


def test_an_explicit_free_ends_only_that_block(cp, dm, regions):
    with dm.measure() as m:
        a, b = cp.cuda.alloc(512), cp.cuda.alloc(512)
        a.mem.free()
    assert (m.retained, regions.used_bytes(), b.mem.size) == (512, 512, 512)


@pytest.mark.parametrize("size", [2**62 - 1, 2**63])
def test_an_absurd_size_is_an_ordinary_error(cp, dm, allocator, size):
    with dm.measure(device=0) as m, pytest.raises((MemoryError, OverflowError, RuntimeError)):
        cp.cuda.alloc(size)
    assert m.peak == 0


def test_transfers_are_counted_in_both_directions(cp, dm):
    import numpy as np

    host = np.ones(1000, "f4")
    with dm.measure() as m:
        x = cp.asarray(host)
        x.data.copy_from_device(x.copy().data, 8)
        x.set(host)
        x.get()
    assert m["GPU:0"].transferred == 3 * host.nbytes


def test_guards_on_device_memory(cp):
    """The adaptor on its own: a dry run does not install it."""
    from pytest_devmem.backends.cupy.debug import DebugAdaptor

    adaptor = DebugAdaptor()
    adaptor.configure(guard=True, nan=True)
    asked = []
    pointer = adaptor(lambda size: asked.append(size) or cp.cuda.alloc(size), 1000)
    assert (asked, pointer.ptr % 512, pointer.mem.size) == ([1000 + 2 * 512], 0, 1000)
