"""How a run compared with the baseline, and how much of the suite the baseline guards."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_devmem.baseline.changes import change
from pytest_devmem.baseline.comparison import STATUSES
from pytest_devmem.baseline.entries import why_no_figure, why_unguarded
from pytest_devmem.model.results import BaselineRun, ChangeResult, TestResult
from pytest_devmem.model.text import counted, printable, tally

_LISTED, _STOPS = 10, 5
_ORDER = (*STATUSES, "gone")


class Summary(NamedTuple):
    """The parts that the terminal, the Markdown summary and the page all show."""

    statuses: dict[str, int]  # the number of tests with each that occurs, worst first
    changes: list[tuple[str, str, str]]  # status, test and details, of all but the same
    coverage: str
    unguarded: str
    stops: list[tuple[int, str, str]]  # the number of tests, the line's place and its text
    nothing_compared: bool
    without_workspaces: int  # tests whose entries were saved with other workspace models

    @property
    def counts(self) -> str:
        """Such as "1 grew, 20 same"."""
        return tally(self.statuses.items()) or "no tests"


def changed(test: TestResult) -> list[ChangeResult]:
    """The devices whose peaks are past the tolerance."""
    changes = test.baseline.changes if test.baseline else ()
    return [item for item in changes if item.status != "same"]


def details(test: TestResult) -> str:
    """Why a test has its status, or else the changes that are past the tolerance."""
    if test.baseline and test.baseline.reason:
        return test.baseline.reason
    return "  ".join(f"{item.subject} {change(item.before, item.after)}" for item in changed(test))


def _why_not_compared(test: TestResult) -> str:
    status = test.baseline.status if test.baseline else "new"
    reasons = {"new": "have no entry", "undecided": "now reach further than their entry"}
    return why_no_figure(test) or reasons.get(status, "")


def _coverage(guarded: Sequence[TestResult], unguarded: int) -> str:
    kinds = Counter(test.until.kind if test.until else "whole" for test in guarded)
    whole = f"{counted(kinds['whole'], 'test')} whole"
    if trusted := sum(test.trusted_read is not None for test in guarded if not test.until):
        whole += f" ({trusted:,} trusted)"
    parts = [whole, f"{kinds['read']:,} up to a read"]
    if kinds["exit"]:
        parts.append(f"{kinds['exit']:,} up to their own skip or error")
    return ", ".join([*parts, f"{unguarded:,} not at all"])


def summarise(tests: Sequence[TestResult], run: BaselineRun) -> Summary:
    statuses = Counter(test.baseline.status for test in tests if test.baseline)
    statuses.update(gone=len(run.gone), lost=len(run.lost))
    changes = [
        (test.baseline.status, test.nodeid, details(test))
        for test in tests
        if test.baseline and test.baseline.status != "same"
    ]
    changes += [
        ("lost", key, "its file was skipped, or its list of parameters is empty")
        for key in run.lost
    ]
    changes += [("gone", key, "") for key in run.gone if run.compared]

    why_not = _why_not_compared if run.compared else why_unguarded
    reasons = Counter(filter(None, map(why_not, tests)))
    guarded = [test for test in tests if not why_not(test)]
    stops = Counter(
        (f"{test.until.place.file}:{test.until.line}", test.until.place.source)
        for test in tests
        if test.until and test.until.kind != "exit"
    )
    return Summary(
        {status: statuses[status] for status in _ORDER if statuses[status]},
        sorted(changes, key=lambda row: (_ORDER.index(row[0]), row[1])),
        _coverage(guarded, reasons.total()),
        tally(reasons.most_common()),
        [(count, *line) for line, count in stops.most_common(_STOPS)],
        run.compared and not guarded and not (tests and all(test.exempt for test in tests)),
        sum(test.baseline.without_workspaces for test in tests if test.baseline),
    )


def terminal_lines(summary: Summary, *, compared: bool, verbose: bool) -> Iterator[str]:
    if compared:
        yield summary.counts
    for status in _ORDER:
        rows = [row for row in summary.changes if row[0] == status]
        shown = rows[: None if verbose else _LISTED]
        yield from (printable(f"{status}: {name}  {text}".rstrip()) for _, name, text in shown)
        if len(shown) < len(rows):
            yield f"{status}: and {counted(len(rows) - len(shown), 'more test')}; -v shows all"
    if count := summary.without_workspaces:
        yield (
            f"the workspace models have changed, so {counted(count, 'test')} compared without "
            "workspaces; --devmem-save brings them back"
        )
    yield f"guarded: {summary.coverage}"
    if summary.unguarded:
        yield f"not guarded: {summary.unguarded}"
    if summary.stops:
        yield "lines that stop the most tests:"
    for count, place, source in summary.stops:
        yield f"{count:>7,}  {place}  {source}"
