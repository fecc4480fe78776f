"""What a window has left behind after a collection."""

import gc
from collections import Counter, defaultdict

from pytest_devmem import _native
from pytest_devmem.measure.explain.holders import Holder, find_holders
from pytest_devmem.measure.groups import leaked_sites
from pytest_devmem.measure.registry import registry
from pytest_devmem.model.devices import NAMES
from pytest_devmem.model.measurement import Cache, Figure, Leak


def find_leaks(window: _native.Window, *, explain: bool = True) -> tuple[Leak, ...]:
    """With `explain`, it also searches for what holds each block, which can take a second."""
    gc.collect()
    cached: dict[int, str] = {}
    for backend in registry.active:
        cached |= backend.cached_blocks()
    caches: defaultdict[int, Counter[str]] = defaultdict(Counter)
    leaked: defaultdict[int, list[_native.LiveRow]] = defaultdict(list)
    for row in window.survivors():
        if label := "imported modules" if row.imported else cached.get(row.address):
            caches[row.device][label] += row.size.bytes
        else:
            leaked[row.device].append(row)
    extents = [(row.address, row.size.bytes) for rows in leaked.values() for row in rows]
    holders = find_holders(extents) if explain and extents else {}
    return tuple(
        _leak(NAMES[device], leaked[device], holders, caches[device], window.with_stacks)
        for device in sorted({*leaked, *caches})
    )


def _leak(
    device: str,
    rows: list[_native.LiveRow],
    holders: dict[int, Holder],
    caches: Counter[str],
    stacks: bool,
) -> Leak:
    size = Figure(
        sum(row.size.bytes for row in rows),
        sum(row.size.low for row in rows),
        sum(row.size.high for row in rows),
    )
    texts = {address: holder.text for address, holder in holders.items()}
    sites = leaked_sites(rows, texts, stacks=stacks)
    return Leak(device, size, sites, tuple(caches.items()), _in_caches(rows, holders))


def _in_caches(rows: list[_native.LiveRow], holders: dict[int, Holder]) -> tuple[Cache, ...]:
    sizes = Counter[Holder]()
    for row in rows:
        if (holder := holders.get(row.address)) and holder.may_be_cache:
            sizes[holder] += row.size.bytes
    return tuple(Cache(holder.name, size, holder.memoizes) for holder, size in sizes.most_common())
