"""Wraps the calls by which Python starts and ends processes, under whatever name they are held."""

import _posixsubprocess
import atexit
import contextlib
import functools
import os
import posix
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, final

from pytest_devmem import _native
from pytest_devmem.measure.driver import PROBE
from pytest_devmem.measure.runtime import Runtime
from pytest_devmem.model.caveats import Child
from pytest_devmem.processes import exchange
from pytest_devmem.processes.exchange import VARIABLE, Expected, Folder

_PYTHON = re.compile(r"python[\d.]*")
_IN_A_SCRIPT = re.compile(r"""(?:^|[;&|(])\s*(?:\w+=\S*\s+|exec\s+)*["']?\S*python[\d.]*["']?\s""")
_SHELLS = ("sh", "bash", "dash", "zsh")
_ONLY_PRINTS = ("-V", "-VV", "--version", "-h", "--help")  # Python then ends before it starts.
_HARMLESS = (0, signal.SIGSTOP, signal.SIGCONT, exchange.WAKE)
_SECONDS_FOR_A_FAREWELL, _NAME_LENGTH = 5.0, 60


@final
class Family:
    """What the wrappers need of `parent` and `child`, which set these.

    Attributes:
        own: Gives the folder for this process's children, if it follows any as a parent.
        started: The ids of the programs that it has started, which may yet start a Python.
        joined: The folder of the parent that follows this process.
        runtime: What that parent runs on.
        on_fork: Called in a forked child, with the folder for it.
        on_end: Called just before this process ends or becomes another program.
    """

    own: Callable[[], Folder] | None = None
    started: list[int] = []  # noqa: RUF012
    joined: Folder | None = None
    runtime = Runtime()
    on_fork: Callable[[Folder], None]
    on_end: list[Callable[[], None]] = []  # noqa: RUF012

    def folder(self) -> Folder | None:
        """Where a child that starts now reports to."""
        return self.own() if self.own else self.joined


family = Family()


class _Thread(threading.local):
    will_exec = False
    folder_for_fork: Folder | None = None


_thread = _Thread()


def is_helper(command: Sequence[str]) -> bool:
    """True for a Python that runs none of the user's code: a pool's tracker, or our own probe."""
    return any("resource_tracker import main" in word or word == PROBE for word in command)


def state_and_parent(pid: int) -> tuple[bytes, int]:
    """Linux's letter for a process's state, and its parent's id. Raises OSError if it is gone."""
    state, parent, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
    return state, int(parent)


def describe(command: Sequence[str]) -> str:
    """A command, short enough for a message."""
    words = " ".join([os.path.basename(command[0]), *command[1:]]).split() if command else []
    return " ".join(words)[:_NAME_LENGTH]


def _is_python(program: str, command: Sequence[str]) -> bool:
    name = os.path.basename(program)
    if name in _SHELLS:
        return "-c" in command and any(map(_IN_A_SCRIPT.search, command[1:]))
    if _PYTHON.fullmatch(name):
        return not (is_helper(command) or (len(command) == 2 and command[1] in _ONLY_PRINTS))
    with contextlib.suppress(OSError), open(program, "rb") as file:
        first = file.readline(256)
        return first.startswith(b"#!") and b"python" in first
    return False


@final
class _Start:
    """A program that is about to be started. `places` are the paths at which it is looked for."""

    def __init__(
        self, places: Iterable[Any], command: Iterable[Any], cwd: Any = None, ticket: int = 0
    ) -> None:
        self._command = [*map(os.fsdecode, command)]
        paths = (os.path.join(os.fsdecode(cwd or ""), os.fsdecode(each)) for each in places)
        self._program = next(filter(os.path.isfile, paths), "")
        self._folder = None if VARIABLE in os.environ else family.folder()
        self._is_python = _is_python(self._program, self._command)
        if self._folder:
            # The program's own `os.environ` stays as it is.
            os.putenv(VARIABLE, f"{ticket}:{self._folder.path}")
        elif VARIABLE not in os.environ:
            os.unsetenv(VARIABLE)

    def additions(self, names: Iterable[Any]) -> dict[str, str]:
        """What to add to an environment that was given. A bare one for another program stays so."""
        may_reach_python = self._is_python or "PATH" in map(os.fsdecode, names)
        return {VARIABLE: f"0:{self._folder.path}"} if self._folder and may_reach_python else {}

    def started(self, pid: int) -> int:
        """Notes a Python child, which leaves budgets unmeasured unless it arrives."""
        if family.own and pid > 0 and not is_helper(self._command):
            family.started.append(pid)
        is_importing = _native.importing() is _native.Importing.library
        if self._is_python and not is_importing and (folder := family.folder()):
            is_ours = self._program == sys.executable and "-S" not in self._command
            child = Child(describe(self._command), max(pid, 0))
            folder.put("expected", pid, Expected(child, is_ours))
        return pid


