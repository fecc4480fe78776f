"""PyTorch's tensors, on CPU:0 and on GPU:n."""

import contextlib
import sys
from collections.abc import Callable, Iterable
from typing import Any, final

from pytest_devmem import _native
from pytest_devmem._native import Role
from pytest_devmem.backends.torch import builds
from pytest_devmem.measure import op_hooks, runtime, scope
from pytest_devmem.measure.backend import Backend
from pytest_devmem.measure.sites import add_source, package_folder
from pytest_devmem.model.caveats import Unseen
from pytest_devmem.model.devices import CPU, EACH_GPU, NAMES

_BUDGET_KINDS = ("max_peak", "max_leak", "max_allocations", "max_transfer", "no_growth", "op")


@final
class TorchBackend(Backend):
    module = "torch"
    devices = (CPU, EACH_GPU)

    def start(self) -> None:
        # These import PyTorch, which by now costs nothing.
        from pytest_devmem.backends.torch import cuda, hooks, host, private, purposes

        self._torch: Any = sys.modules["torch"]
        # Not a library role: every op would be named after Module.__call__.
        add_source(package_folder("torch"), Role.skipped)
        self._host_unseen = host.track()
        hooks.install()
        self._hooks = hooks
        purposes.install()
        self._address_of = private.storage_address
        self._cuda: cuda.Observer | None = None
        self._gpus_out_of_reach = 0  # simulated ones, which this build cannot use
        if (cards := runtime.current().cards) and builds.why_not_traced():
            self._gpus_out_of_reach = cards.number
        elif builds.cuda_release():
            self._cuda = cuda.Observer()

    def gpus(self) -> list[str]:
        return ["GPU"] * self._torch.cuda.device_count() if self._cuda else []

    def clear_caches(self) -> None:
        if self._cuda:
            self._cuda.workspaces.clear()

    def watch(self) -> Callable[[], Iterable[Unseen]]:
        _native.set_stepping(False)  # No hook tells us of a step that raised an exception.
        on_gpus = self._cuda.watch() if self._cuda else self._watch_without_cuda()
        return lambda: [*self._host_unseen, *on_gpus()]

    def _watch_without_cuda(self) -> Callable[[], list[Unseen]]:
        """Tensors that kept to the CPU may have done so only for want of a CUDA build.

        A budget that names a GPU then measures nothing. Each kind of budget is listed, so that
        the host's budgets and the baseline are judged as ever.
        """
        tensors_before = self._hooks.tensors_seen

        def unseen() -> list[Unseen]:
            may_have_run = self._hooks.tensors_seen > tensors_before or not op_hooks.enabled()
            current = scope.current()
            is_skipped = current.doubt and not current.trusted
            if not may_have_run or is_skipped or _native.touched() > 1:
                return []
            reason = f"nothing ran on a GPU, and {builds.advice()}"
            gpus = NAMES[1 : self._gpus_out_of_reach + 1]
            return [Unseen(gpu, reason, kind) for gpu in gpus for kind in _BUDGET_KINDS]

        return unseen if self._gpus_out_of_reach else list

    def address_of(self, candidate: Any) -> int | None:
        return self._address_of(candidate) or None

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
        in_use = (n for n in range(cuda.device_count()) if self.reserved(NAMES[n + 1]))
        return {NAMES[n + 1]: cuda.mem_get_info(n)[0] for n in in_use}
