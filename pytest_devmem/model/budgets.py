"""Budgets and their verdicts."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from pytest_devmem.model.cards import CARDS, card_named
from pytest_devmem.model.devices import CPU, EACH_GPU, parse_device
from pytest_devmem.model.measurement import Blocks, Figure, Measurement, Site, by_line
from pytest_devmem.model.sizes import format_size, parse_count, parse_size

Outcome = Literal["held", "exceeded", "undecided"]


class Budget(NamedTuple):
    """A bound on one figure. With no device, it applies to those that the test used."""

    kind: str  # a marker's name, or a check's own
    limit: int | None
    device: str | None = None
    at_least: int | None = None
    op: str | None = None
    suite_wide: bool = False  # It is a setting, and nobody wrote it for this very test.
    card: str | None = None  # The limit of this `fits` is all of the card with that name.

    @property
    def title(self) -> str:
        """A `fits`, as its author could have written it."""
        return f"fits({(self.card or '').lower() or format_size(self.limit or 0)!r})"

    @property
    def opts_out(self) -> bool:
        """True if it bounds nothing. It still hides the budgets further out."""
        return self.limit is None and self.at_least is None

    @property
    def bounds_the_peak(self) -> bool:
        """True for a limit on the window's whole peak. A growth law has one only at its end."""
        if self.kind == "max_peak":
            return self.limit is not None and not self.op
        return self.kind in ("scaling", "baseline")


class Verdict(NamedTuple):
    """What one measurement says about one budget, on one device."""

    budget: Budget
    device: str
    figure: Figure
    outcome: Outcome
    measurement: Measurement
    unmeasured: str = ""  # Why the memory was not seen. That fails, where mere doubt skips.
    text: str = ""  # replaces the standard explanation
    advice: str = ""
    because: str = ""  # the guesses that left it undecided, in words
    causes: tuple[str, ...] = ()  # why the figure is so high, in sentences
    cautions: tuple[str, ...] = ()  # It held, but may not check what its author meant.

    @property
    def blamed(self) -> tuple[Site, ...]:
        """For a budget on transfers or on an op, the lines that make up its figure."""
        usage = self.measurement.on(self.device)
        if self.budget.kind == "max_transfer":
            return usage.copies
        calls = (op for op in usage.ops if op.name == self.budget.op and op.peak.value)
        return by_line(Blocks(op.where, op.name, None, op.peak.value, 1) for op in calls)

    @property
    def fails(self) -> bool:
        """True for a breach, and for memory that was not seen."""
        return self.outcome == "exceeded" or bool(self.unmeasured)

    @property
    def over_limit(self) -> bool:
        """True for a breach of the limit itself, and not of `at_least`."""
        limit = self.budget.limit
        return self.outcome == "exceeded" and limit is not None and self.figure.value > limit


def make_budget(
    kind: str, limit: object, device: object = None, at_least: object = None, op: object = None
) -> Budget:
    """Checks what the user wrote. Raises TypeError or ValueError."""
    if kind == "fits":
        return _fits(limit)
    parse: Callable[[object], int] = parse_count if kind == "max_allocations" else parse_size
    if op is not None and not (isinstance(op, str) and op):
        raise TypeError(f"op must be the name of an op, such as 'matmul', not {op!r}")
    budget = Budget(
        kind,
        None if limit is None else parse(limit),
        None if device is None else parse_device(device),
        None if at_least is None else parse(at_least),
        op,
    )
    if budget.limit is not None and (budget.at_least or 0) > budget.limit:
        raise ValueError(f"at_least ({at_least!r}) is above the limit ({limit!r})")
    if kind == "max_transfer" and budget.device == CPU:
        raise ValueError("transfers are counted on the GPU's side: name a GPU, or no device")
    if kind == "max_reserved" and budget.device == CPU:
        raise ValueError("the host has no pool: name a GPU, or use max_peak")
    return budget


def _fits(within: object) -> Budget:
    if isinstance(within, str) and (card := card_named(within)):
        return Budget("fits", card.memory, EACH_GPU, card=card.name)
    if isinstance(within, str) and within.strip()[:1].isalpha():
        raise ValueError(f"{within!r} is no size and no card: choose from {', '.join(CARDS)}")
    return Budget("fits", None if within is None else parse_size(within), EACH_GPU)
