"""The CUDA runtime, the driver and the compiler, as PyTorch uses them.

The calls that need the card's state, and cannot wait for the GIL, are in `_native/card/`.
"""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import final

from pytest_devmem.card.simulated import SimulatedCard
from pytest_devmem.card.torch.calls import Calls, Int, set_int, set_word
from pytest_devmem.card.torch.distributed import Ranks
from pytest_devmem.card.torch.reads import TensorReader, note_upload

# These only register kernels or describe errors, and need no driver.
_KEPT = """
    __cudaRegister* __cudaUnregister* __cudaInitModule cudaGetErrorString cudaGetErrorName
    nvrtcGetErrorString"""
# Settings and hints that change no size.
_SETTINGS = """
    cudaDeviceEnablePeerAccess cuFuncSetCacheConfig cuTensorMapEncodeTiled cudaProfilerStart
    cudaProfilerStop cudaMemPoolSetAccess cudaMemPoolTrimTo cudaMemPrefetchAsync* cudaMemAdvise*
    cudaDeviceSetGraphMemAttribute cuInit cuCtxSetCurrent cuMemMap cuMemUnmap cuMemSetAccess
    cuModuleUnload cuLogsRegisterCallback cuLogsUnregisterCallback cudaMemcpyToSymbol"""
_HANDLES = """
    cudaEventCreate cudaEventCreateWithFlags cuDevicePrimaryCtxRetain cuModuleLoadData
    cuModuleLoadDataEx cuModuleGetFunction nvrtcCreateProgram"""
_LARGE_PAGE, _TO_THE_DEVICE, _OUT_OF_MEMORY = 2 << 20, 1, 2
_HOST_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@final
class _Runtime:
    """Each public method stands in for the C function of that name."""

    def __init__(self, card: SimulatedCard, job: Ranks) -> None:
        self._card, self._job, reader = card, job, TensorReader(card.values)
        dry = functools.partial(card.copies.copy, reader=reader)
        self._copy: Callable[..., int] = card.function("torch", "copy", dry) or dry

    def cudaMemcpy(self, target: int, source: int, size: int) -> int:
        __tracebackhide__ = True
        return self._copy(target, source, size, 0)

    def cudaMemcpyAsync(self, target: int, source: int, size: int, kind: Int, stream: int) -> int:
        __tracebackhide__ = True
        if kind == _TO_THE_DEVICE and self._job.has_groups:
            note_upload(source, size)
        return self._copy(target, source, size, stream)

    def cudaMemcpyPeerAsync(
        self, target: int, to_gpu: Int, source: int, from_gpu: Int, size: int, stream: int
    ) -> int:
        return self._copy(target, source, size, stream)

    def cudaMallocManaged(self, result: int, size: int) -> int:
        """Paged optimisers use this. No kernel of theirs runs, so it holds no values."""
        memory = self._card.memory
        address = memory.map(size, "managed")
        if address is None:
            return _OUT_OF_MEMORY
        if entry := memory.find(address):
            memory.abandon(entry)
        set_word(result, address)
        return 0

    def cudaStreamEndCapture(self, stream: int, graph: int) -> int:
        status, handle = self._card.end_capture(stream)
        set_word(graph, handle)
        return status

    def cudaGraphInstantiateWithFlags(self, executable: int, graph: int) -> None:
        set_word(executable, self._card.instantiate(graph))

    def cudaLaunchHostFunc(self, stream: int, function: int, argument: int) -> int:
        return self._card.queue(stream, lambda: _HOST_FUNCTION(function)(argument))


def _install_compiler(calls: Calls, cuda: tuple[int, ...]) -> None:
    """Some kernels are compiled at their first use. They never run, so their code is one byte."""

    def version(major: int, minor: int) -> None:
        for address, number in zip((major, minor), cuda, strict=True):
            set_int(address, number)

    calls.serve("nvrtcVersion", version)
    calls.succeed("nvrtcCompileProgram nvrtcDestroyProgram")
    calls.writes("nvrtcGetPTXSize nvrtcGetCUBINSize", 1, struct.pack("Q", 1))
    calls.writes("nvrtcGetPTX nvrtcGetCUBIN", 1, b"\0")


def install(calls: Calls, card: SimulatedCard, cuda: tuple[int, ...], job: Ranks) -> None:
    """`cuda` is the version that PyTorch was built for."""
    calls.keep(_KEPT)
    calls.succeed(_SETTINGS)
    calls.makes_handle(_HANDLES)
    calls.writes("cuCtxGetCurrent", 0, struct.pack("Q", 1))
    calls.writes("cuMemGetAllocationGranularity", 0, struct.pack("Q", _LARGE_PAGE))
    calls.writes("cudaDeviceGetGraphMemAttribute", 2, struct.pack("Q", 0))
    calls.writes("cudaGraphGetNodes", 2, struct.pack("Q", 1))  # PyTorch warns of an empty graph.
    calls.serve("cudaGraphLaunch", card.launch_graph)
    calls.serve("cudaGraphDestroy cudaGraphExecDestroy", card.destroy_graph)
    calls.serve_methods(_Runtime(card, job))
    _install_compiler(calls, cuda)
    # An out-of-memory message lists the card's other processes, of which there are none.
    calls.succeed("nvmlInit_v2 nvmlDeviceGetHandleByPciBusId_v2 nvmlDeviceGetGpuFabricInfoV")
    calls.writes("nvmlDeviceGetComputeRunningProcesses*", 1, struct.pack("I", 0))
