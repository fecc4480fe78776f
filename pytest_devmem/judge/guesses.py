"""Which guesses of a simulated run leave a verdict undecided, and how to name them."""

import math
from collections.abc import Iterable

from pytest_devmem.model.budgets import Budget, Verdict
from pytest_devmem.model.locations import Location
from pytest_devmem.model.measurement import Guess
from pytest_devmem.model.sizes import format_size
from pytest_devmem.model.text import counted, printable

_NAMED = 2


def _spread(guess: Guess) -> float:
    return math.inf if guess.size.high is None else guess.size.high - guess.size.low


def _bears_on(guess: Guess, budget: Budget) -> bool:
    if guess.steers:
        return True
    if guess.kind == "communicators":
        return False
    if budget.kind == "max_transfer":
        return guess.transferred > 0
    if guess.size.high is None:
        return True
    if budget.kind == "max_allocations":
        return guess.allocations > 0 or not guess.size.low  # A card may need no such block.
    if guess.kind in ("retry", "lingering"):
        return budget.kind != "max_leak"
    return _spread(guess) > 0 and budget.op in (None, guess.op)


def behind(verdict: Verdict) -> str:
    """The guesses that give a verdict's figure its range, in words. It is "" if none does."""
    budget, measurement, device = verdict.budget, verdict.measurement, verdict.device
    usage, occupied = measurement.on(device), measurement.occupied_on(device)
    is_fits = budget.kind == "fits"
    if is_fits and verdict.text:
        return ""
    usages = [each.on(device) for each in measurement.processes] if is_fits else [usage]
    guesses = [guess for each in usages for guess in each.guesses if _bears_on(guess, budget)]
    if budget.kind in ("max_peak", "fits") and not (budget.op or budget.at_least or verdict.text):
        # A workspace that was freed well below the peak cannot have opened the question.
        guesses = [guess for guess in guesses if guess.at_high or guess.size.high is None]
    context = occupied.context if is_fits and occupied else measurement.context
    if is_fits or (verdict.text and usage.may_overflow):
        guesses += [g for each in usages for g in each.guesses if g.kind == "communicators"]
        if context and context.low != context.high:
            guesses.append(Guess("context", "", Location("", 0), context))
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
        effect = "by enough to change a branch" if high is None else f"by {top}"
        return f"the free memory read at {guess.where} (on a card it may differ {effect})"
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
    if guess.kind == "communicators":
        return f"NCCL's own buffers ({extent})"
    if guess.kind == "timed":
        return f"what Inductor chooses by timing kernels at {guess.where} ({extent})"
    if guess.kind == "context":
        return f"CUDA's context ({extent})"
    return f"the workspace of {guess.name or 'a library'} at {guess.where} ({extent})"
