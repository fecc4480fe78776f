"""Device times. No op waits for its events: they are read at the end, or once they are done."""

import threading
import weakref
from collections import deque
from typing import Any, final

from pytest_devmem import _native
from pytest_devmem.measure.backend import DeviceClock
from pytest_devmem.measure.registry import registry
from pytest_devmem.profiler.metrics import total

_BACKLOG = 20_000  # events are a resource of the driver's


@final
class DeviceTimes:
    """One session's, by op variant. A time is None if the clock failed for any of its calls."""

    def __init__(self, recorder: _native.Recorder) -> None:
        self.recorder = recorder
        self.total: dict[int, int | None] = {}
        self.shortest: dict[int, int] = {}
        self._by_op: dict[int, int | None] = {}
        self._variants: dict[int, int] = {}

    def add(self, op: int, picoseconds: int | None) -> None:
        self._by_op[op] = total([self._by_op.get(op, 0), picoseconds])

    def settle(self, unfinished: set[int]) -> None:
        self._variants.update(self.recorder.take_timed())
        for op in [op for op in self._variants if op not in unfinished]:
            variant = self._variants.pop(op)
            if op not in self._by_op:
                continue
            time = self._by_op.pop(op)
            self.total[variant] = total([self.total.get(variant, 0), time])
            if time is None or self.total[variant] is None:
                self.shortest.pop(variant, None)
            else:
                self.shortest[variant] = min(self.shortest.get(variant, time), time)


@final
class _Call:
    """The stretches of one call that count as device time."""

    def __init__(self, start: object) -> None:
        self.marks = [start]  # starts and ends, in turn

    @property
    def running(self) -> bool:
        return len(self.marks) % 2 == 1


@final
class Timer:
    """The native hooks call `begin` and `end` around each call on a GPU.

    An idle GPU reaches an event at once, so whatever the host does between two events counts.
    The backend therefore calls `pause` and `restart` around compiling.
    """

    def __init__(self) -> None:
        self._clock: Any = None
        self._sessions: list[DeviceTimes] = []
        self._pending: deque[tuple[int, list[object]]] = deque()
        self._thread = threading.local()

    def attach(self, times: DeviceTimes, clock: DeviceClock) -> None:
        self._clock = clock
        self._sessions.append(times)
        registry.device_timer = self
        _native.set_device_timer(self)

    def detach(self, times: DeviceTimes) -> None:
        try:
            self._read(wait=True)
        finally:
            self._sessions.remove(times)
            if not self._sessions:
                registry.device_timer = None
                _native.set_device_timer(None)

    def begin(self) -> _Call:
        call = _Call(self._clock.mark())
        # Only the hook keeps it alive, since a call that raises never gets to `end`.
        self._thread.call = weakref.ref(call)
        return call

    def _current(self) -> _Call | None:
        return self._thread.call() if hasattr(self._thread, "call") else None

    def pause(self) -> None:
        if (call := self._current()) and call.running:
            call.marks.append(self._clock.mark())

    def restart(self) -> None:
        if call := self._current():
            if call.running:
                call.marks.pop()
            call.marks.append(self._clock.mark())

    def end(self, call: _Call, op: int) -> None:
        self._pending.append((op, [*call.marks, self._clock.mark()]))
        if len(self._pending) % _BACKLOG == 0:
            self._read(wait=False)

    def _read(self, *, wait: bool) -> None:
        while self._pending and (wait or self._clock.reached(self._pending[0][1][-1])):
            op, marks = self._pending.popleft()
            picoseconds = total(map(self._clock.picoseconds, marks[::2], marks[1::2]))
            for times in self._sessions:
                times.add(op, picoseconds)
        for times in self._sessions:
            times.settle({op for op, _ in self._pending})


timer = Timer()
