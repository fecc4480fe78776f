"""PyTorch on two simulated cards of 1 GiB. Each test's name says how it must end."""

import contextlib
import copy
import io
import threading

import cupy as cp
import pytest
import torch
from torch import nn

MiB, GiB = 2**20, 2**30
pytestmark = pytest.mark.devmem_emulate(False)  # So the emulator must act as a dry run does.


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


@pytest.fixture(autouse=True)
def empty_cards():
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    cp.get_default_memory_pool().free_all_blocks()


def test_passed_both_libraries_see_the_same_cards():
    theirs, ours = cp.cuda.runtime.getDeviceProperties(1), torch.cuda.get_device_properties(1)
    assert torch.cuda.is_available()
    assert torch.cuda.device_count() == cp.cuda.runtime.getDeviceCount() == 2
    assert (ours.name, ours.total_memory) == (theirs["name"].decode(), GiB)
    assert (ours.major, ours.minor, ours.multi_processor_count) == (8, 9, 58)
    assert ours.max_threads_per_multi_processor == theirs["maxThreadsPerMultiProcessor"]
    assert ours.shared_memory_per_block_optin == theirs["sharedMemPerBlockOptin"]
    assert (ours.warp_size, ours.L2_cache_size) == (32, 48 * MiB)


def test_passed_the_current_device_is_shared():
    with torch.cuda.device(1):
        assert cp.empty(1).device.id == 1
    with cp.cuda.Device(1):
        assert ones(1).device.index == 1
    with pytest.raises(RuntimeError, match="invalid device"):
        torch.ones(1, device="cuda:2")


def test_passed_the_capacity_is_shared():
    free = torch.cuda.mem_get_info()[0]
    tensor = torch.empty(600 * MiB, dtype=torch.uint8, device="cuda")
    assert cp.cuda.runtime.memGetInfo() == torch.cuda.mem_get_info() == (free - 600 * MiB, GiB)
    with pytest.raises(cp.cuda.memory.OutOfMemoryError):
        cp.empty(600 * MiB, "u1")
    del tensor
    torch.cuda.empty_cache()
    _array = cp.empty(600 * MiB, "u1")
    with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 600\.00 MiB"):
        torch.empty(600 * MiB, dtype=torch.uint8, device="cuda")
    torch.empty(600 * MiB, dtype=torch.uint8, device="cuda:1")


def test_passed_streams_are_shared():
    ours, theirs = cp.cuda.Stream(), torch.cuda.Stream(priority=-1)
    with torch.cuda.stream(torch.cuda.ExternalStream(ours.ptr)):
        assert torch.cuda.current_stream().cuda_stream == ours.ptr
        ones(4).record_stream(theirs)
    assert cp.cuda.runtime.streamGetPriority(theirs.cuda_stream) == -1
    theirs.wait_event(torch.cuda.current_stream().record_event())
    theirs.synchronize()


