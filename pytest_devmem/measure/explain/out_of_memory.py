"""Running out of memory: news of each refused request, and the note on a test that fails of one."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pytest_devmem import _native
from pytest_devmem.judge.messages import composition_lines, site_lines
from pytest_devmem.measure import groups
from pytest_devmem.measure.explain.floor import floor, intervals_of
from pytest_devmem.measure.registry import gpus_ever_used, registry
from pytest_devmem.measure.scope import blamed
from pytest_devmem.measure.window import Window, gpus_used
from pytest_devmem.model.devices import CPU, NAMES
from pytest_devmem.model.locations import Location
from pytest_devmem.model.measurement import Measurement, Site
from pytest_devmem.model.sizes import format_size
from pytest_devmem.model.text import printable

_UNKNOWN_FILE = "<unknown>"  # the site of a block that was allocated outside all windows


class FreeSpace(NamedTuple):
    """The free memory of one GPU. A pool's part of it cannot be joined to the card's."""

    device: str
    in_pool: int
    largest_in_pool: int | None  # that the current stream can use; None if it cannot be asked
    on_card: int | None  # outside all pools
    limit: int | None  # that the user has set on the pool
    held: int  # by the pool, in use or free

    @property
    def room_to_grow(self) -> int | None:
        """The most that the pool could still take from the card, if that is known."""
        allowed = None if self.limit is None else max(0, self.limit - self.held)
        return min((size for size in (self.on_card, allowed) if size is not None), default=None)


class Refusal(NamedTuple):
    """What was known at the moment that an allocator refused a request."""

    library: str
    size: int
    where: Location
    live: dict[str, tuple[Site, ...]]  # every block on each GPU, whenever it was allocated
    free: FreeSpace | None


Request = _native.GuessRow
Listener = Callable[[Request, str], None]  # the request, and "cupy" or "torch"

_listeners: list[Listener] = []
# By library, how to measure the free memory of the pool that has just refused a request.
free_space_of: dict[str, Callable[[], FreeSpace | None]] = {}


def listen(listener: Listener) -> Callable[[], None]:
    """Calls `listener` before the library raises its error, until the result is called."""
    _native.on_refusal(_tell)
    _listeners.append(listener)
    return lambda: _listeners.remove(listener)


def _tell(request: Request, library: str) -> None:
    for listener in tuple(_listeners):
        listener(request, library)


def describe(request: Request, library: str) -> Refusal:
    """Call it from a listener. Once the error is raised, temporaries are freed."""
    free = free_space_of[library]() if library in free_space_of else None
    devices = [free.device] if free else [NAMES[gpu + 1] for gpu in gpus_ever_used()]
    live = {device: groups.live_sites(device) for device in devices}
    return Refusal(library, request.size.bytes, blamed(request.site), live, free)


Histories = dict[str, list[tuple[int, int]] | None]


def histories(window: Window) -> Histories:
    """The window must still be open."""
    return {device: window.native.history(NAMES.index(device)) for device in gpus_used()}


def note(error: BaseException, refusal: Refusal | None, call: Measurement, past: Histories) -> str:
    """`refusal` is the test's last. The test may have caught it, and failed of something else."""
    library = type(error).__module__.partition(".")[0]
    if refusal and refusal.library == library:
        lines = [*_refusal_lines(refusal)]
    else:
        # The traceback keeps the variables of each frame alive, though not their temporaries.
        devices = (CPU,) if library in ("builtins", "numpy") else call.judged
        when = "when the test ended"
        lines = [line for d in devices for line in _live_lines(d, groups.live_sites(d), when)]
    return "\n".join([*lines, *_peak_lines(call, past)])


def _peak_lines(call: Measurement, past: Histories) -> Iterator[str]:
    for device in (name for name in call.judged if call.on(name).peak):
        if history := past.get(device):
            figures = str(floor(intervals_of(history), registry.reserved(device)))
        else:
            figures = f"live peak {format_size(call.on(device).peak)}"
        yield f"over the whole test: {device} {figures}"
        yield from composition_lines(call.on(device))


def _refusal_lines(refusal: Refusal) -> Iterator[str]:
    """The request, the free memory that could not serve it, and what was live."""
    free, where = refusal.free, refusal.where
    on = f" on {free.device}" if free else ""
    yield printable(
        f"a request for {format_size(refusal.size)}{on} failed at {where}  {where.text.strip()}"
    ).rstrip()
    if free:
        yield from _free_lines(free, refusal.size)
    for device, sites in refusal.live.items():
        if device == free.device if free else sites:
            yield from _live_lines(device, sites, "at that moment")


def _live_lines(device: str, sites: Sequence[Site], when: str) -> Iterator[str]:
    placed = [site for site in sites if site.file != _UNKNOWN_FILE]
    total = sum(site.bytes for site in sites)
    yield f"{format_size(total)} was live on {device} {when}{':' if sites else ''}"
    yield from site_lines(placed, total=total)
    if older := total - sum(site.bytes for site in placed):
        yield f"  {format_size(older)} was allocated outside all windows, as by a fixture"


def _free_lines(free: FreeSpace, request: int) -> Iterator[str]:
    pool = f"the pool held {format_size(free.held)}, of which {format_size(free.in_pool)} was free"
    if free.largest_in_pool is not None:
        pool += f"; its largest free block was {format_size(free.largest_in_pool)}"
    yield pool
    if free.limit is not None:
        yield f"the pool's limit is {format_size(free.limit)}"
    if free.on_card is not None:
        yield f"the card had {format_size(free.on_card)} free outside the pool"
    room = free.room_to_grow
    if room is not None and room < request <= room + free.in_pool:
        yield (
            f"cause: fragmentation. {format_size(room + free.in_pool)} was free in all, but not in "
            "one piece. The pool cannot give a block back to the card while any part of it is in "
            "use, and a stream cannot use another stream's free blocks."
        )
