"""Stand-ins that are called from C, where no Python exception can pass.

Such a stand-in keeps its exception and returns a failing status. The Python code that runs next,
on the way out of CuPy, raises it. That is how Ctrl-C, a time-out or a skip reaches the test.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Iterable
from typing import Any

from pytest_devmem import _native
from pytest_devmem.card.simulated import StandIn

_FAILED = 1  # an error in every library
_pending = threading.local()


def deferring(stand_in: StandIn) -> StandIn:
    """Wraps a stand-in for C callers. Pair it with `raise_deferred` on the way out."""

    def call(*args: int) -> object:
        try:
            return stand_in(*args)
        except BaseException as error:
            _pending.error = error
            return _FAILED

    return call


def raise_deferred(owner: object, name: str) -> None:
    """Makes the function `owner.name` raise the exception that a stand-in has kept, if any."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            return function(*args, **kwargs)
        finally:
            if "error" in vars(_pending):
                raise vars(_pending).pop("error")

    setattr(owner, name, call)


def mangled(name: str, parameters: str) -> str:
    """The symbol of a C++ function outside any namespace, given its mangled parameters."""
    return f"_Z{len(name)}{name}{parameters}"


def redirect(
    module: Any, symbols: Iterable[str], stand_in: StandIn, arguments: str, *, raises: bool = False
) -> bool:
    """Sends an extension module's calls of one of its own C++ functions to a stand-in.

    `symbols` are the mangled names that the function has in the supported versions of CuPy. They
    spell out its parameters, so a function whose signature has changed is not found, and the
    result is False. `arguments` has one trampoline code for each leading parameter to pass on.

    An exception is deferred, unless `raises` says that the caller holds the GIL and looks for one.
    """
    library = ctypes.CDLL(module.__file__)
    for symbol in symbols:
        if hasattr(library, symbol):
            old = ctypes.cast(getattr(library, symbol), ctypes.c_void_p).value or 0
            target, result = (stand_in, "i") if raises else (deferring(stand_in), "s")
            new = _native.make_trampoline(target, arguments, result)
            return _native.rebind(os.fsencode(module.__file__), old, new) > 0
    return False
