"""The CUDA runtime API. Each public method stands in for CuPy's function of that name."""

import itertools
from collections.abc import Callable
from typing import Any, final

from pytest_devmem import _native
from pytest_devmem.card import doubts
from pytest_devmem.card.captures import Captures, Mode, Work
from pytest_devmem.card.cards import Card
from pytest_devmem.card.cupy.reads import Copies
from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.card.memory import MEMORY_TYPES

# These calls and hints change nothing on a simulated card.
IGNORED = """
    _ensure_context _deviceEnsurePeerAccess deviceEnablePeerAccess deviceDisablePeerAccess
    memPoolTrimTo profilerStart profilerStop graphUpload""".split()
_INVALID_VALUE, _OUT_OF_MEMORY, _INVALID_DEVICE = 1, 2, 101
_WAIT_EXTERNAL, _HOST, _KINDS_OF_ADVICE = 1, -1, range(1, 7)
_CAPABILITY = (75, 76)  # attributes that CuPy exports no name for
_PROPERTIES = {
    "major": "ComputeCapabilityMajor",
    "minor": "ComputeCapabilityMinor",
    "multiProcessorCount": "MultiProcessorCount",
    "maxThreadsPerBlock": "MaxThreadsPerBlock",
    "maxThreadsPerMultiProcessor": "MaxThreadsPerMultiProcessor",
    "sharedMemPerBlock": "MaxSharedMemoryPerBlock",
    "sharedMemPerBlockOptin": "MaxSharedMemoryPerBlockOptin",
    "sharedMemPerMultiprocessor": "MaxSharedMemoryPerMultiprocessor",
    "regsPerBlock": "MaxRegistersPerBlock",
    "totalConstMem": "TotalConstantMemory",
    "warpSize": "WarpSize",
    "managedMemory": "ManagedMemory",
    "integrated": "Integrated",
}

handles = itertools.count(1 << 32)


class Facts(dict[str, Any]):
    """What is known of the card. Asking for anything else is not simulated."""

    def __missing__(self, key: str) -> Any:
        raise not_simulated(f"the device attribute {key}")


