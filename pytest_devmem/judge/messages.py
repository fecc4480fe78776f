"""Verdicts in words."""

from collections.abc import Iterator, Sequence

from pytest_devmem.errors import BudgetExceeded, Unmeasured
from pytest_devmem.judge.budgets import bounds
from pytest_devmem.judge.callers import caller_lines
from pytest_devmem.model import composition, next_steps
from pytest_devmem.model.budgets import Verdict
from pytest_devmem.model.caveats import Doubt
from pytest_devmem.model.measurement import Blocks, Figure, Site, Usage
from pytest_devmem.model.sizes import format_size
from pytest_devmem.model.text import counted, printable, width

_SITES, _PARTS, _LAYERS = 8, 4, 5
_NOUNS = {
    "max_leak": "leak",
    "max_allocations": "allocations",
    "max_transfer": "transfer",
    "max_reserved": "reserved memory",
    "fits": "memory in use",
}


def failure_of(failed: Sequence[Verdict]) -> BudgetExceeded | Unmeasured:
    """The exception that fails a test for these verdicts."""
    breached = any(verdict.outcome == "exceeded" for verdict in failed)
    return (BudgetExceeded if breached else Unmeasured)("\n".join(map(failure, failed)))


def failure(verdict: Verdict) -> str:
    """Why a verdict fails, with the lines to blame."""
    budget, device = verdict.budget, verdict.device
    if verdict.unmeasured:
        step = next_steps.after_verdict(verdict)
        return f"{budget.kind} on {device} is unmeasured: {verdict.unmeasured}\nnext: {step}"
    lines = verdict.text.split("\n") if verdict.text else [_headline(verdict), *_evidence(verdict)]
    lines[0] += _in_child(verdict)
    # Summaries, such as JUnit's message, keep only a failure's first lines.
    lines[1:1] = [f"cause: {cause}" for cause in verdict.causes]
    lines += [printable(str(assumption)) for assumption in verdict.measurement.assumptions]
    if doubt := verdict.measurement.doubt:
        lines.append(printable(f"{doubt}; what came later is not certain"))
    last = f"next: {next_steps.RECORD}" if budget.kind == "baseline" else verdict.advice
    return "\n".join([*lines, *([last] if last else [])])


def skip_reason(verdicts: Sequence[Verdict], doubt: Doubt | None) -> str:
    """Why a simulated run can neither pass nor fail a test."""
    open_ = [verdict for verdict in verdicts if verdict.outcome == "undecided"]
    if doubt is None:
        return f"undecided: {'; '.join(map(open_question, open_))}"
    # A baseline is no budget of the user's, and the summary says how far it reaches.
    verdicts = [verdict for verdict in verdicts if verdict.budget.kind != "baseline"]
    if not verdicts:
        return printable(f"dry run: {doubt}")
    figures = "; ".join(
        f"{_subject(v)} {_show(v, v.figure.low)} of {_show(v, v.budget.limit or 0)}"
        for v in open_ or verdicts
    )
    return printable(
        f"budget held up to {doubt.where} ({figures}), where {doubt.cause}{doubt.detail}"
    )


def describe_range(figure: Figure) -> str:
    """A size, with its range if it has one."""
    if figure.low == figure.high:
        return format_size(figure.value)
    high = "no known bound" if figure.high is None else format_size(figure.high)
    return f"about {format_size(figure.value)} (from {format_size(figure.low)} to {high})"


def composition_lines(usage: Usage) -> Iterator[str]:
    """A line for each part of the peak and for its largest layers, where those are known."""
    if usage.composition:
        yield "the peak is made of:"
        sizes = [format_size(size) for _, size in usage.composition]
        for text, (part, size) in zip(sizes, usage.composition, strict=True):
            share = f"{size / usage.peak:.0%}"
            yield f"  {text:>{max(map(len, sizes))}}  {share:>4}  {composition.title(part)}"
        yield from filter(None, [composition.left_out(dict(usage.composition))])
    shown = usage.modules[:_LAYERS]
    totals = [sum(size for _, size in roles) for _, roles in shown]
    yield from ["the largest layers:"] if shown else []
    for (path, roles), total in zip(shown, totals, strict=True):
        text, share = format_size(total), f"{total / usage.peak:.0%}"
        parts = composition.describe(roles[:3]) if roles[1:] else [composition.title(roles[0][0])]
        yield f"  {text:>8}  {share:>4}  {printable(path)}: {', '.join(parts)}"


def peak_lines(usage: Usage) -> Iterator[str]:
    """What a peak is made of, and the lines that hold it."""
    yield from composition_lines(usage)
    yield "live at the peak:"
    yield from site_lines(usage.sites)


