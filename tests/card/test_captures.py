"""CUDA's rules on stream capture, as CuPy meets them on the simulated runtime."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_devmem.measure.registry import registry

GLOBAL, THREAD_LOCAL, RELAXED = range(3)

pytestmark = pytest.mark.usefixtures("no_collections")


@pytest.fixture
def fails(cp):
    return lambda name: pytest.raises(cp.cuda.runtime.CUDARuntimeError, match=f"cudaError{name}:")


@pytest.fixture
def names(cp):
    """What the calls in the tables below work on. `stream` is the one that is captured."""
    stream, other = (cp.cuda.Stream(non_blocking=True) for _ in range(2))
    yield {
        "cp": cp,
        "rt": cp.cuda.runtime,
        "stream": stream,
        "other": other,
        "earlier": other.record(),
        "x": cp.empty(8),
    }
    for each in (stream, other):
        with contextlib.suppress(RuntimeError):
            each.end_capture()


def in_thread(work):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(work).result()


@pytest.mark.parametrize(
    "call",
    [
        "rt.free(rt.malloc(8))",
        "rt.free(0)",
        "rt.free(rt.mallocManaged(8))",
        "rt.freeHost(rt.hostAlloc(8, 0))",
        "other.synchronize()",
        "earlier.synchronize()",
    ],
)
@pytest.mark.parametrize("mode", [GLOBAL, THREAD_LOCAL, RELAXED])
@pytest.mark.parametrize("thread", ["own", "another"])
def test_the_mode_says_which_threads_may_make_unsafe_calls(names, fails, call, mode, thread):
    barred = mode == GLOBAL or (mode, thread) == (THREAD_LOCAL, "own")
    names["stream"].begin_capture(mode)
    with fails("StreamCaptureUnsupported") if barred else contextlib.nullcontext():
        eval(call, names) if thread == "own" else in_thread(lambda: eval(call, names))
    with fails("StreamCaptureInvalidated") if barred else contextlib.nullcontext():
        names["stream"].end_capture()
    assert not names["stream"].is_capturing()


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("stream.synchronize()", "StreamCaptureUnsupported"),
        ("rt.deviceSynchronize()", "StreamCaptureUnsupported"),
        ("stream.add_callback(print, 0)", "StreamCaptureUnsupported"),
        ("stream.record().synchronize()", "CapturedEvent"),
        ("cp.cuda.get_elapsed_time(earlier, stream.record())", "CapturedEvent"),
        ("stream.wait_event(earlier)", "StreamCaptureIsolation"),
        ("other.begin_capture(), other.wait_event(stream.record())", "StreamCaptureMerge"),
        ("other.wait_event(stream.record()), other.end_capture()", "StreamCaptureUnmatched"),
        ("cp.cuda.Stream.null.wait_event(stream.record())", "StreamCaptureImplicit"),
    ],
)
def test_a_call_that_no_mode_allows_invalidates_the_capture(names, fails, call, error):
    stream = names["stream"]
    stream.begin_capture()
    with fails(error):
        eval(call, names)
    with fails("StreamCaptureInvalidated"):
        names["x"].data.memset_async(0, 8, stream)
    with pytest.raises(RuntimeError, match="invalidated"):
        stream.is_capturing()
    with fails("StreamCaptureInvalidated"):
        stream.end_capture()
    stream.synchronize()


@pytest.mark.parametrize(
    "call",
    [
        "rt.freeAsync(rt.mallocAsync(8, stream.ptr), stream.ptr)",
        "rt.streamWaitEvent(stream.ptr, earlier.ptr, 1)",
        "rt.memGetInfo()",
        "x.data.memset(0, 8)",
        "cp.cuda.Device(1).synchronize()",
    ],
)
def test_calls_that_even_global_mode_allows(cp, names, call):
    names["stream"].begin_capture(GLOBAL)
    eval(call, names)
    assert isinstance(names["stream"].end_capture(), cp.cuda.Graph)


@pytest.mark.parametrize("joins", [True, False])
def test_forked_work_has_to_be_joined(names, fails, joins):
    stream, other = names["stream"], names["other"]
    stream.begin_capture()
    other.wait_event(stream.record())
    too_early = other.record()
    names["x"].data.memset_async(0, 8, other)
    stream.wait_event(other.record() if joins else too_early)
    with contextlib.nullcontext() if joins else fails("StreamCaptureUnjoined"):
        stream.end_capture()
    assert not other.is_capturing()


def test_the_legacy_stream_is_barred_while_a_blocking_one_is_captured(cp, fails):
    x, stream, null = cp.empty(8), cp.cuda.Stream(), cp.cuda.Stream.null
    with fails("StreamCaptureUnsupported"):
        cp.cuda.runtime.streamBeginCapture(null.ptr)
    stream.begin_capture()
    with fails("StreamCaptureImplicit"):
        null.is_capturing()
    assert stream.is_capturing()
    with fails("StreamCaptureImplicit"):
        x.data.memset(0, 8)
    del stream  # Destroying it ends its capture.
    assert not null.is_capturing()


def test_only_a_relaxed_capture_can_be_ended_by_another_thread(names, fails):
    stream = names["stream"]
    stream.begin_capture()
    in_thread(stream.end_capture)
    stream.begin_capture(THREAD_LOCAL)
    with fails("StreamCaptureWrongThread"):
        in_thread(stream.end_capture)


def test_bad_beginnings_and_ends(names, fails):
    stream = names["stream"]
    with fails("IllegalState"):
        stream.end_capture()
    with fails("InvalidValue"):
        stream.begin_capture(7)
    stream.begin_capture()
    with fails("IllegalState"):
        stream.begin_capture()


def test_the_backend_knows_of_a_capture_that_is_not_on_the_current_stream(cp, dm, names):
    from pytest_devmem.backends.cupy.state import under_way

    with dm.measure():
        before = under_way()
        names["stream"].begin_capture(GLOBAL)
        during = under_way()
        names["stream"].end_capture()
    assert (before, during, under_way()) == (False, True, False)


def test_measuring_makes_no_call_that_a_capture_bars(cp, dm, allocator, names):
    with names["stream"] as stream:
        gc.collect()  # The search for leaks collects too, and must find no earlier test's pool.
        x = cp.ones(64, "c8")
        cp.fft.fft(x) + 1
        stream.begin_capture(GLOBAL)
        registry.settle()
        with dm.profile(), dm.max_leak(0), dm.measure() as m:
            x + 1
        dm.get_memory_info("GPU:0")
        stream.end_capture()
    assert (m.peak, cp.fft.config.get_plan_cache().get_curr_size() > 0) == (x.nbytes, True)
