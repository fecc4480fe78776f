"""The cards that can be simulated, and that a `fits` budget can name."""

import re
from typing import NamedTuple

from pytest_devmem.model.measurement import Figure

CARDS_IN_A_HOST = 8


class Card(NamedTuple):
    """A model of GPU.

    Attributes:
        memory: The total that CUDA reports, which is less than nvidia-smi's.
        context: What each process gives CUDA for its context, kernels and libraries' handles.
        driver_spread: How much lower the total is under some drivers.
    """

    name: str
    memory: int
    multiprocessors: int
    capability: tuple[int, int]
    l2_cache: int = 0
    memory_bus: tuple[int, int] = (0, 0)  # its clock in MHz, and its width in bits
    context: Figure = Figure(0, 0, 0)
    driver_spread: int = 0

    @property
    def overhead(self) -> Figure:
        """The part of `memory` that one process cannot use. The estimate takes the lowest total."""
        estimate, low, high = self.context
        return Figure(estimate + self.driver_spread, low, (high or 0) + self.driver_spread)

    @property
    def threads_per_multiprocessor(self) -> int:
        """How many threads can be resident on one multiprocessor."""
        return {(7, 5): 1024, (8, 6): 1536, (8, 9): 1536, (12, 0): 1536}.get(self.capability, 2048)

    @property
    def blocks_per_multiprocessor(self) -> int:
        """How many blocks can be resident on one multiprocessor."""
        return {(7, 5): 16, (8, 6): 16, (8, 9): 24, (12, 0): 24}.get(self.capability, 32)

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
            (10, 0): (228, 227),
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


# The lowest and the highest total, and the context's estimate, low and high bound, are in GiB. They
# come from PyTorch's messages on running out of memory, and docs/evidence.md has the sources. Then
# come the multiprocessors, the capability, the L2 cache in MiB, and the bus's MHz and bits.
_TABLE = """
    H100       79.11   79.19   0.73  0.50  1.00  132   9.0   50   2619  5120
    H200      139.72  139.80   0.65  0.50  1.00  132   9.0   50   3201  6016
    B200      178.34  178.36   0.70  0.55  1.00  148  10.0  126   3996  7680
    A100-40GB  39.38   39.50   0.49  0.40  0.75  108   8.0   40   1215  5120
    A100-80GB  79.14   79.25   0.49  0.40  0.75  108   8.0   40   1593  5120
    A10        22.19   22.19   0.28  0.24  0.55   72   8.6    6   6251   384
    L4         22.03   22.03   0.27  0.18  0.60   58   8.9   48   6251   192
    L40S       44.40   44.40   0.50  0.40  0.75  142   8.9   96   9001   384
    RTX-3090   23.56   23.70   0.30  0.24  0.55   82   8.6    6   9751   384
    RTX-4090   23.52   23.64   0.49  0.38  0.75  128   8.9   72  10501   384
    RTX-5090   31.37   31.44   0.58  0.48  0.85  170  12.0   96  14001   512
    T4         14.56   14.76   0.13  0.10  0.40   40   7.5    4   5001   256
    V100-16GB  15.78   15.78   1.03  0.25  1.10   80   7.0    6    877  4096
    V100-32GB  31.72   31.72   1.01  0.25  1.10   80   7.0    6    877  4096
"""


def _card(row: str) -> Card:
    name, *sizes, multiprocessors, capability, l2_cache, clock, bits = row.split()
    least, most, *context = (round(float(gib) * 1024) << 20 for gib in sizes)
    major, minor = map(int, capability.split("."))
    shape = int(multiprocessors), (major, minor), int(l2_cache) << 20, (int(clock), int(bits))
    return Card(name, most, *shape, Figure(*context), most - least)


CARDS = {card.name.lower(): card for card in map(_card, _TABLE.strip().splitlines())}
DEFAULT_CARD = CARDS["h100"]
# Words by which a driver's name for a card differs from ours. Any other word makes it another card.
_SAME_CARD = re.compile(r"nvidia|geforce|tesla|\(simulated\)|sxm\d?|80gb hbm3|(?<=a10)g|[\s_-]")


def card_named(name: str) -> Card | None:
    """The card of that name, as a user or the driver writes it."""

    def plain(text: str) -> str:
        return _SAME_CARD.sub("", re.sub(r"(?<=100)-pcie", "", text.lower()))

    return next((card for key, card in CARDS.items() if plain(key) == plain(name)), None)


def find_card(name: str) -> Card:
    """As `card_named`, but raises ValueError with the choices."""
    if card := card_named(name):
        return card
    raise ValueError(f"unknown card {name!r}: choose from {', '.join(CARDS)}")
