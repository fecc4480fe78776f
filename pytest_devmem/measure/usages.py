"""From the ledger's row for a device to a Usage, with the ranges that doubts give it."""

import enum
from collections.abc import Iterable
from typing import final

from pytest_devmem import _native
from pytest_devmem.measure import groups, modules, runtime
from pytest_devmem.measure.scope import Scope
from pytest_devmem.measure.sites import location, op_name
from pytest_devmem.model.caveats import Extra
from pytest_devmem.model.composition import Composition, compose
from pytest_devmem.model.devices import CPU, NAMES
from pytest_devmem.model.measurement import (
    Basis,
    Figure,
    Guess,
    OpUsage,
    ThreadUsage,
    Timeline,
    Usage,
)

_OPTIONAL = _native.Purpose.convolution_workspace.value
_NO_TIMELINE = Timeline()
_IN_GRAPH = _native.Purpose.in_graph.value


class Detail(enum.Enum):
    """How much of a window is worked out. Its lines and ops cost far more than its figures."""

    FIGURES = enum.auto()
    OPS = enum.auto()
    LINES = enum.auto()  # with all else


@final
class RowReader:
    """Reads the rows of one window. The older threads and pools are those from before it opened."""

    def __init__(
        self,
        scope: Scope,
        older_threads: dict[int | None, str],
        older_pools: dict[int, int],
        *,
        stacks: bool,
    ) -> None:
        self._scope, self._stacks = scope, stacks
        self._older_threads, self._older_pools = older_threads, older_pools

    def _basis(self, device: str, estimated: bool) -> Basis:
        if estimated or self._scope.doubt:
            return "estimated"
        if device == CPU or not runtime.current().simulated:
            return "measured"
        return "emulated" if self._scope.computed.read else "traced"

    def blank(self, device: str) -> Usage:
        """That of a device on which the window allocated nothing."""
        steering = self._steering()
        high = None if self._scope.doubt else _spread(steering)
        return Usage(device, self._basis(device, bool(steering)), peak_high=high, guesses=steering)

    def _steering(self) -> tuple[Guess, ...]:
        """What the program has been told that a card might have answered otherwise."""
        if read := self._scope.earlier_zeros:
            return (Guess("zeros", "", read, Figure(0, 0, None)),)
        if read := self._scope.computed.free_memory:
            spread = Figure(0, 0, self._scope.computed.free_spread)
            return (Guess("free memory", "mem_info", read, spread),)
        return ()

    def _certain(self, low: int) -> int:
        """A doubt that was noticed late may have begun anywhere, so nothing is certain then."""
        doubt = self._scope.doubt
        return 0 if doubt and doubt.late else low

    def _figure(self, amount: _native.Amount, slack: int | None) -> Figure:
        high = None if self._scope.doubt or slack is None else amount.high + slack
        return Figure(amount.bytes, self._certain(amount.low), high)

    def _ops(self, row: _native.UsageRow) -> tuple[OpUsage, ...]:
        ops = [(*op[:-2], self._figure(op.peak, row.slack), location(op.site)) for op in row.ops]
        return tuple(map(OpUsage._make, ops))

    def usage(self, row: _native.UsageRow, detail: Detail, *, ran_backward: bool) -> Usage:
        """That of the row's device."""
        guesses = [*map(guess_of, row.guesses)]
        if steering := self._steering():
            guesses += steering
            row = _widened(row, None if self._scope.doubt else _spread(steering))
        extras = _largest_of_each_kind(self._scope.computed.extras) if row.device else {}
        guesses += extras.values()
        if timed := extras.get("timed"):
            row = _with_timing(row, timed.size)
        outside = extras["communicators"].size.high if "communicators" in extras else 0
        device, peak = NAMES[row.device], self._figure(row.peak, row.slack)
        stacks, test = self._stacks, self._scope.test
        if detail is not Detail.LINES:
            ops = row.ops if detail is Detail.OPS else []
            row = row._replace(at_peak=[], retained=[], timeline=None, ops=ops)
        collected = [group for group in row.at_peak if group.collected]
        threads: tuple[ThreadUsage, ...] = ()
        if row.thread_peaks is not None:
            threads = groups.threads_of(row.at_peak, self._older_threads, stacks=stacks)
        return Usage(
            device=device,
            basis=self._basis(device, row.estimated or row.peak.high != row.peak.bytes),
            peak=peak.value,
            peak_low=peak.low,
            peak_high=peak.high,
            retained=row.live,
            total=row.total,
            allocations=row.allocations,
            allocations_low=self._certain(row.allocations_low),
            transferred=row.transferred,
            transferred_low=self._certain(row.transferred_low),
            sites=groups.sites_of(row.at_peak, test, stacks=stacks) if row.at_peak else (),
            retained_sites=groups.sites_of(row.retained, test, stacks=stacks)
            if row.retained
            else (),
            ops=self._ops(row) if row.ops else (),
            curve=row.timeline.curve if row.timeline else (),
            unmodelled_peak=row.peak.unmodelled,
            composition=_composition(row.purposes) if row.purposes else (),
            guesses=tuple(guesses),
            may_overflow=_may_overflow(row, outside or 0),
            timeline=groups.timeline_of(row.timeline, test) if row.timeline else _NO_TIMELINE,
            threads=threads,
            collected=groups.sites_of(collected, stacks=stacks) if collected else (),
            thread_peaks=row.thread_peaks,
            arrays_peak=row.arrays_peak,
            reserved=max(row.pooled - self._older_pools.get(row.device, 0), peak.value),
            pooled=row.pooled,
            optional=row.purposes[_OPTIONAL] if row.purposes else 0,
            modules=modules.by_path(row.modules) if row.modules else (),
            never_used=row.purposes[_IN_GRAPH] if row.purposes and not ran_backward else 0,
            copies=groups.copies_of(row.copies) if row.copies else (),
        )


