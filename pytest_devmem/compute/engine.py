"""The `Engine` that computes values on the CPU. Importing it needs the extra `emulate`."""

import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any, final

from pytest_devmem import _native
from pytest_devmem.card.simulated import SimulatedCard, StandIn, Symbol
from pytest_devmem.compute.builder import Builder, Progress
from pytest_devmem.compute.cache import DiskCache, default_folder
from pytest_devmem.compute.driver import EmulatedDriver
from pytest_devmem.compute.frontend import Frontend
from pytest_devmem.compute.libraries import Libraries
from pytest_devmem.compute.memory import MappedMemory
from pytest_devmem.compute.nvrtc import Nvrtc
from pytest_devmem.measure.imports import installed_version

# It is given the module of CuPy's that declares a function, the function's name and its stand-in.
# What it returns is called in the stand-in's place.
Wrap = Callable[[Any, str, StandIn], StandIn]


@final
class Emulator:
    """Runs CuPy's kernels and NVIDIA's libraries. `Engine` describes the methods."""

    def __init__(self, limit: int, cuda: int, progress: Progress | None, wrap: Wrap | None) -> None:
        self.limit, self._wrap = limit, wrap
        cupy: Any = importlib.util.find_spec("cupy")  # It must not be imported yet.
        folder, version = os.path.dirname(cupy.origin), installed_version("cupy") or ""
        frontend = Frontend(Nvrtc(cuda), folder, version)
        self._builder = Builder(frontend, DiskCache(default_folder()), progress)

    def make_memory(self, shared: _native.SharedCard) -> MappedMemory:
        self._memory = MappedMemory(shared)
        return self._memory

    def start(self, card: SimulatedCard) -> None:
        self._driver = EmulatedDriver(card, self._memory, self._builder).stand_ins()
        self._libraries = Libraries(card)

    def function(self, library: str, name: str, dry: StandIn | None) -> StandIn | None:
        if library == "compiler":
            return self._driver[name]
        if library not in ("runtime", "driver"):
            return self._libraries.function(library, name, dry)
        stand_in = self._driver.get(name) if library == "driver" else dry
        if stand_in and self._wrap:
            return self._wrap(sys.modules[f"cupy_backends.cuda.api.{library}"], name, stand_in)
        return stand_in

    def symbol(self, name: str, dry: Symbol | None) -> Symbol | None:
        return self._libraries.symbol(name, dry)

    def patch(self, package: str) -> None:
        if package == "cupy":
            self._libraries.patch_cupy(sys.modules[package])
