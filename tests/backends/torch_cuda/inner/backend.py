"""The backend's figures for CUDA tensors, on two simulated GPUs of 8 GiB."""

import gc
import inspect
import threading

import cupy as cp
import pytest
import torch

from pytest_devmem import BudgetExceeded, _native

MiB, GiB = 2**20, 2**30
KEPT = []


def floats(size, **options):
    return torch.empty(size // 4, **{"device": "cuda", **options})


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def ops(measurement):
    return {op.name: op for op in measurement[0].ops}


def test_passed_sizes_sites_and_statistics(devmem):
    floats(64 * MiB)
    own_peak = torch.cuda.max_memory_allocated()
    with devmem.measure() as m:
        line = next_line()
        torch.ones(MiB, device="cuda") * 2
        floats(4, device="cuda:1")
    assert (m[0].peak, m[1].peak, m.basis) == (8 * MiB, 512, "traced")
    assert [(site.file, site.line) for site in m.sites] == [(__file__, line)]
    assert {part.label for part in m.sites[0].parts} == {
        "ones float32[1048576]",
        "mul float32[1048576]",
    }
    assert torch.cuda.max_memory_allocated() == own_peak


def test_passed_a_remainder_is_not_charged(devmem):
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated()
    with devmem.measure() as m:
        x = floats(11 * MiB + MiB // 2 + 4)
    assert torch.cuda.memory_allocated() - before == 12 * MiB
    assert m.peak == x.nbytes + 508


def test_passed_raw_blocks(devmem):
    with devmem.measure() as m:
        torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(1000))
    assert (m.peak, m.retained, m.sites[0].file) == (1024, 0, __file__)


def test_passed_one_peak_with_cupy(devmem):
    with devmem.measure() as m:
        floats(8 * MiB)
        a, b = cp.empty(5 * MiB, "u1"), floats(4 * MiB)
    assert (m.peak, m.peak_low, m.peak_high) == (a.nbytes + b.nbytes,) * 3


def test_passed_the_users_history_and_resets(devmem):
    torch.cuda.memory._record_memory_history(context=None, stacks="python", max_entries=1000)
    try:
        floats(MiB)
        with devmem.measure() as m:
            floats(3 * MiB)
            torch.cuda.reset_peak_memory_stats()
            torch.cuda.reset_accumulated_memory_stats()
        trace = torch.cuda.memory._snapshot()["device_traces"][0]
    finally:
        torch.cuda.memory._record_memory_history(None)
    assert [entry["size"] for entry in trace if entry["action"] == "alloc"] == [MiB, 3 * MiB]
    assert (m.peak, m.sites[0].file) == (3 * MiB, __file__)


def test_passed_a_block_that_only_frees(devmem):
    x = floats(MiB)
    with devmem.max_peak(0, "GPU:0"):
        del x


@pytest.mark.max_peak("1 MiB")
def test_failed_thread():  # says: exceeds max_peak
    thread = threading.Thread(target=floats, args=[2 * MiB])
    thread.start(), thread.join()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return torch.ops.aten.add.Tensor(gradient, gradient)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda x: torch._foreach_sqrt([x]), "foreach_sqrt"),
        (lambda x: torch.ops.aten.mul.Tensor(x, x), "mul"),
        (lambda x: torch.ops.aten.exp(x), "exp"),
        (lambda x: torch._softmax(x, 0, False), "_softmax"),
        (lambda x: x.type(torch.int32), "type"),
        (lambda x: x.view(torch.int32) << 1, "lshift"),
        (lambda x: Doubled.apply(x), "mul"),
    ],
)
def test_passed_op_names(devmem, call, name):
    x = floats(MiB)
    with devmem.measure() as m:
        call(x)
    assert [(site.file, site.parts[0].op) for site in m.sites] == [(__file__, name)]
    assert ops(m)[name].peak.value == MiB


def test_passed_backward_is_blamed_on_its_caller(devmem):
    x, gradient = floats(4 * MiB, requires_grad=True), floats(4 * MiB)
    for _ in range(2):
        y, x.grad = x * 2 * 3 * 4, None
        with devmem.measure() as m:
            line = next_line()
            y.backward(gradient)
        assert [(site.file, site.line) for site in m.sites] == [(__file__, line)]
        backward = ops(m)["backward"]
        assert (backward.occurrences, backward.bytes_allocated) == (1, 12 * MiB)
        assert (backward.peak.value, backward.workspace_bytes) == (8 * MiB, 8 * MiB)


def test_passed_backward_holds_what_its_callbacks_allocate(devmem):
    x, gradient = floats(4 * MiB, requires_grad=True), floats(4 * MiB)
    y = Doubled.apply(x) * 3
    with (
        pytest.raises(BudgetExceeded, match=r"peak of backward 8\.00 MiB"),
        devmem.measure() as m,
        devmem.max_peak("7 MiB", op="backward"),
    ):
        torch.autograd.grad(y, x, gradient)
    assert {part.op for site in m.sites for part in site.parts} == {"backward", "add"}
    assert {site.file for site in m.sites} == {__file__}


def test_passed_backward_through_pytorchs_python_code(devmem):
    x = torch.empty(4, 64, 64, device="cuda", requires_grad=True)
    y = torch.bmm(x, x).sum()
    with devmem.measure() as m:
        y.backward()
    assert {op.name for op in m[0].ops} == {"backward", "ones_like"}


def test_passed_backward_from_several_threads(devmem):
    def work():
        x = floats(4096, requires_grad=True)
        for _ in range(100):
            torch.ops.aten.mul.Tensor(x, x).exp().sum().backward()

    threads = [threading.Thread(target=work) for _ in range(4)]
    with devmem.measure() as m:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert (m.retained, ops(m)["backward"].occurrences) == (0, 400)
    assert 0 < ops(m)["backward"].peak.value <= m.peak


