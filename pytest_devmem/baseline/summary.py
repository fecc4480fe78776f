"""How a run compared with the baseline, and how much of the suite the baseline guards."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_devmem.baseline.changes import change
from pytest_devmem.baseline.comparison import STATUSES
from pytest_devmem.baseline.entries import why_no_figure, why_unguarded
from pytest_devmem.model import next_steps
from pytest_devmem.model.results import BaselineRun, ChangeResult, TestResult
from pytest_devmem.model.text import counted, printable, tally

_LISTED, _STOPS = 10, 5
_ORDER = (*STATUSES, "gone")


class Change(NamedTuple):
    """A test, or an entry with no test, that is not the same as in the baseline."""

    status: str
    name: str
    details: str
    next_step: str


class Summary(NamedTuple):
    """The parts that the terminal, the Markdown summary and the page all show."""

    statuses: dict[str, int]  # the number of tests with each that occurs, worst first
    changes: list[Change]  # of all but the same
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
        is_own_skip = test.outcome == "skipped" and (not test.until or test.until.kind == "exit")
        skip = f" (skipped: {test.reason})" if is_own_skip and test.reason else ""
        return test.baseline.reason + skip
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


def without_a_test(run: BaselineRun) -> Iterator[Change]:
    """The entries that no test was compared with."""
    for key in run.lost:
        why = run.why_lost.get(key, "its file was skipped, or its list of parameters is empty")
        yield Change("lost", key, why, next_steps.RESTORE)
    for key in run.gone if run.compared else ():
        yield Change("gone", key, "there is no such test", next_steps.BY_STATUS["gone"])


def why_nothing_compared(run: BaselineRun, environment: str) -> str:
    """The sentence for a `Summary` with `nothing_compared`."""
    if environment in run.environments or not run.environments:
        return "no test that ran has an entry that it could be compared with"
    theirs = "; ".join(map(repr, run.environments))
    return f"this environment is {environment!r}, and the baseline's are {theirs}"


def summarise(tests: Sequence[TestResult], run: BaselineRun) -> Summary:
    statuses = Counter(test.baseline.status for test in tests if test.baseline)
    statuses.update(gone=len(run.gone), lost=len(run.lost))
    changes = [
        Change(test.baseline.status, test.nodeid, details(test), test.baseline.next_step)
        for test in tests
        if test.baseline and test.baseline.status != "same"
    ]
    changes += without_a_test(run)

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
        run.compared and not guarded and not all(test.exempt for test in tests),
        sum(test.baseline.without_workspaces for test in tests if test.baseline),
    )


def terminal_lines(summary: Summary, *, compared: bool, verbose: bool) -> Iterator[str]:
    if compared:
        yield summary.counts
    for status in _ORDER:
        rows = [row for row in summary.changes if row[0] == status]
        shown = rows[: None if verbose else _LISTED]
        yield from (printable(f"{status}: {name}  {text}".rstrip()) for _, name, text, _ in shown)
        if len(shown) < len(rows):
            yield f"{status}: and {counted(len(rows) - len(shown), 'more test')}; -v shows all"
        yield from dict.fromkeys(f"  next: {row.next_step}" for row in rows if row.next_step)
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
