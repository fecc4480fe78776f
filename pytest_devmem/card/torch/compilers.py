"""Triton and Inductor, which reach a card from Python and past PyTorch's libraries."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn, final

from pytest_devmem._native import Role
from pytest_devmem.card.doubts import not_simulated, unsimulated
from pytest_devmem.card.simulated import SimulatedCard, StandIn
from pytest_devmem.measure.imports import when_imported
from pytest_devmem.measure.sites import add_source, package_folder


@final
class _Absent:
    """Stands for an object that only a card could give. Any use of it skips the test."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __getattr__(self, name: str) -> NoReturn:
        __tracebackhide__ = True
        if name.startswith("__"):
            raise AttributeError(name)
        raise not_simulated(f"{self._what}.{name}")


def _patch_launches(spoil: StandIn | None, jit: Any) -> None:
    def launch(self: object, *args: Any, **kwargs: Any) -> _Absent:
        """A Triton kernel allocates nothing, and computes nothing."""
        __tracebackhide__ = True
        arguments = (*args, *kwargs.values())
        if any(getattr(each, "is_cpu", False) for each in arguments):
            raise not_simulated("a Triton kernel on host memory")
        if spoil:
            spoil(arguments)
        return _Absent("Triton's CompiledKernel")

    add_source(package_folder("triton"), Role.skipped)
    jit.JITFunction.run = launch


def _patch_driver(driver: Any) -> None:
    driver.CudaUtils = lambda: _Absent("Triton's driver")
    driver.CudaDriver.get_empty_cache_for_benchmark = unsimulated("Triton's autotuning")


def _patch_inductor(scheduler: Any) -> None:
    """Inductor times kernels to choose between them, and with them between plans for memory."""
    create_backend = scheduler.Scheduler.create_backend

    def create_host_backend(self: object, device: Any) -> Any:
        if device.type == "cuda":
            raise not_simulated("torch.compile for CUDA tensors")
        return create_backend(self, device)

    scheduler.Scheduler.create_backend = create_host_backend


def _on_import(name: str, patch: Callable[[Any], None]) -> None:
    when_imported(name, lambda: patch(sys.modules[name]))


def install(card: SimulatedCard) -> None:
    """Patches each of their modules if and when it is imported."""
    spoil = card.function("torch", "triton", None)
    _on_import("triton.runtime.jit", functools.partial(_patch_launches, spoil))
    _on_import("triton.backends.nvidia.driver", _patch_driver)
    _on_import("torch._inductor.scheduler", _patch_inductor)
