"""CuPy's wrapper of the CUDA runtime, translated into calls of the simulated card."""

from collections.abc import Callable
from typing import Any, final

from pytest_devmem import _native
from pytest_devmem.card.copies import Rows
from pytest_devmem.card.cupy.standins import ignore
from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.card.memory import MEMORY_TYPES
from pytest_devmem.card.reads import Reader
from pytest_devmem.card.simulated import SimulatedCard, StandIn

# These calls and hints change nothing on a simulated card.
_IGNORED = """
    _ensure_context _deviceEnsurePeerAccess deviceEnablePeerAccess deviceDisablePeerAccess
    memPoolTrimTo profilerStart profilerStop graphUpload""".split()
_INVALID_VALUE, _OUT_OF_MEMORY, _INVALID_DEVICE = 1, 2, 101
_HOST, _KINDS_OF_ADVICE = -1, range(1, 7)
_RELAXED_MODE, _INVALIDATED_STATE = 2, 2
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


class Facts(dict[str, Any]):
    """What is known of the card. Asking for anything else is not simulated."""

    def __missing__(self, key: str) -> Any:
        raise not_simulated(f"the device attribute {key}")


def stand_ins(api: Any, version: int, card: SimulatedCard, reader: Reader) -> dict[str, StandIn]:
    """The stand-ins for the functions of the module `api`, by name."""
    runtime = _Runtime(api, version, card, reader)
    methods = {name: getattr(runtime, name) for name in vars(_Runtime)}
    return methods | dict.fromkeys(_IGNORED, ignore)


