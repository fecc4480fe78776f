"""Reaches into PyTorch's compiled libraries, and keeps its compiler away from our callbacks."""

import contextlib
import ctypes
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from pytest_devmem.measure.sites import package_folder

_Function = TypeVar("_Function", bound=Callable[..., Any])

LIBRARIES = os.path.join(package_folder("torch"), "lib", "")
# Asking for an address that may be written to would copy a tensor that shares its data lazily.
data_address = getattr(torch.Tensor, "const_data_ptr", torch.Tensor.data_ptr)


def symbol(library: str, name: str) -> int:
    """The address of a symbol in one of PyTorch's libraries, or 0 if either is missing."""
    try:
        return ctypes.cast(ctypes.CDLL(LIBRARIES + library)[name], ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0


def storage_address(candidate: Any) -> int:
    """Where a tensor's block starts. It is 0 for a tensor without plain data, and for all else."""
    if not issubclass(type(candidate), torch.Tensor):
        return 0
    # A subclass that dispatches for itself, such as a sharded tensor, owns no block.
    if type(candidate).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return 0
    with torch._C.DisableTorchFunction():
        try:
            if candidate.layout is not torch.strided or not candidate.numel():
                return 0
            offset = candidate.storage_offset() * candidate.itemsize
            return max(0, int(data_address(candidate) - offset))
        except RuntimeError:
            return 0


def storage_addresses(candidate: Any) -> list[int]:
    """As `storage_address`, but for a sharded or quantised tensor it gives those of its parts."""
    if address := storage_address(candidate):
        return [address]
    if not (issubclass(type(candidate), torch.Tensor) and hasattr(candidate, "__tensor_flatten__")):
        return []
    parts = (getattr(candidate, name) for name in candidate.__tensor_flatten__()[0])
    return [address for part in parts for address in storage_addresses(part)]


def never_compiled(function: _Function) -> _Function:
    """Under `torch.compile`, every Python function that starts is compiled, unless it opts out."""
    with contextlib.suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
