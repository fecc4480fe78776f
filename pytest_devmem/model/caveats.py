"""The reasons why a measurement may not be the whole truth."""

from typing import Literal, NamedTuple

from pytest_devmem.model.locations import Location


class Doubt(NamedTuple):
    """The point from which a simulated run may differ from a run on a card."""

    cause: str
    where: Location
    line_in_function: int = 0  # counted from the function's first line
    late: bool = False  # It was noticed only afterwards, so no figure before it holds either.
    detail: str = ""  # goes on from the sentence, with figures that a baseline should not keep

    @property
    def trust_would_help(self) -> bool:
        """True for a read of unknown values, past which trusted estimates would go on."""
        return " read" in self.cause and "trust cannot" not in self.detail

    def __str__(self) -> str:
        return f"{self.cause} at {self.where}{self.detail}"


class Assumption(NamedTuple):
    """A value that the test supplied for a read, with `assume_values`."""

    value: str
    where: Location

    def __str__(self) -> str:
        return f"assumed {self.value} at {self.where}"


class Extra(NamedTuple):
    """Memory that a model sized and that is no block, with its estimate and its two bounds.

    NCCL's "communicators" lie outside the pools. What is "timed" is a choice between two plans.
    """

    kind: Literal["communicators", "timed"]
    where: Location
    size: tuple[int, int, int]


class Computed(NamedTuple):
    """What a stretch of code had to do with values that the simulated card came up with."""

    read: bool = False  # The host saw a value that the emulator computed.
    random: Location | None = None  # the first draw of other random numbers than a card's
    left_out: bool = False  # Some work was over the limit, or had unknown inputs.
    free_memory: Location | None = None  # the first look at how much of a card is free
    blocks: frozenset[tuple[int, int]] = frozenset()  # ranges of the serials that it allocated
    free_spread: int | None = 0  # how far that look may move a peak; None if it decided a branch
    extras: frozenset[Extra] = frozenset()

    def of_free_memory(self) -> "Computed":
        """Only the look at the free memory, whose result the code may keep for long."""
        return Computed(free_memory=self.free_memory, free_spread=self.free_spread)

    def merged(self, other: "Computed") -> "Computed":
        """What this stretch and the other did between them."""
        own, others = self.free_spread, other.free_spread
        return Computed(
            self.read or other.read,
            self.random or other.random,
            self.left_out or other.left_out,
            self.free_memory or other.free_memory,
            self.blocks | other.blocks,
            None if own is None or others is None else max(own, others),
            self.extras | other.extras,
        )


class Unseen(NamedTuple):
    """Memory that a backend could not see. Budgets on it fail as unmeasured.

    `device` is "CPU:0", "GPU:n", or "GPU" for every GPU. `reason` is shown to the user. If just
    one kind of budget is affected, `only` names it: "max_leak", "max_allocations",
    "max_transfer", or "op" for budgets on an op.
    """

    device: str
    reason: str
    only: str = ""


class Child(NamedTuple):
    """A Python process that the measured one has started, directly or through others."""

    name: str  # its name in `multiprocessing`, or else its command
    pid: int

    def __str__(self) -> str:
        return f"child process {self.pid} ({self.name})"
