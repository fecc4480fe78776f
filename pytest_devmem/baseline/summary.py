"""How a run compared with the baseline, and how much of the suite the baseline guards."""

import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_devmem.baseline.changes import change
from pytest_devmem.baseline.comparison import STATUSES
from pytest_devmem.baseline.entries import figures_up_to, why_no_figure, why_unguarded
from pytest_devmem.model.results import NO_MEMORY, BaselineRun, ChangeResult, TestResult
from pytest_devmem.model.text import counted, printable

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
        return ", ".join(f"{n:,} {status}" for status, n in self.statuses.items()) or "no tests"


def changes_of(test: TestResult) -> tuple[ChangeResult, ...]:
    """Each device's peak against the baseline's, as the two were compared."""
    found = test.baseline
    if found is None or found.changes or found.reason or not found.peaks:
        return found.changes if found else ()
    # The first release's reports have only the stored peaks, and one status for all devices.
    now = figures_up_to(test, test.until)
    peaks = [(d, before, now.get(d, NO_MEMORY).peak) for d, before in found.peaks.items()]
    moved = {"grew": operator.lt, "improved": operator.gt}.get(found.status, operator.ne)
    return tuple(
        ChangeResult(device, found.status if moved(before, after) else "same", before, after, 0)
        for device, before, after in peaks
    )


def details(test: TestResult) -> str:
    """Why a test has its status, or else the changes that are past the tolerance."""
    if test.baseline and test.baseline.reason:
        return test.baseline.reason
    changed = (item for item in changes_of(test) if item.status != "same")
    return "  ".join(f"{item.device} {change(item.before, item.after)}" for item in changed)


def _why_not_compared(test: TestResult) -> str:
    status = test.baseline.status if test.baseline else None
    reasons = {"new": "have no entry", "undecided": "now reach further than their entry"}
    return why_no_figure(test) or reasons.get(status or "new", "")


def summarise(tests: Sequence[TestResult], run: BaselineRun) -> Summary:
    statuses = Counter(test.baseline.status for test in tests if test.baseline)
    statuses.update(gone=len(run.gone), lost=len(run.lost))
    changes = [
        (test.baseline.status, test.nodeid, details(test))
        for test in tests
        if test.baseline and test.baseline.status != "same"
    ]
    changes += [("lost", key, "its file was skipped") for key in run.lost]
    changes += [("gone", key, "") for key in run.gone if run.compared]

    why_not = _why_not_compared if run.compared else why_unguarded
    reasons = Counter(filter(None, map(why_not, tests)))
    guarded = [test for test in tests if not why_not(test)]
    kinds = Counter(test.until.kind if test.until else "whole" for test in guarded)
    trusted = sum(test.trusted_read is not None for test in guarded if not test.until)
    coverage = [
        f"{counted(kinds['whole'], 'test')} whole" + f" ({trusted:,} trusted)" * bool(trusted),
        f"{kinds['read']:,} up to a read",
        *[f"{kinds['exit']:,} up to their own skip or error"] * bool(kinds["exit"]),
        f"{reasons.total():,} not at all",
    ]
    stops = Counter(
        (f"{test.until.place.file}:{test.until.line}", test.until.place.source)
        for test in tests
        if test.until and test.until.kind != "exit"
    )
    return Summary(
        {status: statuses[status] for status in _ORDER if statuses[status]},
        sorted(changes, key=lambda row: (_ORDER.index(row[0]), row[1])),
        ", ".join(coverage),
        ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common()),
        [(count, *line) for line, count in stops.most_common(_STOPS)],
        run.compared and not guarded,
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
