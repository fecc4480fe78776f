"""Stream capture: work that is queued in a graph, to be done at each launch of that graph.

CUDA forbids some calls during a capture. Such a call fails and invalidates the capture, which
then takes no more work and ends with no graph. The methods that check a rule give CUDA's status,
which is 0 if the call may go ahead, and leave it to each library's stand-ins to report it.
"""

import enum
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import final

from pytest_devmem import _native

Work = Callable[[], object]

_LEGACY_STREAMS = (0, 1)
_NON_BLOCKING = 1


class Mode(enum.IntEnum):
    """Which threads a capture bars from unsafe calls, such as cudaMalloc."""

    every_thread = 0  # CUDA calls this mode global
    own_thread = 1
    relaxed = 2


class Status(enum.IntEnum):
    """The errors of capture. The runtime and the driver number them alike."""

    illegal_state = 401
    unsupported = 900
    invalidated = 901
    merge = 902
    unmatched = 903
    unjoined = 904
    isolation = 905
    implicit = 906
    captured_event = 907
    wrong_thread = 908


@dataclass(eq=False)
class _Capture:
    origin: int
    mode: int
    graph: int = field(default_factory=_native.new_handle)
    device: int = field(default_factory=_native.simulated_device)
    thread: int = field(default_factory=threading.get_ident)
    invalidated: bool = False
    # For each stream in the capture: how much of each stream's work it comes after.
    follows: dict[int, Counter[int]] = field(default_factory=dict)

    def is_joined(self) -> bool:
        return all(work <= self.follows[self.origin] for work in self.follows.values())


def _invalidate(captures: Iterable[_Capture], status: Status) -> int:
    """Gives `status` if there is any capture to invalidate."""
    result = 0
    for capture in captures:
        capture.invalidated, result = True, status
    return result


