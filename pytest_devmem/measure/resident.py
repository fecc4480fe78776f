"""What the operating system sees while a window is open: resident memory, and child processes.

Only array data is counted in a budget. This is how we notice when that misses most of the memory.
"""

import contextlib
import functools
import os
import resource
import sys
from typing import Any, final

from pytest_devmem import _native
from pytest_devmem.measure.callbacks import callback
from pytest_devmem.model.caveats import Process

# Audit events that start a process, with the position of its command among the arguments.
_STARTS = {"subprocess.Popen": 1, "os.posix_spawn": 1, "os.system": 0, "os.fork": None}
_NAMED, _COMMAND_LENGTH = 3, 60
_open: list["Watch"] = []


def _resident() -> tuple[int, int, int]:
    """The resident bytes now and at their highest ever, and the part now that is mapped files."""
    with open("/proc/self/status", "rb", buffering=0) as file:
        status = file.read(8192)
    now, highest, files = (
        int(status.partition(key)[2].split(None, 1)[0]) << 10
        for key in (b"VmRSS:", b"VmHWM:", b"RssFile:")
    )
    return now, highest, files


def _sample() -> int:
    """Gives each open watch the highest level that is known since its last sample.

    The kernel's high-water mark is the user's `ru_maxrss` too, so it is never reset. A passing rise
    is therefore seen only if it sets a new record.
    """
    now, highest, files = _resident()
    for watch in _open:
        level = highest if highest > watch.record else now
        watch.rise, watch.record = max(watch.rise, level - files - watch.base), highest
    return now - files


@callback
def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _STARTS or _native.importing() is not _native.Importing.nothing:
        return
    position = _STARTS[event]
    command = "a fork of this process" if position is None else arguments[position]
    words = command if isinstance(command, (list, tuple)) else [command]
    program, *rest = [
        word.decode(errors="replace") if isinstance(word, bytes) else str(word) for word in words
    ] or [""]
    name = " ".join([os.path.basename(program) if rest else program, *rest])[:_COMMAND_LENGTH]
    for watch in _open:
        watch.children[name] = None


@functools.cache
def available() -> bool:
    """Some sandboxes hide the file that this reads."""
    try:
        _sample()
    except (OSError, IndexError):
        return False
    sys.addaudithook(_on_audit_event)
    return True


@final
class Watch:
    """Open from its construction until `close`. It needs `available()`."""

    def __init__(self) -> None:
        self.base, self.rise, self.record = _sample(), 0, _resident()[1]
        self.children: dict[str, None] = {}
        self._finished_children = resource.getrusage(resource.RUSAGE_CHILDREN)
        _open.append(self)

    def close(self) -> Process:
        """Gives the highest rise of resident memory, and the processes that were started."""
        _sample()
        _open.remove(self)
        before, after = self._finished_children, resource.getrusage(resource.RUSAGE_CHILDREN)
        # multiprocessing's "spawn" raises no audit event, but its workers' page faults show.
        if not self.children and after.ru_minflt != before.ru_minflt:
            self.children["a worker process"] = None
        # The system keeps only the largest of all children so far, and that includes the pages
        # that a child shared with us before it started its own program.
        largest = after.ru_maxrss << 10
        known = after.ru_maxrss > before.ru_maxrss and largest > 2 * self.base
        return Process(self.rise, tuple(self.children)[:_NAMED], largest if known else 0)

    def overlook(self, growth: int) -> None:
        """Takes what has just happened, and the `growth` that it left, out of the picture."""
        self.base += growth
        self._finished_children = resource.getrusage(resource.RUSAGE_CHILDREN)


def before_import() -> int | None:
    """An import takes memory that is no test's doing. Pass the result to `after_import`."""
    with contextlib.suppress(OSError):
        return _sample() if _open else None
    return None


def after_import(level: int | None) -> None:
    """Hides from every open watch what the import took since `level`."""
    if level is None:
        return
    rises = [(watch, watch.rise) for watch in _open]
    with contextlib.suppress(OSError):
        growth = _sample() - level
        for watch, rise in rises:
            watch.rise = rise
            watch.overlook(growth)
