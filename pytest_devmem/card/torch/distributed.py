"""What NCCL's stand-ins need of `torch.distributed`, for real ranks and for mirrors."""

import contextlib
import functools
import inspect
import os
import select
import sys
from collections.abc import Callable
from typing import Any, final

from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.card.simulated import SimulatedCard
from pytest_devmem.measure.imports import patch_on_import, when_imported

_GROUPS, _RENDEZVOUS = "torch.distributed.distributed_c10d", "torch.distributed.rendezvous"
_DEFAULT_TIMEOUT = 600.0


def _has_ended(pid: int) -> bool:
    try:
        process = os.pidfd_open(pid)
    except OSError:
        return True
    try:
        return bool(select.select([process], [], [], 0)[0])
    finally:
        os.close(process)


@final
class Ranks:
    """The `Job` of PyTorch's ranks.

    Attributes:
        newest_size: That of the latest group. Mirrors cannot say which of them a split takes.
    """

    newest_size, has_groups = 1, False
    _timeout = _DEFAULT_TIMEOUT
    _world: tuple[Any, int] = (None, 0)  # its store and its size

    def __init__(self, card: SimulatedCard) -> None:
        self._card, self.is_mirrored = card, card.world_size is not None
        self._pids: dict[int, int] = {}
        when_imported(_GROUPS, self._watch_groups)
        patch_on_import("torch.nn.parallel.distributed", _settle_before_new_buckets)
        if self.is_mirrored:
            when_imported(_RENDEZVOUS, _meet_nobody)

    def timeout(self) -> float:
        """That of the default group."""
        return self._timeout

    def ended_ranks(self) -> tuple[list[int], int]:
        """Each rank has left its process id in the default group's store."""
        store, size = self._world
        with contextlib.suppress(RuntimeError):  # The store has ended with its rank.
            for rank in (each for each in range(size) if each not in self._pids):
                if store.check([key := f"devmem/{rank}"]):
                    self._pids[rank] = int(store.get(key))
        return [rank for rank, pid in self._pids.items() if _has_ended(pid)], size

    def _watch_groups(self) -> None:
        module: Any = sys.modules[_GROUPS]
        _before(module, "_new_process_group_helper", self._new_group)
        _before(module, "split_group", self._split)

    def _new_group(self, given: dict[str, Any]) -> None:
        self.newest_size, self.has_groups = given["group_size"], True
        if given["backend"] != "nccl":
            from pytest_devmem.card.torch import gloo

            gloo.install(self._card)
        if not given["global_ranks_in_group"] and given["backend"] != "fake":
            self._pids, self._world = {}, (given["store"], given["group_size"])
            self._timeout = given["timeout"].total_seconds()
            given["store"].set(f"devmem/{given['group_rank']}", str(os.getpid()))

    def _split(self, given: dict[str, Any]) -> None:
        own = (ranks for ranks in given.get("split_ranks") or () if 0 in ranks)
        self.newest_size = len(next(own, [0]))


def _before(module: Any, name: str, note: Callable[[dict[str, Any]], None]) -> None:
    """Has `note` see the arguments of each call of a module's function, by name."""
    function = getattr(module, name)
    signature = inspect.signature(function)

    @functools.wraps(function)
    def noting(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        note(signature.bind(*args, **kwargs).arguments)
        return function(*args, **kwargs)

    setattr(module, name, noting)


def _settle_before_new_buckets(module: Any) -> None:
    """DDP's first buckets live until a watchdog, which wakes every 0.1 s, sees their work end.

    A simulated step can be quicker than that, and the peak would then hold both sets by chance.
    """
    from pytest_devmem.backends.torch.private import never_compiled

    torch, prepare = sys.modules["torch"], module.DistributedDataParallel._pre_forward

    @functools.wraps(prepare)
    @never_compiled
    def settling(model: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not (torch.compiler.is_dynamo_compiling() or model._has_rebuilt_buckets):
            may_rebuild = model.static_graph or not model.find_unused_parameters
            if may_rebuild and torch.is_grad_enabled() and model.device_type == "cuda":
                with contextlib.suppress(RuntimeError):  # Only NCCL's group has a watchdog.
                    model.process_group._wait_for_pending_works()
        return prepare(model, *args, **kwargs)

    module.DistributedDataParallel._pre_forward = settling


def _meet_nobody() -> None:
    """A store in this process takes the place of the server that would wait for the other ranks."""
    module: Any = sys.modules[_RENDEZVOUS]

    def create_store(host: str, port: int, rank: int, *args: Any, **kwargs: Any) -> Any:
        if rank:
            raise not_simulated(f"rank {rank} beside --devmem-world-size, which runs only rank 0,")
        return sys.modules["torch._C"]._distributed_c10d.HashStore()

    module._create_c10d_store = create_store
