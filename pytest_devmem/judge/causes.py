"""Causes of a breach that its list of sites does not show: garbage, other threads and caches."""

from collections.abc import Iterator, Sequence

from pytest_devmem.model import composition
from pytest_devmem.model.budgets import Verdict
from pytest_devmem.model.measurement import Cache, Site, ThreadUsage, Usage
from pytest_devmem.model.sizes import format_size
from pytest_devmem.model.text import counted, printable

_NAMED = 3  # the most threads, or caches, that get a sentence
_NOTABLE_SHARE = 0.1


def peak_too_high(verdict: Verdict) -> bool:
    """True if the window's whole peak is over its limit."""
    return verdict.over_limit and verdict.budget.bounds_the_peak


def with_causes(verdict: Verdict, usage: Usage | None = None) -> Verdict:
    """Adds the causes of a breach. `usage` replaces the verdict's own, if it knows more garbage."""
    if peak_too_high(verdict):
        found = _of_peak(verdict, usage or verdict.measurement.on(verdict.device))
    elif verdict.over_limit and verdict.budget.kind in ("max_leak", "no_growth"):
        found = _of_leak(verdict)
    else:
        return verdict
    return verdict._replace(causes=tuple(map(printable, found)))


def _matters(size: int, verdict: Verdict) -> bool:
    """True for a notable share of the figure, and for enough to account for the breach."""
    value = verdict.figure.value
    return size >= min(_NOTABLE_SHARE * value, value - (verdict.budget.limit or 0))


def _of_peak(verdict: Verdict, usage: Usage) -> Iterator[str]:
    if (
        verdict.budget.kind == "max_peak"
        and 0 < usage.peak - (verdict.budget.limit or 0) <= usage.optional
    ):
        yield (
            f"without a convolution's workspace of {format_size(usage.optional)}, this moment is "
            "within the budget. PyTorch takes a smaller one when memory is short, so `fits` says "
            "whether the job runs in that much."
        )
    if usage.never_used and _matters(usage.never_used, verdict):
        yield composition.never_used(usage.never_used)
    if _matters(sum(site.bytes for site in usage.collected), verdict):
        yield _garbage(usage.collected)
    older = [thread for thread in usage.threads if thread.older]
    if not _matters(sum(thread.bytes for thread in older), verdict):
        return
    yield from map(_thread, older[:_NAMED])
    if rest := older[_NAMED:]:
        size = format_size(sum(thread.bytes for thread in rest))
        yield f"{size} more came from {counted(len(rest), 'other older thread')}."


def _part_of_peak(sites: Sequence[Site]) -> str:
    size, blocks = sum(site.bytes for site in sites), sum(site.blocks for site in sites)
    others = f" and {counted(len(sites) - 1, 'other line')}" if len(sites) > 1 else ""
    origin = f"{counted(blocks, 'block')} from {sites[0].parts[0].location}{others}"
    return f"{format_size(size)} of the peak ({origin})"


def _garbage(sites: Sequence[Site]) -> str:
    """We know that a cycle held the blocks when they died, but not when their last use was."""
    cycle = next((part.holder for site in sites for part in site.parts if part.holder), "")
    members = f" ({cycle})" if cycle else ""
    return (
        f"{_part_of_peak(sites)} was held by a reference cycle{members}, so "
        "only the garbage collector could free it. If the program was done with it before the "
        "peak, break the cycle."
    )


def _thread(thread: ThreadUsage) -> str:
    history = (
        f"which {thread.left_by} left running"
        if thread.left_by
        else "which was already running when the window opened"
    )
    return (
        f"{_part_of_peak(thread.sites)} was allocated by the thread {thread.name!r}, {history}. "
        "A budget counts the allocations of every thread."
    )


def _of_leak(verdict: Verdict) -> Iterator[str]:
    caches = verdict.measurement.leak_on(verdict.device).in_caches
    for cache in caches[:_NAMED]:
        if _matters(cache.bytes, verdict):
            yield _cache(cache, growing=verdict.budget.kind == "no_growth")


def _cache(cache: Cache, *, growing: bool) -> str:
    remedy = (
        "If every call adds to it, give it a maximum size."
        if growing
        else "If it is meant to stay, fill it before the window opens, or clear it before the end."
    )
    where = f"the cache of {cache.name}"
    if not cache.certain:
        where = f"{cache.name}, which is named like a cache"
    return f"{format_size(cache.bytes)} of what is left behind is in {where}. {remedy}"
