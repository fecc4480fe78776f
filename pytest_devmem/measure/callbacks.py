"""Our functions that the interpreter calls by itself, in the middle of the user's code.

A tracing compiler would take them for that code, so a backend may have to hide them from it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

ALL: list[Callable[..., Any]] = []


def callback(function: _Function) -> _Function:
    """Lists the function in `ALL`, and gives it back as it was."""
    ALL.append(function)
    return function
