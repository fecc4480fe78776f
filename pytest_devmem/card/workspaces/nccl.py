"""The device memory that NCCL takes for itself, outside all pools. Pure functions, in bytes.

NCCL's source gives each connection of each channel 10 MiB to receive and 2 MiB to send. How many
channels it makes depends on the links between the cards, so the range is wide. docs/evidence.md
compares the model with what others have measured.
"""

from pytest_devmem.model.cards import CARDS_IN_A_HOST, Card
from pytest_devmem.model.measurement import Figure

_MIB = 1 << 20
_CONNECTION, _FIXED, _NETWORK = 12 * _MIB, 256 * _MIB, 512 * _MIB
_FEWEST_CHANNELS = 2
# By capability, for the cards with NVLink: the usual channels of a ring, and the MiB that
# reductions in the switch take. Cards on PCIe alone have few channels.
_NVLINK = {(7, 0): (12, 0), (8, 0): (24, 0), (9, 0): (24, 256), (10, 0): (32, 512)}
_USUAL_ON_PCIE, _MOST_ON_PCIE, _MOST_ON_NVLINK = 4, 8, 32


def communicator(card: Card, ranks: int, peers: int) -> Figure:
    """For one of `ranks`, which has sent to or received from `peers` of them directly."""
    if ranks == 1:  # Some releases make the network's buffer even so.
        return Figure(0, 0, _NETWORK)
    has_nvlink = card.capability in _NVLINK
    channels, switch = _NVLINK.get(card.capability, (_USUAL_ON_PCIE, 0))
    most_channels = _MOST_ON_NVLINK if has_nvlink else _MOST_ON_PCIE
    fixed = _FIXED + (switch * _MIB if ranks > 2 else 0)
    # A ring has one connection on each channel. A tree adds one on half of them, or two at most.
    usual = channels + (channels // 2 if ranks > 2 else 0)
    near = min(peers, CARDS_IN_A_HOST - 1)  # The others share the network's buffer.
    direct = near * (_MOST_ON_NVLINK if has_nvlink else _FEWEST_CHANNELS)
    network = _NETWORK if ranks > CARDS_IN_A_HOST else 0
    return Figure(
        fixed + (usual + direct) * _CONNECTION + (network if peers else 0),
        (_FEWEST_CHANNELS + near) * _CONNECTION,
        fixed + most_channels * (3 + near) * _CONNECTION + network,
    )
