"""Ends a call that the simulated card has no stand-in for. Its test is then skipped."""

from collections.abc import Callable
from typing import NoReturn

from pytest_devmem.measure import scope


def refuse(call: str) -> NoReturn:
    """Raises NotSimulated, which names the call."""
    __tracebackhide__ = True
    raise scope.current().not_simulated(call)


def refusal(call: str) -> Callable[..., NoReturn]:
    """A function that takes any arguments, and refuses the call."""

    def refusing(*args: object, **kwargs: object) -> NoReturn:
        __tracebackhide__ = True
        refuse(call)

    return refusing
