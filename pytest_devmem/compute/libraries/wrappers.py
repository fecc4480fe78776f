"""What the stand-ins for the functions of CuPy's library wrappers share."""

import functools
import traceback
from typing import Any, TypeVar, final

import numpy

from pytest_devmem import _native
from pytest_devmem.card.simulated import StandIn
from pytest_devmem.compute.libraries.operands import BadOperand, DType
from pytest_devmem.compute.libraries.runner import Runner

T = TypeVar("T")

PREFIXES: dict[str, DType] = {
    "s": numpy.dtype("f4"),
    "d": numpy.dtype("f8"),
    "c": numpy.dtype("c8"),
    "z": numpy.dtype("c16"),
}


class Routines:
    """A group of stand-ins, each a method named as the wrapper's function.

    A routine that comes in four types, such as `sgemm` to `zgemm`, is one method named without
    the type's letter, and takes the type as its first argument. The parameters keep the names
    that NVIDIA's and LAPACK's manuals give them.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def find(self, name: str) -> StandIn | None:
        """The stand-in for a function of the wrapper, if this group has it."""
        if name.startswith("_"):
            return None
        if not hasattr(self, name) and name[0] in PREFIXES and hasattr(self, name[1:]):
            return functools.partial(getattr(self, name[1:]), PREFIXES[name[0]])
        return getattr(self, name, None)


@final
class Handles(dict[int, T]):
    """The objects that a library has made for its caller, by the handles that it gave out."""

    def add(self, item: T) -> int:
        """Gives the item's new handle."""
        handle = _native.new_handle()
        self[handle] = item
        return handle

    def __missing__(self, handle: int) -> T:
        raise BadOperand(f"the handle {handle:#x} was destroyed, or is not of the right kind")


def guarded(name: str, stand_in: StandIn) -> StandIn:
    """Wraps a stand-in on its way to the test. `name` is the call, for its errors.

    The host memory that it takes is not charged to the test. An exception leaves without the
    stand-in's variables: pytest would print them, and printing a view of a bad address crashes.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            with _native.Untracked():
                # Sizes may come as NumPy's integers, which would overflow in sums with addresses.
                plain = [int(a) if isinstance(a, numpy.integer) else a for a in args]
                return stand_in(*plain, **kwargs)
        except BadOperand as error:
            error.args = (f"{name}: {error}",)
            raise error.with_traceback(None) from None
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            raise

    call.__name__ = name.rpartition(".")[2]  # CuPy names the routine in its own errors
    return call