@final
class _Runtime:
    """Each method in CUDA's spelling stands in for CuPy's function of that name."""

    def __init__(self, api: Any, version: int, card: SimulatedCard, reader: Reader) -> None:
        self._api, self._version, self._card, self._reader = api, version, card, reader
        self._memory, self._streams, self._shared = card.memory, card.streams, card.shared
        self._pool_settings: dict[tuple[int, int], int] = {}
        self._pools = [_native.new_handle() for _ in range(card.gpus)]

    def _check(self, condition: object, status: int) -> None:
        __tracebackhide__ = True
        if not condition:
            raise self._api.CUDARuntimeError(status)

    def _obey(self, status: int) -> None:
        """Raises the error, if any, that the card gave."""
        __tracebackhide__ = True
        self._check(not status, status)

    def runtimeGetVersion(self) -> int:
        return self._version

    driverGetVersion = _getLocalRuntimeVersion = runtimeGetVersion

    def _getCUDAMajorVersion(self) -> int:
        return self._version // 1000

    # Devices

    def _check_device(self, device: int, lowest: int = 0) -> None:
        __tracebackhide__ = True
        self._check(lowest <= device < self.getDeviceCount(), _INVALID_DEVICE)

    def getDevice(self) -> int:
        self._obey(self._shared.obstacle())
        return _native.simulated_device()

    def getDeviceCount(self) -> int:
        __tracebackhide__ = True
        self._obey(self._shared.initialise())
        return self._shared.gpus

    def setDevice(self, device: int) -> None:
        self._check_device(device)
        _native.set_simulated_device(device)

    def deviceCanAccessPeer(self, device: int, peerDevice: int) -> int:
        return int(device != peerDevice)

    def deviceGetAttribute(self, attrib: int, device: int) -> int:
        self._check_device(device)
        return self._card.attribute(attrib)

    def getDeviceProperties(self, device: int) -> Facts:
        self._check_device(device)
        facts = self._card.attributes
        return Facts(
            {key: facts[name] for key, name in _PROPERTIES.items()},
            name=self._card.name.encode(),
            totalGlobalMem=self._card.total,
            maxThreadsDim=tuple(facts[f"MaxBlockDim{axis}"] for axis in "XYZ"),
            maxGridSize=tuple(facts[f"MaxGridDim{axis}"] for axis in "XYZ"),
        )

    def deviceGetPCIBusId(self, device: int) -> str:
        return self._card.bus_id(device)

    def deviceSynchronize(self) -> None:
        self._obey(self._streams.synchronize_device())

    # Memory

    def _obtained(self, address: int | None) -> int:
        self._check(address, _OUT_OF_MEMORY)
        return address or 0

    def malloc(self, size: int) -> int:
        self._obey(self._shared.initialise() or self._streams.check_unsafe_call())
        return size and self._obtained(self._memory.allocate(size))

    def mallocAsync(self, size: int, stream: int) -> int:
        self._obey(self._shared.initialise() or self._streams.admit(stream))
        return size and self._obtained(self._memory.allocate(size, "async"))

    def mallocFromPoolAsync(self, size: int, pool: int, stream: int) -> int:
        return self.mallocAsync(size, stream)

    def mallocManaged(self, size: int, flags: int = 1) -> int:
        self._obey(self._shared.initialise() or self._streams.check_unsafe_call())
        return self._obtained(self._memory.map(size, "managed"))

    def hostAlloc(self, size: int, flags: int) -> int:
        self._obey(self._shared.initialise() or self._streams.check_unsafe_call())
        return self._obtained(self._memory.map(size, "pinned"))

    def hostRegister(self, ptr: int, size: int, flags: int) -> None:
        self._obey(self._streams.check_unsafe_call())
        self._memory.register(ptr, size)

    def free(self, ptr: int) -> None:
        self._obey(self._streams.check_unsafe_call())
        self._check(not ptr or self._memory.free(ptr), _INVALID_VALUE)

    freeHost = hostUnregister = free

    def freeAsync(self, ptr: int, stream: int) -> None:
        self._obey(self._streams.admit(stream))
        self._check(not ptr or self._memory.free(ptr), _INVALID_VALUE)

    def memAdvise(self, devPtr: int, count: int, advice: int, device: int) -> None:
        self._check(advice in _KINDS_OF_ADVICE, _INVALID_VALUE)

    def memPrefetchAsync(self, devPtr: int, count: int, dstDevice: int, stream: int) -> None:
        self._check_device(dstDevice, _HOST)

    def memGetInfo(self) -> tuple[int, int]:
        self._obey(self._shared.initialise())
        return self._shared.free_and_total()

    def pointerGetMemoryType(self, ptr: int) -> int:
        entry = self._memory.find(ptr)
        if entry is None:
            return MEMORY_TYPES["device"] if self._memory.on_device(ptr) else 0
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
        self._shared.reset_pool_peak(self._pools.index(pool), attr)

    def memPoolGetAttribute(self, pool: int, attr: int) -> int:
        api = self._api
        if (size := self._shared.pool_bytes(self._pools.index(pool), attr)) is not None:
            return size
        if attr == api.cudaMemPoolAttrReleaseThreshold or (pool, attr) in self._pool_settings:
            return self._pool_settings.get((pool, attr), 0)
        raise not_simulated(f"memPoolGetAttribute({attr})")

    # Copies

    def memcpy(self, dst: int, src: int, size: int, kind: int, stream: int = 0) -> None:
        __tracebackhide__ = True
        self._obey(self._card.copies.copy(dst, src, size, stream, self._reader))

    memcpyAsync = memcpy

    def memcpyPeer(
        self, dst: int, dstDevice: int, src: int, srcDevice: int, size: int, stream: int = 0
    ) -> None:
        self.memcpy(dst, src, size, 0, stream)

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
        target, source = Rows(dst, dpitch), Rows(src, spitch)
        self._obey(self._card.copies.copy_rows(height, width, target, source, stream))

    memcpy2DAsync = memcpy2D

    def memset(self, ptr: int, value: int, size: int, stream: int = 0) -> None:
        self._obey(self._card.copies.fill(ptr, value, size, stream))

    memsetAsync = memset

    # Streams, events and graphs

    def streamCreate(self, flags: int = 0, priority: int = 0) -> int:
        return self._streams.create(flags, priority)

    streamCreateWithFlags = streamCreateWithPriority = streamCreate

    def streamDestroy(self, stream: int) -> None:
        self._streams.destroy(stream)

    def streamGetFlags(self, stream: int) -> int:
        return self._streams.settings(stream)[0]

    def streamGetPriority(self, stream: int) -> int:
        return self._streams.settings(stream)[1]

    def streamQuery(self, stream: int) -> int:
        return self._streams.query_stream(stream)

    def streamSynchronize(self, stream: int) -> None:
        self._obey(self._streams.synchronize_stream(stream))

    def eventQuery(self, event: int) -> int:
        return self._streams.query_event(event)

    def eventSynchronize(self, event: int) -> None:
        self._obey(self._streams.synchronize_event(event))

    def eventCreate(self, flags: int = 0) -> int:
        return _native.new_handle()

    eventCreateWithFlags = eventCreate

    def eventDestroy(self, event: int) -> None:
        self._streams.forget_event(event)

    def eventRecord(self, event: int, stream: int) -> None:
        self._obey(self._streams.record(event, stream, 0))

    def streamWaitEvent(self, stream: int, event: int, flags: int = 0) -> None:
        self._obey(self._streams.wait(stream, event, flags))

    def eventElapsedTime(self, start: int, end: int) -> float:
        self._obey(self._card.read_time(start, end))
        return 0.0

    def launchHostFunc(self, stream: int, callback: Callable[[int], object], arg: int) -> None:
        self._obey(self._card.queue(stream, lambda: callback(arg)))

    def _launchHostFuncUnmanaged(self, stream: int, call: tuple[Any, Any]) -> None:
        self.launchHostFunc(stream, *call)

    def streamAddCallback(
        self, stream: int, callback: Callable[..., object], arg: int, flags: int = 0
    ) -> None:
        self._obey(self._streams.check_not_captured(stream))
        callback(stream, 0, arg)

    def streamBeginCapture(self, stream: int, mode: int = _RELAXED_MODE) -> None:
        self._obey(self._streams.begin_capture(stream, mode))

    def streamIsCapturing(self, stream: int) -> int:
        status, state = self._streams.capture_status(stream)
        self._obey(status)
        if state == _INVALIDATED_STATE:  # CUDA reports it without an error, and CuPy raises.
            raise RuntimeError("an earlier error has invalidated the capture on this stream")
        return bool(state)

    def streamEndCapture(self, stream: int) -> int:
        status, graph = self._card.end_capture(stream)
        self._obey(status)
        return graph

    def graphInstantiate(self, graph: int) -> int:
        return self._card.instantiate(graph)

    def graphDestroy(self, graph: int) -> None:
        self._card.destroy_graph(graph)

    graphExecDestroy = graphDestroy

    def graphLaunch(self, graphExec: int, stream: int) -> None:
        self._obey(self._card.launch_graph(graphExec, stream))
