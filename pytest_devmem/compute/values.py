"""Which device bytes are unknown, because the work that would have written them was left out.

The record is kept by block, and outlives the test: a module's fixture that was not computed is
still unknown in the next test, and a new block at the same address starts out known.
"""

import threading
from typing import NamedTuple, final

from pytest_devmem import _native
from pytest_devmem.compute.device import Span
from pytest_devmem.compute.memory import MappedMemory

_FEWEST_BEFORE_A_SWEEP = 256


class _Owner(NamedTuple):
    """A block of the ledger's, or else the allocation of the driver's that holds an address."""

    serial: int | None  # the ledger's; None for an allocation
    start: int
    size: int


@final
class Values:
    """Says whether device memory holds the values that a card would have."""

    def __init__(self, memory: MappedMemory) -> None:
        self._memory = memory
        self._unknown: dict[_Owner, list[range]] = {}
        self._lent: set[_Owner] = set()  # These stay unknown, whatever is written to them.
        self._next_sweep = _FEWEST_BEFORE_A_SWEEP
        self._lock = threading.RLock()

    @property
    def all_known(self) -> bool:
        """True if nothing is marked as unknown."""
        return not self._unknown

    def _owner(self, address: int) -> _Owner | None:
        entry = self._memory.find(address)
        if entry is None:
            return None
        block = _native.gpu_block_at(address)
        return _Owner(*block) if block else _Owner(None, entry.start, entry.size)

    def block(self, address: int) -> Span:
        """The block that holds a device address. It is empty if there is none."""
        owner = self._owner(address)
        return Span(owner.start, owner.size) if owner else Span(address, 0)

    def usable(self, span: Span) -> bool:
        """Whether there is memory behind a span. Host memory is taken on trust."""
        entry = self._memory.find(span.address)
        if entry is None:
            return not self._memory.on_device(span.address)
        return self._memory.holds_values(entry)

    def known(self, span: Span) -> bool:
        """Whether every byte of a span has its real value."""
        if not self.usable(span):
            return False
        if not self._unknown:
            return True
        owner = self._owner(span.address)
        parts = self._unknown.get(owner, ()) if owner else ()
        return not any(part.start < span.end and span.address < part.stop for part in parts)

    def learn(self, span: Span) -> None:
        """Every byte of the span was written with its real value."""
        if self._unknown and (owner := self._owner(span.address)) and owner not in self._lent:
            with self._lock:
                if rest := _without(self._unknown.pop(owner, []), span):
                    self._unknown[owner] = rest

    def forget(self, span: Span) -> None:
        """The span would have been written by work that was left out."""
        entry = self._memory.find(span.address)
        if entry and entry.kind == "managed":
            self._memory.abandon(entry)  # the host can read it with no call that could be stopped
        elif owner := self._owner(span.address):
            with self._lock:
                self._unknown[owner] = _with(self._unknown.get(owner, []), span)
                if len(self._unknown) > self._next_sweep:
                    self.sweep()

    def lend(self, address: int) -> None:
        """PyTorch's kernels can now write the block at this address, at any time."""
        if owner := self._owner(address):
            self._lent.add(owner)
            self.forget(Span(owner.start, owner.size))

    def is_lent(self, address: int) -> bool:
        """Whether a tensor has shared the block at this address."""
        return self._owner(address) in self._lent

    def forget_everything(self) -> None:
        """Work that was left out could have written anywhere."""
        for _, start, size in _native.gpu_blocks():
            self.forget(Span(start, size))
        for entry in self._memory.allocations():
            if entry.kind in ("device", "async"):
                owner = _Owner(None, entry.start, entry.size)
                self._unknown[owner] = [range(entry.start, entry.start + entry.size)]

    def sweep(self) -> None:
        """Drops the marks of blocks and allocations that are gone."""
        if not self._unknown:
            return
        with self._lock:
            live = {_Owner(*block) for block in _native.gpu_blocks()}
            live.update(_Owner(None, e.start, e.size) for e in self._memory.allocations())
            for owner in self._unknown.keys() - live:
                del self._unknown[owner]
            self._lent &= live
            self._next_sweep = max(_FEWEST_BEFORE_A_SWEEP, 2 * len(self._unknown))


def _with(parts: list[range], span: Span) -> list[range]:
    """Joins the ranges that touch, so that a loop over an array's rows leaves only one."""
    start, stop, apart = span.address, span.end, []
    for part in parts:
        if part.stop < span.address or span.end < part.start:
            apart.append(part)
        else:
            start, stop = min(start, part.start), max(stop, part.stop)
    return [*apart, range(start, stop)]


def _without(parts: list[range], span: Span) -> list[range]:
    before = (range(part.start, min(part.stop, span.address)) for part in parts)
    after = (range(max(part.start, span.end), part.stop) for part in parts)
    return [part for part in (*before, *after) if part]