def _fork_exec(original: Callable[..., int], *args: Any) -> int:
    __tracebackhide__ = True
    command, places, _, _, cwd, given = args[:6]
    start = _Start(places, command or (), cwd)
    if given is not None:
        added = start.additions(each.partition(b"=")[0] for each in given)
        given = [*given, *(os.fsencode(f"{name}={value}") for name, value in added.items())]
    _thread.will_exec = True
    try:
        return start.started(original(*args[:5], given, *args[6:]))
    finally:
        _thread.will_exec = False


def _with_additions(start: _Start, given: Mapping[Any, Any] | None) -> Mapping[Any, Any] | None:
    return None if given is None else {**given, **start.additions(given)}


def _spawn(original: Callable[..., int], path: Any, argv: Any, env: Any, /, **options: Any) -> int:
    __tracebackhide__ = True
    on_the_path = (os.path.join(folder, os.fsdecode(path)) for folder in os.get_exec_path())
    start = _Start([path, *on_the_path], argv)
    return start.started(original(path, argv, _with_additions(start, env), **options))


def _system(original: Callable[..., int], command: Any) -> int:
    __tracebackhide__ = True
    # It gives no process id, so its child is known by a ticket, which no process has as its id.
    ticket = -1 - int.from_bytes(os.urandom(7), "little")
    start = _Start(["/bin/sh"], ["sh", "-c", command], ticket=ticket)
    status = original(command)
    start.started(ticket)
    return status


def _exec(original: Callable[..., None], path: Any, argv: Any, env: Any = None) -> None:
    __tracebackhide__ = True
    if isinstance(path, int) or os.path.isfile(path):  # `execvp` tries each folder in turn.
        env = _with_additions(_Start([] if isinstance(path, int) else [path], argv), env)
        _end()
    original(path, argv, *([] if env is None else [env]))


def _end() -> None:
    for each in family.on_end:
        each()


def _exit(original: Callable[[int], None], status: int) -> None:
    try:
        _end()
    finally:
        original(status)


def _kill(original: Callable[[int, int], None], pid: int, number: int, /, *, group: bool) -> None:
    """A signal may end a child at once, so it is first asked for its figures."""
    __tracebackhide__ = True
    if number not in _HARMLESS and (folder := family.folder()):
        if getattr(folder.get("expected", pid), "is_ours", False):
            folder.remove("expected", pid)
        for key in folder.names("here"):
            if group or pid <= 0 or key.startswith(f"{pid}-"):
                exchange.ask(key, exchange.FAREWELL, _SECONDS_FOR_A_FAREWELL)
    original(pid, number)


def _before_fork() -> None:
    _thread.folder_for_fork = None if _thread.will_exec else family.folder()


def _in_forked_child() -> None:
    folder = _thread.folder_for_fork
    family.own, family.joined, family.on_end, family.started = None, folder, [], []
    if folder:
        family.on_fork(folder)


@functools.cache
def install() -> None:
    """The wrappers stay for good, and do nothing while no child is followed."""
    wrappers: dict[Any, Callable[..., Any]] = {
        _posixsubprocess.fork_exec: _fork_exec,
        posix.posix_spawn: _spawn,
        posix.posix_spawnp: _spawn,
        posix.system: _system,
        posix.execv: _exec,
        posix.execve: _exec,
        posix._exit: _exit,
        posix.kill: functools.partial(_kill, group=False),
        posix.killpg: functools.partial(_kill, group=True),
    }
    # Where nothing can be patched no backend starts either, so every budget is unmeasured.
    with contextlib.suppress(RuntimeError):
        for function, wrapper in wrappers.items():
            _redirect(function, wrapper)
    atexit.register(_end)
    os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)


def _redirect(function: Any, wrapper: Callable[..., Any]) -> None:
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return wrapper(original, *args, **kwargs)

    original = _native.redirect(function, call)
