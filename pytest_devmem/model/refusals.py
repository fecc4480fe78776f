"""What was known at the moment that an allocator refused a request."""

from typing import NamedTuple

from pytest_devmem.model.locations import Location
from pytest_devmem.model.measurement import Site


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
    library: str
    size: int
    where: Location
    live: dict[str, tuple[Site, ...]]  # every block on each GPU, whenever it was allocated
    free: FreeSpace | None
