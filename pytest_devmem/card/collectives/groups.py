"""Communicators. A rank's peers are other processes, or else mirrors of itself."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, final

from pytest_devmem.card.collectives import mailbox
from pytest_devmem.card.collectives.mailbox import ADDRESS_BYTES, RankLost

ID_BYTES = ADDRESS_BYTES + 8
_SECONDS_AFTER_A_LOSS = 20.0


class Part(NamedTuple):
    """What one rank gives another in one call."""

    call: str  # its name and its size, which must be the same on both sides
    data: bytes | None  # None if the values are unknown
    is_real: bool = True  # If not, the data are placeholders for unknown values.


class Job(Protocol):
    """What only the framework knows of the ranks."""

    def timeout(self) -> float:
        """How many seconds a rank waits for another."""

    def ended_ranks(self) -> tuple[list[int], int]:
        """Those of the whole job whose processes have ended, and how many ranks it has."""


class Member(NamedTuple):
    """Where a rank is."""

    address: bytes
    gpu: tuple[str, int]  # the processes that share it, and its number among their cards


def new_id() -> bytes:
    """What the ranks of a new communicator meet by. This process has to be one of them."""
    return mailbox.of_this_process().address + os.urandom(ID_BYTES - ADDRESS_BYTES)


@final
class Communicator:
    """One rank's end. With no `members`, every other rank does as this one does.

    Messages between two ranks keep their order, in one lane for collectives and one for the rest.
    """

    def __init__(
        self, rank: int, size: int, job: Job, name: object = None, members: Sequence[Member] = ()
    ) -> None:
        self.rank, self.size, self.is_mirrored = rank, size, not members
        self._job, self._name, self._members = job, name, members
        self._sent, self._awaited = Counter[tuple[str, int]](), Counter[tuple[str, int]]()
        self._splits, self._has_left = itertools.count(), False

    @classmethod
    def join(
        cls, name: bytes, rank: int, size: int, gpu: tuple[str, int], job: Job
    ) -> "Communicator":
        """Waits until all ranks have come. The one that made the id introduces them."""
        box, host = mailbox.of_this_process(), name[:ADDRESS_BYTES]

        def obstacle(seconds: float) -> str:
            ended, world = job.ended_ranks()
            # Which ranks a smaller group needs is not known before they have all come.
            if ended and (size == world or seconds > _SECONDS_AFTER_A_LOSS):
                return f"rank {ended[0]} of the job ended before it joined a communicator"
            if box.has_ended(host):
                return "the first rank of a new communicator has ended"
            return _too_late(seconds, job, "a new communicator")

        box.send(host, (name, "joins", rank), Member(box.address, gpu))
        if host == box.address:
            members = [box.receive((name, "joins", each), obstacle) for each in range(size)]
            for each, member in enumerate(members):
                box.send(member.address, (name, "members", each), members)
        members = box.receive((name, "members", rank), obstacle)
        for member in members:  # A link shows its other end when this process dies.
            box.send(member.address, "hello", None)
        if sharing := [n for n, each in enumerate(members) if each.gpu == gpu and n != rank]:
            raise RankLost(
                f"Duplicate GPU detected: ranks {rank} and {sharing[0]} both use GPU {gpu[1]}. "
                "Give each its own with torch.cuda.set_device, and simulate enough of them"
            )
        return cls(rank, size, job, name, members)

    def split(self, color: int, key: int) -> "Communicator | None":
        """The communicator of the ranks that give this color. A negative one stays out."""
        name, everyone = (self._name, next(self._splits), color), range(self.size)
        for peer in everyone:
            self.send("split", peer, (color, key))
        chosen = [self.expect("split", peer)() for peer in everyone]
        ranks = sorted(
            (each for each in everyone if chosen[each][0] == color), key=chosen.__getitem__
        )
        members = [self._members[each] for each in ranks]
        if color < 0:
            return None
        return Communicator(ranks.index(self.rank), len(ranks), self._job, name, members)

    def send(self, lane: str, peer: int, message: object) -> None:
        """It does not wait for the peer."""
        self._sent[lane, peer] += 1
        key = self._name, lane, self.rank, peer, self._sent[lane, peer]
        mailbox.of_this_process().send(self._members[peer].address, key, message)

    def expect(self, lane: str, peer: int) -> Callable[[], Any]:
        """Claims the peer's next message. The result waits for it, or raises RankLost."""
        self._awaited[lane, peer] += 1
        key = self._name, lane, peer, self.rank, self._awaited[lane, peer]
        box = mailbox.of_this_process()

        def obstacle(seconds: float) -> str:
            if box.has((self._name, "left", peer)) or box.has_ended(self._members[peer].address):
                return f"rank {peer} has ended or stopped, and rank {self.rank} still waits for it"
            return _too_late(seconds, self._job, f"rank {peer}")

        return lambda: box.receive(key, obstacle)

    def leave(self) -> None:
        """Tells the peers not to wait for this rank any more."""
        for member in () if self._has_left else self._members:
            mailbox.of_this_process().send(member.address, (self._name, "left", self.rank), None)
        self._has_left = True


def _too_late(seconds: float, job: Job, awaited: str) -> str:
    timeout = job.timeout()
    return f"timed out after {timeout:.0f} s of waiting for {awaited}" if seconds > timeout else ""
