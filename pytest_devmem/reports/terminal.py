"""The table of `--devmem-report`."""

import heapq
import os
import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_devmem.model import composition
from pytest_devmem.model.results import BudgetResult, DeviceResult, TestResult
from pytest_devmem.model.sizes import format_size
from pytest_devmem.model.text import counted, printable, width
from pytest_devmem.reports import budgets, top_ops

_ROWS, _TOP, _PER_TEST = 25, 5, 2
_HEADS = ("peak", "reserved", "budget", "used", "retained", "allocs")


def _tail(text: str, columns: int) -> str:
    """The end of `text`, which is what tells names apart."""
    if width(text) <= columns:
        return text
    text = text[-columns:]
    while width(text) > columns - 2:
        text = text[1:]
    return f"..{text}"


def _pad(text: str, columns: int) -> str:
    return text + " " * (columns - width(text))


def _count(number: int) -> str:
    return f"{number:,}" if number < 100_000 else f"{number:.1e}".replace("e+0", "e")


class _Row(NamedTuple):
    name: str
    figures: Sequence[str]
    place: str
    notes: Sequence[str] = ()


def _row(
    name: str, usage: DeviceResult, budget: BudgetResult | None, notes: Sequence[str] = ()
) -> _Row:
    used = "-"
    if budget:
        mark = {"exceeded": "!", "undecided": "?"}.get(budget.verdict, "")
        used = f"{budget.share:.0%}{mark}" if budget.share < 10 else f">9x{mark}"
    figures = [
        ("~" if usage.basis == "estimated" else "") + format_size(usage.peak),
        "-" if usage.reserved is None else format_size(usage.reserved),
        format_size(budget.limit or 0) if budget else "-",
        used,
        format_size(usage.retained),
        _count(usage.allocations),
    ]
    if usage.basis == "unmeasured":
        figures = ["unmeasured", "-", figures[2], "-", "-", "-"]
    place = os.path.basename(usage.sites[0].place) if usage.sites else "-"
    return _Row(printable(name), figures, place, notes)


def _rows(result: TestResult, device: str, columns: int, verbose: bool) -> Iterator[_Row]:
    """The test's own row, then those of its other windows that have a `max_peak`."""
    peaks = [
        (budget, budgets.window_label(result, budget))
        for budget in sorted(result.budgets, key=budgets.severity)
        if (budget.kind, budget.device, budget.op) == ("max_peak", device, None)
        if budget.limit is not None and not budget.unjudged
    ]
    own = next((budget for budget, label in peaks if label is None), None)
    others = [(budget, label) for budget, label in peaks if label is not None]
    others = others[: None if verbose else _PER_TEST]

    notes = [*result.assumptions]
    if verbose:
        notes += _details(result, device)
    else:
        notes += _broken(result, device, [own, *(budget for budget, _ in others)], columns)
    if outside := result.outside.get(device):
        notes.append(f"the driver lost {format_size(outside)} more, outside all allocators")
    notes += budgets.caught(b for b in result.caught_breaches if b.device == device)
    guessed = (b for b in result.budgets if b.because and b.device == device)
    questions = dict.fromkeys(f"{b.kind} is undecided because of {b.because}" for b in guessed)
    for question in [*questions][: None if verbose else _PER_TEST]:
        notes += _wrapped(question, columns)
    name = result.nodeid if verbose else result.nodeid.split("::", 1)[-1]
    yield _row(name, result.devices[device], own, notes)
    has_its_row = any(budget.child for budget, _ in others)
    if device in result.children and not has_its_row:
        yield _row("  largest child process", result.children[device], None)
    for budget, label in others:
        if usage := budgets.usage_of(result, budget):
            short = re.sub(r"^.*\.py:(\d+)$", r"block at line \1", label)
            yield _row(f"  {short}", usage, budget)


def _wrapped(note: str, columns: int) -> list[str]:
    return textwrap.wrap(note, max(columns - 4, 20), break_on_hyphens=False)


