"""CUDA's rules on captures and launches, as PyTorch meets them."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import cupy as cp
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

INVALIDATED = "operation failed due to a previous error during capture"


@pytest.fixture(autouse=True)
def no_collections():
    """Collecting an earlier test's pool calls cudaFree, which would invalidate a capture."""
    gc.disable()
    yield
    gc.enable()


@contextlib.contextmanager
def capture(mode="global"):
    """Unlike `torch.cuda.graph`, it leaves its stream even if the capture fails."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode=mode)
        try:
            yield
        finally:
            graph.capture_end()


def fails(text):
    return pytest.raises(RuntimeError, match=text)


def attention(batch, head_size=64):
    """Flash attention's grid has a row of blocks for each item of the batch."""
    x = torch.empty(batch, 1, 8, head_size, dtype=torch.float16, device="cuda")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)


def test_passed_a_grid_past_the_limit_is_refused():
    assert len(attention(2**16 - 1)) == 2**16 - 1
    with fails("invalid configuration"):
        attention(2**16)
    assert len(attention(1)) == 1  # The error does not last.


def test_passed_a_kernel_that_asks_for_more_shared_memory_gets_it():
    assert attention(2, head_size=256).shape[-1] == 256


def test_passed_the_allocator_may_grow_in_a_capture():
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with capture():
        torch.ones(2**24, device="cuda")
        assert torch.cuda.memory_reserved() - before >= 2**26


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x, earlier: x.item(), "not permitted when stream is capturing"),
        (lambda x, earlier: torch.cuda.synchronize(), "not permitted when stream is capturing"),
        (lambda x, earlier: earlier.query(), "not permitted when stream is capturing"),
        (lambda x, earlier: earlier.wait(), "dependency created on uncaptured work"),
        (lambda x, earlier: cp.cuda.runtime.malloc(8), "StreamCaptureUnsupported"),
    ],
)
def test_passed_a_forbidden_call_invalidates_the_capture(call, error):
    x, earlier = torch.ones(1, device="cuda"), torch.cuda.Stream().record_event()
    with fails(INVALIDATED), capture():  # noqa: SIM117
        with fails(error):
            call(x, earlier)


def test_passed_an_invalidated_capture_takes_no_launch():
    x = torch.ones(1, device="cuda")
    with fails(INVALIDATED), capture():
        with fails("not permitted"):
            torch.cuda.synchronize()
        with fails(INVALIDATED):
            x.add_(1)


def test_passed_a_capture_can_leave_other_threads_alone():
    earlier = torch.cuda.Stream().record_event()
    with ThreadPoolExecutor(1) as executor, capture("thread_local"):
        assert executor.submit(earlier.query).result()


def test_passed_forked_work_has_to_be_joined():
    x, side = torch.ones(1, device="cuda"), torch.cuda.Stream()
    with fails("unjoined work"), capture():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.add_(1)
