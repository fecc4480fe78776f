"""The cards that can be simulated."""

import re
from typing import NamedTuple


class Card(NamedTuple):
    name: str
    memory: int  # as nvidia-smi shows it; the CUDA context's own share is not taken off
    multiprocessors: int
    capability: tuple[int, int]
    l2_cache: int = 0

    @property
    def threads_per_multiprocessor(self) -> int:
        return {(7, 5): 1024, (8, 6): 1536, (8, 9): 1536}.get(self.capability, 2048)

    @property
    def blocks_per_multiprocessor(self) -> int:
        return {(7, 5): 16, (8, 6): 16, (8, 9): 24}.get(self.capability, 32)

    def attributes(self) -> dict[str, int]:
        """By their cudaDevAttr names. Asking for any other is not simulated."""
        shared, optin = {
            (7, 0): (96, 96),
            (7, 5): (64, 64),
            (8, 0): (164, 163),
            (9, 0): (228, 227),
        }.get(self.capability, (100, 99))
        return {
            "ComputeCapabilityMajor": self.capability[0],
            "ComputeCapabilityMinor": self.capability[1],
            "MultiProcessorCount": self.multiprocessors,
            "MaxThreadsPerMultiProcessor": self.threads_per_multiprocessor,
            "MaxBlocksPerMultiprocessor": self.blocks_per_multiprocessor,
            "MaxSharedMemoryPerMultiprocessor": shared << 10,
            "MaxSharedMemoryPerBlockOptin": optin << 10,
            "MaxSharedMemoryPerBlock": 48 << 10,
            "TotalConstantMemory": 64 << 10,
            "MaxRegistersPerBlock": 65536,
            "MaxRegistersPerMultiprocessor": 65536,
            "MaxThreadsPerBlock": 1024,
            "MaxBlockDimX": 1024,
            "MaxBlockDimY": 1024,
            "MaxBlockDimZ": 64,
            "MaxGridDimX": 2**31 - 1,
            "MaxGridDimY": 65535,
            "MaxGridDimZ": 65535,
            "WarpSize": 32,
            "TextureAlignment": 512,
            "Integrated": 0,
            "PageableMemoryAccess": 0,
            "CanMapHostMemory": 1,
            "ConcurrentKernels": 1,
            "ConcurrentManagedAccess": 1,
            "CooperativeLaunch": 1,
            "ManagedMemory": 1,
            "MemoryPoolsSupported": 1,
            "UnifiedAddressing": 1,
        }


CARDS = {
    "h100": Card("H100", 81559 << 20, 132, (9, 0), 50 << 20),
    "h200": Card("H200", 143771 << 20, 132, (9, 0), 50 << 20),
    "a100-40gb": Card("A100-40GB", 40960 << 20, 108, (8, 0), 40 << 20),
    "a100-80gb": Card("A100-80GB", 81920 << 20, 108, (8, 0), 40 << 20),
    "a10": Card("A10", 23028 << 20, 72, (8, 6), 6 << 20),
    "l4": Card("L4", 23034 << 20, 58, (8, 9), 48 << 20),
    "l40s": Card("L40S", 46068 << 20, 142, (8, 9), 96 << 20),
    "rtx-4090": Card("RTX-4090", 24564 << 20, 128, (8, 9), 72 << 20),
    "t4": Card("T4", 15360 << 20, 40, (7, 5), 4 << 20),
    "v100-16gb": Card("V100-16GB", 16384 << 20, 80, (7, 0), 6 << 20),
    "v100-32gb": Card("V100-32GB", 32768 << 20, 80, (7, 0), 6 << 20),
}


def find_card(name: str) -> Card:
    def plain(text: str) -> str:
        return re.sub(r"nvidia|[\s_-]", "", text.lower())

    for key, card in CARDS.items():
        if plain(key) == plain(name):
            return card
    raise ValueError(f"unknown card {name!r}: choose from {', '.join(CARDS)}")
