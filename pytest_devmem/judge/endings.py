"""How a test ends, given what it raised, its verdicts and what a simulated run does not know."""

import enum
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pytest_devmem.judge.messages import skip_reason
from pytest_devmem.model import next_steps
from pytest_devmem.model.budgets import Verdict
from pytest_devmem.model.caveats import Doubt
from pytest_devmem.model.locations import Location

_EXPECTED_AN_ERROR = ("DID NOT RAISE", "DID NOT WARN", " not raised", " not triggered")


class Raised(enum.Enum):
    """The kinds of exception that a test can end with."""

    NOTHING = enum.auto()
    SKIP = enum.auto()  # the test's own skip or xfail
    FINAL = enum.auto()  # never caused by a value: a breach, a bad marker, Ctrl-C
    UNDECIDED = enum.auto()  # `Undecided`, `NotSimulated`, or our stop at a read
    ENDLESS_READ = enum.auto()
    ASSERTION = enum.auto()  # a failed check, of `assert` or of `pytest.raises`
    ERROR = enum.auto()


class Circumstances(NamedTuple):
    """What is known about the run. On a card, everything has its default."""

    simulated: bool = False
    trusted: bool = False
    doubt: Doubt | None = None
    guessed_valid: Location | None = None  # a library's check of values that was taken to pass


class Ending(NamedTuple):
    """With "own", the test keeps its own outcome. With "fail", its failing verdicts decide."""

    action: Literal["own", "fail", "skip"]
    reason: str = ""


def may_be_our_doing(raised: Raised, message: str, known: Circumstances) -> bool:
    """True if a run on a card might have gone on, where this one raised."""
    if raised in (Raised.UNDECIDED, Raised.ENDLESS_READ):
        return True
    if raised not in (Raised.ERROR, Raised.ASSERTION) or known.trusted:
        return False
    missed = known.guessed_valid and any(text in message for text in _EXPECTED_AN_ERROR)
    return bool(known.doubt or missed)


def ending(
    raised: Raised, message: str, verdicts: Sequence[Verdict], known: Circumstances
) -> Ending:
    """`message` is the text of what the test raised. The first rule that matches decides."""
    failing = any(verdict.fails for verdict in verdicts)
    # Tests skip themselves where values are not real, and a certain breach must not go with them.
    overruled = failing and raised is Raised.SKIP and known.simulated and not known.trusted
    if raised is not Raised.NOTHING and not (overruled or may_be_our_doing(raised, message, known)):
        return Ending("own")
    if failing:
        return Ending("fail")
    if raised is Raised.ENDLESS_READ:
        return Ending("skip", f"{skip_reason(verdicts, known.doubt)}; {message}")
    if known.doubt and (raised is not Raised.NOTHING or not known.trusted):
        return _skip(skip_reason(verdicts, known.doubt), next_steps.after_doubt(known.doubt))
    if raised is Raised.UNDECIDED:
        return Ending("skip", message)
    if raised is not Raised.NOTHING:
        return Ending("skip", f"dry run: values were taken to be valid at {known.guessed_valid}")
    if any(verdict.outcome == "undecided" for verdict in verdicts):
        return _skip(skip_reason(verdicts, None), next_steps.TRUST)
    return Ending("own")


def _skip(reason: str, next_step: str) -> Ending:
    return Ending("skip", f"{reason}; next: {next_step}" if next_step else reason)
