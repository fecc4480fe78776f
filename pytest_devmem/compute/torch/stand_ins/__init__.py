"""CPU forms of the ops that only a card has, and of those whose side results differ on the CPU."""

from pytest_devmem.compute.torch.stand_ins import attention, layers, recurrent
from pytest_devmem.compute.torch.stand_ins.table import STAND_INS

__all__ = ["STAND_INS", "attention", "layers", "recurrent"]
