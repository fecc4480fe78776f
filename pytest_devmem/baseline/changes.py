"""What grew since a baseline, in words."""

import difflib
from collections import Counter
from collections.abc import Iterator, Mapping

from pytest_devmem.baseline.entries import Guard, layer_key, layer_sizes, site_key, site_sizes
from pytest_devmem.judge.callers import caller_lines
from pytest_devmem.model import composition
from pytest_devmem.model.results import DeviceResult, GrowthResult, SiteResult
from pytest_devmem.model.sizes import format_size
from pytest_devmem.model.text import counted, printable

_LISTED, _NAMED, _NOTABLE_SHARE = 10, 4, 0.05


def change(before: int, after: int) -> str:
    sign = "+" if after >= before else "-"
    percent = f", {(after - before) / before:+.1%}" if before else ""
    return f"{sign}{format_size(abs(after - before))}{percent}"


def moved_bytes(usage: DeviceResult, old: Guard) -> int:
    """What other lines lost, if most of what the grown lines gained has only moved. Otherwise 0.

    Bytes that some op now allocates on top have not moved, though the peak may be at another time.
    """
    gained, growth = sum(size for _, size in _grown(usage, old)), usage.peak - old.peak
    new = max(growth, sum(op.bytes for op in grown_ops(usage, old)))
    return gained - growth if old.sites and gained > 2 * new else 0


def _edits(now: Mapping[str, int], before: Mapping[str, int]) -> dict[str, str]:
    """For each new line that looks like an edit of a line that is gone, that line's key."""
    gone = [key.partition(": ") for key in before if key not in now]
    pairs = []
    for file, _, text in (key.partition(": ") for key in now if key not in before):
        for old_file, _, old_text in gone:
            if old_file == file:
                likeness = difflib.SequenceMatcher(None, text, old_text).ratio()
                # Two lines that assign to one name are the same step, however much was rewritten.
                same_target = " = " in text and text.split(" = ")[0] == old_text.split(" = ")[0]
                pairs.append((likeness + same_target, f"{file}: {text}", f"{file}: {old_text}"))
    edits: dict[str, str] = {}
    for likeness, key, old_key in sorted(pairs, reverse=True):
        if likeness >= 0.6 and key not in edits and old_key not in edits.values():
            edits[key] = old_key
    return edits


def _grown(usage: DeviceResult, old: Guard) -> list[tuple[SiteResult, int]]:
    places = {site_key(site): site for site in reversed(usage.sites)}
    sizes = site_sizes(usage)
    edits = _edits(sizes, old.sites)
    grown = +Counter({k: size - old.sites.get(edits.get(k, k), 0) for k, size in sizes.items()})
    return [(places[key], size) for key, size in grown.most_common()]


def grown_sites(usage: DeviceResult, old: Guard) -> tuple[GrowthResult, ...]:
    """The lines that hold more at the peak than they did, largest first."""
    return tuple(GrowthResult(size, site.place, site.source) for site, size in _grown(usage, old))


def grown_ops(usage: DeviceResult, old: Guard) -> tuple[GrowthResult, ...]:
    """The ops that allocate more than they did, largest first."""
    if old.sites and not old.ops:  # It was saved with op hooks off.
        return ()
    grown = +Counter({op.name: op.bytes_allocated - old.ops.get(op.name, 0) for op in usage.ops})
    return tuple(GrowthResult(size, printable(name)) for name, size in grown.most_common())


def _rises(now: Mapping[str, int], before: Mapping[str, int], growth: int) -> list[tuple[str, str]]:
    """The names that hold notably more, largest rise first, each with its sizes in words."""
    rises = Counter({name: size - before.get(name, 0) for name, size in now.items()})
    return [
        (name, f"{format_size(before.get(name, 0))} to {format_size(now[name])}")
        for name, rise in rises.most_common(_NAMED)
        if rise > max(0, growth) * _NOTABLE_SHARE
    ]


def in_model_terms(usage: DeviceResult, old: Guard) -> tuple[str, ...]:
    """Sentences on the roles and the layers that grew. An older guard knows neither."""
    growth, lines = usage.peak - old.peak, []
    if roles := _rises(usage.composition, old.roles, growth) if old.roles else []:
        listed = (f"{composition.title(role)}, {sizes}" for role, sizes in roles)
        lines.append(f"roles that grew: {'; '.join(listed)}")
    if layers := _rises(layer_sizes(usage), old.layers, growth) if old.layers else []:
        listed = (f"{key}{_standing_out(key, usage)}, {sizes}" for key, sizes in layers)
        lines.append(f"layers that grew: {'; '.join(listed)}")
    if usage.never_used - old.never_used > max(0, growth) * _NOTABLE_SHARE:
        lines.append(f"cause: {composition.never_used(usage.never_used)}")
    return tuple(lines)


def _standing_out(key: str, usage: DeviceResult) -> str:
    own = [path for path in usage.modules if path != key and layer_key(path) == key]
    return f" (the largest is {own[0]})" if own else ""


def _rest(sizes: list[int], noun: str) -> Iterator[str]:
    if rest := sizes[_LISTED:]:
        yield f"  and +{format_size(sum(rest))} at {counted(len(rest), f'more {noun}')}"


def growth_lines(usage: DeviceResult, old: Guard) -> Iterator[str]:
    """The sites and ops that hold or allocate more than they did."""
    yield from in_model_terms(usage, old)
    if sites := _grown(usage, old):
        yield "sites that grew:"
    callers, shared = caller_lines([site for site, _ in sites[:_LISTED]])
    for (site, size), under in zip(sites, callers, strict=False):
        yield f"  +{format_size(size)}  {site.place}  {site.source}"
        # A baseline keeps no stacks, so these split what the site holds now, and not its growth.
        if size != site.bytes and len(under) > 1:
            yield f"      it now holds {format_size(site.bytes)}:"
        yield from (f"      {line}" for line in under)
    yield from (f"  {line}" for line in shared)
    yield from _rest([size for _, size in sites], "site")
    if moved := moved_bytes(usage, old):
        yield (
            f"  other lines hold {format_size(moved)} less, so most of this has only moved, as it "
            "does when code is rearranged or --devmem-skip-frames changes"
        )
    if ops := grown_ops(usage, old):
        yield "ops that allocate more:"
    yield from (f"  +{format_size(op.bytes)}  {op.name}" for op in ops[:_LISTED])
    yield from _rest([op.bytes for op in ops], "op")
