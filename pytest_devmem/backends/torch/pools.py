"""The private pools of CUDA graphs and of `torch.cuda.MemPool`.

Nothing else can use what such a pool holds, so its segments count for as long as its owner lives.
"""

import contextlib
import functools
import gc
import weakref
from collections.abc import Iterator
from typing import Any, final

import torch

from pytest_devmem._native import Booking, Source


@final
class _Pool:
    def __init__(self) -> None:
        self._segments: dict[tuple[int, int, int], Booking] = {}

    def book(self, identity: tuple[int, int]) -> None:
        """Brings the ledger up to date with the pool's segments."""
        for segment in torch.cuda.memory_snapshot(identity):
            device, start = segment["device"] + 1, segment["address"]
            # An expandable segment grows at its end, so only the new part is booked.
            while booked := next(
                (key[2] for key in self._segments if key[:2] == (device, start)), 0
            ):
                start += booked
            if (size := segment["address"] + segment["total_size"] - start) > 0:
                self._segments[device, start, size] = Booking(device, start, size, Source.pool)


@final
class PrivatePools:
    """Books a pool whenever PyTorch stops allocating into it.

    Attributes:
        graphs: The graphs that have begun a capture, each with its pool once that has ended.
    """

    def __init__(self) -> None:
        self._pools = weakref.WeakValueDictionary[tuple[int, int], _Pool]()
        self._of_mem_pools = weakref.WeakKeyDictionary[Any, _Pool]()
        self.graphs = weakref.WeakKeyDictionary[Any, _Pool | None]()
        if torch.cuda.is_initialized():
            older = (
                each for each in gc.get_objects() if issubclass(type(each), torch.cuda.CUDAGraph)
            )
            self.graphs.update(dict.fromkeys(older))
        self._watch_graphs(torch.cuda.CUDAGraph)
        self._watch_mem_pools()

    def _booked(self, identity: tuple[int, int]) -> _Pool:
        pool = self._pools.setdefault(identity, _Pool())
        pool.book(identity)
        return pool

    def _watch_graphs(self, kind: Any) -> None:
        begin, end, reset = kind.capture_begin, kind.capture_end, kind.reset

        @functools.wraps(begin)
        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
            self.graphs.setdefault(graph, None)
            return begin(graph, *args, **kwargs)

        @functools.wraps(end)
        def capture_end(graph: Any) -> None:
            end(graph)
            self.graphs[graph] = self._booked(graph.pool())

        @functools.wraps(reset)
        def resetting(graph: Any) -> None:
            reset(graph)
            self.graphs.pop(graph, None)

        kind.capture_begin, kind.capture_end, kind.reset = capture_begin, capture_end, resetting

    def _watch_mem_pools(self) -> None:
        use = torch.cuda.use_mem_pool

        @functools.wraps(use)
        @contextlib.contextmanager
        def use_mem_pool(pool: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
            try:
                with use(pool, *args, **kwargs):
                    yield
            finally:
                self._of_mem_pools[pool] = self._booked(pool.id)

        torch.cuda.use_mem_pool = torch.cuda.memory.use_mem_pool = use_mem_pool
