"""Puts the simulated card under CuPy's wheel, before or after CuPy has been imported."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any, final

from pytest_devmem import _native
from pytest_devmem.backends.cupy import private
from pytest_devmem.card import free_memory
from pytest_devmem.card.cupy import cccl, loader, nvmath, runtime
from pytest_devmem.card.cupy.cufft import Cufft
from pytest_devmem.card.cupy.kernels import Driver
from pytest_devmem.card.cupy.libraries import Libraries
from pytest_devmem.card.cupy.reads import ArrayReader
from pytest_devmem.card.cupy.standins import ignore, replace_all
from pytest_devmem.card.doubts import not_simulated, unsimulated
from pytest_devmem.card.simulated import SimulatedCard, StandIn
from pytest_devmem.card.values import Values
from pytest_devmem.errors import Unsupported
from pytest_devmem.measure.imports import is_loaded, when_imported
from pytest_devmem.measure.registry import registry

_LIBS = "cupy_backends.cuda.libs"
_SIMULATED = ("cublas", "cusolver", "cusparse", "curand")
_NOT_SUPPORTED = 16


def check_unused() -> None:
    """A bare `import cupy` does no harm, as when a warning filter names one of its classes.

    But whatever CuPy has got from a real card or library cannot be moved to the simulated one.
    """
    if not is_loaded("cupy"):
        return
    cupy: Any = sys.modules["cupy"]
    libraries = [*(f"{_LIBS}.{name}" for name in _SIMULATED), "cupy.cuda.cufft"]
    tracked = any(backend.module == "cupy" for backend in registry.active)
    try:
        cupy.cuda.runtime.getDevice()  # CuPy 13's pool would print this error, and not raise it.
        allocated = cupy.get_default_memory_pool().total_bytes() > 0
    except cupy.cuda.runtime.CUDARuntimeError:  # There is no card, so nothing was allocated.
        allocated = False
    if tracked or allocated or any(map(is_loaded, libraries)):
        raise Unsupported(
            "CuPy was used before the dry run could start. Use it from tests or conftest.py, "
            "not from a plugin or sitecustomize"
        )


@final
class _Originals:
    """A module's functions before they are replaced. An imported CuPy holds copies of them."""

    def __init__(self, api: Any) -> None:
        self._api, self._attributes = api, dict(vars(api))
        self._addresses = {name: private.entry(api.__name__, name) for name in api.__pyx_capi__}

    def replace_copies(self) -> None:
        for name, old in self._addresses.items():
            if (new := private.entry(self._api.__name__, name)) != old:
                private.replace_copies(old, new)
        now = vars(self._api)
        changed = {id(old): now[n] for n, old in self._attributes.items() if now[n] is not old}
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in ("cupy", "cupyx"):
                namespace = vars(module)
                namespace.update(
                    {k: changed[id(v)] for k, v in namespace.items() if id(v) in changed}
                )


