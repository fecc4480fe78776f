"""Gives each tensor its module, but only while a window records who to blame.

The native core finds the module of an activation. This file names it, and labels what it owns.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pytest_devmem import _native
from pytest_devmem.backends.torch.private import never_compiled, storage_addresses
from pytest_devmem.measure import modules
from pytest_devmem.measure.modules import Node

_living: dict[int, tuple[Node, "weakref.ref[Any]"]] = {}  # by the module's address
_addresses: dict[int, int] = {}  # by the node's number


def install() -> None:
    """Without a known layout of Python's frames, activations get no module."""
    if _learn(object(), _native.frame_identity()):
        _native.follow_modules(torch.nn.Module._wrapped_call_impl.__code__, _introduce)
    torch.nn.modules.module.register_module_module_registration_hook(_on_child)
    torch.autograd._engine_run_backward = _labelling(torch.autograd._engine_run_backward)


def _learn(marker: object, caller: int) -> bool:
    return _native.learn_frames(caller, _learn.__code__, marker)


@never_compiled
def _node_of(module: Any) -> Node:
    if (address := id(module)) not in _living:
        node = Node(type(module).__name__)
        _living[address] = node, weakref.ref(module, functools.partial(_bury, address))
        _addresses[node.number] = address
        _native.know_module(address, node.number)
    return _living[address][0]


@never_compiled
def _bury(address: int, reference: object) -> None:
    node, _ = _living.pop(address)
    node.is_alive = False
    del _addresses[node.number]
    _native.know_module(address, 0)


def _members(module: Any, kind: str) -> list[tuple[str, Any]]:
    """A module that is half made, or that wraps TorchScript's, may have no such dict."""
    found = vars(module).get(kind)
    return (
        [item for item in found.items() if item[1] is not None] if isinstance(found, dict) else []
    )


def _tree(root: Any) -> Iterator[Any]:
    queue, seen = [root], {id(root)}
    for module in queue:
        yield module
        fresh = {id(child): child for _, child in _members(module, "_modules")}
        queue += [child for address, child in fresh.items() if address not in seen]
        seen.update(fresh)


@never_compiled
def own(module: Any, tensor: object) -> None:
    """The tensor is one of the module's parameters or buffers, or the gradient of one."""
    if _native.wants_stacks():
        number = _node_of(module).number
        for address in storage_addresses(tensor):
            _native.set_module(address, number)


@never_compiled
def label(module: Any) -> None:
    """Notes the module's children, and labels the tensors that it owns itself."""
    if not _native.wants_stacks():
        return
    node = _node_of(module)
    for name, child in _members(module, "_modules"):
        node.adopt(name, _node_of(child))
    with torch._C.DisableTorchFunction():
        for _, parameter in _members(module, "_parameters"):
            own(module, parameter)
            own(module, parameter.grad if getattr(parameter, "is_leaf", False) else None)
    for _, buffer in _members(module, "_buffers"):
        own(module, buffer)


@never_compiled
def share_module(owner: object, tensor: object) -> None:
    """The tensor is an optimiser's state of the parameter `owner`."""
    if number := next(map(_native.module_of, storage_addresses(owner)), 0):
        for address in storage_addresses(tensor):
            _native.set_module(address, number)


@never_compiled
def _on_child(module: Any, name: str, child: Any) -> None:
    if not torch.compiler.is_dynamo_compiling() and child is not None and _native.wants_stacks():
        _node_of(module).adopt(name, _node_of(child))


@never_compiled
def _introduce(callers: list[Any]) -> None:
    """Given the modules whose calls are under way, innermost first, of which that one is new."""
    outer = None
    for module in reversed(callers):
        is_new = id(module) not in _living
        for each in _tree(module) if is_new else ():
            label(each)
        if outer is not None and is_new:
            label(outer)
            # One that its caller has made on the spot, such as a loss, goes by its class.
            _node_of(outer).adopt(type(module).__name__, _node_of(module))
        outer = module


def _labelling(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run_backward)
    @never_compiled
    def run_and_label(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            return run_backward(*args, **kwargs)
        finally:
            _label_gradients()

    return run_and_label


def _label_gradients() -> None:
    """Only the models that have run since the last pass can have new ones."""
    used = [modules.nodes[n].lineage() for n in _native.take_used_modules() if n in modules.nodes]
    for number in {next(node.number for node in line if node.is_alive) for line in used}:
        if (root := _living[_addresses[number]][1]()) is not None:
            for module in _tree(root):
                label(module)