def _verdict(result: TestResult, budget: BudgetResult) -> str:
    parts = (
        budgets.against(budget),
        budgets.verdict(budget),
        budgets.excess(budget),
        budgets.headroom(budget),
        budget.caution,
    )
    return f"{budgets.name(result, budget)}: {', '.join(filter(None, parts))}"


def _broken(
    result: TestResult, device: str, in_rows: Sequence[BudgetResult | None], columns: int
) -> Iterator[str]:
    """The budgets that did not hold, or have headroom, where no column shows that."""
    broken = [
        budget
        for budget in sorted(budgets.declared(result), key=budgets.severity)
        if budget.device == device and (budgets.needs_a_look(budget) or budgets.headroom(budget))
        if budget not in in_rows or budget.at_least or budget.trusted or budget.caution
    ]
    for budget in broken[:_PER_TEST]:
        yield from _wrapped(_verdict(result, budget), columns)
    if rest := broken[_PER_TEST:]:
        yield f"and {counted(len(rest), 'more budget')} that did not hold; -v shows all"


def _details(result: TestResult, device: str) -> Iterator[str]:
    usage = result.devices[device]
    high = "no known bound" if usage.peak_high is None else format_size(usage.peak_high)
    bounds = f" from {format_size(usage.peak_low)} to {high}" if usage.basis == "estimated" else ""
    yield f"{result.outcome}; {usage.basis}{bounds}; {format_size(usage.total)} in all"
    shown = result.shown_devices
    # A block may use a device that the call phase did not, and that device has no row.
    for budget in result.budgets:
        row = budget.device if budget.device in shown else shown[0]
        if row == device and (budget.limit is not None or budget.at_least is not None):
            verdict = _verdict(result, budget)
            yield verdict if budget.device == device else f"{budget.device} {verdict}"
    for site in usage.sites[:3]:
        yield f"{format_size(site.bytes)}  {site.place}  {site.source}"
    if rest := usage.sites[3:]:
        size = format_size(sum(site.bytes for site in rest))
        yield f"and {size} at {counted(len(rest), 'more site')}"
    for name, other in result.devices.items():
        if device == shown[0] and name not in shown:
            yield f"{name} peak {format_size(other.peak)}, not judged"


