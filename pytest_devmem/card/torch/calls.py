"""Says what happens when PyTorch calls one of NVIDIA's C functions."""

import ctypes
import inspect
from collections.abc import Callable
from typing import NewType, final

from pytest_devmem import _native
from pytest_devmem._native import StandInKind
from pytest_devmem.card.doubts import not_simulated

# Marks a parameter as a C int or enum. A plain `int` is a pointer, a size or any other 64 bits.
Int = NewType("Int", int)
Served = Callable[..., int | None]

_MOST_ARGUMENTS = 28


def _add(
    names: str, kind: StandInKind, value: int = 0, data: bytes = b"", function: Served | None = None
) -> None:
    for pattern in names.split():
        _native.add_stand_in(pattern, kind, value, data, function)


def _argument_codes(function: Served) -> bytes:
    parameters = inspect.signature(function).parameters.values()
    if len(parameters) > _MOST_ARGUMENTS:
        raise TypeError(f"a stand-in takes at most {_MOST_ARGUMENTS} arguments")
    return b"".join(b"i" if each.annotation is Int else b"p" for each in parameters)


def _raise_not_simulated(name: str) -> None:
    __tracebackhide__ = True
    raise not_simulated(name)


def set_int(address: int, value: int) -> None:
    """Writes a result of 32 bits."""
    ctypes.c_int32.from_address(address).value = value


def set_word(address: int, value: int) -> None:
    """Writes a result of 64 bits: a size, a handle or a pointer."""
    ctypes.c_uint64.from_address(address).value = value


@final
class Calls:
    """Adds rules. `names` holds symbols or fnmatch patterns, and a later rule wins.

    Only `serve`, its variants and `leave_unsimulated` run Python. They wait for the GIL, so they
    are not for calls that PyTorch makes under a lock that a thread with the GIL could await.
    """

    def __init__(self) -> None:
        self.functions: set[Served] = set()  # all that PyTorch may call

    def leave_unsimulated(self, names: str) -> None:
        """The call fails, and the test is skipped with its name."""
        _add(names, StandInKind.unsimulated, function=_raise_not_simulated)
        self.functions.add(_raise_not_simulated)

    def keep(self, names: str) -> None:
        """NVIDIA's own function runs."""
        _add(names, StandInKind.keep)

    def succeed(self, names: str) -> None:
        """The call does nothing, and returns success."""
        _add(names, StandInKind.succeed)

    def launches(self, names: str) -> None:
        """As `succeed`, for a call that would write to device memory."""
        _add(names, StandInKind.launch)

    def writes(self, names: str, index: int, data: bytes) -> None:
        """The call copies `data` to the pointer in the argument at `index`."""
        _add(names, StandInKind.write, index, data)

    def makes_handle(self, names: str, index: int = 0) -> None:
        """The call writes a new handle to the pointer in the argument at `index`."""
        _add(names, StandInKind.handle, index)

    def serve(self, names: str, function: Served) -> None:
        """`function` gets the first arguments, and returns a status, or None for success.

        Floats travel in other registers, so its parameters leave them out. What it raises makes
        the call fail, and is then raised in place of PyTorch's own error.
        """
        _add(names, StandInKind.python, 0, _argument_codes(function), function)
        self.functions.add(function)

    def serve_methods(self, owner: object) -> None:
        """Serves each public method of `owner` under its own name."""
        for name in dir(type(owner)):
            if not name.startswith("_"):
                self.serve(name, getattr(owner, name))
