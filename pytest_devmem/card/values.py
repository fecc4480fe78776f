"""Which device bytes hold the values that a card would have, whichever library wrote them.

Where there is memory behind a block, its bytes are known unless work that would have written them
was left out. That record is kept by block, and outlives the test: a module's fixture that was not
computed is still unknown in the next test, and a new block at the same address starts out known.

Where there is none, as in a dry run, only a small upload that nothing has written to is known.
"""

import bisect
import ctypes
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, final

from pytest_devmem import _native
from pytest_devmem.card import doubts
from pytest_devmem.card.limits import Limits
from pytest_devmem.card.memory import ByteRange, Memory
from pytest_devmem.card.ranges import Ranges
from pytest_devmem.card.reads import explaining_a_failure
from pytest_devmem.measure import scope

LARGEST_UPLOAD = LARGEST_PLACEHOLDER = 64 << 10
_WROTE_TO_HOST = "a kernel wrote to host memory"
_MOST_UPLOADS = 4096
_FEWEST_BEFORE_A_SWEEP = 256


class _Owner(NamedTuple):
    """A block of the ledger's, or else the allocation of the driver's that holds an address."""

    serial: int | None  # the ledger's; None for an allocation
    start: int
    size: int


class _Unknown(NamedTuple):
    """The parts of a block that do not hold their real values."""

    parts: Ranges  # changed in place, under the lock
    why: str = ""  # if it is not the limit
    placeholders: bool = False  # Each part holds made-up values that agree with each other.
    fill: Callable[[], object] | None = None  # writes the real values of its one part, on demand


_NONE_UNKNOWN = _Unknown(Ranges(), placeholders=True)


class _Upload(NamedTuple):
    block: _native.Extent  # Its serial tells it from a later block at the same address.
    address: int
    data: bytes


