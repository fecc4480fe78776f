"""The cards that can be simulated."""

import re
from typing import NamedTuple


class Card(NamedTuple):
    """A model of GPU, as its data sheet describes it."""

    name: str
    memory: int  # as nvidia-smi shows it; the CUDA context's own share is not taken off
    multiprocessors: int
    capability: tuple[int, int]
    l2_cache: int = 0
    memory_bus: tuple[int, int] = (0, 0)  # its clock in MHz, and its width in bits

    @property
    def threads_per_multiprocessor(self) -> int:
        """How many threads can be resident on one multiprocessor."""
        return {(7, 5): 1024, (8, 6): 1536, (8, 9): 1536}.get(self.capability, 2048)

    @property
    def blocks_per_multiprocessor(self) -> int:
        """How many blocks can be resident on one multiprocessor."""
        return {(7, 5): 16, (8, 6): 16, (8, 9): 24}.get(self.capability, 32)

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        """How many such blocks fit one multiprocessor, if they use few enough registers."""
        room = self.attributes()["MaxSharedMemoryPerMultiprocessor"]
        by_threads = self.threads_per_multiprocessor // max(threads, 1)
        return min(self.blocks_per_multiprocessor, by_threads, room // max(shared_bytes, 1))

    def attributes(self) -> dict[str, int]:
        """By their cudaDevAttr names. Asking for any other is not simulated."""
        return {name: value for name, (_, value) in self._numbers_and_values().items()}

    def numbered_attributes(self) -> dict[int, int]:
        """The same, by their numbers."""
        return dict(self._numbers_and_values().values())

    def _numbers_and_values(self) -> dict[str, tuple[int, int]]:
        shared, optin = {
            (7, 0): (96, 96),
            (7, 5): (64, 64),
            (8, 0): (164, 163),
            (9, 0): (228, 227),
        }.get(self.capability, (100, 99))
        return {
            "ComputeCapabilityMajor": (75, self.capability[0]),
            "ComputeCapabilityMinor": (76, self.capability[1]),
            "MultiProcessorCount": (16, self.multiprocessors),
            "MaxThreadsPerMultiProcessor": (39, self.threads_per_multiprocessor),
            "MaxBlocksPerMultiprocessor": (106, self.blocks_per_multiprocessor),
            "MaxSharedMemoryPerMultiprocessor": (81, shared << 10),
            "MaxSharedMemoryPerBlockOptin": (97, optin << 10),
            "MaxSharedMemoryPerBlock": (8, 48 << 10),
            "TotalConstantMemory": (9, 64 << 10),
            "MaxRegistersPerBlock": (12, 65536),
            "MaxRegistersPerMultiprocessor": (82, 65536),
            "MaxThreadsPerBlock": (1, 1024),
            "MaxBlockDimX": (2, 1024),
            "MaxBlockDimY": (3, 1024),
            "MaxBlockDimZ": (4, 64),
            "MaxGridDimX": (5, 2**31 - 1),
            "MaxGridDimY": (6, 65535),
            "MaxGridDimZ": (7, 65535),
            "WarpSize": (10, 32),
            "TextureAlignment": (14, 512),
            "Integrated": (18, 0),
            "PageableMemoryAccess": (88, 0),
            "CanMapHostMemory": (19, 1),
            "ConcurrentKernels": (31, 1),
            "ConcurrentManagedAccess": (89, 1),
            "CooperativeLaunch": (95, 1),
            "ManagedMemory": (83, 1),
            "MemoryPoolsSupported": (115, 1),
            "UnifiedAddressing": (41, 1),
            "StreamPrioritiesSupported": (78, 1),
            "HostRegisterSupported": (99, 1),
            "ClusterLaunch": (120, int(self.capability >= (9, 0))),
            "ReservedSharedMemoryPerBlock": (111, 1024 if self.capability >= (8, 0) else 0),
            "MemoryClockRate": (36, 1000 * self.memory_bus[0]),
            "GlobalMemoryBusWidth": (37, self.memory_bus[1]),
            "L2CacheSize": (38, self.l2_cache),
        }


CARDS = {
    "h100": Card("H100", 81559 << 20, 132, (9, 0), 50 << 20, (2619, 5120)),
    "h200": Card("H200", 143771 << 20, 132, (9, 0), 50 << 20, (3201, 6016)),
    "a100-40gb": Card("A100-40GB", 40960 << 20, 108, (8, 0), 40 << 20, (1215, 5120)),
    "a100-80gb": Card("A100-80GB", 81920 << 20, 108, (8, 0), 40 << 20, (1593, 5120)),
    "a10": Card("A10", 23028 << 20, 72, (8, 6), 6 << 20, (6251, 384)),
    "l4": Card("L4", 23034 << 20, 58, (8, 9), 48 << 20, (6251, 192)),
    "l40s": Card("L40S", 46068 << 20, 142, (8, 9), 96 << 20, (9001, 384)),
    "rtx-4090": Card("RTX-4090", 24564 << 20, 128, (8, 9), 72 << 20, (10501, 384)),
    "t4": Card("T4", 15360 << 20, 40, (7, 5), 4 << 20, (5001, 256)),
    "v100-16gb": Card("V100-16GB", 16384 << 20, 80, (7, 0), 6 << 20, (877, 4096)),
    "v100-32gb": Card("V100-32GB", 32768 << 20, 80, (7, 0), 6 << 20, (877, 4096)),
}


def find_card(name: str) -> Card:
    """The card of that name, in any case and spacing. Raises ValueError with the choices."""

    def plain(text: str) -> str:
        return re.sub(r"nvidia|[\s_-]", "", text.lower())

    for key, card in CARDS.items():
        if plain(key) == plain(name):
            return card
    raise ValueError(f"unknown card {name!r}: choose from {', '.join(CARDS)}")
