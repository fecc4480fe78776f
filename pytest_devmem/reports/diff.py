"""The difference between two JSON reports, as text or Markdown."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from pytest_devmem.baseline.changes import change
from pytest_devmem.baseline.comparison import Rules, compare
from pytest_devmem.baseline.entries import entry_of, why_no_figure
from pytest_devmem.model.results import Report, TestResult
from pytest_devmem.model.sizes import format_size
from pytest_devmem.model.text import markdown_text, printable, tally
from pytest_devmem.model.tolerance import Tolerance

_ORDER = ("grew", "unmeasured", "lost", "improved", "undecided", "new", "gone")
_MARKDOWN_ROWS = 200  # a pull request comment holds 65,536 characters


class Difference(NamedTuple):
    status: str
    nodeid: str
    device: str
    before: int | None
    after: int | None
    details: tuple[str, ...] = ()


def _alone(status: str, test: TestResult) -> Iterator[Difference]:
    """The rows of a test that has figures in only one of the reports."""
    for device in test.shown_devices:
        peak = None if test.is_unmeasured(device) else test.devices[device].peak
        before, after = (peak, None) if status == "gone" else (None, peak)
        yield Difference(status, test.nodeid, device, before, after, test.unmeasured)


def _between(
    old: TestResult, new: TestResult, old_models: str | None, rules: Rules
) -> Iterator[Difference]:
    if old.unmeasured or new.unmeasured:
        reasons = new.unmeasured or old.unmeasured
        for device in dict.fromkeys([*old.shown_devices, *new.shown_devices] or ["-"]):
            before, after = (
                None if test.unmeasured or device not in test.devices else test.devices[device].peak
                for test in (old, new)
            )
            yield Difference("unmeasured", new.nodeid, device, before, after, reasons)
        return
    if why_no_figure(old):
        if not why_no_figure(new):
            yield from _alone("new", new)
        return
    comparison = compare(new, entry_of(old, old_models), rules)
    assert comparison is not None  # There is an entry.
    reasons = tuple(filter(None, [comparison.result.reason]))
    if not comparison.result.changes:
        yield from (row._replace(status="lost", details=reasons) for row in _alone("gone", old))
    for item in comparison.result.changes:
        row = Difference(item.status, new.nodeid, item.subject, item.before, item.after)
        if old.ran_past_doubt or new.ran_past_doubt:
            if abs(item.after - item.before) > (item.limit or 0) - item.before:
                yield row._replace(status="undecided")
        elif item.status != "same" and (item.before or item.after):
            yield row._replace(details=comparison.blame.get(item.subject) or reasons)


def differences(old: Report, new: Report, tolerance: Tolerance) -> list[Difference]:
    """The old report serves as the baseline of the new one."""
    before, after = ({test.nodeid: test for test in report.tests} for report in (old, new))
    rules = Rules(tolerance, new.environment.get("models"))
    found = [row for test in old.tests if test.nodeid not in after for row in _alone("gone", test)]
    for test in new.tests:
        if test.nodeid in before:
            found += _between(before[test.nodeid], test, old.environment.get("models"), rules)
        else:
            found += _alone("unmeasured" if test.unmeasured else "new", test)
    return sorted(
        found,
        key=lambda d: (_ORDER.index(d.status), -abs((d.after or 0) - (d.before or 0)), d[1:3]),
    )


def _cells(item: Difference) -> list[str]:
    sizes = ["-" if size is None else format_size(size) for size in (item.before, item.after)]
    if item.before is None or item.after is None:
        return [*sizes, "-"]
    return [*sizes, change(item.before, item.after)]


def _headline(found: list[Difference]) -> str:
    # The rows are sorted by status, and a Counter keeps their order.
    return tally(Counter(item.status for item in found).items()) or "no change"


def as_text(found: list[Difference]) -> Iterator[str]:
    yield _headline(found)
    for item in found:
        before, after, delta = _cells(item)
        yield printable(
            f"{item.status}: {item.nodeid}  {item.device}  {before} -> {after}  {delta}"
        )
        yield from (f"  {printable(line)}" for line in item.details)


def as_markdown(found: list[Difference]) -> Iterator[str]:
    yield f"**Peak memory:** {_headline(found)}"
    if found:
        yield "\n| | Test | Device | Before | After | Change | Grew most |"
        yield "|---|---|---|--:|--:|--:|---|"
    for item in found[:_MARKDOWN_ROWS]:
        cause = "".join(item.details[1:2] if item.status == "grew" else item.details[:1]).strip()
        names = map(markdown_text, (item.nodeid, item.device))
        yield f"| {' | '.join([item.status, *names, *_cells(item), markdown_text(cause)])} |"
    if len(found) > _MARKDOWN_ROWS:
        yield f"\nand {len(found) - _MARKDOWN_ROWS:,} more"
