"""The CUDA runtime, the driver and the compiler, as PyTorch uses them.

The calls that need the card's state, and cannot wait for the GIL, are in `_native/card/`.
"""

import ctypes
import struct
from typing import final

from pytest_devmem.card import doubts
from pytest_devmem.card.captures import Captures
from pytest_devmem.card.torch.calls import Calls, set_int, set_word

# These only register kernels or describe errors, and need no driver.
_KEPT = """
    __cudaRegister* __cudaUnregister* __cudaInitModule cudaGetErrorString cudaGetErrorName
    nvrtcGetErrorString"""
# Kernels compute nothing, and work is finished as soon as it is queued.
_LAUNCHES = """
    __cudaPushCallConfiguration __cudaPopCallConfiguration __cudaGetKernel __cudaLaunchKernel
    cudaLaunchKernel cudaLaunchKernelExC cudaLaunchCooperativeKernel cuLaunchKernel
    cuLaunchCooperativeKernel cudaFuncSetAttribute cuFuncSetAttribute cuFuncSetCacheConfig
    cuTensorMapEncodeTiled cudaMemcpyToSymbol cudaMemsetAsync cudaMemset cudaMemcpyPeerAsync
    cudaGetLastError cudaPeekAtLastError cudaDeviceSynchronize cudaStreamSynchronize
    cudaStreamQuery cudaEventSynchronize cudaEventQuery cudaEventDestroy"""
# Settings and hints that change no size.
_SETTINGS = """
    cudaDeviceEnablePeerAccess cudaThreadExchangeStreamCaptureMode cudaProfilerStart
    cudaProfilerStop cudaMemPoolSetAttribute cudaMemPoolSetAccess cudaMemPoolTrimTo
    cudaDeviceSetGraphMemAttribute cuInit cuCtxSetCurrent cuMemMap cuMemUnmap cuMemSetAccess
    cuModuleUnload cuLogsRegisterCallback cuLogsUnregisterCallback"""
_HANDLES = """
    cudaEventCreate cudaEventCreateWithFlags cuDevicePrimaryCtxRetain cuModuleLoadData
    cuModuleLoadDataEx cuModuleGetFunction nvrtcCreateProgram"""
_ILLEGAL_STATE = 401
_LARGE_PAGE = 2 << 20
_HOST_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@final
class _Graphs:
    """Each public method stands in for the C function of that name."""

    def __init__(self, captures: Captures) -> None:
        self._captures = captures

    def cudaStreamBeginCapture(self, stream: int) -> int | None:
        if stream in self._captures:
            return _ILLEGAL_STATE
        self._captures.begin(stream)
        return None

    def cudaStreamEndCapture(self, stream: int, graph: int) -> int | None:
        if stream not in self._captures:
            return _ILLEGAL_STATE
        set_word(graph, self._captures.end(stream))
        return None

    def cudaGraphInstantiateWithFlags(self, executable: int, graph: int) -> None:
        set_word(executable, self._captures.instantiate(graph))

    def cudaGraphLaunch(self, executable: int, stream: int) -> None:
        __tracebackhide__ = True
        self._captures.launch(executable, stream)

    def cudaGraphDestroy(self, graph: int) -> None:
        self._captures.destroy(graph)

    cudaGraphExecDestroy = cudaGraphDestroy

    def cudaLaunchHostFunc(self, stream: int, function: int, argument: int) -> None:
        self._captures.queue(stream, lambda: _HOST_FUNCTION(function)(argument))


def elapsed_time(milliseconds: int) -> None:
    """No kernel runs, so a time between two events is as unknown as a value."""
    __tracebackhide__ = True
    doubts.meet("a device time was read")
    ctypes.c_float.from_address(milliseconds).value = 0


def _install_compiler(calls: Calls, cuda: tuple[int, ...]) -> None:
    """Some kernels are compiled at their first use. They never run, so their code is one byte."""

    def version(major: int, minor: int) -> None:
        for address, number in zip((major, minor), cuda, strict=True):
            set_int(address, number)

    calls.serve("nvrtcVersion", version)
    calls.succeed("nvrtcCompileProgram nvrtcDestroyProgram")
    calls.writes("nvrtcGetPTXSize nvrtcGetCUBINSize", 1, struct.pack("Q", 1))
    calls.writes("nvrtcGetPTX nvrtcGetCUBIN", 1, b"\0")


def install(calls: Calls, captures: Captures, cuda: tuple[int, ...]) -> None:
    """`cuda` is the version that PyTorch was built for."""
    calls.keep(_KEPT)
    calls.succeed(f"{_LAUNCHES} {_SETTINGS}")
    calls.makes_handle(_HANDLES)
    calls.writes("cuCtxGetCurrent", 0, struct.pack("Q", 1))
    calls.writes("cuMemGetAllocationGranularity", 0, struct.pack("Q", _LARGE_PAGE))
    calls.writes("cudaDeviceGetGraphMemAttribute", 2, struct.pack("Q", 0))
    calls.writes("cudaGraphGetNodes", 2, struct.pack("Q", 1))  # PyTorch warns of an empty graph.
    calls.serve("cudaEventElapsedTime", elapsed_time)
    calls.serve_in_capture("cudaEventRecord cudaEventRecordWithFlags", captures.record)
    calls.serve_in_capture("cudaStreamWaitEvent", captures.wait)
    calls.serve_methods(_Graphs(captures))
    _install_compiler(calls, cuda)
    # An out-of-memory message lists the card's other processes, of which there are none.
    calls.succeed("nvmlInit_v2 nvmlDeviceGetHandleByPciBusId_v2 nvmlDeviceGetGpuFabricInfoV")
    calls.writes("nvmlDeviceGetComputeRunningProcesses*", 1, struct.pack("I", 0))
