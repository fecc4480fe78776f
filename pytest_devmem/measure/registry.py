"""The backends of this process. Once started they stay: their blocks may be freed at any time."""

import functools
import gc
import importlib
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Protocol, final

from pytest_devmem import _native
from pytest_devmem._native import Role
from pytest_devmem.measure import import_costs, op_hooks, own_calls, runtime
from pytest_devmem.measure.backend import Backend, Program, Settings
from pytest_devmem.measure.driver import real_gpus
from pytest_devmem.measure.imports import is_importable, is_loaded, keep_watching, when_imported
from pytest_devmem.measure.sites import add_source, package_folder
from pytest_devmem.model import devices
from pytest_devmem.model.caveats import Unseen
from pytest_devmem.model.devices import CPU, EACH_GPU, NAMES

_UNTRACKED = {"jax": "JAX", "tensorflow": "TensorFlow", "numba": "Numba"}


def gpus_ever_used() -> list[int]:
    """Asking CUDA about any other GPU would create a context on it."""
    mask = _native.ever_touched() >> 1
    return [n for n in range(mask.bit_length()) if mask >> n & 1]


def _spare(gpu: int) -> int:
    return max(0, _native.pooled(gpu + 1) - _native.memory_info(gpu + 1).current)


def _skip_with_inner_functions(code: CodeType) -> None:
    _native.skip_code(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _skip_with_inner_functions(constant)


def _never_blame(backend: Backend) -> None:
    """Keeps the library's files and the backend's own methods out of sites."""
    for path in backend.source_files():
        add_source(os.path.abspath(path), Role.library)
    # Only the methods, since the rest of their file may be a conftest with the user's fixtures.
    for kind in type(backend).__mro__:
        for member in vars(kind).values():
            if inspect.isfunction(function := getattr(member, "__func__", member)):
                _skip_with_inner_functions(function.__code__)


class Watcher(Protocol):
    """An open window."""

    def watch(self, backend: Backend) -> None:
        """Starts to watch a backend that has only now begun."""


class DeviceTimer(Protocol):
    """Times the running thread's call on a GPU. The host's compiling is to be left out of that."""

    def pause(self) -> None:
        """Counts the time so far, and stops."""

    def restart(self) -> None:
        """Counts from now on. The time since the last start is dropped, unless it was paused."""


@final
class Registry:
    """Starts each backend when its library is imported, and asks all of them at once."""

    def __init__(self) -> None:
        self.known: dict[str, Backend] = {}
        self.active: list[Backend] = []
        self.unseen: list[Unseen] = []  # the devices of backends that could not start
        self.watchers = weakref.WeakSet[Watcher]()
        self.may_see_gpus = False  # An active backend can allocate on one.
        self.settings = Settings()
        self.program_listeners: list[Callable[[Program], None]] = []
        self.upload_listeners: list[Callable[[int, int], None]] = []  # start and end, in ns
        self.device_timer: DeviceTimer | None = None  # set while a profiler takes device times
        self.pool_limit: int | None = None
        # What each GPU's pools held beyond the live blocks, when they had just been emptied.
        self._pinned: dict[int, int] = {}
        self._most_gpus, self._settled_at = 0, -1
        add_source(package_folder("pytest_devmem"), Role.skipped)
        add_source("<frozen importlib", Role.skipped)
        import_costs.install()

    def add(self, backends: Iterable[Backend]) -> None:
        """The first backend for a module wins."""
        for runner in {"_pytest", "pluggy"} & sys.modules.keys():
            add_source(package_folder(runner), Role.runner)
        if not op_hooks.enabled():
            _native.stop_counting_ops()
        keep_watching()
        for backend in backends:
            if self.known.setdefault(backend.module, backend) is backend:
                when_imported(backend.module, functools.partial(self._start, backend))

    def _start(self, backend: Backend) -> None:
        if backend in self.active:
            return
        try:
            _never_blame(backend)
            backend.start()
            backend.configure(self.settings)
            if self.pool_limit:
                backend.limit_pools(self.pool_limit)
            if backend.module not in ("cupy", "torch"):  # Asking these two would start CUDA.
                self._most_gpus = max(self._most_gpus, len(backend.gpus()))
        except Exception as error:  # It must not break the user's import.
            self.unseen += unseen_by(backend, f"could not start: {error}")
        else:
            self.active.append(backend)
            self.may_see_gpus |= backend.devices != (CPU,)
            for watcher in list(self.watchers):
                watcher.watch(backend)

    def configure(self, settings: Settings) -> None:
        """Gives the settings to each backend, also to those that start later."""
        self.settings = settings
        for backend in self.active:
            backend.configure(settings)

    def settle(self) -> None:
        """Removes what earlier work could add to the next peak, or take from it."""
        for backend in self.active:
            with own_calls.Ignored():
                backend.clear_caches()
        # If no host memory has been left since the last time, no new garbage holds any.
        if _native.ever_touched() > 1 or _native.memory_info(0).current != self._settled_at:
            gc.collect(1)
            self._settled_at = _native.memory_info(0).current

    def empty_pools(self) -> None:
        """Afterwards, what the pools take from a card owes nothing to what they had cached."""
        gpus = gpus_ever_used() if self.may_see_gpus else ()
        if any(map(_spare, gpus)):
            for backend in self.active:
                with own_calls.Ignored():
                    backend.empty_pools()
        self._pinned = {gpu: _spare(gpu) for gpu in gpus}

    def fill_pools(self) -> Callable[[], None]:
        """Until the result is called, no new block fits into a gap between older ones."""
        undo: list[Callable[[], None] | None] = []
        for backend in self.active if any(self._pinned.values()) else ():
            with own_calls.Ignored(), import_costs.uncharged():
                undo.append(backend.fill_pools())
        self.empty_pools()

        def release() -> None:
            for each in filter(None, undo):
                each()

        return release

    def older_pools(self) -> dict[int, int]:
        """By the ledger's device, the part of the pools that a window opened now is not charged."""
        if not (self.may_see_gpus and (gpus := gpus_ever_used())):
            return {}
        live = {gpu: _native.memory_info(gpu + 1).current for gpu in gpus}
        return {gpu + 1: live[gpu] + self._pinned.get(gpu, 0) for gpu in gpus}

    def limit_pools(self, size: int | None) -> None:
        """Gives the limit to each backend, also to those that start later."""
        self.pool_limit = size
        for backend in self.active:
            with own_calls.Ignored():
                backend.limit_pools(size)

    def gpus(self) -> list[str]:
        """The GPUs' names. This imports CuPy if no library that is loaded sees one."""
        if cards := runtime.current().cards:
            return [cards.name] * cards.number
        # Asking a library would start CUDA, after which no forked child could use it.
        names = real_gpus() or max((each.gpus() for each in self.active), key=len, default=[])
        if not names and "cupy" not in sys.modules and is_importable("cupy"):
            try:
                importlib.import_module("cupy")
            except ImportError:
                return []
            return self.gpus()
        # After a fault, CUDA may no longer list even the GPUs that have been used.
        names = names or ["GPU"] * max(_native.ever_touched().bit_length() - 1, 0)
        self._most_gpus = max(self._most_gpus, len(names))
        return names

    def gpu_count(self) -> int:
        """How many GPUs there are, as far as is known without importing or starting anything."""
        if cards := runtime.current().cards:
            return cards.number
        return max(self._most_gpus, _native.ever_touched().bit_length() - 1, self.driver_gpus)

    @functools.cached_property
    def driver_gpus(self) -> int:
        """How many real GPUs there are. A child is told by its parent."""
        return len(real_gpus())

    def expand(self, name: str) -> tuple[str, ...]:
        """The devices that a parsed name stands for. Raises AbsentDevice if there is none."""
        if name == CPU:
            return (name,)
        count = len(self.gpus())
        # The backend that could not start may be the one that would have seen this GPU.
        if any(unseen.device != CPU for unseen in self.unseen):
            return (name,) if name != EACH_GPU else NAMES[1 : max(count, 1) + 1]
        return devices.expand(name, count)

    def find_device(self, device: object) -> str:
        """The name of the one device that a user means. Raises ValueError if it is not one."""
        name = devices.parse_device(device)
        return devices.only(name, self.expand(name))

    def reserved(self, device: str) -> int | None:
        """The bytes that all pools hold on `device`. None if that is not known."""
        with own_calls.Ignored():
            sizes = [size for b in self.active if (size := b.reserved(device)) is not None]
            return sum(sizes) if sizes else None
        return None

    def free_outside_pools(self) -> dict[str, int]:
        """Per real GPU: free bytes plus those in our pools. A fall means someone else allocated.

        It leaves out the GPUs for which CUDA gives no answer.
        """
        free: dict[str, int] = {}
        for backend in self.active:
            with own_calls.Ignored():
                free |= backend.driver_free()
        return {device: size + (self.reserved(device) or 0) for device, size in free.items()}

    def untracked_libraries(self) -> list[str]:
        """The loaded libraries with array memory of their own that no backend covers."""
        covered = {module.partition(".")[0] for module in self.known}
        return [
            title
            for module, title in _UNTRACKED.items()
            if module not in covered and is_loaded(module)
        ]


def unseen_by(backend: Backend, problem: str) -> list[Unseen]:
    """Declares all of a backend's devices unmeasured."""
    reason = f"the {backend.module} backend {problem}"
    return [Unseen(devices.parse_device(device), reason) for device in backend.devices]


registry = Registry()
