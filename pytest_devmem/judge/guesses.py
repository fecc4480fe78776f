"""Which guesses of a simulated run leave a verdict undecided, and how to name them."""

import math
from collections.abc import Iterable

from pytest_devmem.model.budgets import Budget
from pytest_devmem.model.measurement import Guess, Usage
from pytest_devmem.model.sizes import format_size
from pytest_devmem.model.text import counted, printable

_NAMED = 2


def _spread(guess: Guess) -> float:
    return math.inf if guess.size.high is None else guess.size.high - guess.size.low


def _bears_on(guess: Guess, budget: Budget) -> bool:
    if guess.steers:
        return True
    if budget.kind == "max_transfer":
        return guess.transferred > 0
    if guess.size.high is None:
        return True
    if budget.kind == "max_allocations":
        return guess.allocations > 0 or not guess.size.low  # A card may need no such block.
    if guess.kind in ("retry", "lingering"):
        return budget.kind != "max_leak"
    return _spread(guess) > 0 and budget.op in (None, guess.op)


def behind(budget: Budget, usage: Usage) -> str:
    """The guesses that give this budget's figure its range, in words. It is "" if none does."""
    guesses = [guess for guess in usage.guesses if _bears_on(guess, budget)]
    if budget.kind == "max_peak" and not (budget.op or budget.at_least or usage.may_overflow):
        # A workspace that was freed well below the peak cannot have opened the question.
        guesses = [guess for guess in guesses if guess.at_high or guess.size.high is None]
    return describe(guesses)


def describe(guesses: Iterable[Guess]) -> str:
    """Names those with the widest ranges, and counts the rest."""
    ranked = sorted(guesses, key=lambda guess: (-_spread(guess), -guess.size.value))
    rest = [counted(len(ranked) - _NAMED, "other estimate")] if ranked[_NAMED:] else []
    return printable(" and ".join([*map(_phrase, ranked[:_NAMED]), *rest]))


def _phrase(guess: Guess) -> str:
    value, low, high = guess.size
    top = "no known bound" if high is None else format_size(high)
    if guess.kind == "free memory":
        return f"the free memory read at {guess.where} (a card's context takes an unknown share)"
    if guess.kind == "zeros":
        return (
            f"the zeros that an earlier test was given at {guess.where}, which a cache may still "
            "hold (run that test last, or in a run of its own)"
        )
    if guess.kind == "lingering":
        return (
            f"the tensors from {guess.where} (up to {top} each), which `record_stream` may keep "
            "busy until the host has waited for that stream"
        )
    if guess.kind == "retry":
        most = f"{top}, {counted(guess.allocations, 'allocation')}"
        copied = f"{format_size(guess.transferred)} copied"
        return f"the retries of {guess.name} at {guess.where} (up to {most} and {copied})"
    extent = f"about {format_size(value)}, from {format_size(low)} to {top}"
    return f"the workspace of {guess.name or 'a library'} at {guess.where} ({extent})"
