"""Tells the ledger when a thread is importing a module.

A module's constants are made once, by whichever test happens to import it first. An installed
library's are charged to no window. The project's own count towards the peak, since the test may
be about them, but they are not leaks.
"""

import contextlib
import importlib
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from typing import Any

from pytest_devmem import _native
from pytest_devmem._native import Importing
from pytest_devmem.measure import sites
from pytest_devmem.measure.callbacks import callback


@callback
def _before(spec: ModuleSpec) -> Importing:
    outer, file = _native.importing(), spec.origin or ""
    of_library = outer is Importing.library or sites.is_installed(file)
    of_library = of_library or not sites.is_user_file(file)
    _native.set_importing(Importing.library if of_library else Importing.project)
    return outer


@contextlib.contextmanager
def uncharged() -> Iterator[None]:
    """What this thread allocates inside is charged to no window, as if a library imported it."""
    outer = _native.importing()
    _native.set_importing(Importing.library)
    try:
        yield
    finally:
        _native.set_importing(outer)


def install() -> None:
    """Python has no public event for the end of an import, so this wraps its private loader."""
    bootstrap: Any = importlib._bootstrap
    bootstrap._load_unlocked = _native.bracket(
        bootstrap._load_unlocked, _before, _native.set_importing
    )
