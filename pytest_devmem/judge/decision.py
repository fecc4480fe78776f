"""The one place that decides whether a figure is within its bounds."""

from pytest_devmem.model.budgets import Outcome
from pytest_devmem.model.measurement import Figure


def bounds(figure: Figure, *, trusted: bool) -> tuple[int, int | None]:
    """The range to judge by. A trusted estimate counts as exact."""
    return (figure.value, figure.value) if trusted else (figure.low, figure.high)


def decide(
    figure: Figure, limit: int | None, at_least: int | None = None, *, trusted: bool = False
) -> Outcome:
    """A bound holds or is exceeded only if that is so for every value in the figure's range."""
    low, high = bounds(figure, trusted=trusted)
    too_high = limit is not None and low > limit
    too_low = at_least is not None and high is not None and high < at_least
    if too_high or too_low:
        return "exceeded"
    under = limit is None or (high is not None and high <= limit)
    over = at_least is None or low >= at_least
    return "held" if under and over else "undecided"
