"""News of the requests that a GPU's allocator refuses, at the moment that it does so."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from pytest_devmem import _native
from pytest_devmem.measure.registry import gpus_ever_used
from pytest_devmem.measure.scope import blamed
from pytest_devmem.model.devices import NAMES

if TYPE_CHECKING:
    from pytest_devmem.model.refusals import FreeSpace, Refusal

Listener = Callable[[_native.GuessRow, str], None]  # the request, and "cupy" or "torch"

_listeners: list[Listener] = []
# By library, how to measure the free memory of the pool that has just refused a request.
free_space_of: dict[str, Callable[[], "FreeSpace | None"]] = {}


def listen(listener: Listener) -> Callable[[], None]:
    """Calls `listener` before the library raises its error, until the result is called."""
    _native.on_refusal(_tell)
    _listeners.append(listener)
    return lambda: _listeners.remove(listener)


def _tell(request: _native.GuessRow, library: str) -> None:
    for listener in tuple(_listeners):
        listener(request, library)


def describe(request: _native.GuessRow, library: str) -> "Refusal":
    """Call it from a listener. Once the error is raised, temporaries are freed."""
    from pytest_devmem.measure import groups
    from pytest_devmem.model.refusals import Refusal

    free = free_space_of[library]() if library in free_space_of else None
    devices = [free.device] if free else [NAMES[gpu + 1] for gpu in gpus_ever_used()]
    live = {device: groups.live_sites(device) for device in devices}
    return Refusal(library, request.size.bytes, blamed(request.site), live, free)
