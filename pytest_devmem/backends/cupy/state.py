"""Whether CUDA may be called now: a capture forbids many calls, and a fault fails them all."""

import functools
import weakref
from typing import Any

from cupy import cuda

from pytest_devmem.measure import own_calls
from pytest_devmem.measure.registry import gpus_ever_used

_CAPTURE_IMPLICIT = 906
_streams: weakref.WeakSet[Any] = weakref.WeakSet()


def watch() -> None:
    """CUDA can only be asked about one stream, so this notes which ones begin a capture."""
    base = cuda.stream._BaseStream
    begin, end = base.begin_capture, base.end_capture

    @functools.wraps(begin)
    def begin_capture(stream: Any, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        begin(stream, *args, **kwargs)
        _streams.add(stream)

    @functools.wraps(end)
    def end_capture(stream: Any) -> Any:
        __tracebackhide__ = True
        _streams.discard(stream)
        return end(stream)

    base.begin_capture, base.end_capture = begin_capture, end_capture


def under_way() -> bool:
    """Whether CuPy is capturing in any thread, or another library is on the current stream."""
    try:
        return bool(_streams or cuda.get_current_stream().is_capturing())
    except cuda.runtime.CUDARuntimeError as error:
        # The legacy stream cannot be asked while a blocking stream is being captured.
        return bool(error.status == _CAPTURE_IMPLICIT)
    except RuntimeError:  # The capture is invalidated, but has not ended.
        return True


def wait_for(gpu: int) -> None:
    """Waits for the GPU's work, and raises CUDA's error if any of it has faulted."""
    with cuda.Device(gpu):
        # `Device.synchronize` is refused wherever the test has forbidden its own code to wait.
        cuda.runtime.deviceSynchronize()


def has_faulted() -> bool:
    """Waits for each GPU that has been used, since a kernel that still runs may yet fault."""
    if under_way():  # Waiting would invalidate it.
        return False
    with own_calls.Ignored() as failure:
        for gpu in gpus_ever_used():
            wait_for(gpu)
    return bool(failure.message)
