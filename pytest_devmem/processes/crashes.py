"""Ends the wait for a task whose worker has crashed.

`multiprocessing.Pool` replaces such a worker and forgets the task, so the test would wait for ever.
"""

import functools
import signal
import sys
import threading
import time
import traceback
from typing import Any

from pytest_devmem.errors import Unmeasured
from pytest_devmem.measure import scope
from pytest_devmem.measure.imports import when_imported

_SIGNAL = signal.SIGRTMIN + 10
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
_WAITS = ("get", "next", "join")
# A pool may have had other work than that task, so the test gets some time to go on by itself.
_SECONDS_OF_GRACE = 2.0
_crash: tuple[scope.Scope, str] | None = None


@functools.cache
def watch_pools() -> None:
    """Only the main thread can be interrupted, so on any other this does nothing."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(_SIGNAL, _interrupt)
        when_imported("multiprocessing.pool", _wrap_pool)


def _wrap_pool() -> None:
    pool: Any = sys.modules["multiprocessing.pool"].Pool
    join = pool._join_exited_workers

    def noticing(workers: list[Any]) -> Any:
        before = [*workers]
        has_joined = join(workers)
        for worker in (each for each in before if each not in workers):
            if -(code := getattr(worker, "exitcode", 0) or 0) in _FAULTS:
                text = (
                    f"{worker.name} crashed with {signal.Signals(-code).name}, and its task is lost"
                )
                threading.Thread(target=_keep_waking, args=(text,), daemon=True).start()
        return has_joined

    pool._join_exited_workers = staticmethod(noticing)


def _keep_waking(text: str) -> None:
    global _crash
    _crash = crash = scope.current(), text
    while crash[0].test and scope.current() is crash[0] and _crash is crash:
        time.sleep(_SECONDS_OF_GRACE)
        signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)


def _interrupt(number: int, frame: Any) -> None:
    __tracebackhide__ = True
    running = (each for each, _ in traceback.walk_stack(frame))
    in_pool = (f for f in running if f.f_globals.get("__name__") == "multiprocessing.pool")
    if _crash and _crash[0] is scope.current() and any(f.f_code.co_name in _WAITS for f in in_pool):
        raise Unmeasured(_crash[1])
