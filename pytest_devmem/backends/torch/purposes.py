"""Tells the ledger which blocks are a model's parameters and buffers, or an optimiser's state.

Only addresses are passed on. A reference to a tensor would raise the peak, and even a weak one
makes `torch.utils.swap_tensors` refuse it.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from pytest_devmem import _native
from pytest_devmem._native import Purpose
from pytest_devmem.backends.torch import layers
from pytest_devmem.backends.torch.private import never_compiled, storage_addresses, symbol
from pytest_devmem.measure.imports import patch_on_import

_GRAD_ENABLED = "_ZN3c108GradMode10is_enabledEv"
_DDP, _FSDP = "torch.nn.parallel.distributed", "torch.distributed.fsdp"
# What these methods allocate is a shard or a gathered copy of parameters, or a bucket of gradients.
_PARALLEL = {
    (_DDP, "DistributedDataParallel", Purpose.gradients): "_ddp_init_helper",
    ("torch.distributed", "Reducer", Purpose.gradients): "_rebuild_buckets",
    (f"{_FSDP}._flat_param", "FlatParamHandle", Purpose.parameters): "shard pre_unshard unshard",
    (f"{_FSDP}._fully_shard._fsdp_param", "FSDPParam", Purpose.parameters): (
        "_init_sharded_param reset_sharded_param"
    ),
    (f"{_FSDP}._fully_shard._fsdp_param_group", "FSDPParamGroup", Purpose.parameters): (
        "unshard wait_for_unshard"
    ),
}


def install() -> None:
    _native.init_tensors(symbol("libc10.so", _GRAD_ENABLED))
    register_module_parameter_registration_hook(_on_parameter)
    register_module_buffer_registration_hook(_on_buffer)
    # These two give a module new tensors without registering them: a move, and a copy.
    for name in ("_apply", "__setstate__"):
        setattr(torch.nn.Module, name, _labelling(getattr(torch.nn.Module, name)))
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    for (module, kind, purpose), names in _PARALLEL.items():
        patch_on_import(module, functools.partial(_wrap_methods, kind, names.split(), purpose))
    layers.install()


def _wrap_methods(kind: str, names: list[str], purpose: Purpose, module: Any) -> None:
    """A release that lacks one only gets a wrong label, so that is no error."""
    owner = getattr(module, kind, None)
    for name in (name for name in names if hasattr(owner, name)):
        setattr(owner, name, _for_a_purpose(getattr(owner, name), purpose))


def _for_a_purpose(method: Callable[..., Any], purpose: Purpose) -> Callable[..., Any]:
    @functools.wraps(method)
    @never_compiled
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if torch.compiler.is_dynamo_compiling():
            return method(*args, **kwargs)
        outer = _native.exchange_purpose(purpose)
        try:
            return method(*args, **kwargs)
        finally:
            _native.exchange_purpose(outer)

    return call


@never_compiled
def _label(tensors: Iterable[object], purpose: Purpose) -> None:
    for tensor in tensors:
        for address in storage_addresses(tensor):
            _native.set_purpose(address, purpose)


@never_compiled
def _label_parameters(parameters: Iterable[Any]) -> None:
    with torch._C.DisableTorchFunction():
        leaves = [item for item in parameters if isinstance(item, torch.Tensor) and item.is_leaf]
        _label(leaves, Purpose.parameters)
        _label([leaf.grad for leaf in leaves], Purpose.gradients)


def _labelling(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    @never_compiled
    def labelling(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            return method(self, *args, **kwargs)
        finally:  # A model that does not fit has been moved in part.
            if not torch.compiler.is_dynamo_compiling():
                _label_parameters(_values(vars(self).get("_parameters")))
                _label(_values(vars(self).get("_buffers")), Purpose.buffers)
                layers.label(self)

    return labelling


def _values(mapping: object) -> Iterable[Any]:
    return mapping.values() if isinstance(mapping, dict) else ()


# The compiler traces these hooks along with the code that calls them, and must find them empty.
@never_compiled
def _on_parameter(module: object, name: str, parameter: object) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _label([parameter], Purpose.parameters)
        layers.own(module, parameter)


@never_compiled
def _on_buffer(module: object, name: str, buffer: object) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _label([buffer], Purpose.buffers)
        layers.own(module, buffer)


@never_compiled
def _before_step(optimiser: Any, args: object, kwargs: object) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _label_optimiser(optimiser)
        _native.set_stepping(True)


@never_compiled
def _after_step(optimiser: Any, args: object, kwargs: object) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _native.set_stepping(False)
        states = getattr(optimiser, "state", None) if _native.wants_stacks() else None
        for parameter, state in states.items() if isinstance(states, dict) else ():
            for tensor in _values(state):
                layers.share_module(parameter, tensor)


def _label_optimiser(optimiser: Any) -> None:
    """State that a step makes needs no label. This is for state that was loaded, or made early."""
    for group in getattr(optimiser, "param_groups", ()):
        _label_parameters(group["params"])
    for state in _values(getattr(optimiser, "state", None)):
        _label(_values(state), Purpose.optimiser_state)