@final
class Values:
    """Kernels, copies and library calls ask here before they touch memory, and report after."""

    def __init__(self, memory: Memory, limit: int | None) -> None:
        self.memory, self.limits = memory, Limits(memory, limit)
        self._unknown: dict[_Owner, _Unknown] = {}
        self._lent: set[_Owner] = set()  # No upload to these stays known.
        self._uploads: dict[int, _Upload] = {}  # by the block's address, oldest first
        self._upload_starts: list[int] = []  # the same addresses, in order
        self._guess: tuple[weakref.ref[scope.Scope], int] | None = None  # the latest, and its site
        self._next_sweep, self._swept_in = _FEWEST_BEFORE_A_SWEEP, weakref.ref(scope.root())
        self._lock = threading.RLock()

    @property
    def all_known(self) -> bool:
        """True if nothing is marked as unknown."""
        return not self._unknown

    def is_unrestricted(self) -> bool:
        """True if only its size can keep work from being computed now."""
        current = scope.current()
        if self._unknown and self._swept_in() is not current:  # An earlier test left these.
            self._swept_in = weakref.ref(current)
            self._sweep()
        return not self._unknown and current.computes and not self._guessed_here()

    def _owner(self, address: int) -> _Owner | None:
        if block := _native.gpu_block_at(address):
            return _Owner(*block)
        entry = self.memory.find(address)
        return _Owner(None, entry.start, entry.size) if entry else None

    def _unknown_in(self, span: ByteRange) -> _Unknown:
        owner = self._owner(span.address) if self._unknown else None
        found = self._unknown.get(owner, _NONE_UNKNOWN) if owner else _NONE_UNKNOWN
        return found if found.parts.meets(span) else _NONE_UNKNOWN

    def block(self, address: int) -> ByteRange:
        """The block that holds a device address. It is empty if there is none."""
        owner = self._owner(address)
        return ByteRange(owner.start, owner.size) if owner else ByteRange(address, 0)

    def usable(self, span: ByteRange) -> bool:
        """Whether there is memory behind a span. Host memory is taken on trust."""
        if span.address in self.memory.for_torch:
            return True
        entry = self.memory.find(span.address)
        if entry is None:
            return not self.memory.on_device(span.address)
        return self.memory.holds_values(entry)

    def readable(self, span: ByteRange) -> bool:
        """Whether a span is within the limit, and its memory holds all of its real values."""
        return self.limits.may_hold(span) and self.usable(span) and not self._filled(span).parts

    def _filled(self, span: ByteRange) -> _Unknown:
        """What is unknown in a span, once any fill that was put off there has been done."""
        if (found := self._unknown_in(span)).fill is None:
            return found
        with self._lock:
            if fill := (found := self._unknown_in(span)).fill:
                self.forget(found.parts.extent)  # It stays so if the fill fails.
                fill()
        return self._unknown_in(span)

    def holds_placeholders(self, span: ByteRange) -> bool:
        """Whether each byte of a tiny span has its real value, or a placeholder for it."""
        is_kept = span.size <= LARGEST_PLACEHOLDER and scope.current().computes
        return is_kept and self.usable(span) and self._unknown_in(span).placeholders

    def why_unknown(self, span: ByteRange) -> str:
        """What kept a span from being computed. It is "" if that was the limit, or nothing."""
        return self._unknown_in(span).why

    def allows(self, reads: Sequence[ByteRange], writes: Sequence[ByteRange]) -> bool:
        """Whether work that touches these spans is computed."""
        allowed = (
            scope.current().computes
            and not self._guessed_here()
            and all(self.limits.may_compute(*span) for span in (*reads, *writes))
            and all(map(self.usable, writes))
            and all(map(self.readable, reads))
        )
        for span in writes if allowed and self._unknown else ():
            if not self._unknown_in(span).parts.lies_within(span):
                self._filled(span)  # It would be too late after a write to a part of it.
        return allowed

    # What work has done, or would have done

    def note_written(self, spans: Iterable[ByteRange]) -> None:
        """The host can read some memory with no call, so what is computed there counts as read."""
        for span in spans:
            if span.address not in self.memory.arena:
                doubts.note_computed_read()

    def leave_out(self, writes: list[ByteRange], why: str = "") -> None:
        """A kernel that would have written these spans is not computed."""
        __tracebackhide__ = True
        doubts.note_left_out()
        for span in writes:
            self.forget(span, why)
        if not all(self.memory.on_device(span.address) for span in writes):
            doubts.meet(_WROTE_TO_HOST)

    def leave_out_at(self, addresses: list[int]) -> None:
        """As `leave_out`, for the whole of the block at each address."""
        __tracebackhide__ = True
        if self.memory.arena:
            self.leave_out([self.block(address) for address in addresses])
            return
        # This is every launch of a dry run, which is spared the search for the blocks.
        for address in addresses:
            self.drop_upload(address)
            if not self.memory.on_device(address):
                doubts.meet(_WROTE_TO_HOST)

    def learn(self, span: ByteRange) -> None:
        """Every byte of the span was written with its real value."""
        if self._unknown and (owner := self._owner(span.address)) in self._unknown:
            with self._lock:
                before = self._unknown.pop(owner, _NONE_UNKNOWN)
                before.parts.remove(span)
                if before.parts:
                    self._unknown[owner] = before._replace(fill=None)

    def forget(self, span: ByteRange, why: str = "", *, placeholders: bool = False) -> None:
        """The span would have been written by work that was left out.

        With `placeholders`, it has been given made-up values, for a test that trusts estimates.
        """
        self.drop_upload(*span)
        if not self.memory.arena:
            return
        entry = self.memory.find(span.address)
        if entry and entry.kind == "managed":
            self.memory.abandon(entry)  # the host can read it with no call that could be stopped
        elif owner := self._owner(span.address):
            with self._lock:
                before = self._unknown.get(owner) or _Unknown(Ranges(), placeholders=True)
                agree = placeholders and (before.placeholders or before.parts.lies_within(span))
                before.parts.add(span)
                self._unknown[owner] = _Unknown(before.parts, why, agree)
                if len(self._unknown) > self._next_sweep:
                    self._sweep()

    def put_off(self, span: ByteRange, fill: Callable[[], object]) -> bool:
        """Has `fill` write the span only once something needs it. False if it must be done now.

        The fill reports what it has written, as any work does.

        A large model's first weights would otherwise be drawn in full, and then never used.
        """
        with self._lock:
            owner = self._owner(span.address)
            if not owner or not self._unknown.get(owner, _NONE_UNKNOWN).parts.lies_within(span):
                return False
            self._unknown[owner] = _Unknown(Ranges(span), fill=fill)
            return True

    def lend(self, address: int) -> None:
        """PyTorch's kernels can now write the block at this address. A dry run sees none."""
        if not self.memory.arena and (owner := self._owner(address)):
            self._lent.add(owner)
            self.drop_upload(owner.start, owner.size)

    def forget_everything(self, why: str = "") -> None:
        """Work that was left out could have written anywhere."""
        self.drop_uploads()
        if not self.memory.arena:
            return
        for _, start, size in _native.gpu_blocks():
            self.forget(ByteRange(start, size), why)
        for entry in self.memory.allocations():
            if entry.kind in ("device", "async"):
                whole = Ranges(ByteRange(entry.start, entry.size))
                self._unknown[_Owner(None, entry.start, entry.size)] = _Unknown(whole, why)

    def _sweep(self) -> None:
        """Drops the marks of blocks and allocations that are gone."""
        with self._lock:
            live = {_Owner(*block) for block in _native.gpu_blocks()}
            live.update(_Owner(None, e.start, e.size) for e in self.memory.allocations())
            for owner in self._unknown.keys() - live:
                del self._unknown[owner]
            self._lent &= live
            self._next_sweep = max(_FEWEST_BEFORE_A_SWEEP, 2 * len(self._unknown))

    # Uploads to blocks with no memory behind them

    def keep_upload(self, written: ByteRange, source: int) -> None:
        """Remembers the host's bytes at `source`, if they are few and no write can go unseen."""
        address, size = written
        if size > LARGEST_UPLOAD or self.memory.is_torchs(address):
            return
        block = _native.gpu_block_at(address)
        has_memory = self.memory.arena and self.usable(written)
        if block is None or has_memory or _Owner(*block) in self._lent:
            return
        with self._lock:
            self.drop_upload(block.address, block.size)
            if len(self._uploads) >= _MOST_UPLOADS:
                self.drop_upload(next(iter(self._uploads)))
            self._uploads[block.address] = _Upload(block, address, ctypes.string_at(source, size))
            bisect.insort(self._upload_starts, block.address)

    def upload_at(self, span: ByteRange) -> bytes | None:
        """The span's bytes, if all of them lie in a remembered upload."""
        block = _native.gpu_block_at(span.address) if self._uploads else None
        upload = self._uploads.get(block.address) if block else None
        if upload is None or upload.block != block:
            return None
        offset = span.address - upload.address
        inside = 0 <= offset <= len(upload.data) - span.size
        return upload.data[offset : offset + span.size] if inside else None

    def drop_upload(self, address: int, size: int = 1) -> None:
        """Something writes to this range, and so perhaps anywhere in the blocks that it meets.

        This is all that a dry run's stand-in reports. An engine reports the same work in full.
        """
        if not self._uploads:
            return
        with self._lock:
            starts = self._upload_starts
            below = bisect.bisect_left(starts, address + size) - 1
            while below >= 0 and address < starts[below] + self._uploads[starts[below]].block.size:
                del self._uploads[starts.pop(below)]
                below -= 1

    def drop_uploads(self) -> None:
        """As `drop_upload`, for work whose targets cannot be told."""
        with self._lock:
            self._uploads.clear()
            self._upload_starts.clear()

    # The host's side

    def read_unknown(self, source: int = 0, *, patience: int | None = None) -> None:
        """The host is about to see values, from the address `source`, that nothing computed."""
        __tracebackhide__ = True
        if explaining_a_failure():
            return
        if scope.current().computes:
            why = self.why_unknown(ByteRange(source, 1)) or self.limits.describe(source)
            doubts.read_unknown(
                f"values that were not computed were read ({why})", patience=patience
            )
        else:
            doubts.read_unknown(None, patience=patience)

    def note_guess(self) -> None:
        """A read by the user's running expression is answered with a guess that sizes nothing."""
        self._guess = weakref.ref(scope.current()), _native.current_site()

    def _guessed_here(self) -> bool:
        """A guess reaches kernels as a scalar argument, as the range of a histogram's bins does."""
        if self._guess is None:
            return False
        guessing_scope, site = self._guess
        return guessing_scope() is scope.current() and site == _native.current_site()

    def host_may_be_made_up(self) -> bool:
        """Whether the host's bytes may stem from a read that got zeros or a guess."""
        return bool(scope.current().doubt) or self._guessed_here()
