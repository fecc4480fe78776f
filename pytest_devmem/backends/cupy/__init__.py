"""CuPy's device memory, as GPU:n."""

import sys
from collections.abc import Callable
from typing import Any, final

from pytest_devmem import _native
from pytest_devmem.measure import runtime
from pytest_devmem.measure.backend import Backend, DeviceClock, Overwrite, Settings
from pytest_devmem.measure.import_costs import uncharged
from pytest_devmem.measure.registry import gpus_ever_used
from pytest_devmem.model.caveats import Unseen
from pytest_devmem.model.devices import EACH_GPU, NAMES


@final
class CupyBackend(Backend):
    module = "cupy"
    devices = (EACH_GPU,)

    def start(self) -> None:
        # These import CuPy, which by now costs nothing.
        from pytest_devmem.backends.cupy import (
            caches,
            debug,
            direct,
            hooks,
            private,
            programs,
            state,
            transfers,
        )
        from pytest_devmem.backends.cupy.allocators import Allocators

        self._cupy: Any = sys.modules["cupy"]
        self._gpus: list[str] | None = None
        private.check_version(self._cupy.__version__)
        self._allocators = Allocators()
        self._debug = debug.DebugAdaptor()
        self._programs = programs
        self._capturing = state.under_way
        self._plans = caches.PlanCaches()
        self._counts_transfers = transfers.watch()
        direct.watch()
        with uncharged():  # CuPy would read its headers in the first test that needs a kernel.
            self._cupy._core.core._get_header_source()
        state.watch()
        hooks.install()
        programs.watch()

    def gpus(self) -> list[str]:
        if self._gpus is None:
            cuda = self._cupy.cuda.runtime
            try:
                cards = map(cuda.getDeviceProperties, range(cuda.getDeviceCount()))
                self._gpus = [card["name"].decode() for card in cards]
            except cuda.CUDARuntimeError:
                self._gpus = []
        return self._gpus

    def configure(self, settings: Settings) -> None:
        self._allocators.use_bfc(settings.bfc)
        self._debug.configure(guard=settings.guard, nan=settings.nan)
        wanted = (settings.guard or settings.nan) and runtime.current().computes_values
        _native.set_gpu_adaptor(self._debug if wanted else None)

    def clear_caches(self) -> None:
        # Asking would start CUDA, after which no forked child could use it. And destroying a plan
        # calls cudaFree, when a graph may be about to use that plan.
        if gpus_ever_used() and not self._capturing():
            self._plans.clear()

    def empty_pools(self) -> None:
        self._allocators.empty_pools()

    def fill_pools(self) -> Callable[[], None]:
        return self._allocators.fill_pool().clear

    def limit_pools(self, size: int | None) -> None:
        self._allocators.limit_pool(size, len(self.gpus()))

    def mark_caches(self) -> Callable[[], None]:
        from pytest_devmem.backends.cupy import caches

        return caches.mark()

    def watch(self) -> Callable[[], list[Unseen]]:
        intact = self._allocators.installed()

        def close() -> list[Unseen]:
            unseen = []
            if not (intact and self._allocators.installed()):
                unseen.append(Unseen(EACH_GPU, "compiled code replaced CuPy's allocator"))
            if not self._counts_transfers:
                reason = "CuPy's copies cannot be observed in this build"
                unseen.append(Unseen(EACH_GPU, reason, "max_transfer"))
            return unseen

        return close

    def address_of(self, candidate: Any) -> int | None:
        if issubclass(type(candidate), self._cupy.ndarray):
            candidate = candidate.data
        return int(candidate.ptr) if type(candidate) is self._cupy.cuda.MemoryPointer else None

    def cached_blocks(self) -> dict[int, str]:
        return dict.fromkeys(self._plans.addresses(), "FFT plans")

    def reserved(self, device: str) -> int | None:
        pool: Any = getattr(self._allocators.current(), "__self__", None)
        number = NAMES.index(device) - 1
        if not hasattr(pool, "total_bytes") or number not in gpus_ever_used():
            return None
        with self._cupy.cuda.Device(number):
            return int(pool.total_bytes())

    def driver_free(self) -> dict[str, int]:
        if runtime.current().simulated:
            return {}
        return {NAMES[n + 1]: self._cupy.cuda.Device(n).mem_info[0] for n in gpus_ever_used()}

    def overwrites(self) -> list[Overwrite]:
        return self._debug.take_overwrites()

    def clock(self) -> DeviceClock | None:
        from pytest_devmem.backends.cupy.clock import EventClock

        return None if runtime.current().simulated else EventClock()

    def program_cache_hits(self) -> int:
        return self._plans.hits()

    def unload_programs(self) -> None:
        self.clear_caches()
        self._programs.unload_kernels()
