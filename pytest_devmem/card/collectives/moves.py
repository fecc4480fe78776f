"""Moves the bytes of collectives. A result is known only if all that it is made of is known."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, final

from pytest_devmem.card import doubts
from pytest_devmem.card.collectives.groups import Communicator, Part
from pytest_devmem.card.collectives.mailbox import RankLost
from pytest_devmem.card.memory import ByteRange
from pytest_devmem.card.values import LARGEST_PLACEHOLDER, Values

# It is given the ranks' bytes, and how many ranks each of those stands for.
Reduction = Callable[[Sequence[bytes], int], bytes | None]
_NOBODY = range(0)
_NOT_RUN = "they come from a rank that does not run under --devmem-world-size"


class Move(NamedTuple):
    """One rank's side of a call. Every size is that of one rank's share.

    It gives the bytes at `source` to the ranks in `to`: the same to each, or if it `scatters`, one
    share after another. Those of the ranks in `senders` arrive at `target`: reduced, or in a row.
    """

    group: Communicator
    name: str
    size: int
    source: int = 0
    to: range = _NOBODY
    target: int = 0
    senders: range = _NOBODY
    scatters: bool = False
    reduction: Reduction | None = None

    @property
    def is_between_two(self) -> bool:
        """True for a send or a receive, which the other ranks have no part in."""
        return self.name == "send"

    @property
    def written(self) -> ByteRange:
        """All that it writes."""
        return ByteRange(self.target, self.size * (1 if self.reduction else len(self.senders)))


@final
class Mover:
    """A collective waits for its peers at once. A receive waits only when its values are needed."""

    def __init__(self, values: Values) -> None:
        self._values = values

    def run(self, moves: Sequence[Move]) -> None:
        """Does the calls of one group. All give before any takes, so their order cannot block."""
        __tracebackhide__ = True
        own = [self._give(move) for move in moves]
        sent = [(m, part) for m, part in zip(moves, own, strict=True) if m.is_between_two and part]
        for move, part in zip(moves, own, strict=True):
            if not move.senders:
                continue
            if move.group.is_mirrored:
                self._mirror(move, part, sent)
                continue
            lane = "pair" if move.is_between_two else "all"
            awaited = [move.group.expect(lane, peer) for peer in move.senders]
            take = functools.partial(self._take, move, awaited)
            is_kept = move.is_between_two and move.size and self._values.allows((), [move.written])
            if not (is_kept and self._values.put_off(move.written, take)):
                take()

    def _give(self, move: Move) -> Part | None:
        """Sends this rank's shares, and gives the one that a mirror of it would send back."""
        group, lane = move.group, "pair" if move.is_between_two else "all"
        if not move.to:
            return None
        own = self._part(move, group.rank if move.scatters else 0)
        for peer in () if group.is_mirrored else move.to:
            group.send(lane, peer, self._part(move, peer) if move.scatters else own)
        return own

    def _part(self, move: Move, index: int) -> Part:
        span, call = ByteRange(move.source + index * move.size, move.size), _call(move)
        if not span.size:
            return Part(call, b"")
        if self._values.allows([span], ()):
            return Part(call, ctypes.string_at(*span))
        has_placeholders = self._values.holds_placeholders(span)
        return Part(call, ctypes.string_at(*span) if has_placeholders else None, is_real=False)

    def _take(self, move: Move, awaited: Sequence[Callable[[], Part]]) -> None:
        __tracebackhide__ = True
        parts = [wait() for wait in awaited]
        for peer, part in zip(move.senders, parts, strict=True):
            if part.call != _call(move):
                raise RankLost(
                    f"the ranks disagree: rank {move.group.rank} called {_call(move)}, "
                    f"and rank {peer} called {part.call}"
                )
        self._write(move, parts, 1, "another rank's were not computed")

    def _mirror(self, move: Move, own: Part | None, sent: list[tuple[Move, Part]]) -> None:
        if move.is_between_two:  # In a ring, a rank is sent what it sends.
            alike = [each for each in sent if each[0].size == move.size]
            alike.sort(key=lambda each: each[0].to != move.senders)
            own = alike[0][1] if alike else None
        self._write(move, [own or Part("", None)], len(move.senders), "" if own else _NOT_RUN)

    def _write(self, move: Move, parts: list[Part], times: int, why: str) -> None:
        values, span = self._values, move.written
        if not span.size:
            return
        is_real = all(part.is_real for part in parts) and values.allows((), [span])
        is_kept = is_real or (
            span.size <= LARGEST_PLACEHOLDER and span.address in values.memory.arena
        )
        shares = [part.data for part in parts if part.data is not None]
        data = None
        if is_kept and len(shares) == len(parts):
            data = move.reduction(shares, times) if move.reduction else b"".join(shares) * times
        if data is not None:
            ctypes.memmove(span.address, data, span.size)
        if data is not None and is_real:
            values.learn(span)
        else:
            doubts.note_left_out()
            why = values.why_unknown(ByteRange(move.source, 1)) or (why if data is None else "")
            values.forget(span, why, placeholders=data is not None)


def _call(move: Move) -> str:
    return f"{move.name} on {move.size:,} B"
