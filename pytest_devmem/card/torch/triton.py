"""Triton, which reaches a card from Python and past PyTorch's libraries."""

import functools
from typing import Any, NoReturn, final

from pytest_devmem._native import Role
from pytest_devmem.card.doubts import not_simulated, unsimulated
from pytest_devmem.card.simulated import SimulatedCard, StandIn
from pytest_devmem.measure.imports import patch_on_import
from pytest_devmem.measure.sites import add_source, package_folder
from pytest_devmem.model.cards import Card

_USUAL_CLOCK = 1_700_000  # in kHz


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


def _patch_driver(card: Card, driver: Any) -> None:
    """Inductor's model of a kernel's speed asks Triton for these facts."""
    facts = {
        "mem_clock_rate": 1000 * card.memory_bus[0],
        "mem_bus_width": card.memory_bus[1],
        "sm_clock_rate": _USUAL_CLOCK,
        "multiprocessor_count": card.multiprocessors,
        "max_shared_mem": card.attributes()["MaxSharedMemoryPerBlockOptin"],
        "max_num_regs": card.attributes()["MaxRegistersPerBlock"],
        "warpSize": card.attributes()["WarpSize"],
    }
    utilities = _Absent("Triton's driver")
    vars(utilities)["get_device_properties"] = lambda device: facts
    driver.CudaUtils = lambda: utilities
    driver.CudaDriver.get_empty_cache_for_benchmark = unsimulated("Triton's autotuning")


def _patch_identity(utilities: Any) -> None:
    utilities.triton_hash_with_backend = lambda: "simulated"


def install(card: SimulatedCard) -> None:
    """Patches each of its modules if and when it is imported."""
    spoil = card.function("torch", "triton", None)
    patch_on_import("triton.runtime.jit", functools.partial(_patch_launches, spoil))
    patch_on_import("triton.backends.nvidia.driver", functools.partial(_patch_driver, card.model))
    patch_on_import("torch.utils._triton", _patch_identity)
