"""Device time from CUDA events."""

from typing import Any, final

from cupy import cuda


@final
class EventClock:
    def mark(self) -> Any:
        event = cuda.Event()
        event.record()
        return event

    def reached(self, mark: Any) -> bool:
        return bool(mark.done)

    def picoseconds(self, start: Any, end: Any) -> int:
        end.synchronize()
        return int(cuda.get_elapsed_time(start, end) * 1e9)
