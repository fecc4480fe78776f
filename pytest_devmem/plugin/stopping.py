"""Stops a test's code at a read of unknown values, on whichever thread it runs.

A thread or a child process that ends early may leave others waiting for it. The test's own thread
is therefore woken by a signal, and the process does not wait at its exit for a stranded thread.
"""

import signal
import sys
import threading
import time
import traceback
from collections.abc import Generator
from typing import Any, final

import pytest

from pytest_devmem.errors import Undecided
from pytest_devmem.judge.messages import skip_reason
from pytest_devmem.measure import runtime, scope
from pytest_devmem.model.caveats import Doubt
from pytest_devmem.plugin.internals import StoppedAtRead
from pytest_devmem.processes import exchange, parent

_SECONDS_BETWEEN_WAKINGS = 1.0
_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")


class ThreadStopped(Undecided):
    """Ends a thread's work at a read. It is an `Exception`, since pools pass on only those."""


def _in_backward() -> bool:
    """Autograd's thread passes any exception on to the caller that waits for it."""
    torch = sys.modules.get("torch._C")
    return torch is not None and torch._current_graph_task_id() != -1


def _in_a_pool() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(frame.f_globals.get("__name__") in _POOLS for frame in frames)


@final
class _QuietHook:
    """Keeps the end of a stopped thread out of pytest's warnings. The skip tells of it."""

    def __init__(self) -> None:
        self._next = threading.excepthook

    def __call__(self, ending: threading.ExceptHookArgs) -> None:
        if not isinstance(ending.exc_value, ThreadStopped):
            self._next(ending)


@final
class _Phase:
    """The `stop_at_read` of one phase of one test."""

    stopped_a_thread = has_waited = False

    def __init__(self) -> None:
        self._thread = threading.current_thread()
        self._older = threading.enumerate()

    def __call__(self, doubt: Doubt) -> None:
        __tracebackhide__ = True
        if threading.get_ident() == self._thread.ident or _in_backward():
            raise StoppedAtRead(skip_reason((), doubt))
        # Any other thread may serve later tests too, which would wait for it for ever.
        may_end = _in_a_pool() or threading.current_thread() in self.own_threads()
        if may_end and self._thread is threading.main_thread():
            self.expect_waiting()
            raise ThreadStopped(skip_reason((), doubt))

    def own_threads(self) -> list[threading.Thread]:
        """The running threads that began in this phase, and that Python awaits at its exit."""
        return [each for each in threading.enumerate() if not (each.daemon or each in self._older)]

    def expect_waiting(self) -> None:
        """Other code has been stopped, so the test is stopped too unless it soon ends by itself."""
        if not isinstance(threading.excepthook, _QuietHook):
            threading.excepthook = _QuietHook()
        if not self.stopped_a_thread:
            self.stopped_a_thread = True
            threading.Thread(target=self._keep_waking, daemon=True).start()

    def _keep_waking(self) -> None:
        time.sleep(_SECONDS_BETWEEN_WAKINGS)
        self.has_waited = True
        while scope.current().stop_at_read is self:
            signal.pthread_kill(self._thread.ident or 0, exchange.WAKE)
            time.sleep(_SECONDS_BETWEEN_WAKINGS)


def _wake(number: int, frame: object) -> None:
    __tracebackhide__ = True
    runtime.poll()
    current = scope.current()
    phase = current.stop_at_read
    if not (isinstance(phase, _Phase) and current.doubt) or current.trusted:
        return
    if phase.has_waited:
        raise StoppedAtRead(skip_reason((), current.doubt))
    phase.expect_waiting()  # A child process has sent the signal.


@final
class Stopper:
    """Lets reads stop the phases of one pytest run."""

    def __init__(self, config: pytest.Config) -> None:
        self._maybe_stranded: list[threading.Thread] = []
        if threading.current_thread() is threading.main_thread():
            signal.signal(exchange.WAKE, _wake)
            parent.wake_at_reads()
        config.add_cleanup(self._give_up_on_stranded)

    def phase(self, current: scope.Scope) -> Generator[None, None, None]:
        """The body of a hook's wrapper, in which reads stop the code that runs."""
        __tracebackhide__ = True
        current.stop_at_read = phase = _Phase()
        try:
            return (yield)
        finally:
            current.stop_at_read = None
            if phase.stopped_a_thread:
                self._maybe_stranded += phase.own_threads()

    def _give_up_on_stranded(self) -> None:
        if any(thread.is_alive() for thread in self._maybe_stranded):
            module: Any = threading
            module._shutdown = lambda: None