def attach(card: SimulatedCard) -> None:
    """Imports CuPy on top of the card."""
    # Other modules copy these tables as they are imported, so the tables come first.
    runtime_api, driver_api, nvrtc = map(
        importlib.import_module, (private.RUNTIME, private.DRIVER, f"{_LIBS}.nvrtc")
    )
    originals = [_Originals(api) for api in (runtime_api, driver_api, nvrtc) if is_loaded("cupy")]
    cuda = driver_api.get_build_version()
    reader, of_driver = ArrayReader(card.values), Driver(card).stand_ins()
    of_runtime = runtime.stand_ins(runtime_api, cuda, card, reader)
    _replace(runtime_api, card, "runtime", of_runtime)
    if runtime_api.getDevice is of_runtime["getDevice"]:
        # This is the commonest call by far, so it bypasses Python.
        entry = _native.simulated_device_entry(card.shared, of_runtime["_obey"])
        _native.aim_capsule(runtime_api.__pyx_capi__["getDevice"], entry)
    _replace(driver_api, card, "driver", of_driver)
    compiler = card.function("compiler", "compile", of_driver["compile"])
    compiler_facts: dict[str, StandIn] = {
        "getVersion": lambda: (cuda // 1000, cuda % 1000 // 10),
        "getSupportedArchs": lambda: (70, 75, 80, 86, 89, 90),
    }
    replace_all(nvrtc, compiler_facts.get, in_c=lambda name: True)
    for before in originals:
        before.replace_copies()
    _stand_in_for_libraries(cuda, card)

    # First, so that a backend that is already waiting for CuPy wraps the stand-ins.
    when_imported("cupy", lambda: _patch_cupy(card, reader, compiler), first=True)
    # CuPy 13 looks for nvcc as it is imported, and without one drops its block reductions.
    placeholder = "NVCC" not in os.environ
    os.environ.setdefault("NVCC", "nvcc")
    try:
        importlib.import_module("cupy")
    finally:
        if placeholder:
            del os.environ["NVCC"]
    free_memory.watch_cupy()


def _replace(api: Any, card: SimulatedCard, library: str, dry: dict[str, StandIn]) -> None:
    replace_all(
        api, lambda name: card.function(library, name, dry.get(name)), in_c=lambda name: True
    )


def _patch_cupy(card: SimulatedCard, reader: ArrayReader, compiler: StandIn | None) -> None:
    cupy: Any = sys.modules["cupy"]
    # This does the same for a CuPy that was imported earlier. The compiler is never run.
    cupy._environment._nvcc_path = cupy._environment.get_nvcc_path() or "nvcc"
    cupy.cuda.compiler._compile_module_with_cache = compiler
    cupy.cuda.compiler.compile_using_nvcc = unsimulated("compiler.compile_using_nvcc")
    cupy.cuda.device._get_attributes = lambda device: runtime.Facts(card.attributes)
    cccl.patch_cub(cupy.cuda.cub, card.model, card.values)
    cccl.patch_thrust(cupy.cuda.thrust, cupy.cuda.alloc, card.values)
    reader.watch_arrays(cupy.ndarray)
    _watch_generators(cupy.random._bit_generator._cuRANDGenerator, card.values)
    if card.engine:
        card.engine.patch("cupy")


def _watch_generators(generator: Any, values: Values) -> None:
    """default_rng launches its kernels past the table, but asks for its state before each."""
    state = generator.state

    def state_for_a_launch(self: object) -> object:
        values.drop_uploads()
        return state(self)

    generator.state = state_for_a_launch


def _stand_in_for_libraries(cuda: int, card: SimulatedCard) -> None:
    cufft, libraries = Cufft(cuda, card.values), Libraries(cuda, card)
    nvmath.install(cufft, card)

    @functools.cache
    def trampoline(target: StandIn, arguments: str) -> int:
        return _native.make_trampoline(target, arguments, "s")

    @functools.cache
    def failing(call: str) -> Callable[[], int]:
        def fail() -> int:
            not_simulated(call)  # No exception can pass through C.
            return _NOT_SUPPORTED

        return fail

    def resolve(name: str) -> int:
        # Only cuFFT and a few solver loops are reached in C, so the rest can share a name.
        call = name if name.startswith("cufft") else "a C call into NVIDIA's libraries"
        symbol = card.symbol(name, cufft.symbol(name) or libraries.symbol(name))
        return trampoline(*(symbol or (failing(call), "")))

    def leave_unsimulated(module: Any) -> None:
        replace_all(module, lambda name: None, in_c=lambda name: False)

    loader.install(
        resolve,
        {
            **{f"{_LIBS}.{name}": libraries.patcher(name) for name in _SIMULATED},
            "cupy.cuda.cufft": cufft.patch,
            "cupy.cuda.jitify": leave_unsimulated,
            "cupyx.cusolver": ignore,
            "cupyx._cusolver": ignore,
        },
    )
