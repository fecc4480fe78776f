"""Keeps the user's files safe from a program that is only being sized.

Such a program saves made-up values, or is stopped half-way through a save. A script is therefore
kept from changing older files at all, and a test has the files that a read spoilt put back.
"""

import contextlib
import functools
import glob
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, final

from pytest_devmem import _native
from pytest_devmem.measure import scope
from pytest_devmem.measure.imports import when_imported

# It is given "create", "write", "append", "replace" or "remove", and the real path of the file.
Listener = Callable[[str, Path], bool]

_WORKING_FOLDER = -100  # AT_FDCWD
_DEVICES = ("/dev/", "/proc/", "/sys/")
_CACHES_AT_HOME = (".cache", ".cupy", ".nv", ".triton")
_CACHE_VARIABLE = re.compile(r"\w+_CACHE(_DIR|_HOME|_PATH)?|(HF|TORCH)_HOME|TORCH_EXTENSIONS_DIR")
_CACHE_NAMES = {"__pycache__", ".cache", ".pytest_cache", ".hypothesis"}
_COMMAND = re.compile(r"\b(rm|mv|cp|rsync|tee|truncate|shred)\s([^;&|>]*)|>>?\s*([^\s;&|]+)")
_listener: Listener | None = None


def _listen(listener: Listener | None) -> None:
    global _listener
    _listener = listener
    _native.watch_file_changes(_ask if listener else None)
    _watch_safetensors()


def _ask(change: str, folder: int, name: bytes) -> bool:
    base = "" if folder == _WORKING_FOLDER else os.readlink(f"/proc/self/fd/{folder}")
    path = os.path.join(base, os.fsdecode(name))
    if _listener is None or path.startswith(_DEVICES):
        return True
    if change in ("write", "append"):
        return _listener(change, Path(os.path.realpath(path)))
    parent, last = os.path.split(path.rstrip("/"))  # These change a link, and not its target.
    return _listener(change, Path(os.path.realpath(parent), last))


@functools.cache
def _watch_safetensors() -> None:
    """Its writer moves a file into place with a system call of its own, past the C library."""

    def wrap() -> None:
        package: Any = sys.modules["safetensors"]
        serialize = package.serialize_file

        @functools.wraps(serialize)
        def serialize_file(tensors: object, filename: str, *args: Any, **kwargs: Any) -> Any:
            if not _ask("replace", _WORKING_FOLDER, os.fsencode(filename)):
                raise PermissionError(filename)
            return serialize(tensors, filename, *args, **kwargs)

        package.serialize_file = serialize_file

    when_imported("safetensors", wrap)


@final
class _Places:
    """Tells caches and temporary folders from the rest. A project may itself lie in one."""

    def __init__(self, *projects: str) -> None:
        scratch = [tempfile.gettempdir(), "/tmp", "/var/tmp"]
        scratch += [os.path.expanduser(f"~/{name}") for name in _CACHES_AT_HOME]
        scratch += [os.environ[name] for name in os.environ if _CACHE_VARIABLE.fullmatch(name)]
        self._is_scratch = {Path(folder).resolve(): True for folder in scratch if folder}
        self._is_scratch |= {Path(folder).resolve(): False for folder in projects}

    def is_scratch(self, path: Path) -> bool:
        """The innermost folder that is known to be one or the other decides."""
        for folder in (path, *path.parents):
            if folder in self._is_scratch:
                return self._is_scratch[folder]
            if folder.name in _CACHE_NAMES:
                return True
        return False


def _holds_data(path: Path) -> bool:
    """A pipe or a socket holds none, and neither does the empty file of a lock."""
    try:
        facts = path.lstat()
    except OSError:
        return False
    if stat.S_ISREG(facts.st_mode):
        return bool(facts.st_size) or path.suffix != ".lock"
    return stat.S_ISDIR(facts.st_mode) or stat.S_ISLNK(facts.st_mode)