def _spread(steering: tuple[Guess, ...]) -> int | None:
    return steering[0].size.high if steering else 0


def _widened(row: _native.UsageRow, spread: int | None) -> _native.UsageRow:
    """The row of a program whose sizes may differ on a card by `spread` in all."""
    if spread is None or row.slack is None:
        return row._replace(estimated=True, slack=None)
    peak = row.peak._replace(low=max(row.peak.low, row.peak.unmodelled - spread))
    return row._replace(estimated=True, slack=row.slack + spread, peak=peak)


def _largest_of_each_kind(extras: Iterable[Extra]) -> dict[str, Guess]:
    ordered = sorted(extras, key=lambda each: each.size[2])
    return {kind: Guess(kind, "", where, Figure(*size)) for kind, where, size in ordered}


def _with_timing(row: _native.UsageRow, timed: Figure) -> _native.UsageRow:
    peak = row.peak._replace(low=max(0, row.peak.low - (timed.value - timed.low)))
    slack = None if row.slack is None else row.slack + (timed.high or 0) - timed.value
    return row._replace(estimated=True, peak=peak, slack=slack)


def guess_of(row: _native.GuessRow) -> Guess:
    """The ledger's record of a modelled workspace or of a retry, as plain data."""
    name = _native.name_text(row.name)
    lingers = name == "record_stream"
    return Guess(
        "lingering" if lingers else "retry" if row.transferred else "workspace",
        name,
        location(row.site),
        Figure(row.size.bytes, row.size.low, None if row.unbounded else row.size.high),
        op_name(row.op),
        row.at_high or bool(row.allocations) or lingers,
        row.allocations,
        row.transferred,
    )


def _may_overflow(row: _native.UsageRow, outside_pools: int) -> bool:
    if not (row.device and runtime.current().simulated and (room := runtime.room()).bytes):
        return False
    most = max(row.pooled, row.fullest_high + (row.slack or 0)) + room.context[2] + outside_pools
    # Managed memory can take the estimate itself past the capacity, and does not run out.
    return row.fullest <= room.bytes < most


def _composition(sizes: list[int]) -> Composition:
    return compose({purpose.name: sizes[purpose.value] for purpose in _native.Purpose})
