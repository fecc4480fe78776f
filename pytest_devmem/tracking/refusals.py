"""News of the requests that a GPU's allocator refuses, at the moment that it does so."""

from collections.abc import Callable

from pytest_devmem import _native

Listener = Callable[[_native.GuessRow, str], None]  # the request, and "cupy" or "torch"

_listeners: list[Listener] = []


def listen(listener: Listener) -> Callable[[], None]:
    """Calls `listener` before the library raises its error, until the result is called."""
    _native.on_refusal(_tell)
    _listeners.append(listener)
    return lambda: _listeners.remove(listener)


def _tell(request: _native.GuessRow, library: str) -> None:
    for listener in tuple(_listeners):
        listener(request, library)
