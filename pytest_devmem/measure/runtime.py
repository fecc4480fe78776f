"""What this process runs on: real cards, or simulated ones."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pytest_devmem._native import Room, SharedCard


class SimulatedCards(NamedTuple):
    """The GPUs that a dry run or the emulator gives the process."""

    name: str
    number: int
    capacity: int | None  # None if allocations are never refused
    real_visible: str | None = None  # a value of CUDA_VISIBLE_DEVICES that was meant for real cards
    models: str = ""  # identifies the workspace models, whose figures change between releases
    shared_at: str = ""  # the file through which child processes share their memory
    world_size: int | None = None  # This process is rank 0 of so many, which all do as it does.


class Runtime(NamedTuple):
    """Answers two separate questions: is the card simulated, and are values computed?"""

    cards: SimulatedCards | None = None
    computes_values: bool = True
    compute_limit: int | None = None  # the user's limit on the arrays that are computed

    @property
    def simulated(self) -> bool:
        """True in a dry run and on the emulator."""
        return self.cards is not None

    @property
    def emulated(self) -> bool:
        """True if the card is simulated, and has an engine that computes values."""
        return self.simulated and self.computes_values


_runtime = Runtime()
inherited: SimulatedCards | None = None  # set as a child starts its parent's simulation
card: "SharedCard | None" = None  # the native part of the simulated card
# Each looks for reads that made no call here: the host's use of managed memory, and a child's.
pollers: list[Callable[[], None]] = []


def current() -> Runtime:
    """Real cards, unless a simulation has been started."""
    return _runtime


def install(runtime: Runtime) -> None:
    """A simulation patches the libraries in place, so it lasts for the life of the process."""
    global _runtime
    _runtime = runtime


def poll() -> None:
    """Adds the reads that are only now noticed to the current scope."""
    for each in pollers:
        each()


def room() -> "Room":
    """The memory that each simulated GPU has now. A `fits` budget changes it."""
    assert card
    return card.occupancy.room
