"""The tables that decide verdicts and endings."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_devmem.judge.budgets import decide, judge
from pytest_devmem.judge.endings import Circumstances, Raised, ending
from pytest_devmem.model.budgets import Budget
from pytest_devmem.model.caveats import Doubt, Unseen
from pytest_devmem.model.locations import Location
from pytest_devmem.model.measurement import IDLE, Figure, Measurement, Usage


@pytest.mark.parametrize(
    ("figure", "limit", "at_least", "outcome", "if_trusted"),
    [
        ((10, 10, 10), 10, None, "held", "held"),
        ((10, 10, 10), 9, None, "exceeded", "exceeded"),
        ((0, 0, 0), 0, None, "held", "held"),
        ((10, 5, 20), 20, None, "held", "held"),
        ((10, 5, 20), 19, None, "undecided", "held"),
        ((10, 5, 20), 5, None, "undecided", "exceeded"),
        ((10, 5, 20), 4, None, "exceeded", "exceeded"),
        ((10, 5, None), 10**18, None, "undecided", "held"),
        ((10, 5, None), None, 5, "held", "held"),
        ((10, 5, None), None, 99, "undecided", "exceeded"),
        ((10, 5, 20), 20, 6, "undecided", "held"),
        ((10, 5, 20), 30, 21, "exceeded", "exceeded"),
        ((10, 0, None), None, None, "held", "held"),
    ],
)
def test_decide(figure, limit, at_least, outcome, if_trusted):
    assert decide(Figure(*figure), limit, at_least) == outcome
    assert decide(Figure(*figure), limit, at_least, trusted=True) == if_trusted


@given(st.lists(st.integers(0, 9), min_size=3, max_size=3), st.integers(0, 9), st.integers(0, 9))
def test_a_verdict_is_certain_only_if_every_value_in_the_range_agrees(ends, a, b):
    (low, value, high), (floor, limit) = sorted(ends), sorted((a, b))
    within = {floor <= each <= limit for each in range(low, high + 1)}
    expected = "undecided" if len(within) == 2 else "held" if True in within else "exceeded"
    assert decide(Figure(value, low, high), limit, floor) == expected


def verdict(limit, unseen=()):
    """On a peak that is known to lie between 5 and 20 bytes."""
    usage = Usage("GPU:0", "estimated", 10, 5, 20)
    measurement = Measurement((usage,), ("GPU:0",), IDLE, unmeasured=unseen)
    return judge(Budget("max_peak", limit), measurement, "GPU:0")


@pytest.mark.parametrize(
    ("limit", "unseen", "outcome", "fails"),
    [
        (99, Unseen("GPU", "why"), "undecided", True),
        (4, Unseen("GPU", "why"), "exceeded", True),
        (99, Unseen("CPU:0", "why"), "held", False),
        (99, Unseen("GPU:0", "why", only="max_leak"), "held", False),
    ],
)
def test_unseen_memory(limit, unseen, outcome, fails):
    found = verdict(limit, (unseen,))
    assert (found.outcome, found.fails) == (outcome, fails)


HELD, OPEN, OVER = 20, 10, 4
CARD, DRY = Circumstances(), Circumstances(simulated=True)
READ = DRY._replace(doubt=Doubt("device values were read", Location("a.py", 1)))
TRUSTED = READ._replace(trusted=True)


@pytest.mark.parametrize(
    ("known", "raised", "limit", "action"),
    [
        (CARD, Raised.NOTHING, HELD, "own"),
        (CARD, Raised.NOTHING, OVER, "fail"),
        (CARD, Raised.ERROR, OVER, "own"),
        (CARD, Raised.SKIP, OVER, "own"),
        (DRY, Raised.NOTHING, OPEN, "skip"),
        (DRY, Raised.ERROR, HELD, "own"),
        (DRY, Raised.SKIP, OVER, "fail"),
        (DRY, Raised.UNDECIDED, HELD, "skip"),
        (READ, Raised.NOTHING, HELD, "skip"),
        (READ, Raised.ERROR, HELD, "skip"),
        (READ, Raised.UNDECIDED, OVER, "fail"),
        (READ, Raised.FINAL, HELD, "own"),
        (TRUSTED, Raised.NOTHING, HELD, "own"),
        (TRUSTED, Raised.ERROR, HELD, "own"),
        (TRUSTED, Raised.ENDLESS_READ, HELD, "skip"),
    ],
)
def test_how_a_test_ends(known, raised, limit, action):
    assert ending(raised, "", [verdict(limit)], known).action == action


def test_the_model_and_the_judge_load_no_native_code_and_no_tracking():
    """The import linter cannot see an extension module, so this looks at a real import."""
    code = """
import importlib, pkgutil, sys
for name in ("pytest_devmem.model", "pytest_devmem.judge"):
    for module in pkgutil.iter_modules(importlib.import_module(name).__path__, f"{name}."):
        importlib.import_module(module.name)
print(sorted({name.split(".")[1] for name in sys.modules if name.startswith("pytest_devmem.")}))"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert loaded == "['errors', 'judge', 'model']\n"