@final
class CudaRuntime:
    def __init__(
        self, api: Any, version: int, card: Card, total: int, copies: Copies, captures: Captures
    ) -> None:
        self._api, self._version, self._card, self._total = api, version, card, total
        self._copies, self._memory = copies, copies.memory
        self._shared = copies.memory.shared
        self._gpus = self._shared.gpus
        self._attributes = card.attributes()
        self._numbered = {
            getattr(api, f"cudaDevAttr{name}", None): value
            for name, value in self._attributes.items()
        } | dict(zip(_CAPABILITY, card.capability, strict=True))
        self._captures = captures
        self._pool_settings: dict[tuple[int, int], int] = {}
        self._pools = [next(handles) for _ in range(self._gpus)]

    def _check(self, condition: object, status: int) -> None:
        __tracebackhide__ = True
        if not condition:
            raise self._api.CUDARuntimeError(status)

    def _obey(self, status: int) -> None:
        """Raises the error, if any, that one of the rules of capture gave."""
        __tracebackhide__ = True
        self._check(not status, status)

    def _queue(self, stream: int, work: Work) -> None:
        __tracebackhide__ = True
        self._obey(self._captures.check_use(stream))
        self._captures.queue(stream, work)

    def runtimeGetVersion(self) -> int:
        return self._version

    driverGetVersion = _getLocalRuntimeVersion = runtimeGetVersion

    def _getCUDAMajorVersion(self) -> int:
        return self._version // 1000

    # Devices

    getDevice = staticmethod(_native.simulated_device)

    def getDeviceCount(self) -> int:
        return self._gpus

    def setDevice(self, device: int) -> None:
        self._check(0 <= device < self._gpus, _INVALID_DEVICE)
        _native.set_simulated_device(device)

    def deviceCanAccessPeer(self, device: int, peerDevice: int) -> int:
        return int(device != peerDevice)

    def deviceGetAttribute(self, attrib: int, device: int) -> int:
        self._check(0 <= device < self._gpus, _INVALID_DEVICE)
        if attrib not in self._numbered:
            raise not_simulated(f"deviceGetAttribute({attrib})")
        return self._numbered[attrib]

    def getDeviceProperties(self, device: int) -> Facts:
        self._check(0 <= device < self._gpus, _INVALID_DEVICE)
        return Facts(
            {key: self._attributes[name] for key, name in _PROPERTIES.items()},
            name=f"{self._card.name} (simulated)".encode(),
            totalGlobalMem=self._total,
            maxThreadsDim=(1024, 1024, 64),
            maxGridSize=(2**31 - 1, 65535, 65535),
        )

    def deviceGetPCIBusId(self, device: int) -> str:
        return f"0000:{device + 1:02x}:00.0"

    def deviceSynchronize(self) -> None:
        self._obey(self._captures.check_device_wait())

    # Memory

    def _obtained(self, address: int | None) -> int:
        self._check(address, _OUT_OF_MEMORY)
        return address or 0

    def malloc(self, size: int) -> int:
        self._obey(self._captures.check_unsafe_call())
        return size and self._obtained(self._memory.allocate(size, self.getDevice()))

    def mallocAsync(self, size: int, stream: int) -> int:
        self._obey(self._captures.admit(stream))
        return size and self._obtained(self._memory.allocate(size, self.getDevice(), "async"))

    def mallocFromPoolAsync(self, size: int, pool: int, stream: int) -> int:
        return self.mallocAsync(size, stream)

    def mallocManaged(self, size: int, flags: int = 1) -> int:
        self._obey(self._captures.check_unsafe_call())
        return self._obtained(self._memory.map(size, self.getDevice(), "managed"))

    def hostAlloc(self, size: int, flags: int) -> int:
        self._obey(self._captures.check_unsafe_call())
        return self._obtained(self._memory.map(size, self.getDevice(), "pinned"))

    def hostRegister(self, ptr: int, size: int, flags: int) -> None:
        self._obey(self._captures.check_unsafe_call())
        self._memory.register(ptr, size, self.getDevice())

    def free(self, ptr: int) -> None:
        self._obey(self._captures.check_unsafe_call())
        self._check(not ptr or self._memory.free(ptr), _INVALID_VALUE)

    freeHost = hostUnregister = free

    def freeAsync(self, ptr: int, stream: int) -> None:
        self._obey(self._captures.admit(stream))
        self._check(not ptr or self._memory.free(ptr), _INVALID_VALUE)

    def memAdvise(self, devPtr: int, count: int, advice: int, device: int) -> None:
        self._check(advice in _KINDS_OF_ADVICE, _INVALID_VALUE)

    def memPrefetchAsync(self, devPtr: int, count: int, dstDevice: int, stream: int) -> None:
        self._check(_HOST <= dstDevice < self._gpus, _INVALID_DEVICE)

    def memGetInfo(self) -> tuple[int, int]:
        return max(0, self._total - self._shared.used(self.getDevice())), self._total

    def pointerGetMemoryType(self, ptr: int) -> int:
        entry = self._memory.find(ptr)
        if entry is None:
            return 2 if self._memory.on_device(ptr) else 0
        return MEMORY_TYPES[entry.kind]

    def pointerGetAttributes(self, ptr: int) -> Any:
        entry, kind = self._memory.find(ptr), self.pointerGetMemoryType(ptr)
        device = entry.device if entry else self.getDevice() if kind else -2
        return self._api.PointerAttributes(
            device, ptr if kind else 0, 0 if kind == 2 else ptr, kind
        )

    def deviceGetMemPool(self, device: int) -> int:
        return self._pools[device]

    deviceGetDefaultMemPool = deviceGetMemPool

    def deviceSetMemPool(self, device: int, pool: int) -> None:
        self._check(pool == self._pools[device], _INVALID_VALUE)

    def memPoolSetAttribute(self, pool: int, attr: int, value: int) -> None:
        self._pool_settings[pool, attr] = value

    def memPoolGetAttribute(self, pool: int, attr: int) -> int:
        api = self._api
        if attr in (api.cudaMemPoolAttrReservedMemCurrent, api.cudaMemPoolAttrUsedMemCurrent):
            return self._memory.async_bytes(self._pools.index(pool))
        if attr == api.cudaMemPoolAttrReleaseThreshold or (pool, attr) in self._pool_settings:
            return self._pool_settings.get((pool, attr), 0)
        raise not_simulated(f"memPoolGetAttribute({attr})")

    # Copies

    def memcpy(self, dst: int, src: int, size: int, kind: int) -> None:
        self._obey(self._captures.check_use(0))
        self._copies.copy(dst, src, size)

    def memcpyAsync(self, dst: int, src: int, size: int, kind: int, stream: int) -> None:
        self._queue(stream, lambda: self._copies.copy(dst, src, size))

    def memcpyPeer(
        self, dst: int, dstDevice: int, src: int, srcDevice: int, size: int, stream: int = 0
    ) -> None:
        self._queue(stream, lambda: self._copies.copy(dst, src, size))

    memcpyPeerAsync = memcpyPeer

    def memcpy2D(
        self,
        dst: int,
        dpitch: int,
        src: int,
        spitch: int,
        width: int,
        height: int,
        kind: int,
        stream: int = 0,
    ) -> None:
        self._queue(stream, lambda: self._copies.copy_2d(dst, dpitch, src, spitch, width, height))

    memcpy2DAsync = memcpy2D

    def memset(self, ptr: int, value: int, size: int, stream: int = 0) -> None:
        self._queue(stream, lambda: self._copies.fill(ptr, value, size))

    memsetAsync = memset

    # Streams, events and graphs. Work that is not captured is finished as soon as it is queued.

    def streamCreate(self, flags: int = 0, priority: int = 0) -> int:
        return self._shared.create_stream(flags, priority)

    streamCreateWithFlags = streamCreateWithPriority = streamCreate

    def streamDestroy(self, stream: int) -> None:
        self._captures.forget_stream(stream)
        self._shared.destroy_stream(stream)

    def streamGetFlags(self, stream: int) -> int:
        return self._shared.stream_settings(stream)[0]

    def streamGetPriority(self, stream: int) -> int:
        return self._shared.stream_settings(stream)[1]

    def streamQuery(self, stream: int) -> int:
        return int(self._captures.check_not_captured(stream) or self._captures.check_unsafe_call())

    def streamSynchronize(self, stream: int) -> None:
        self._obey(self.streamQuery(stream))

    def eventQuery(self, event: int) -> int:
        return int(self._captures.check_event_read(event) or self._captures.check_unsafe_call())

    def eventSynchronize(self, event: int) -> None:
        self._obey(self.eventQuery(event))

    def eventCreate(self, flags: int = 0) -> int:
        return next(handles)

    eventCreateWithFlags = eventCreate

    def eventDestroy(self, event: int) -> None:
        self._captures.forget_event(event)

    def eventRecord(self, event: int, stream: int) -> None:
        self._obey(self._captures.check_use(stream))
        self._captures.record(event, stream)

    def streamWaitEvent(self, stream: int, event: int, flags: int = 0) -> None:
        self._obey(self._captures.check_wait(stream, event, external=flags == _WAIT_EXTERNAL))
        self._captures.wait(stream, event)

    def eventElapsedTime(self, start: int, end: int) -> float:
        self._obey(self._captures.check_event_read(start) or self._captures.check_event_read(end))
        doubts.meet("a device time was read")
        return 0.0

    def launchHostFunc(self, stream: int, callback: Callable[[int], object], arg: int) -> None:
        self._queue(stream, lambda: callback(arg))

    def _launchHostFuncUnmanaged(self, stream: int, call: tuple[Any, Any]) -> None:
        self.launchHostFunc(stream, *call)

    def streamAddCallback(
        self, stream: int, callback: Callable[..., object], arg: int, flags: int = 0
    ) -> None:
        self._obey(self._captures.check_not_captured(stream))
        self._queue(stream, lambda: callback(stream, 0, arg))

    def streamBeginCapture(self, stream: int, mode: int = Mode.relaxed) -> None:
        self._check(mode in list(Mode), _INVALID_VALUE)
        self._obey(self._captures.check_begin(stream))
        self._captures.begin(stream, mode)

    def streamIsCapturing(self, stream: int) -> int:
        self._obey(self._captures.check_status_query(stream))
        if self._captures.is_invalidated(stream):
            # CUDA reports this state without an error, and CuPy raises for it.
            raise RuntimeError("an earlier error has invalidated the capture on this stream")
        return stream in self._captures

    def streamEndCapture(self, stream: int) -> int:
        self._obey(self._captures.check_end(stream))
        return self._captures.end(stream)

    def graphInstantiate(self, graph: int) -> int:
        return self._captures.instantiate(graph)

    def graphDestroy(self, graph: int) -> None:
        self._captures.destroy(graph)

    graphExecDestroy = graphDestroy

    def graphLaunch(self, graphExec: int, stream: int) -> None:
        self._obey(self._captures.admit(stream))
        self._copies.contents.forget_all()  # its kernels may write anywhere
        self._captures.launch(graphExec, stream)
