"""CUDA tensors. PyTorch's allocator serves them as ever, and the ledger observes it."""

import contextlib
import ctypes
import os
from collections.abc import Callable
from typing import final

import torch

from pytest_devmem import _native
from pytest_devmem.backends.torch.cache import Cache
from pytest_devmem.backends.torch.pools import PrivatePools
from pytest_devmem.backends.torch.private import LIBRARIES, symbol
from pytest_devmem.errors import Unsupported
from pytest_devmem.model.caveats import Unseen
from pytest_devmem.model.devices import EACH_GPU

_ALLOCATOR = "_ZN3c104cuda20CUDACachingAllocator9allocatorE"
_AFTER_ALLOCATE = "_ZNK3c109Allocator18is_simple_data_ptrERKNS_7DataPtrE"
_HOST_ALLOCATOR, _CUDA = "_ZN2at16getHostAllocatorEN3c1010DeviceTypeE", 1
_CLEAR_STREAM = "_ZN2at4cuda30clearCublasWorkspacesForStreamEP11CUstream_st"


@final
class Observer:
    """Books the blocks of PyTorch's CUDA allocator, and says when some went unseen."""

    def __init__(self) -> None:
        variable = symbol("libc10_cuda.so", _ALLOCATOR)
        if variable and _has_the_known_layout(variable):
            _native.observe_torch_allocator(variable)
            _observe_pinned_memory()
        self._counts_transfers = _native.observe_torch_calls(os.fsencode(LIBRARIES))
        self._pools, self.cache = PrivatePools(), Cache()

    def clear_workspaces(self) -> None:
        """Frees what PyTorch keeps for cuBLAS and cuDNN from their first use on."""
        if not torch.cuda.is_initialized():
            return
        if not self._pools.graphs:
            torch._C._cuda_clearCublasWorkspaces()
            with contextlib.suppress(AttributeError):  # PyTorch 2.11 keeps it for good.
                torch._C._cudnn_clear_dropout_state()
        # A graph's replay writes to the workspace of the stream that it was captured on, which
        # cannot be the default stream.
        elif clear_stream := symbol("libtorch_cuda.so", _CLEAR_STREAM):
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(clear_stream)(None)

    def watch(self) -> Callable[[], list[Unseen]]:
        unreported = _native.unreported_torch_blocks()
        return lambda: self._unseen(unreported) if torch.cuda.is_initialized() else []

    def _unseen(self, unreported_before: int) -> list[Unseen]:
        if not _native.torch_allocator_is_observed():
            name = torch.cuda.get_allocator_backend()
            where = " in this build" if name == "native" else ""
            return [Unseen(EACH_GPU, f"PyTorch's {name} allocator cannot be observed{where}")]
        if _native.unreported_torch_blocks() != unreported_before or not _caches_memory():
            return [Unseen(EACH_GPU, "PyTorch's allocator cannot be observed with caching off")]
        if not self._counts_transfers:
            reason = "PyTorch's copies cannot be observed in this build"
            return [Unseen(EACH_GPU, reason, "max_transfer")]
        return []


def _has_the_known_layout(variable: int) -> bool:
    """Whether `allocate` is the third virtual function of the allocator that `variable` points at.

    Wrapping another function in its place would crash. It has no exported name, but the next one
    has, and only `allocate` is declared between the two destructors and that one.
    """
    allocator = ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p)).from_address(variable)
    return bool(allocator) and allocator[0][3] == symbol("libc10.so", _AFTER_ALLOCATE)


def _caches_memory() -> bool:
    enabled = getattr(torch._C, "_cuda_cudaCachingAllocator_is_enabled", lambda: True)
    return bool(enabled()) and os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") != "1"


def _observe_pinned_memory() -> None:
    find = symbol("libtorch_cpu.so", _HOST_ALLOCATOR)
    allocator = ctypes.c_void_p(
        find and ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int8)(find)(_CUDA)
    )
    if not _has_the_known_layout(ctypes.addressof(allocator)):
        raise Unsupported("PyTorch's allocator of pinned memory cannot be observed")
    _native.observe_pinned_allocator(allocator.value or 0)