def test_passed_transfers(devmem):
    host = torch.ones(1000)
    with devmem.max_transfer(8000, at_least=8000):
        x = host.cuda()
        x.copy_(host.pin_memory(), non_blocking=True)
        x.clone()
        x.to("cuda:1")
    with devmem.measure() as m:
        host.to("cuda:1")
    assert (m[0].transferred, m[1].transferred) == (0, 4000)


@pytest.mark.max_transfer(100)
def test_failed_download():  # says: exceeds max_transfer
    floats(MiB).cpu()


def test_passed_profile(devmem):
    a, b = torch.ones(3, 5, device="cuda"), torch.ones(5, 7, device="cuda", requires_grad=True)
    with devmem.profile() as p:
        (a @ b).sum().backward()
    op = p.ops["matmul"]
    assert (op.occurrences, op.flops, op.bytes_read, op.bytes_written) == (1, 210, 200, 84)
    assert p.ops["backward"].occurrences == 1


@pytest.mark.max_leak(0)
def test_failed_leak():  # says: exceeds max_leak
    KEPT.append(floats(MiB)[9:])


def test_passed_largest_fit_survives_running_out(devmem):
    def work(n):
        floats(n * 3 * GiB)

    assert devmem.largest_fit(work, within="7.5 GiB") == 2
    torch.cuda.empty_cache()


def product_and_gradient():
    a = torch.empty(64, 64, device="cuda", requires_grad=True)
    (a @ a).backward(torch.empty(64, 64, device="cuda"))


@pytest.mark.parametrize("turn", [1, 2])
@pytest.mark.max_peak("9 MiB", at_least="8 MiB")  # A thread's workspace is set to 4 MiB.
@pytest.mark.max_leak(0)
def test_passed_workspaces_in_any_order(turn):
    product_and_gradient()


@pytest.mark.max_leak(0)
@pytest.mark.devmem_trust_estimates  # PyTorch reads the seed of that state from the device.
def test_passed_cudnns_dropout_state_is_no_leak():
    torch.nn.LSTM(8, 8, 2, dropout=0.5).cuda()(torch.ones(2, 2, 8, device="cuda"))


def freed_between_tests():
    from pytest_devmem.measure.registry import registry

    before = torch.cuda.memory_allocated()
    registry.settle()
    return before - torch.cuda.memory_allocated()


@pytest.mark.devmem_trust_estimates
def test_passed_cudnns_dropout_state_is_freed():
    """This fails on a release that renames `_cudnn_clear_dropout_state`."""
    freed_between_tests()
    torch.nn.LSTM(8, 8, 2, dropout=0.5).cuda()(torch.ones(2, 2, 8, device="cuda"))
    torch._C._cuda_clearCublasWorkspaces()
    gc.collect()
    assert freed_between_tests() > 0 or torch.__version__ < "2.12"


def test_passed_the_default_streams_workspace_is_freed_beside_a_graph():
    """This fails on a release that renames `clearCublasWorkspacesForStream`."""
    a, graph = torch.empty(64, 64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        a + a
    freed_between_tests()
    a @ a
    assert freed_between_tests() == 4 * MiB or torch.__version__ < "2.12"


def test_passed_cupy_over_pytorchs_allocator_counts_once(devmem):
    def allocate(size):
        owner = floats(size)
        return cp.cuda.MemoryPointer(cp.cuda.UnownedMemory(owner.data_ptr(), size, owner, 0), 0)

    with cp.cuda.using_allocator(allocate), devmem.measure() as m:
        cp.empty(MiB, "u1")
    assert (m.peak, m.allocations) == (MiB, 1)


def test_passed_a_graph_keeps_its_workspace(devmem):
    from pytest_devmem.measure.registry import registry

    a, stream, graph = (
        torch.empty(64, 64, device="cuda"),
        torch.cuda.Stream(),
        torch.cuda.CUDAGraph(),
    )
    before = torch.cuda.memory_allocated()
    with torch.cuda.stream(stream):
        a @ a
        graph.capture_begin()
        a @ a
        graph.capture_end()
    registry.settle()
    assert torch.cuda.memory_allocated() >= before + 4 * MiB
    del graph
    gc.collect()
    registry.settle()
    assert torch.cuda.memory_allocated() <= before


def test_passed_modelled_requests(devmem):
    _native.model_request(3000, 1000, 9000, False)
    with devmem.measure() as once:
        floats(3000)
    with devmem.measure() as again:
        floats(3000)
    assert (once.peak, once.peak_low, once.peak_high) == (3072, 1024, 9216)
    assert (once.basis, once.composition, again.basis) == (
        "estimated",
        {"workspace": 3072},
        "traced",
    )
    _native.model_request(7004, 0, None, True)
    for _ in range(2):
        with devmem.measure() as m:
            floats(7004)
        assert (m.peak, m.peak_low, m.peak_high) == (7168, 0, None)


def test_passed_an_unused_model_lapses(devmem):
    _native.model_request(5000, 0, None, False)
    with devmem.measure() as m:
        for size in [4] * 40 + [5000]:
            floats(size)
    assert m.basis == "traced"


def test_passed_caching_off_is_unmeasured(devmem):
    with devmem.measure() as m:
        torch.cuda.memory.caching_allocator_enable(False)
        try:
            floats(MiB)
        finally:
            torch.cuda.memory.caching_allocator_enable(True)
    assert m.basis == "unmeasured"
