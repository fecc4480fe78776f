"""Helpers for putting stand-ins in place of a compiled module's functions."""

import types
from collections.abc import Callable
from typing import Any

from pytest_devmem import _native
from pytest_devmem.backends.cupy.private import aim
from pytest_devmem.card.doubts import unsimulated
from pytest_devmem.card.simulated import StandIn
from pytest_devmem.card.workspaces.models import Workspace

# These only compute, or report how the wheel was built.
_KEPT = ("check_status", "get_build_version", "_is_cuda_python", "is_cuda_python_build")


def ignore(*args: object, **kwargs: object) -> None:
    """Stands in for a call that changes nothing on a simulated card."""


def replace_all(
    module: Any, find: Callable[[str], StandIn | None], *, in_c: Callable[[str], bool]
) -> None:
    """Replaces every function of `module`, for Python and, where `in_c`, for Cython callers."""
    label = module.__name__.rpartition(".")[2]
    functions = [
        name
        for name, value in vars(module).items()
        if isinstance(value, types.BuiltinFunctionType) or "cython_function" in type(value).__name__
    ]
    for name in dict.fromkeys([*functions, *getattr(module, "__pyx_capi__", ())]):
        capsule = getattr(module, "__pyx_capi__", {}).get(name)
        is_variable = capsule is not None and "(" not in _native.read_capsule(capsule)[1]
        if is_variable or name in _KEPT or name.startswith(("__", "make_", "_export")):
            continue
        stand_in = find(name) or unsimulated(f"{label}.{name}")
        if in_c(name):
            aim(module, name, stand_in)
        if name in functions:
            setattr(module, name, stand_in)


def expect(workspace: Workspace, request: int | None = None) -> None:
    """The next allocation of `request` bytes, by default the estimate, is this workspace."""
    estimate, low, high, name = workspace
    device = _native.simulated_device() + 1
    _native.mark_estimated(device, None if high is None else 0)
    if high and not estimate:  # There will be no block to carry the bound.
        _native.may_repeat(device, name, high, 1, 0)
    _native.name_workspace(name, high is None)
    _native.expect_workspace(
        estimate if request is None else request, estimate, low, max(estimate, high or 0)
    )
