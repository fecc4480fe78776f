"""NCCL's C functions, under PyTorch's own process group, which decides what stays alive."""

import ctypes
import functools
import inspect
import platform
import struct
import threading
from collections.abc import Callable
from typing import Any, final

from pytest_devmem import _native
from pytest_devmem.card import doubts
from pytest_devmem.card.collectives import groups
from pytest_devmem.card.collectives.groups import ID_BYTES, Communicator, Member
from pytest_devmem.card.collectives.mailbox import RankLost, of_this_process
from pytest_devmem.card.collectives.moves import Move, Mover, Reduction
from pytest_devmem.card.memory import ByteRange
from pytest_devmem.card.simulated import SimulatedCard
from pytest_devmem.card.torch.calls import Calls, Int, set_int, set_word
from pytest_devmem.card.torch.distributed import Ranks
from pytest_devmem.card.torch.libraries.sizes import size_query
from pytest_devmem.card.workspaces import nccl
from pytest_devmem.measure import runtime, scope

_REMOTE_ERROR, _WHOLE_ID = 6, 128
_ITEM_SIZES = (1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1)  # by ncclDataType_t
_SUM, _BUILT_IN_OPS, _ON_THE_HOST = 0, 5, 1
# The id is passed by value. On x86-64 it follows the six registers, and on Arm it has an address.
_ON_X86 = platform.machine() == "x86_64"
_JOINING = "result size rank _ _ _ a b c d" if _ON_X86 else "result size a rank"


class _Thread(threading.local):
    depth = 0  # of ncclGroupStart

    def __init__(self) -> None:
        self.moves: list[tuple[int, Move]] = []  # each with its stream


@final
class _Rank:
    """A communicator, with what its buffers depend on."""

    def __init__(self, group: Communicator, gpu: int) -> None:
        self.group, self.gpu, self.peers = group, gpu, set[int]()