def site_lines(
    sites: Sequence[Site], limit: int = _SITES, total: int = 0, noun: str = "block"
) -> Iterator[str]:
    """A line for each site, and under it its expressions, with op and array type, and callers.

    The shares are of `total`, by default the sum of the sites.
    """
    total = total or sum(site.bytes for site in sites) or 1
    heads = [
        (
            format_size(site.bytes),
            f"{site.bytes / total:.0%}",
            counted(site.blocks, noun),
            printable(str(site.parts[0].location)),
        )
        for site in sites[:limit]
    ]
    a, b, c, d = (max((width(head[i]) for head in heads), default=0) for i in range(4))
    callers, shared = caller_lines(sites[:limit])
    for site, (size, share, blocks, place), under in zip(sites, heads, callers, strict=False):
        head = f"  {size:>{a}}  {share:>{b}}  {blocks:<{c}}  {place}{' ' * (d - width(place))}  "
        yield (head + printable(site.source)).rstrip()
        for part in site.parts[:_PARTS]:
            size = f", {format_size(part.bytes)}" if len(site.parts) > 1 else ""
            holder = f", held by {part.holder}" if part.holder else ""
            label = part.label if noun == "block" else part.op
            yield " " * width(head) + printable(f"{_carets(part)}{label}{size}{holder}")
        if len(site.parts) > _PARTS:
            yield " " * width(head) + f"and {len(site.parts) - _PARTS} more"
        yield from (" " * (a + 4) + line for line in under)
    yield from (f"  {line}" for line in shared)
    if rest := sites[limit:]:
        size = format_size(sum(site.bytes for site in rest))
        yield f"  and {size} at {counted(len(rest), 'more site')}"


def _carets(part: Blocks) -> str:
    place = part.location
    line = place.text.encode(errors="replace")
    if place.column < 0 or not line:
        return ""
    end = place.end_column if place.end_line == place.line else len(line)
    before = printable(line[: place.column].decode(errors="replace").lstrip())
    marked = printable(line[place.column : end].decode(errors="replace"))
    return f"{' ' * width(before)}{'^' * width(marked)} "


def _show(verdict: Verdict, value: int) -> str:
    return f"{value:,}" if verdict.budget.kind == "max_allocations" else format_size(value)


def _subject(verdict: Verdict) -> str:
    op = f" of {verdict.budget.op}" if verdict.budget.op else ""
    return f"{verdict.device} {_NOUNS.get(verdict.budget.kind, 'peak')}{op}"


def _in_child(verdict: Verdict) -> str:
    child = verdict.measurement.child
    return printable(f" in {child}") if child else ""


def open_question(verdict: Verdict) -> str:
    """An undecided verdict's range, and the guesses that give it that."""
    because = f", because of {verdict.because}" if verdict.because else ""
    return (verdict.text or _range(verdict)) + _in_child(verdict) + because


def _range(verdict: Verdict) -> str:
    budget, (value, low, high) = verdict.budget, verdict.figure
    top = "no known bound" if high is None else _show(verdict, high)
    limits = [f"at_least {_show(verdict, budget.at_least)}"] if budget.at_least else []
    limits += [] if budget.limit is None else [f"{budget.kind} {_show(verdict, budget.limit)}"]
    return (
        f"{_subject(verdict)} is about {_show(verdict, value)}, from {_show(verdict, low)} "
        f"to {top}, against {' and '.join(limits)}"
    )


def _headline(verdict: Verdict) -> str:
    budget = verdict.budget
    low, high = bounds(verdict.figure, trusted=verdict.measurement.trusted)
    if budget.limit is not None and low > budget.limit:
        value, limit, hedge, verb, sign = low, budget.limit, "at least", "exceeds", ">"
        name = budget.kind
    else:
        value, limit, hedge, verb, sign = (
            high or 0,
            budget.at_least or 0,
            "at most",
            "is under",
            "<",
        )
        name = "at_least"
    amount = _show(verdict, value) if low == high else f"of {hedge} {_show(verdict, value)}"
    excess, estimate = _show(verdict, abs(value - limit)), _show(verdict, verdict.figure.value)
    if estimate != _show(verdict, value):  # The lines and the advice are about the estimate.
        amount, excess = (
            f"of about {estimate} ({hedge} {_show(verdict, value)})",
            f"at least {excess}",
        )
    exact = "" if budget.kind == "max_allocations" else f" ({value:,} {sign} {limit:,} B)"
    return f"{_subject(verdict)} {amount} {verb} {name} {_show(verdict, limit)} by {excess}{exact}"


def _evidence(verdict: Verdict) -> Iterator[str]:
    usage, kind = verdict.measurement.on(verdict.device), verdict.budget.kind
    if lines := verdict.blamed:
        yield "the op's largest call:" if verdict.budget.op else "the lines that copied:"
        yield from site_lines(lines, noun="call" if verdict.budget.op else "transfer")
    if kind == "max_leak":
        leak = verdict.measurement.leak_on(verdict.device)
        yield "still live after a collection:"
        yield from site_lines(leak.sites)
        for label, size in leak.cached:
            yield f"not counted: {format_size(size)} of cache ({label})"
    elif kind in ("max_allocations", "max_transfer"):
        ops = [op for op in usage.ops if op.bytes_allocated]
        if kind == "max_transfer":
            ops = [op for op in usage.ops if op.category == "transfer"]
        unseen = [item.reason for item in verdict.measurement.unmeasured if item.only == "op"]
        yield from ["ops:"] if ops else [f"ops are not listed: {reason}" for reason in unseen[:1]]
        for op in sorted(ops, key=lambda op: -op.occurrences)[:_SITES]:
            calls = counted(op.occurrences, "call")
            yield f"  {printable(op.name)}: {calls}, {format_size(op.bytes_allocated)} allocated"
        if len(ops) > _SITES:
            yield f"  and {counted(len(ops) - _SITES, 'more op')}"
    elif usage.sites and not verdict.budget.op:
        if kind in ("max_reserved", "fits"):
            yield f"the window's own live blocks peaked at {format_size(usage.peak)}"
        yield from peak_lines(usage)
