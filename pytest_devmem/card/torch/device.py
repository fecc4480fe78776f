"""The simulated card's description, in the C structures that PyTorch asks for."""

import ctypes
import re
import struct
import sys
from typing import final

from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.card.simulated import SimulatedCard
from pytest_devmem.card.torch.calls import Calls, Int, set_int
from pytest_devmem.model.cards import Card

# Each attribute's offset in cudaDeviceProp for CUDA 12 and 13.
# Where such a field is a size_t, its upper half stays zero.
_OFFSETS: dict[str, tuple[int, int | None]] = {
    "ComputeCapabilityMajor": (360, 360),
    "ComputeCapabilityMinor": (364, 364),
    "MultiProcessorCount": (388, 384),
    "MaxThreadsPerMultiProcessor": (624, 604),
    "MaxBlocksPerMultiprocessor": (712, 688),
    "MaxSharedMemoryPerMultiprocessor": (640, 624),
    "MaxSharedMemoryPerBlockOptin": (696, 672),
    "MaxSharedMemoryPerBlock": (296, 296),
    "ReservedSharedMemoryPerBlock": (720, 696),
    "TotalConstantMemory": (352, 352),
    "MemoryClockRate": (608, None),
    "GlobalMemoryBusWidth": (612, 592),
    "L2CacheSize": (616, 596),
    "MaxRegistersPerBlock": (304, 304),
    "MaxRegistersPerMultiprocessor": (648, 632),
    "MaxThreadsPerBlock": (320, 320),
    "MaxBlockDimX": (324, 324),
    "MaxBlockDimY": (328, 328),
    "MaxBlockDimZ": (332, 332),
    "MaxGridDimX": (336, 336),
    "MaxGridDimY": (340, 340),
    "MaxGridDimZ": (344, 344),
    "WarpSize": (308, 308),
    "TextureAlignment": (368, 368),
    "Integrated": (396, 388),
    "PageableMemoryAccess": (672, 652),
    "CanMapHostMemory": (400, 392),
    "ConcurrentKernels": (576, 560),
    "ConcurrentManagedAccess": (676, 656),
    "CooperativeLaunch": (688, 668),
    "ClusterLaunch": (772, 748),
    "ManagedMemory": (652, 636),
    "MemoryPoolsSupported": (744, 720),
    "UnifiedAddressing": (604, 588),
    "StreamPrioritiesSupported": (628, 608),
    "HostRegisterSupported": (728, 704),
}
_TOTAL_MEMORY = 288  # the same offset in both versions
_PROPERTY_BYTES = {12: 1032, 13: 1008}
_NO_REMOTE_ACCESS = (110, 128)  # The driver's attributes for RDMA to, and fabric handles of, pages.


def _properties(card: SimulatedCard, cuda_major: int) -> bytes:
    properties = bytearray(_PROPERTY_BYTES[cuda_major])
    struct.pack_into("255s", properties, 0, card.name.encode())
    struct.pack_into("Q", properties, _TOTAL_MEMORY, card.total)
    for name, value in card.attributes.items():
        if offset := _OFFSETS[name][cuda_major - 12]:
            struct.pack_into("i", properties, offset, value)
    return bytes(properties)


def _architecture(card: Card) -> int:
    """The newest of the build's architectures whose code runs on the card."""
    major, minor = card.capability
    flags = sys.modules["torch._C"]._cuda_getArchFlags()
    built = set(map(int, re.findall(r"sm_(\d+)", flags)))
    usable = built.intersection(range(10 * major, 10 * major + minor + 1))
    if not usable:
        raise not_simulated(f"the {card.name}, which this PyTorch has no code for,")
    return max(usable)


@final
class _Queries:
    """Each public method stands in for the C function of that name."""

    def __init__(self, card: SimulatedCard) -> None:
        self._card = card

    def cudaDeviceGetAttribute(self, value: int, attribute: Int) -> None:
        set_int(value, 0 if attribute in _NO_REMOTE_ACCESS else self._card.attribute(attribute))

    cuDeviceGetAttribute = cudaDeviceGetAttribute

    def cudaFuncGetAttributes(self, attributes: int) -> None:
        """Fills in the first fields. CUB picks its tuning by the version of the code."""
        threads, registers, version = 1024, 32, _architecture(self._card.model)
        fields = struct.pack("3Q4i", 0, 0, 0, threads, registers, version, version)
        ctypes.memmove(attributes, fields, len(fields))

    def cudaDeviceGetPCIBusId(self, text: int, size: Int, device: Int) -> None:
        buffer = (ctypes.c_char * size).from_address(text)
        buffer.value = self._card.bus_id(device).encode()

    def cudaOccupancyMaxActiveBlocksPerMultiprocessor(
        self, blocks: int, kernel: int, threads: Int, shared_bytes: int
    ) -> None:
        set_int(blocks, self._card.model.resident_blocks(threads, shared_bytes))

    cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags = (
        cuOccupancyMaxActiveBlocksPerMultiprocessor
    ) = cudaOccupancyMaxActiveBlocksPerMultiprocessor


def install(calls: Calls, card: SimulatedCard, cuda: tuple[int, ...]) -> None:
    """Adds the rules for these queries. `cuda` is the version that PyTorch needs."""
    major, minor = cuda
    version = struct.pack("i", 1000 * major + 10 * minor)
    calls.writes("cudaDriverGetVersion cudaRuntimeGetVersion cuDriverGetVersion", 0, version)
    calls.writes("cudaGetDeviceProperties*", 0, _properties(card, major))
    calls.serve_methods(_Queries(card))