def _table(rows: list[_Row], device: str, columns: int, verbose: bool) -> Iterator[str]:
    head = _Row(f"{device} test", _HEADS, "top site")
    rows = [head, *rows]
    if all(row.figures[1] == "-" for row in rows[1:]):  # The host has no pool.
        rows = [row._replace(figures=[row.figures[0], *row.figures[2:]]) for row in rows]
    widths = [max(map(len, column)) for column in zip(*(row.figures for row in rows), strict=True)]
    room = columns - sum(widths) - len(widths) - 2
    longest = max(width(row.name) for row in rows)
    for_places = min(max(width(row.place) for row in rows), max(room // 2, room - longest))
    for_names = min(longest, room - for_places)
    for name, figures, place, notes in rows:
        if width(name) > for_names:  # on a line of its own, so that none of it is lost
            yield name if verbose else _tail(name, columns)
            name = ""
        numbers = " ".join(figure.rjust(w) for figure, w in zip(figures, widths, strict=True))
        yield f"{_pad(name, for_names)} {numbers}  {_tail(place, for_places)}"
        yield from (f"    {printable(note)}"[: None if verbose else columns] for note in notes)


def _top_ops(results: Sequence[TestResult], count: int) -> Iterator[str]:
    if top := top_ops.of_run(results)[:count]:
        yield ""
        yield f"{'top ops':<24} device  allocated  largest call     calls"
    for op in top:
        sizes = f"{format_size(op.allocated):>10} {format_size(op.largest_call):>13}"
        name = _pad(_tail(printable(op.name), 24), 24)
        yield f"{name} {op.device:<6} {sizes} {_count(op.calls):>9}"


def _compositions(rows: list[tuple[TestResult, str]], count: int, columns: int) -> Iterator[str]:
    known = [(r, d) for r, d in rows if r.devices[d].composition and not r.is_unmeasured(d)]
    if known:
        yield ""
        yield "what the peaks are made of"
    for result, device in known[:count]:
        usage = result.devices[device]
        name = _tail(printable(result.nodeid), columns - 20)
        yield f"{format_size(usage.peak):>9}  {device}  {name}"
        line = ""
        for part in map(printable, composition.describe(usage.composition.items())):
            if line and width(line) + width(part) + 3 > columns:
                yield f"{line},"
                line = ""
            line += f", {part}" if line else f"{'':11}{part}"
        yield line
        for path, roles in list(usage.modules.items())[:1]:
            size = format_size(sum(roles.values()))
            yield f"{'':11}the largest layer: {size} in {_tail(printable(path), columns - 43)}"
        if sentence := composition.left_out(usage.composition):
            yield from (f"{'':11}{part}" for part in _wrapped(sentence, columns - 7))


def _next_steps(results: Sequence[TestResult], columns: int) -> Iterator[str]:
    """Budgets that no row can show, such as those that were not judged, are counted here too."""
    steps = Counter(
        (budget.status, budget.next_step)
        for result in results
        for budget in budgets.declared(result)
        if budget.next_step
    )
    for (status, step), count in steps.most_common():
        yield from _wrapped(f"{counted(count, 'budget')} {status}; next: {step}", columns + 4)


def _left_behind(rows: list[tuple[TestResult, str]], count: int, columns: int) -> Iterator[str]:
    # A failure's traceback keeps all its arrays, which says nothing about leaks.
    kept = [(r.devices[d], r, d) for r, d in rows if r.outcome in ("passed", "xpassed")]
    top = heapq.nsmallest(count, kept, key=lambda row: (-row[0].retained, row[1].nodeid))
    if top := [row for row in top if row[0].retained]:
        yield ""
        yield "left most behind"
        for usage, result, device in top:
            place = _tail(os.path.basename(usage.retained_sites[0].place), 24)
            name = _tail(printable(result.nodeid), columns - 20 - width(place))
            yield f"{format_size(usage.retained):>9}  {device}  {name}  {place}"


def report_lines(
    results: Sequence[TestResult], columns: int = 80, *, verbose: bool = False
) -> list[str]:
    active = [result for result in results if not result.is_idle]
    rows = [(result, device) for result in active for device in result.shown_devices]
    rows.sort(key=lambda row: (-row[0].largest(row[1]).peak, row[0].nodeid))
    lines: list[str] = []
    figures = ""
    for device in dict.fromkeys(device for _, device in rows):
        mine = [row for row in rows if row[1] == device]
        shown = mine if verbose else mine[:_ROWS]
        table = [row for result, _ in shown for row in _rows(result, device, columns, verbose)]
        figures += "".join(figure for row in table for figure in row.figures)
        if lines:
            lines.append("")
        lines += _table(table, device, columns, verbose)
        if len(mine) > len(shown):
            lines.append(f"and {counted(len(mine) - len(shown), 'smaller test')}; -v shows all")
    marks = {"~": "estimated", "!": "exceeded", "?": "undecided"}
    if legend := [f"{mark} {meaning}" for mark, meaning in marks.items() if mark in figures]:
        lines.append("   ".join(legend))
    if idle := sum(result.is_idle for result in results if result.devices):
        lines.append(f"{counted(idle, 'test')} allocated nothing")
    reasons = Counter(reason for result in results for reason in result.unseen)
    lines += [printable(f"{counted(n, 'test')} unmeasured: {why}") for why, n in reasons.items()]
    lines += _next_steps(results, columns)
    count = 3 * _TOP if verbose else _TOP
    lines += _compositions(rows, len(rows) if verbose else _TOP, columns)
    lines += [*_top_ops(active, count), *_left_behind(rows, count, columns)]
    return lines or ["no test was measured"]
