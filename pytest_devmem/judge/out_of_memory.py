"""The note on a test that ran out of memory."""

from collections.abc import Iterator, Sequence

from pytest_devmem.judge.messages import site_lines
from pytest_devmem.model.measurement import Site
from pytest_devmem.model.refusals import FreeSpace, Refusal
from pytest_devmem.model.sizes import format_size
from pytest_devmem.model.text import printable

_UNKNOWN_FILE = "<unknown>"  # the site of a block that was allocated outside all windows


def refusal_lines(refusal: Refusal) -> Iterator[str]:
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
            yield from live_lines(device, sites, "at that moment")


def live_lines(device: str, sites: Sequence[Site], when: str) -> Iterator[str]:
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
