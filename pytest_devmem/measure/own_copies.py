"""Tells our own copies to and from a device, such as those of guard bytes, from the test's."""

import contextlib
import threading
from collections.abc import Iterator

_thread = threading.local()


@contextlib.contextmanager
def copying() -> Iterator[None]:
    """The copies that this thread makes in the block are neither transfers nor reads."""
    outer, _thread.copying = active(), True
    try:
        yield
    finally:
        _thread.copying = outer


def active() -> bool:
    """Whether this thread is inside `copying`."""
    return getattr(_thread, "copying", False)
