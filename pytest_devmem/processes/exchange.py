"""The private folder through which a parent and its children talk.

All data passes through files, so a child can leave its figures and end while the parent waits for
something else. A child's socket only serves to make it look at the parent's state at once.
"""

import _socket
import contextlib
import os
import pickle
import signal
from collections.abc import Iterator
from typing import Any, NamedTuple, final

from pytest_devmem.measure.runtime import Runtime
from pytest_devmem.model.caveats import Child

VARIABLE = "PYTEST_DEVMEM_PARENT"  # It holds the child's ticket or 0, a colon, and the folder.
WAKE = signal.SIGRTMIN + 9  # tells the parent of a read
FILES_MADE = "files-made"  # the log that a sized script's processes share
CATCH_UP, FAREWELL = b"c", b"f"  # what a child can be asked


class OpenWindow(NamedTuple):
    """One of the parent's windows."""

    stacks: bool
    samples: int  # as for `Window`
    sampled: int = 0
    paused: bool = False


class Script(NamedTuple):
    """The script that `run` or `fit` is sizing."""

    file: str
    steps: int | None


class State(NamedTuple):
    """All that a child needs to know of its parent."""

    runtime: Runtime
    gpus: int
    visible: str | None  # its CUDA_VISIBLE_DEVICES
    root: str
    op_hooks: bool
    backends: tuple[str, ...]  # the modules that it has a backend for
    script: Script | None
    to_wake: int  # its process id, if it handles `WAKE`
    scope: int  # It changes with each test.
    in_test: bool
    trusted: bool
    emulates: bool
    windows: dict[int, OpenWindow]
    leaks: bool  # They are wanted of the window that has just closed.


class Arrival(NamedTuple):
    """A child's note that it is being followed."""

    child: Child
    # The ids that its starter may know it by: its own, those of any shells between the two, and
    # its ticket.
    known_as: tuple[int, ...]


class Expected(NamedTuple):
    """A starter's note that a Python child should arrive."""

    child: Child
    is_ours: bool  # It is this very Python, so it arrives before it runs any of the user's code.


@final
class Folder:
    """A file is named `kind.name`, and holds one pickled value. It appears whole or not at all."""

    def __init__(self, path: str) -> None:
        self.path = path

    def put(self, kind: str, name: object, value: object = None) -> None:
        """Writes a file, unless the parent has ended."""
        draft = f"{self.path}/draft.{os.urandom(8).hex()}"
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_CLOEXEC, 0o600)
            with os.fdopen(descriptor, "wb") as file:
                pickle.dump(value, file)
            os.rename(draft, f"{self.path}/{kind}.{name}")

    def get(self, kind: str, name: object) -> Any:
        """A file's value, or None if there is no such file."""
        try:
            with os.fdopen(os.open(f"{self.path}/{kind}.{name}", os.O_RDONLY), "rb") as file:
                return pickle.load(file)
        except FileNotFoundError:
            return None

    def remove(self, kind: str, name: object) -> None:
        """Removes a file, if it is there."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self.path}/{kind}.{name}")

    def names(self, kind: str) -> list[str]:
        """The names of the files of one kind."""
        try:
            files = [each.partition(".") for each in os.listdir(self.path)]
        except FileNotFoundError:
            return []
        return sorted(name for its_kind, _, name in files if its_kind == kind)

    def take(self, kind: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
        """Gives and removes the files of one kind, each with the rest of its name."""
        for name in self.names(kind):
            if name.startswith(prefix) and (value := self.get(kind, name)) is not None:
                self.remove(kind, name)
                yield name.removeprefix(prefix), value


def socket_for(key: str) -> tuple[_socket.socket, str]:
    """A new socket, and the address of a child's. Suites that ban the network replace `socket`."""
    return _socket.socket(_socket.AF_UNIX), f"\0pytest-devmem-{key}"


def ask(key: str, question: bytes, seconds: float) -> bool | None:
    """True once the child has done as asked, False if it has ended, and None if it is slow."""
    link, address = socket_for(key)
    try:
        link.settimeout(seconds)
        link.connect(address)
        link.send(question, _socket.MSG_NOSIGNAL)
        return bool(link.recv(1))
    except (TimeoutError, BlockingIOError):
        return None
    except OSError:
        return False
    finally:
        link.close()
