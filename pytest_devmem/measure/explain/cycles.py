"""Names the causes of a breach, and above all the reference cycles that kept its blocks alive."""

import contextlib
import gc
import types
from collections import deque
from collections.abc import Iterator, Sequence

from pytest_devmem import _native
from pytest_devmem.judge.causes import peak_too_high, with_causes
from pytest_devmem.measure import scope
from pytest_devmem.measure.explain.leaks import BlockFinder, block_finder
from pytest_devmem.measure.scope import blamed
from pytest_devmem.measure.window import Window
from pytest_devmem.model.budgets import Verdict
from pytest_devmem.model.locations import Location
from pytest_devmem.model.measurement import by_line

_MAX_OBJECTS, _MAX_CYCLES, _MAX_NAMES = 400_000, 8, 4
# Nearly every cycle runs through some of these, so they say nothing about it.
_PLUMBING = (dict, list, tuple, set, deque, types.CellType, types.TracebackType)


@contextlib.contextmanager
def saved_garbage() -> Iterator[list[object]]:
    """Inside it, a collection runs the finalizers of its garbage, but then keeps the objects.

    They are in the list once the block has ended. The next collection frees them.
    """
    flags, known = gc.get_debug(), len(gc.garbage)
    garbage: list[object] = []
    gc.set_debug(flags | gc.DEBUG_SAVEALL)
    try:
        yield garbage
    finally:
        gc.set_debug(flags)
        garbage += gc.garbage[known:]
        del gc.garbage[known:]


def find_cycles(window: _native.Window, garbage: list[object]) -> dict[Location, str]:
    """For the sites of the largest blocks in `garbage`, what a cycle that holds them is made of."""
    rows = {row.address: row for row in window.survivors()}
    if not rows:
        return {}
    block_of = block_finder({address: row.size.bytes for address, row in rows.items()})
    referrers: dict[int, object] = {}
    owners: dict[int, object] = {}  # by the address of a block
    for item in garbage[:_MAX_OBJECTS]:
        for child in gc.get_referents(item):
            referrers.setdefault(id(child), item)
            if (address := _block_in(child, block_of)) is not None:
                owners.setdefault(address, item)
    by_site: dict[int, object] = {}
    for address in sorted(owners, key=lambda address: -rows[address].size.bytes):
        by_site.setdefault(rows[address].site, owners[address])
    return {
        blamed(site): _describe(_cycle_above(owner, referrers))
        for site, owner in list(by_site.items())[:_MAX_CYCLES]
    }


def frames_of_test(garbage: list[object]) -> list[object]:
    """A caught exception can keep the test's own frame. Its variables were in use to the end."""
    test = scope.current().test
    codes = test.functions() if test else ()
    return [item for item in garbage if type(item) is types.FrameType and item.f_code in codes]


def _block_in(item: object, block_of: BlockFinder) -> int | None:
    """The collector does not list a dict or a tuple of arrays alone, so this looks inside."""
    hidden = type(item) in (dict, tuple) and not gc.is_tracked(item)
    members = gc.get_referents(item) if hidden else [item]
    return next((address for address in map(block_of, members) if address is not None), None)


def _cycle_above(item: object, referrers: dict[int, object]) -> list[object]:
    """Only garbage refers to garbage, so going from referrer to referrer must come round."""
    path: dict[int, object] = {}
    while id(item) not in path:
        path[id(item)] = item
        if id(item) not in referrers:  # The search was cut short.
            return []
        item = referrers[id(item)]
    return list(path.values())[list(path).index(id(item)) :]


def _name(item: object) -> str:
    if type(item) is types.FrameType:
        return f"the frame of {item.f_code.co_name}()"
    if type(item) is types.FunctionType:
        return f"the function {item.__name__}"
    return f"an instance of {type(item).__name__}"


def _describe(cycle: list[object]) -> str:
    telling = [item for item in cycle if type(item) not in _PLUMBING] or cycle
    names = list(dict.fromkeys(map(_name, telling)))
    if len(names) > _MAX_NAMES:
        names[_MAX_NAMES:] = ["others"]
    listed = " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
    return listed and f"through {listed}"


def blame(verdicts: Sequence[Verdict], window: Window) -> list[Verdict]:
    """Adds the causes to the verdicts on `window`, which was closed under the same `no_collection`.

    If a peak is too high and some blocks are still live, it runs the garbage collector, since
    nothing else tells garbage from data.
    """
    own = [verdict for verdict in verdicts if not verdict.measurement.child]
    if not any(peak_too_high(v) and v.measurement.on(v.device).retained for v in own):
        return [*map(with_causes, verdicts)]
    with saved_garbage() as garbage:
        completed = window.with_garbage(own[0].measurement)  # what the finalizers free
    cycles = {}
    if garbage:
        cycles = find_cycles(window.native, garbage)
        garbage[:] = frames_of_test(garbage)  # They outlive the next collection.
        completed = window.with_garbage(completed)

    def explained(verdict: Verdict) -> Verdict:
        usage = completed.on(verdict.device)
        parts = (part for site in usage.collected for part in site.parts)
        held = by_line(part._replace(holder=cycles.get(part.location, "")) for part in parts)
        return with_causes(verdict, usage._replace(collected=held))

    return [with_causes(v) if v.measurement.child else explained(v) for v in verdicts]