@pytest.mark.max_peak(3 * MiB, at_least=3 * MiB)
def test_passed_tensors_pass_between_the_libraries():
    tensor, array = ones(MiB // 4), cp.ones(MiB // 4, "f4")
    assert cp.asarray(tensor).data.ptr == cp.from_dlpack(tensor).data.ptr == tensor.data_ptr()
    assert torch.as_tensor(array, device="cuda").data_ptr() == array.data.ptr
    assert torch.from_dlpack(array).data_ptr() == array.data.ptr
    cp.asarray(tensor) + array


@pytest.mark.parametrize(
    "share", [torch.from_dlpack, lambda a: torch.as_tensor(a, device="cuda:0")]
)
@pytest.mark.parametrize("uploaded", ["before", "after"])
def test_skipped_pytorch_may_have_written_cupys_array(share, uploaded):  # says: were read
    """This fails if the address is no longer the first field of at::TensorMaker."""
    array = cp.asarray([1.0, 2.0])
    tensor = share(array)
    if uploaded == "after":
        array.set(torch.tensor([1.0, 2.0], dtype=torch.float64).numpy())
    tensor += 1
    assert array.tolist() == [2, 3]


def test_skipped_cupy_reads_a_tensor():  # says: were read
    tensor = ones(2, dtype=torch.float64)
    cp.asarray(tensor).set(torch.tensor([1.0, 2.0], dtype=torch.float64).numpy())
    tensor += 1
    assert (cp.asarray(tensor) + 0).tolist() == [2, 3]


def test_passed_cupys_other_arrays_keep_their_values():
    array = cp.asarray([1.0, 2.0])
    torch.from_dlpack(cp.ones(2)).add_(1)
    assert array.tolist() == [1, 2]


def into_the_host(x):
    torch.zeros(4)[0] = x.sum()


READS = {
    "item": lambda x: x.sum().item(),
    "truth": lambda x: bool(x.sum()),
    "text": str,
    "cpu": lambda x: x.cpu(),
    "pinned": lambda x: torch.empty(4, pin_memory=True).copy_(x, non_blocking=True),
    "index": into_the_host,
    "mask": lambda x: x[x > 0],
    "save": lambda x: torch.save(x, io.BytesIO()),
    "operator": lambda x: torch.ops.aten._local_scalar_dense(x[0]),
    "backward": lambda x: x.requires_grad_().cumprod(0).sum().backward(),
}
went_on = []


@pytest.mark.parametrize("read", READS)
def test_skipped_at_a_read(read):  # says: were read
    READS[read](ones(4))
    went_on.append(read)


@pytest.mark.parametrize("read", ["item", "truth", "cpu", "backward"])
def test_skipped_and_no_handler_swallows_the_stop(read):  # says: were read
    with contextlib.suppress(Exception):
        READS[read](ones(4))
    went_on.append(read)


def test_passed_none_of_them_went_on():
    assert went_on == []


def test_skipped_at_a_read_on_another_thread():  # says: were read
    thread = threading.Thread(target=ones(1).item)
    thread.start()
    thread.join()


@pytest.mark.max_peak(MiB)
def test_failed_a_breach_before_the_read():  # says: exceeds max_peak
    ones(MiB).sum().item()


@pytest.mark.devmem_trust_estimates
@pytest.mark.max_peak(MiB)
def test_passed_a_trusted_loop_logs_its_loss():
    step = 0
    while step < 300:
        assert ones(4).sum().item() == 0
        step += 1


@pytest.mark.devmem_trust_estimates
def test_skipped_a_trusted_loop_waits_on_a_value():  # says: stopped a loop
    def unfinished():
        return not ones(1).all()

    while unfinished():
        pass


@pytest.mark.max_peak("1 MiB")
def test_passed_assumed_values(devmem):
    x = ones(100)
    with devmem.assume_values(3, 0.5, True, 7, 40):
        assert x.sum().item() == 3.0
        assert float(x.bfloat16().max()) == 0.5
        assert (x > 0).all()
        assert int(x.argmax()) == 7
        assert x[x > 0].shape == (40,)


def test_passed_an_assumed_value_must_fit(devmem):
    with (
        devmem.assume_values(0.5),
        pytest.raises(ValueError, match="does not fit this read of int64"),
    ):
        ones(4).argmax().item()


def test_skipped_a_device_time():  # says: a device time was read
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    end.record()
    start.elapsed_time(end)


@pytest.mark.parametrize(
    "trust", [False, pytest.param(True, marks=pytest.mark.devmem_trust_estimates)]
)
def test_skipped_an_unknown_call(trust):  # says: cudaIpcGetMemHandle is not simulated
    ones(1).untyped_storage()._share_cuda_()


def test_failed_a_real_error():  # says: shapes cannot be multiplied
    ones(2, 3) @ ones(2, 3)


def test_passed_pytorchs_own_statistics():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ones(MiB) * 2
    assert torch.cuda.max_memory_allocated() - before == 8 * MiB
    assert torch.cuda.memory_allocated() == before


def test_passed_a_gradient_is_freed_when_its_caller_drops_it():
    x = ones(MiB, requires_grad=True)
    for _ in range(100):
        before = torch.cuda.memory_allocated()
        torch.autograd.grad(x.sin().sum(), x)
        assert torch.cuda.memory_allocated() == before


def loaded():
    stored = io.BytesIO()
    torch.save(torch.ones(2), stored)
    return torch.load(io.BytesIO(stored.getvalue()), map_location="cuda")


CALLS = {
    "half": lambda: nn.Linear(8, 8).cuda().half().weight,
    "deepcopy": lambda: copy.deepcopy(nn.Linear(8, 8).cuda()).weight,
    "load": loaded,
    "pinned": lambda: torch.ones(2).pin_memory().cuda(non_blocking=True),
    "generator": lambda: torch.randn(2, device="cuda", generator=torch.Generator("cuda")),
    "peer": lambda: ones(2).to("cuda:1"),
    "sort": lambda: ones(100_000).sort().values.cumsum(0),
    "compiled_at_first_use": lambda: torch.special.bessel_j0(ones(2)),
    "outer_product": lambda: torch.bmm(ones(2, 3, 1), ones(2, 1, 3)),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.max_peak("100 MiB")
def test_passed_everyday_calls(call):
    assert CALLS[call]().is_cuda


def test_passed_a_graph_is_captured_and_replayed():
    x, graph = ones(4), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        assert cp.cuda.runtime.streamIsCapturing(torch.cuda.current_stream().cuda_stream)
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            assert torch.cuda.is_current_stream_capturing()
            doubled = x * 2
        torch.cuda.current_stream().wait_stream(side)
    graph.replay()
    assert not torch.cuda.is_current_stream_capturing()
    assert doubled.shape == (4,)


def test_skipped_a_graph_reads_as_it_is_replayed():  # says: were read
    x, host, graph = ones(4), torch.empty(4, pin_memory=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        host.copy_(x, non_blocking=True)
    went_on.append("capture")
    graph.replay()


def test_passed_and_not_as_it_is_captured():
    assert went_on == ["capture"]