@final
class Protection:
    """Lets a script change only the files that it has made itself, from now on.

    `stop` is given what the script was about to do. If it returns, that call fails. The script's
    processes share `log`, in which they list what they have made.
    """

    def __init__(self, script: str, stop: Callable[[str], object], log: Path) -> None:
        self._places = _Places(os.getcwd(), os.path.dirname(os.path.abspath(script)))
        self._stop, self._log, self._read, self._own = stop, log, 0, dict[Path, None]()
        _listen(self._allows)
        sys.addaudithook(self._check_command)

    def end(self) -> None:
        """Lifts the protection, so that our own reports can be written."""
        _listen(None)

    def made(self) -> list[Path]:
        """The files that the script has made, outside caches and temporary folders."""
        self._catch_up()
        return [path for path in self._own if path.is_file()]

    def _catch_up(self, new: Path | None = None) -> None:
        with contextlib.suppress(FileNotFoundError), self._log.open("a+b", buffering=0) as log:
            if new:
                log.write(os.fsencode(new) + b"\0")
            log.seek(self._read)
            names = log.read().split(b"\0")[:-1]
            self._read += sum(len(name) + 1 for name in names)
            self._own.update(dict.fromkeys(Path(os.fsdecode(name)) for name in names))

    def _allows(self, change: str, path: Path) -> bool:
        if self._places.is_scratch(path):
            return True
        self._catch_up(None if os.path.lexists(path) else path)
        is_own = any(each in self._own for each in (path, *path.parents))
        opens_a_folder = change in ("write", "append") and path.is_dir()  # as for O_TMPFILE
        if is_own or change == "create" or opens_a_folder or not _holds_data(path):
            return True
        self._stop(f"{'remove' if change == 'remove' else 'change'} {path}")
        return False

    def _check_command(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Another program's calls cannot be seen, so the usual commands are read beforehand."""
        if event == "os.system":
            words, folder = arguments, None
        elif event == "subprocess.Popen":
            words, folder = arguments[1:3]
        else:
            return
        for change, name in _targets(" ".join(map(os.fsdecode, words))):
            pattern = os.path.join(os.fsdecode(folder or ""), name)
            for path in glob.glob(pattern):
                if not _ask(change, _WORKING_FOLDER, os.fsencode(path)):
                    raise PermissionError(path)


def _targets(command: str) -> Iterator[tuple[str, str]]:
    """The changes that a command line would make, each with a name or a pattern."""
    for program, operands, redirected in _COMMAND.findall(command):
        words = (word.strip("'\"") for word in (operands or redirected).split())
        names = [os.path.expanduser(os.path.expandvars(w)) for w in words if not w.startswith("-")]
        if program in ("cp", "rsync", "mv") and names:
            *sources, target = names
            yield "write", target
            yield from (("write", os.path.join(target, os.path.basename(s))) for s in sources)
            names = sources if program == "mv" else []
        yield from (("remove" if program in ("rm", "mv") else "write", name) for name in names)


@final
class Rollback:
    """Undoes the saves of a test that were under way at a read, or that came after made-up values.

    Appending destroys nothing, so logs are left alone.
    """

    def __init__(self, project: str) -> None:
        self._places = _Places(os.getcwd(), project)
        self._copies: dict[Path, str | None] = {}  # None for a file that was not there
        self._spoilt: dict[Path, None] = {}

    def resume(self) -> None:
        """The test's own code runs from now on."""
        _listen(self._keep_copy)

    def pause(self) -> None:
        """pytest's code runs from now on."""
        _listen(None)

    def _keep_copy(self, change: str, path: Path) -> bool:
        made_up = scope.current().given_zeros is not None
        may_spoil = change in ("write", "create") or (made_up and change != "append")
        if not may_spoil or self._places.is_scratch(path):
            return True
        if path not in self._copies and path.is_file() and change != "create":
            handle, self._copies[path] = tempfile.mkstemp(prefix=f"devmem-{path.name[-99:]}-")
            os.close(handle)
            with contextlib.suppress(PermissionError):  # Then the test cannot have read it either.
                shutil.copy2(path, str(self._copies[path]))
        elif not os.path.lexists(path):
            self._copies.setdefault(path, None)
        if made_up and self._copies.get(path):
            self._spoilt[path] = None
        return True

    def note_read(self, doubt: object) -> None:
        """The files that are open for writing now would be cut short, or filled with zeros."""
        for link in Path("/proc/self/fd").iterdir() if self._copies else ():
            with contextlib.suppress(OSError):
                if link.lstat().st_mode & stat.S_IWUSR and link.readlink() in self._copies:
                    self._spoilt[link.readlink()] = None

    def undo(self) -> list[str]:
        """Ends a test, and gives a sentence for each file that it had spoilt."""
        notes = []
        for path in self._spoilt:
            if copy := self._copies.pop(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(copy, path)
            else:
                path.unlink(missing_ok=True)
            done = "put back as it was" if copy else "removed"
            notes.append(f"{path} was {done}, since a test met unknown values as it saved it")
        for copy in filter(None, self._copies.values()):
            os.unlink(copy)
        self._copies, self._spoilt = {}, {}
        return notes