@final
class _Nccl:
    """Each public method stands in for the C function of that name."""

    def __init__(self, card: SimulatedCard, job: Ranks) -> None:
        self._card, self._job, self._mover = card, job, Mover(card.values)
        self._ranks: dict[int, _Rank] = {}
        self._factors: dict[int, bytes | None] = {}  # of the sums that multiply first
        self._thread, self._last_error = _Thread(), ctypes.create_string_buffer(1024)
        self._reduce = card.function("torch", "reduce", None)
        runtime.pollers.append(self._leave_if_stopped)

    def _leave_if_stopped(self) -> None:
        """A test that stopped at a read makes no more calls, though its process lives on."""
        current = scope.current()
        for rank in [*self._ranks.values()] if current.doubt and not current.trusted else ():
            rank.group.leave()

    def _reporting(self, function: Callable[..., int | None]) -> Callable[..., int | None]:
        """PyTorch asks for the text of a failure, and puts it into its own error."""

        @functools.wraps(function)
        def call(*args: Any) -> int | None:
            __tracebackhide__ = True
            try:
                return function(*args)
            except RankLost as error:
                self._last_error.value = str(error).encode()
                for rank in [*self._ranks.values()]:
                    rank.group.leave()
                return _REMOTE_ERROR

        return call

    def ncclGetLastError(self) -> int:
        return ctypes.addressof(self._last_error)

    # Communicators

    def ncclGetUniqueId(self, result: int) -> None:
        name = b"" if self._job.is_mirrored else groups.new_id()
        ctypes.memmove(result, name.ljust(_WHOLE_ID, b"\0"), _WHOLE_ID)

    def _join(self, result: int, size: int, rank: int, **words: int) -> None:
        __tracebackhide__ = True
        name = (
            struct.pack("4q", *words.values())
            if _ON_X86
            else ctypes.string_at(words["a"], ID_BYTES)
        )
        gpu = self._card.shared.physical(_native.simulated_device())
        if self._job.is_mirrored or size == 1:
            self._add(result, Communicator(rank, size, self._job), gpu)
        else:
            place = self._card.shared.occupancy.path, gpu
            self._add(result, Communicator.join(name, rank, size, place, self._job), gpu)

    def ncclCommInitRankScalable(self, result: int, size: Int, rank: Int, _: Int, ids: int) -> None:
        a, b, c, d = struct.unpack("4q", ctypes.string_at(ids, ID_BYTES))
        self._join(
            result, size, rank, **({"a": a, "b": b, "c": c, "d": d} if _ON_X86 else {"a": ids})
        )

    def ncclCommInitAll(self, results: int, size: Int, devices: int) -> None:
        numbers = (ctypes.c_int * size).from_address(devices) if devices else range(size)
        gpus, name = [*map(self._card.shared.physical, numbers)], groups.new_id()
        members = [Member(of_this_process().address, ("", gpu)) for gpu in gpus]
        for rank, gpu in enumerate(gpus):
            self._add(results + 8 * rank, Communicator(rank, size, self._job, name, members), gpu)

    def ncclCommSplit(self, handle: int, color: Int, key: Int, result: int) -> None:
        __tracebackhide__ = True
        old = self._ranks[handle]
        if old.group.is_mirrored:
            size = min(self._job.newest_size, old.group.size)
            new = Communicator(key if key < size else 0, size, self._job) if color >= 0 else None
        else:
            new = old.group.split(color, key)
        set_word(result, 0)
        if new:
            self._add(result, new, old.gpu)

    def _add(self, result: int, group: Communicator, gpu: int) -> None:
        set_word(result, handle := _native.new_handle())
        self._ranks[handle] = _Rank(group, gpu)
        self._charge(gpu)

    def _charge(self, gpu: int) -> None:
        own = [rank for rank in self._ranks.values() if rank.gpu == gpu]
        sizes = [nccl.communicator(self._card.model, r.group.size, len(r.peers)) for r in own]
        estimate, low, high = (sum(size[end] or 0 for size in sizes) for end in range(3))
        self._card.shared.occupancy.set_extra(gpu, (estimate, low, high))
        if high:
            doubts.note_extra("communicators", (estimate, low, high))

    def ncclCommDestroy(self, handle: int) -> None:
        if rank := self._ranks.pop(handle, None):
            rank.group.leave()
            self._charge(rank.gpu)

    ncclCommAbort = ncclCommDestroy

    def ncclCommCount(self, handle: int, result: int) -> None:
        set_int(result, self._ranks[handle].group.size)

    def ncclCommUserRank(self, handle: int, result: int) -> None:
        set_int(result, self._ranks[handle].group.rank)

    # Reductions

    def ncclRedOpCreatePreMulSum(self, result: int, factor: int, kind: Int, where: Int) -> None:
        span, op = (
            ByteRange(factor, _ITEM_SIZES[kind]),
            max(self._factors, default=_BUILT_IN_OPS) + 1,
        )
        is_known = where == _ON_THE_HOST or self._card.values.allows([span], ())
        self._factors[op] = ctypes.string_at(*span) if is_known else None
        set_int(result, op)

    def ncclRedOpDestroy(self, op: Int) -> None:
        self._factors.pop(op, None)

    def _reduction(self, kind: int, op: int) -> Reduction:
        factor, reduce = self._factors.get(op, b""), self._reduce
        if reduce is None or factor is None:
            return lambda shares, times: None
        return lambda shares, times: reduce(shares, times, kind, _SUM if factor else op, factor)

    # Calls that move data

    def ncclGroupStart(self) -> None:
        self._thread.depth += 1

    def ncclGroupEnd(self) -> int:
        __tracebackhide__ = True
        self._thread.depth = max(0, self._thread.depth - 1)
        return self._launch()

    def _launch(self) -> int:
        __tracebackhide__ = True
        if self._thread.depth or not self._thread.moves:
            return 0
        (streams, moves), self._thread.moves = zip(*self._thread.moves, strict=True), []
        return self._card.queue(streams[0], functools.partial(self._mover.run, moves))

    def _queue(self, handle: int, stream: int, name: str, size: int, **sides: Any) -> int:
        """A side that is given as None is all the ranks, and a number is that one."""
        __tracebackhide__ = True
        rank = self._ranks[handle]
        for side in {"to", "senders"} & sides.keys():
            peer = sides[side]
            sides[side] = range(rank.group.size) if peer is None else range(peer, peer + 1)
            is_direct = name in ("send", "all_to_all", "gather")
            if is_direct and (new := {*sides[side]} - rank.peers - {rank.group.rank}):
                rank.peers |= new
                self._charge(rank.gpu)
        self._thread.moves.append((stream, Move(rank.group, name, size, **sides)))
        return self._launch()

    def ncclAllReduce(
        self, source: int, target: int, count: int, kind: Int, op: Int, handle: int, stream: int
    ) -> int:
        sides = {"to": None, "senders": None, "reduction": self._reduction(kind, op)}
        size = count * _ITEM_SIZES[kind]
        return self._queue(
            handle, stream, "all_reduce", size, source=source, target=target, **sides
        )

    def ncclReduceScatter(
        self, source: int, target: int, count: int, kind: Int, op: Int, handle: int, stream: int
    ) -> int:
        sides = {"to": None, "senders": None, "reduction": self._reduction(kind, op)}
        name, size = "reduce_scatter", count * _ITEM_SIZES[kind]
        return self._queue(
            handle, stream, name, size, source=source, target=target, scatters=True, **sides
        )

    def ncclReduce(
        self,
        source: int,
        target: int,
        count: int,
        kind: Int,
        op: Int,
        root: Int,
        handle: int,
        stream: int,
    ) -> int:
        sides = {"source": source, "to": root, "reduction": self._reduction(kind, op)}
        if self._ranks[handle].group.rank == root:
            sides |= {"target": target, "senders": None}
        return self._queue(handle, stream, "reduce", count * _ITEM_SIZES[kind], **sides)

    def ncclGather(
        self, source: int, target: int, count: int, kind: Int, root: Int, handle: int, stream: int
    ) -> int:
        sides: dict[str, int | None] = {"source": source, "to": root}
        if self._ranks[handle].group.rank == root:
            sides |= {"target": target, "senders": None}
        return self._queue(handle, stream, "gather", count * _ITEM_SIZES[kind], **sides)

    def ncclBroadcast(
        self, source: int, target: int, count: int, kind: Int, root: Int, handle: int, stream: int
    ) -> int:
        if self._ranks[handle].group.rank != root:
            sides: dict[str, int | None] = {"target": target, "senders": root}
        else:
            sides = {"source": source, "to": None, "target": target, "senders": root}
        return self._queue(handle, stream, "broadcast", count * _ITEM_SIZES[kind], **sides)

    def ncclBcast(
        self, data: int, count: int, kind: Int, root: Int, handle: int, stream: int
    ) -> int:
        return self.ncclBroadcast(data, data, count, kind, root, handle, stream)

    def ncclAllGather(
        self, source: int, target: int, count: int, kind: Int, handle: int, stream: int
    ) -> int:
        sides = {"source": source, "to": None, "target": target, "senders": None}
        return self._queue(handle, stream, "all_gather", count * _ITEM_SIZES[kind], **sides)

    def ncclAlltoAll(
        self, source: int, target: int, count: int, kind: Int, handle: int, stream: int
    ) -> int:
        sides = {"source": source, "to": None, "target": target, "senders": None, "scatters": True}
        return self._queue(handle, stream, "all_to_all", count * _ITEM_SIZES[kind], **sides)

    def ncclSend(
        self, source: int, count: int, kind: Int, peer: Int, handle: int, stream: int
    ) -> int:
        return self._queue(
            handle, stream, "send", count * _ITEM_SIZES[kind], source=source, to=peer
        )

    def ncclRecv(
        self, target: int, count: int, kind: Int, peer: Int, handle: int, stream: int
    ) -> int:
        size = count * _ITEM_SIZES[kind]
        return self._queue(handle, stream, "send", size, target=target, senders=peer)


def install(calls: Calls, card: SimulatedCard, job: Ranks) -> None:
    """Adds the rules for NCCL. Its own allocator and its one-sided calls stay unsimulated."""
    library = _Nccl(card, job)
    for name, method in inspect.getmembers(library):
        if name.startswith("nccl"):
            calls.serve(name, library._reporting(method))
    joining = size_query(_JOINING, library._join, ("size", "rank"))
    calls.serve("ncclCommInitRank ncclCommInitRankConfig", library._reporting(joining))
    calls.succeed("ncclCommFinalize ncclCommDeregister")
    calls.makes_handle("ncclCommRegister", 3)
    calls.writes("ncclCommGetAsyncError", 1, bytes(4))  # PyTorch's watchdog asks all the time.