@final
class Captures:
    """The streams that are being captured. Work on any other stream is done at once."""

    def __init__(self, shared: _native.SharedCard) -> None:
        self._shared = shared
        self._graphs: dict[int, list[Work]] = {}
        self._streams: dict[int, _Capture] = {}  # joined streams share one
        self._events: dict[int, tuple[_Capture, Counter[int]]] = {}
        self._plain_events: set[int] = set()  # last recorded outside any capture

    def __contains__(self, stream: int) -> bool:
        return stream in self._streams

    def _publish(self) -> None:
        self._shared.set_captures({stream: c.graph for stream, c in list(self._streams.items())})

    def queue(self, stream: int, work: Work) -> None:
        """Does the work now, or adds it to the graph that the stream is captured into.

        Work that `admit` refuses is dropped, and the capture then fails as it ends.
        """
        __tracebackhide__ = True
        if self.admit(stream):
            return
        if capture := self._streams.get(stream):
            self._graphs[capture.graph].append(work)
        else:
            work()

    def begin(self, stream: int, mode: int = Mode.relaxed) -> None:
        """Starts a new graph."""
        capture = self._streams[stream] = _Capture(stream, mode, follows={stream: Counter()})
        self._graphs[capture.graph] = []
        self._publish()

    def end(self, stream: int) -> int:
        """Gives the stream's graph, and releases every stream that had joined it."""
        capture = self._streams[stream]
        for member in capture.follows:
            del self._streams[member]
        self._events = {e: seen for e, seen in list(self._events.items()) if seen[0] is not capture}
        self._publish()
        return capture.graph

    def record(self, event: int, stream: int) -> None:
        """An event that is recorded during a capture belongs to that capture."""
        self.forget_event(event)
        if capture := self._streams.get(stream):
            self._events[event] = capture, capture.follows[stream].copy()
        else:
            self._plain_events.add(event)

    def wait(self, stream: int, event: int) -> None:
        """A stream that waits for such an event joins the capture."""
        if event in self._events:
            capture, work = self._events[event]
            if self._streams.setdefault(stream, capture) is capture:
                capture.follows[stream] = capture.follows.get(stream, Counter()) | work
                self._publish()

    def forget_event(self, event: int) -> None:
        self._events.pop(event, None)
        self._plain_events.discard(event)

    def forget_stream(self, stream: int) -> None:
        """A capture does not outlive the stream that began it."""
        if (capture := self._streams.get(stream)) and capture.origin == stream:
            self.destroy(self.end(stream))

    def instantiate(self, graph: int) -> int:
        """Gives a handle to launch, which outlives the graph's own."""
        executable = _native.new_handle()
        self._graphs[executable] = self._graphs[graph]
        return executable

    def launch(self, executable: int, stream: int) -> None:
        """Does the graph's work, or adds it to the capture that the stream is in."""
        __tracebackhide__ = True
        for work in self._graphs[executable]:
            self.queue(stream, work)

    def destroy(self, graph: int) -> None:
        """Forgets a graph, or a handle from `instantiate`."""
        self._graphs.pop(graph, None)

    # CUDA's rules

    def is_invalidated(self, stream: int) -> bool:
        return stream in self._streams and self._streams[stream].invalidated

    def _awaited_by(self, stream: int) -> list[_Capture]:
        """The legacy stream waits for each blocking stream of its device, even a captured one."""
        if not self._streams or stream not in _LEGACY_STREAMS:
            return []
        return [
            capture
            for member, capture in list(self._streams.items())
            if capture.device == _native.simulated_device()
            and not self._shared.stream_settings(member)[0] & _NON_BLOCKING
        ]

    def check_status_query(self, stream: int) -> int:
        """Asking whether a stream is captured may fail, but invalidates nothing."""
        return Status.implicit if self._awaited_by(stream) else 0

    def check_use(self, stream: int) -> int:
        """For any call that takes a place in the stream's order."""
        if self.is_invalidated(stream):
            return Status.invalidated
        return _invalidate(self._awaited_by(stream), Status.implicit)

    def admit(self, stream: int) -> int:
        """As `check_use`, for work: a stream that takes some has to rejoin its capture's origin."""
        if not self._streams:
            return 0
        if capture := self._streams.get(stream):
            capture.follows[stream][stream] += 1
        return self.check_use(stream)

    def check_unsafe_call(self) -> int:
        """For a call that a graph would not replay, such as cudaMalloc."""
        barring = (
            capture
            for capture in list(self._streams.values())
            if capture.mode == Mode.every_thread
            or (capture.mode == Mode.own_thread and capture.thread == threading.get_ident())
        )
        return _invalidate(barring, Status.unsupported)

    def check_not_captured(self, stream: int) -> int:
        """For a call that no captured stream takes, in any mode."""
        if capture := self._streams.get(stream):
            return _invalidate([capture], Status.unsupported)
        return self.check_use(stream)

    def check_device_wait(self) -> int:
        """Captured work is not running, so the host cannot wait for the device that it is on."""
        device = _native.simulated_device()
        here = (capture for capture in list(self._streams.values()) if capture.device == device)
        return _invalidate(here, Status.unsupported)

    def check_event_read(self, event: int) -> int:
        """A captured event stands for nodes of a graph, and has no state for the host to read."""
        if event in self._events:
            return _invalidate([self._events[event][0]], Status.captured_event)
        return 0

    def check_wait(self, stream: int, event: int, *, external: bool) -> int:
        """A capture may depend only on its own work, unless the event is marked as external."""
        own = self._streams.get(stream)
        if event in self._events:
            other = self._events[event][0]
            if stream in _LEGACY_STREAMS:
                return _invalidate([other], Status.implicit)
            if own and own is not other:
                return _invalidate([own, other], Status.merge)
        elif own and event in self._plain_events and not external:
            return _invalidate([own], Status.isolation)
        return self.check_use(stream)

    def check_begin(self, stream: int) -> int:
        if stream in _LEGACY_STREAMS:
            return Status.unsupported
        return Status.illegal_state if stream in self._streams else 0

    def check_end(self, stream: int) -> int:
        """A capture that cannot give a graph is ended here, if the call is its to end."""
        capture = self._streams.get(stream)
        if capture is None:
            return Status.illegal_state
        if stream != capture.origin:
            return _invalidate([capture], Status.unmatched)
        if capture.mode != Mode.relaxed and capture.thread != threading.get_ident():
            return _invalidate([capture], Status.wrong_thread)
        if capture.is_joined() and not capture.invalidated:
            return 0
        self.destroy(self.end(stream))
        return Status.invalidated if capture.invalidated else Status.unjoined
