"""The `Engine` that computes values on the CPU, for CuPy and PyTorch."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, final

from pytest_devmem import _native
from pytest_devmem.card.simulated import SimulatedCard, StandIn, Symbol
from pytest_devmem.compute.memory import MappedMemory

if TYPE_CHECKING:
    from pytest_devmem.compute.builder import Builder

# It is given the module of CuPy's that declares a function, the function's name and its stand-in.
# What it returns is called in the stand-in's place.
Wrap = Callable[[Any, str, StandIn], StandIn]


@final
class Emulator:
    """Runs CuPy's kernels, NVIDIA's libraries and PyTorch's ops. `Engine` describes the methods.

    `builder` compiles CuPy's kernels. With none, nothing that needs the extra `emulate` is loaded.
    """

    def __init__(self, limit: int | None, builder: "Builder | None", wrap: Wrap | None) -> None:
        self.limit, self._builder, self._wrap = limit, builder, wrap

    def make_memory(self, shared: _native.SharedCard) -> MappedMemory:
        self._memory = MappedMemory(shared)
        return self._memory

    def start(self, card: SimulatedCard) -> None:
        self._card = card
        if self._builder:
            from pytest_devmem.compute.driver import EmulatedDriver
            from pytest_devmem.compute.libraries import Libraries

            self._driver = EmulatedDriver(card, self._memory, self._builder).stand_ins()
            self._libraries = Libraries(card)

    def function(self, library: str, name: str, dry: StandIn | None) -> StandIn | None:
        if library == "torch":  # It asks while it is being imported, and calls only afterwards.
            return lambda *arguments: getattr(self._kernels, name)(*arguments)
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
        else:
            from pytest_devmem.compute.torch.kernels import Kernels

            self._kernels = Kernels(self._card)
