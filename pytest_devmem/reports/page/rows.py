"""The page's list: what it needs of each test to show, sort and filter it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_devmem.baseline import summary
from pytest_devmem.model.results import FAILED, BaselineRun, BudgetResult, Report, TestResult
from pytest_devmem.model.text import printable
from pytest_devmem.reports import budgets

# The colour of each outcome, verdict and baseline status. Any other word is grey.
TONES = (
    dict.fromkeys(("failed", "error", "exceeded", "unmeasured", "grew"), "bad")
    | dict.fromkeys(("undecided", "not judged", "lost", "doubtful"), "unsure")
    | dict.fromkeys(("passed", "held", "improved"), "good")
)
_OUTCOMES = ("failed", "error", "xpassed", "xfailed", "skipped", "passed")
_ESCAPE = re.compile(r"\\(?:\\|x([0-9a-f]{2})|u([0-9a-f]{4})|U(00(?:0[0-9a-f]|10)[0-9a-f]{4}))")
_MAX_SHARE = 1e9  # stands for the share of a limit of 0, since JSON has no infinity


class Row(NamedTuple):
    id: str
    readable: str | None  # the id with its escapes undone, if it has any
    outcome: str
    tone: str
    rank: int  # The list begins with the lowest.
    tags: tuple[str, ...]  # what the counts at the top filter by, such as "budget:held"
    devices: tuple[tuple[str, str], ...] = ()  # name and basis, the judged ones first
    peaks: tuple[int, ...] = ()  # of each of `devices`
    peak: int = 0  # the largest of those that are judged
    retained: int = 0
    budget: str = ""  # the name of the budget that did worst
    verdict: str = ""
    figures: str = ""
    share: float = -1  # of its limit
    other_budgets: int = 0
    baseline: str = ""  # the status
    change: str = ""
    growth: int = 0  # in bytes
    next_step: str = ""  # only for an entry with no test


def readable(nodeid: str) -> str:
    """Undoes pytest's escapes of non-ASCII characters in a test's parameters."""

    def character(match: re.Match[str]) -> str:
        found = chr(int(match[match.lastindex], 16)) if match.lastindex else "\\"
        return found if found.isprintable() and not found.isascii() else match[0]

    name, bracket, parameters = nodeid.partition("[")
    return printable(name + bracket + _ESCAPE.sub(character, parameters))


def outcomes(tests: Sequence[TestResult]) -> dict[str, int]:
    found = Counter(test.outcome for test in tests)
    return {name: found[name] for name in (*_OUTCOMES, *found) if found[name]}


def devices_in_order(test: TestResult) -> list[str]:
    """The judged and budgeted devices, largest peak first, and then the others that it used."""
    shown = sorted(test.shown_devices, key=lambda device: -test.largest(device).peak)
    return list(dict.fromkeys([*shown, *test.devices]))


def _budget_name(test: TestResult, budget: BudgetResult) -> str:
    """It names the device, unless that is the one whose peak the row shows first."""
    name = budgets.name(test, budget)
    return name if devices_in_order(test)[:1] == [budget.device] else f"{budget.device} {name}"


def _figures(budget: BudgetResult) -> str:
    if not budget.has_figure or budget.status == "undecided" or budget.caution:
        why = budget.because or budgets.why(budget) or budgets.against(budget)
        return f"{budgets.verdict(budget)}: {why}"
    parts = (budgets.excess(budget) or budgets.against(budget), budgets.headroom(budget))
    return ", ".join(filter(None, [*parts, "on trust" if budget.trusted else ""]))


def colour_word(budget: BudgetResult) -> str:
    """The key in `TONES` of a budget. One that held is green only if nothing qualifies that."""
    return "doubtful" if budget.status == "held" and budgets.needs_a_look(budget) else budget.status


def _standing(test: TestResult, findings: Sequence[str]) -> tuple[str, int]:
    """A test's colour and its rank. `findings` are its verdicts and its baseline status."""
    tones = {TONES.get(word) for word in findings}
    if test.outcome in FAILED:
        return "bad", 0 if "bad" in tones else 1
    if "bad" in tones:
        return "bad", 2
    if "unsure" in tones or test.unseen:
        return "unsure", 3
    return TONES.get(test.outcome, "plain"), 4


def _row(test: TestResult) -> Row:
    declared, names, shown = budgets.declared(test), devices_in_order(test), test.shown_devices
    verdicts = list(dict.fromkeys(budget.status for budget in declared))
    compared = [test.baseline.status] if test.baseline else []
    tags = [f"outcome:{test.outcome}", *(f"budget:{verdict}" for verdict in verdicts)]
    seen = [device for device in names if not test.is_unmeasured(device)]
    # A failure's traceback keeps all its arrays, which says nothing about leaks.
    has_ended = test.outcome in ("passed", "xpassed")
    worst = min(declared, key=budgets.severity, default=None)
    name = readable(test.nodeid)
    return Row(
        test.nodeid,
        None if name == test.nodeid else name,
        test.outcome,
        *_standing(test, [*map(colour_word, declared), *compared]),
        tags=(*tags, *(f"baseline:{status}" for status in compared)),
        devices=tuple((device, test.devices[device].basis) for device in names),
        peaks=tuple(test.largest(device).peak for device in names),
        peak=max((test.largest(d).peak for d in seen if d in shown), default=0),
        retained=max((test.devices[d].retained for d in seen if has_ended), default=0),
        budget=_budget_name(test, worst) if worst else "",
        verdict=colour_word(worst) if worst else "",
        figures=_figures(worst) if worst else "",
        share=share(worst) if worst else -1,
        other_budgets=len(declared[1:]),
        baseline="".join(compared),
        change=summary.details(test),
        growth=max((item.after - item.before for item in summary.changed(test)), default=0),
    )


def share(budget: BudgetResult) -> float:
    """The part of its limit that a budget used, or -1 if it has no limit or no figure."""
    if budget.limit is None or not budget.has_figure:
        return -1
    return round(min(budget.share, _MAX_SHARE), 3)


def _entries_without_a_test(report: Report) -> Iterator[Row]:
    for status, key, why, step in summary.without_a_test(report.baseline or BaselineRun(False)):
        tone, rank = ("unsure", 3) if status == "lost" else ("plain", 4)
        row = Row(key, readable(key), "not run", tone, rank, (f"baseline:{status}",))
        yield row._replace(baseline=status, change=why, next_step=step)


def columns(report: Report) -> dict[str, dict[str, Sequence[object]]]:
    """For each field of `Row`, its distinct values, and which of them each row has.

    The rows are the report's tests in order, and then the baseline's entries that have no test.
    """
    rows = [*map(_row, report.tests), *_entries_without_a_test(report)]
    packed: dict[str, dict[str, Sequence[object]]] = {}
    for index, field in enumerate(Row._fields):
        values: dict[object, int] = {}
        picks = [values.setdefault(row[index], len(values)) for row in rows]
        packed[field] = {"values": list(values), "picks": picks}
    return packed
