"""PyTorch's tensors, on CPU:0 and on GPU:n."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, final

from pytest_devmem import _native
from pytest_devmem._native import Role
from pytest_devmem.backends.torch import builds
from pytest_devmem.measure import modules, op_hooks, runtime, scope
from pytest_devmem.measure.backend import Backend
from pytest_devmem.measure.registry import gpus_ever_used
from pytest_devmem.measure.sites import add_source, package_folder
from pytest_devmem.model.caveats import Unseen
from pytest_devmem.model.devices import CPU, EACH_GPU, NAMES

_BUDGET_KINDS = (
    "max_peak",
    "max_leak",
    "max_allocations",
    "max_transfer",
    "max_reserved",
    "fits",
    "no_growth",
    "scaling",
    "op",
)


@final
class TorchBackend(Backend):
    module = "torch"
    devices = (CPU, EACH_GPU)

    def start(self) -> None:
        # These import PyTorch, which by now costs nothing.
        from pytest_devmem.backends.torch import cuda, graphs, hooks, host, private, purposes

        self._torch: Any = sys.modules["torch"]
        # Not a library role: every op would be named after Module.__call__.
        add_source(package_folder("torch"), Role.skipped)
        self._host_unseen = host.track()
        hooks.install()
        self._hooks = hooks
        purposes.install()
        self._address_of = private.storage_address
        self._kept_by = graphs.kept_by
        self._problem = builds.why_not_traced()
        # The observer patches C++ objects, which only in a supported build are as it expects.
        self._cuda = None if self._problem else cuda.Observer()

    def gpus(self) -> list[str]:
        return ["GPU"] * int(self._torch.cuda.device_count())

    def clear_caches(self) -> None:
        if self._cuda:
            self._cuda.clear_workspaces()

    def empty_pools(self) -> None:
        if self._cuda:
            self._cuda.cache.empty()

    def fill_pools(self) -> Callable[[], None] | None:
        return self._cuda.cache.fill() if self._cuda else None

    def limit_pools(self, size: int | None) -> None:
        if self._cuda:
            self._cuda.cache.limit(size)

    def watch(self) -> Callable[[], Iterable[Unseen]]:
        _native.set_stepping(False)  # No hook tells us of a step that raised an exception.
        if not _native.wants_stacks():
            modules.forget_the_dead()
        if self._cuda:
            on_gpus = self._cuda.watch()
        elif cards := runtime.current().cards:
            on_gpus = functools.partial(self._out_of_reach, cards.number, self._hooks.tensors_seen)
        else:
            on_gpus = self._unobserved
        return lambda: [*self._host_unseen, *on_gpus()]

    def _unobserved(self) -> list[Unseen]:
        """An unsupported build can use a real card, and nothing books what it takes there."""
        in_use = self._torch.cuda.is_initialized()
        return [Unseen(EACH_GPU, self._problem)] if self._problem and in_use else []

    def _out_of_reach(self, gpus: int, tensors_before: int) -> list[Unseen]:
        """In a dry run, tensors may have kept to the CPU only for want of a CUDA build.

        A budget that names a GPU then measures nothing. Each kind of budget is listed, so that
        the host's budgets and the baseline are judged as ever.
        """
        may_have_run = self._hooks.tensors_seen > tensors_before or not op_hooks.enabled()
        is_skipped = scope.current().doubt and not scope.current().trusted
        if not may_have_run or is_skipped or _native.touched() > 1:
            return []
        reason = f"nothing ran on a GPU, and {builds.advice()}"
        return [Unseen(gpu, reason, kind) for gpu in NAMES[1 : gpus + 1] for kind in _BUDGET_KINDS]

    def address_of(self, candidate: Any) -> int | None:
        return self._address_of(candidate) or None

    def kept_by(self, candidate: object) -> tuple[list[object], list[object]]:
        return self._kept_by(candidate)

    def cached_blocks(self) -> dict[int, str]:
        return dict.fromkeys(_native.cached_tensors(), "workspaces of cuBLAS and cuDNN")

    def reserved(self, device: str) -> int | None:
        number, cuda = NAMES.index(device) - 1, self._torch.cuda
        if self._cuda and cuda.is_initialized() and 0 <= number < cuda.device_count():
            with contextlib.suppress(RuntimeError):  # A pluggable allocator keeps no statistics.
                return int(cuda.memory_reserved(number)) or None
        return None

    def driver_free(self) -> dict[str, int]:
        cuda = self._torch.cuda
        if not self._cuda or runtime.current().simulated or not cuda.is_initialized():
            return {}
        in_use = (n for n in gpus_ever_used() if n < cuda.device_count())
        return {NAMES[n + 1]: cuda.mem_get_info(n)[0] for n in in_use}
