"""A summary in Markdown, for a CI job's page or a pull request."""

import heapq
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from pytest_devmem.baseline.summary import summarise, why_nothing_compared
from pytest_devmem.model import composition
from pytest_devmem.model.results import BudgetResult, Report, SiteResult, TestResult
from pytest_devmem.model.sizes import format_size
from pytest_devmem.model.text import counted, markdown_text, tally
from pytest_devmem.reports import budgets

NAME = "a Markdown summary"
START = re.compile(rb"\W*# Memory report\r?\n")
# With cells of a bounded length, these keep it within the 65,536 characters of a comment.
_ROWS, _LARGEST, _CELL = 25, 10, 100


def _cell(text: str) -> str:
    shortened = text if len(text) <= _CELL else f"{text[: _CELL // 2]}..{text[-_CELL // 2 :]}"
    return markdown_text(shortened)


def _table(title: str, heads: str, rows: Sequence[Iterable[str]]) -> Iterator[str]:
    """`heads` has the names between bars, with ">" before each that is aligned to the right."""
    if not rows:
        return
    names = heads.split("|")
    yield f"\n### {title}\n"
    yield f"| {' | '.join(name.lstrip('>') for name in names)} |"
    yield f"|{'|'.join('--:' if name.startswith('>') else '---' for name in names)}|"
    for row in rows[:_ROWS]:
        yield f"| {' | '.join(map(_cell, row))} |"
    if len(rows) > _ROWS:
        yield f"\nand {len(rows) - _ROWS:,} more"


def _top_site(sites: Sequence[SiteResult]) -> str:
    return sites[0].place if sites else ""


def _budget_row(test: TestResult, budget: BudgetResult) -> list[str]:
    is_caught = budget in test.caught_breaches
    return [
        budgets.verdict(budget) + (", caught by the test" if is_caught else ""),
        test.nodeid,
        f"{budget.device} {budgets.name(test, budget)}",
        budgets.figure(budget),
        budgets.limits(budget),
        budgets.excess(budget),
        budgets.why(budget) or _top_site(budgets.blamed(test, budget)),
    ]


def _next_steps(steps: Iterable[tuple[str, str]]) -> Iterator[str]:
    """They stand under their table, since a cell would cut them short."""
    for status, step in [*dict.fromkeys(each for each in steps if each[1])][:_ROWS]:
        yield f"\nNext, for {status}: {markdown_text(step)}"


def _budgets(tests: Sequence[TestResult]) -> Iterator[str]:
    if counts := budgets.counts(tests):
        yield f"\n**Budgets:** {tally(counts.items())}"
    listed = [(t, b) for t in tests for b in budgets.declared(t) if budgets.needs_a_look(b)]
    listed.sort(key=lambda each: budgets.STATUSES.index(each[1].status))
    heads = "Verdict|Test|Budget|>Figure|>Limit|Excess|Where"
    for title, is_held in (("Budgets that did not hold", False), ("Held, with a doubt", True)):
        rows = [_budget_row(t, b) for t, b in listed if (b.status == "held") == is_held]
        yield from _table(title, heads, rows)
    yield from _next_steps((budget.status, budget.next_step) for _, budget in listed)
    fitting = [(b, test) for test in tests for b in test.budgets if budgets.headroom(b)]
    rows = [
        [test.nodeid, b.device, budgets.name(test, b), budgets.against(b), budgets.headroom(b)]
        for b, test in sorted(fitting, key=lambda each: -each[0].share)
    ]
    yield from _table("What fits", "Test|Device|Budget|>In use|>Left", rows)


def _baseline(report: Report) -> Iterator[str]:
    if report.baseline is None:
        return
    summary = summarise(report.tests, report.baseline)
    if report.baseline.compared:
        yield f"\n**Against the baseline:** {summary.counts}"
    if summary.nothing_compared:
        why = why_nothing_compared(report.baseline, report.environment.get("name", ""))
        yield f"\n**Nothing was compared:** {markdown_text(why)}"
    yield f"\n**Guarded:** {markdown_text(summary.coverage)}"
    if summary.unguarded:
        yield f"\n**Not guarded:** {markdown_text(summary.unguarded)}"
    yield from _table("Changes", "Status|Test|Change", [row[:3] for row in summary.changes])
    yield from _next_steps((row.status, row.next_step) for row in summary.changes)
    rows = [(f"{count:,}", place, source) for count, place, source in summary.stops]
    yield from _table("Lines that stop the most tests", ">Tests|Line|Source", rows)


def _largest(tests: Sequence[TestResult]) -> Iterator[str]:
    peaks = [
        (test.largest(device), test, device)
        for test in tests
        for device in test.shown_devices
        if test.largest(device).peak and not test.is_unmeasured(device)
    ]
    peaks = heapq.nlargest(_LARGEST, peaks, key=lambda row: row[0].peak)
    rows = [
        [
            test.nodeid,
            device if usage is test.devices[device] else f"{device}, in a child process",
            format_size(usage.peak),
            "-" if usage.reserved is None else format_size(usage.reserved),
            usage.basis,
            _top_site(usage.sites),
        ]
        for usage, test, device in peaks
    ]
    yield from _table("Largest peaks", "Test|Device|>Peak|>Reserved|Basis|Top site", rows)
    parts = [name for name in composition.PARTS if any(name in u.composition for u, _, _ in peaks)]
    rows = [
        [test.nodeid, device, *(format_size(usage.composition.get(name, 0)) for name in parts)]
        for usage, test, device in peaks
        if usage.composition
    ]
    heads = "".join(f"|>{composition.title(name).capitalize()}" for name in parts)
    yield from _table("What they are made of", f"Test|Device{heads}", rows)
    for sentence in {composition.left_out(usage.composition) for usage, _, _ in peaks} - {""}:
        yield f"\n{sentence}"
    rows = [
        [test.nodeid, path, format_size(sum(roles.values()))]
        for usage, test, _ in peaks
        for path, roles in list(usage.modules.items())[:2]
    ]
    yield from _table("Their largest layers", "Test|Layer|>Size", rows)


def _lines(report: Report) -> Iterator[str]:
    tests = report.tests
    listed = tally(Counter(test.outcome for test in tests).most_common())
    yield "## Memory report"
    if run := report.run:
        yield f"\n**{run.headline}.** {run.time}"
        yield from ["", *(f"- {markdown_text(why)}" for why in run.reasons)] if run.reasons else []
    yield f"\n{markdown_text(report.environment.get('summary', ''))}"
    yield f"\n**{counted(len(tests), 'test')}:** {_cell(listed) or 'none was measured'}"
    reasons = Counter(reason for test in tests for reason in test.unseen)
    for reason, count in reasons.most_common(_LARGEST):
        yield f"\n**{counted(count, 'test')} unmeasured:** {_cell(reason)}"
    yield from _baseline(report)
    yield from _budgets(tests)
    yield from _largest(tests)


def render(report: Report) -> Iterator[str]:
    return (f"{line}\n" for line in _lines(report))
