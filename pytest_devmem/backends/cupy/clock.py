"""Device time from CUDA events."""

import sys
from typing import final

from cupy import cuda

from pytest_devmem.backends.cupy import state
from pytest_devmem.measure import own_calls


@final
class _Event:
    """CuPy's own event complains as it dies on a card that has faulted."""

    def __init__(self, handle: int) -> None:
        self.handle = handle

    def __del__(self) -> None:
        if not sys.is_finalizing():
            with own_calls.Ignored():
                cuda.runtime.eventDestroy(self.handle)


@final
class EventClock:
    """A mark is None if CUDA refused it.

    No event is used while any stream is being captured, since that could invalidate the capture.
    """

    def mark(self) -> _Event | None:
        if state.under_way():
            return None
        with own_calls.Ignored():
            event = _Event(cuda.runtime.eventCreate())
            cuda.runtime.eventRecord(event.handle, cuda.get_current_stream().ptr)
            return event
        return None

    def reached(self, mark: _Event | None) -> bool:
        if state.under_way():
            return False
        return mark is None or bool(cuda.runtime.eventQuery(mark.handle) == 0)

    def picoseconds(self, start: _Event | None, end: _Event | None) -> int | None:
        if start and end and not state.under_way():
            with own_calls.Ignored():
                cuda.runtime.eventSynchronize(end.handle)
                return round(float(cuda.runtime.eventElapsedTime(start.handle, end.handle)) * 1e9)
        return None
