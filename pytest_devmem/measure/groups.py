"""From the ledger's groups of blocks to sites, with their stacks and their threads."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping

from pytest_devmem import _native
from pytest_devmem.measure import scope, sites
from pytest_devmem.measure.scope import TestCode, blamed
from pytest_devmem.model.devices import NAMES
from pytest_devmem.model.locations import Location
from pytest_devmem.model.measurement import (
    Blocks,
    Site,
    Stack,
    ThreadUsage,
    Timeline,
    by_callers,
    by_line,
)


def _stacks(place: Location, rows: list[_native.GroupRow]) -> tuple[Stack, ...]:
    own_line = sites.line_at(*place[:3])
    found = [Stack(row.bytes, row.blocks, (own_line, *sites.callers(row.callers))) for row in rows]
    return by_callers(found) if len(found) > 1 else tuple(found)


def parts_of(
    rows: Iterable[_native.GroupRow],
    test: TestCode | None = None,
    *,
    stacks: bool,
    holder: str = "",
) -> list[Blocks]:
    """One part for each expression, op and array type. `test` is as for `blamed`."""
    alike: defaultdict[tuple[int, int, _native.Shape | None], list[_native.GroupRow]]
    alike = defaultdict(list)
    for row in rows:
        alike[row.site, row.op, row.shape].append(row)
    parts = []
    for (site, op, shape), group in alike.items():
        place, size, blocks = blamed(site, test), 0, 0
        for row in group:
            size += row.bytes
            blocks += row.blocks
        callers = _stacks(place, group) if stacks else ()
        array = sites.array_type(shape)
        parts.append(Blocks(place, sites.op_name(op), array, size, blocks, holder, callers))
    return parts


def sites_of(
    rows: Iterable[_native.GroupRow], test: TestCode | None = None, *, stacks: bool
) -> tuple[Site, ...]:
    """The blocks by line, largest first. With `stacks`, each line has its callers too."""
    return by_line(parts_of(rows, test, stacks=stacks))


def leaked_sites(
    rows: Iterable[_native.LiveRow], holders: Mapping[int, str], *, stacks: bool
) -> tuple[Site, ...]:
    """`holders` says what holds the block at each address, where that is known."""
    held: defaultdict[str, list[_native.GroupRow]] = defaultdict(list)
    for row in rows:
        group = _native.GroupRow(
            row.site, row.op, row.shape, row.size.bytes, 1, row.callers, 0, False
        )
        held[holders.get(row.address, "")].append(group)
    return by_line(
        part
        for holder, groups in held.items()
        for part in parts_of(groups, stacks=stacks, holder=holder)
    )


def live_sites(device: str) -> tuple[Site, ...]:
    """Every live block of the device. Those from outside all windows have the file "<unknown>"."""
    rows = _native.live_groups(NAMES.index(device))
    return sites_of(rows, stacks=any(row.callers for row in rows))


def thread_names() -> dict[int | None, str]:
    """By native id. Keeping the threads themselves would keep their arrays alive."""
    return {thread.native_id: thread.name for thread in threading.enumerate()}


def threads_of(
    rows: Iterable[_native.GroupRow], older: dict[int | None, str], *, stacks: bool
) -> tuple[ThreadUsage, ...]:
    """`older` has the names of the threads that were running when the window opened."""
    by_thread: defaultdict[int, list[_native.GroupRow]] = defaultdict(list)
    for row in rows:
        if row.thread:
            by_thread[row.thread].append(row)
    if not by_thread:
        return ()
    names, left_by = older | thread_names(), scope.current().threads_left_by
    threads = (
        ThreadUsage(
            native_id,
            names.get(native_id, ""),
            native_id in older,
            sum(row.bytes for row in own),
            sites_of(own, stacks=stacks),
            left_by.get(native_id, "") if native_id in older else "",
        )
        for native_id, own in by_thread.items()
    )
    return tuple(sorted(threads, key=lambda thread: (-thread.bytes, thread.name)))


def timeline_of(row: _native.TimelineRow, test: TestCode | None) -> Timeline:
    """A window's curve, with places and op names for the ledger's numbers."""
    origins = tuple([(blamed(site, test), sites.op_name(op)) for site, op in row.origins])
    lines = tuple([blamed(site, test) for site in row.lines])
    return Timeline(row.length, lines, row.by_line, row.events, origins, row.origin_of, row.freed)


def copies_of(rows: Iterable[tuple[int, int, int]]) -> tuple[Site, ...]:
    """The transfers by line, from each site's bytes and count."""
    return by_line(Blocks(blamed(site), "copied", None, size, count) for site, size, count in rows)
