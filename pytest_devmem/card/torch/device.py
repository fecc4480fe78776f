"""The simulated card's description, in the C structures that PyTorch asks for."""

import ctypes
import re
import struct
import sys
from typing import final

from pytest_devmem.card.cards import Card
from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.card.torch.calls import Calls, Int, set_int

# Each attribute's number in cudaDeviceAttr, and its offset in cudaDeviceProp for CUDA 12 and 13.
# Where such a field is a size_t, its upper half stays zero.
_ATTRIBUTES: dict[str, tuple[int, int, int]] = {
    "ComputeCapabilityMajor": (75, 360, 360),
    "ComputeCapabilityMinor": (76, 364, 364),
    "MultiProcessorCount": (16, 388, 384),
    "MaxThreadsPerMultiProcessor": (39, 624, 604),
    "MaxBlocksPerMultiprocessor": (106, 712, 688),
    "MaxSharedMemoryPerMultiprocessor": (81, 640, 624),
    "MaxSharedMemoryPerBlockOptin": (97, 696, 672),
    "MaxSharedMemoryPerBlock": (8, 296, 296),
    "ReservedSharedMemoryPerBlock": (111, 720, 696),
    "TotalConstantMemory": (9, 352, 352),
    "L2CacheSize": (38, 616, 596),
    "MaxRegistersPerBlock": (12, 304, 304),
    "MaxRegistersPerMultiprocessor": (82, 648, 632),
    "MaxThreadsPerBlock": (1, 320, 320),
    "MaxBlockDimX": (2, 324, 324),
    "MaxBlockDimY": (3, 328, 328),
    "MaxBlockDimZ": (4, 332, 332),
    "MaxGridDimX": (5, 336, 336),
    "MaxGridDimY": (6, 340, 340),
    "MaxGridDimZ": (7, 344, 344),
    "WarpSize": (10, 308, 308),
    "TextureAlignment": (14, 368, 368),
    "Integrated": (18, 396, 388),
    "PageableMemoryAccess": (88, 672, 652),
    "CanMapHostMemory": (19, 400, 392),
    "ConcurrentKernels": (31, 576, 560),
    "ConcurrentManagedAccess": (89, 676, 656),
    "CooperativeLaunch": (95, 688, 668),
    "ClusterLaunch": (120, 772, 748),
    "ManagedMemory": (83, 652, 636),
    "MemoryPoolsSupported": (115, 744, 720),
    "UnifiedAddressing": (41, 604, 588),
    "StreamPrioritiesSupported": (78, 628, 608),
    "HostRegisterSupported": (99, 728, 704),
}
_TOTAL_MEMORY = 288  # the same offset in both versions
_PROPERTY_BYTES = {12: 1032, 13: 1008}
_NO_REMOTE_ACCESS = (110, 128)  # The driver's attributes for RDMA to, and fabric handles of, pages.
_RESERVED_SHARED_BYTES = 1024  # what the runtime takes from each block, from Ampere on


def _facts(card: Card) -> dict[str, int]:
    return card.attributes() | {
        "StreamPrioritiesSupported": 1,
        "HostRegisterSupported": 1,
        "ClusterLaunch": int(card.capability >= (9, 0)),
        "ReservedSharedMemoryPerBlock": _RESERVED_SHARED_BYTES * (card.capability >= (8, 0)),
        "L2CacheSize": card.l2_cache,
    }


def _properties(card: Card, total: int, cuda_major: int) -> bytes:
    properties = bytearray(_PROPERTY_BYTES[cuda_major])
    struct.pack_into("255s", properties, 0, f"{card.name} (simulated)".encode())
    struct.pack_into("Q", properties, _TOTAL_MEMORY, total)
    for name, value in _facts(card).items():
        struct.pack_into("i", properties, _ATTRIBUTES[name][cuda_major - 11], value)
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

    def __init__(self, card: Card) -> None:
        self._card, self._facts = card, _facts(card)
        self._numbered = {_ATTRIBUTES[name][0]: value for name, value in self._facts.items()}
        self._numbered |= dict.fromkeys(_NO_REMOTE_ACCESS, 0)

    def cudaDeviceGetAttribute(self, value: int, attribute: Int) -> None:
        if attribute not in self._numbered:
            raise not_simulated(f"the device attribute {attribute}")
        set_int(value, self._numbered[attribute])

    cuDeviceGetAttribute = cudaDeviceGetAttribute

    def cudaFuncGetAttributes(self, attributes: int) -> None:
        """Fills in the first fields. CUB picks its tuning by the version of the code."""
        threads, registers, version = 1024, 32, _architecture(self._card)
        fields = struct.pack("3Q4i", 0, 0, 0, threads, registers, version, version)
        ctypes.memmove(attributes, fields, len(fields))

    def cudaDeviceGetPCIBusId(self, text: int, size: Int, device: Int) -> None:
        buffer = (ctypes.c_char * size).from_address(text)
        buffer.value = f"0000:{device + 1:02x}:00.0".encode()

    def cudaOccupancyMaxActiveBlocksPerMultiprocessor(
        self, blocks: int, kernel: int, threads: Int, shared_bytes: int
    ) -> None:
        """A kernel's use of registers, which can lower this on a card, is not known."""
        facts = self._facts
        limits = (
            facts["MaxBlocksPerMultiprocessor"],
            facts["MaxThreadsPerMultiProcessor"] // max(threads, 1),
            facts["MaxSharedMemoryPerMultiprocessor"] // max(shared_bytes, 1),
        )
        set_int(blocks, min(limits))

    cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags = (
        cuOccupancyMaxActiveBlocksPerMultiprocessor
    ) = cudaOccupancyMaxActiveBlocksPerMultiprocessor


def install(calls: Calls, card: Card, total: int, gpus: int, cuda: tuple[int, ...]) -> None:
    """`total` is the memory that each card reports, and `cuda` the version that PyTorch needs."""
    major, minor = cuda
    version = struct.pack("i", 1000 * major + 10 * minor)
    calls.writes("cudaDriverGetVersion cudaRuntimeGetVersion cuDriverGetVersion", 0, version)
    calls.writes("cudaGetDeviceCount cuDeviceGetCount", 0, struct.pack("i", gpus))
    calls.writes("cudaGetDeviceProperties*", 0, _properties(card, total, major))
    calls.serve_methods(_Queries(card))
