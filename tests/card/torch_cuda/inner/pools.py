"""What PyTorch's pools hold beyond its tensors."""

import ctypes
import subprocess

import pytest
import torch

MiB, KEPT = 2**20, []


def block(mib):
    return torch.empty(mib * MiB, dtype=torch.uint8, device="cuda")


def captured(work, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        result = work()
    return graph, result


def test_passed_a_graph_holds_its_pool_until_it_and_its_tensors_are_gone(devmem):
    with devmem.measure() as whole:
        with devmem.measure() as capture:
            graph, result = captured(lambda: block(64) + 1)
        segments = torch.cuda.memory_snapshot(graph.pool())
        assert sum(each["total_size"] for each in segments) == 128 * MiB
        assert capture.retained == pytest.approx(128 * MiB, abs=1024)  # and a generator's state
        block(32)
        held = devmem.get_memory_info("GPU:0")["current"]
        del graph
        assert held - devmem.get_memory_info("GPU:0")["current"] == capture.retained - 64 * MiB
        del result
    assert (whole.peak, whole.retained) == (capture.retained + 32 * MiB, 0)
    assert whole["GPU:0"].arrays_peak == pytest.approx(128 * MiB, abs=2048)


def test_passed_graphs_that_share_a_pool_hold_it_once(devmem):
    with devmem.measure() as m:
        first, _ = captured(lambda: block(64).zero_().numel())
        second, _ = captured(lambda: block(64).zero_().numel(), first.pool())
        first.reset()
    assert m.retained == pytest.approx(64 * MiB, abs=2 * MiB)
    del second


@pytest.mark.max_leak(0)
def test_passed_a_workspace_in_the_pool_is_no_leak():
    x = torch.ones(64, 64, device="cuda")
    x @ x
    captured(lambda: x @ x)


@pytest.mark.max_leak(0)
def test_failed_a_kept_graph():  # says: private pool buffer
    KEPT.append(captured(lambda: block(64).zero_().numel()))


def test_passed_a_mem_pool(devmem):
    with devmem.measure() as m:
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            block(100)
        block(100)
        del pool
    assert (m.peak, m.retained) == (200 * MiB, 0)


def test_passed_rounding_is_the_allocators(devmem):
    torch._C._accelerator_setAllocatorSettings("roundup_power2_divisions:4")
    try:
        for size in (1000, 2049, 5000, 4 * MiB, 513 * MiB):
            torch.cuda.empty_cache()
            before = torch.cuda.memory_allocated()
            with devmem.measure() as m:
                x = torch.empty(size, dtype=torch.uint8, device="cuda")
            assert m.peak == torch.cuda.memory_allocated() - before
            del x
    finally:
        torch._C._accelerator_setAllocatorSettings("roundup_power2_divisions:1")


def hand_over(side, wait=lambda: None):
    for _ in range(4):
        x = block(16)
        with torch.cuda.stream(side):
            x.zero_()
        x.record_stream(side)
        del x
        wait()


def test_passed_record_stream_widens_the_range_until_the_host_waits(devmem):
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    waits = {
        main.synchronize: 64,
        side.synchronize: 16,
        torch.cuda.synchronize: 16,
        lambda: side.record_event().synchronize(): 16,
        lambda: (main.wait_stream(side), main.synchronize()): 16,
    }
    for wait, most in waits.items():
        with devmem.measure() as m:
            hand_over(side, wait)
        assert (m.peak_low, m.peak, m.peak_high) == (16 * MiB, 16 * MiB, most * MiB)


@pytest.mark.max_peak("16 MiB")
@pytest.mark.max_leak(0)
def test_skipped_a_busy_stream():  # says: which `record_stream` may keep busy
    side = torch.cuda.Stream()
    torch.cuda.empty_cache()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)
    before = torch.cuda.memory_stats()["active_bytes.all.current"]
    hand_over(side)
    assert torch.cuda.memory_stats()["active_bytes.all.current"] == before + 64 * MiB


def test_passed_pinned_memory(devmem):
    with devmem.measure() as m:
        for _ in range(2):
            torch.empty(3 * MiB, dtype=torch.uint8, pin_memory=True).cuda(non_blocking=True)
    assert (m["cpu"].peak, m["cpu"].retained) == (4 * MiB, 0)


def test_passed_an_extension_that_calls_the_runtime(devmem, tmp_path):
    source = """
        int cudaMalloc(void**, unsigned long), cudaFree(void*);
        void scratch(unsigned long n) { void* p; cudaMalloc(&p, n); cudaFree(p); }
    """
    # A name like CuPy's must not make it pass for a part of CuPy, whose calls count elsewhere.
    library, folder = tmp_path / "cupy_extension.so", f"{torch.__path__[0]}/lib"
    link = ["-Wl,--no-as-needed", f"-L{folder}", "-lc10_cuda"]
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library, *link]
    subprocess.run(command, input=source, text=True, check=True)
    extension = ctypes.CDLL(library)
    with devmem.measure() as m:
        block(1)
        extension.scratch(5 * MiB)
    assert (m.peak, m.retained) == (5 * MiB, 0)
