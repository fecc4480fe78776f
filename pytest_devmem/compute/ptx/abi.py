"""The contract between generated code and the native code that runs it.

`_native/emulation/abi.hpp` declares the same structures and numbers, and explains each field.
"""

from enum import IntEnum
from typing import NamedTuple


class Field(NamedTuple):
    """A member of a native structure: its offset, and its LLVM type."""

    offset: int
    type: str


LAUNCH = {
    **{f"nctaid.{axis}": Field(4 * index, "i32") for index, axis in enumerate("xyz")},
    **{f"ntid.{axis}": Field(12 + 4 * index, "i32") for index, axis in enumerate("xyz")},
    **{f"ctaid.{axis}": Field(24 + 4 * index, "i32") for index, axis in enumerate("xyz")},
    "dynamic_smem_size": Field(36, "i32"),
    "dynamic_smem_start": Field(40, "i32"),
    "fuel": Field(44, "i32"),
    "parameters": Field(48, "ptr"),
    "data": Field(56, "ptr"),
    "shared": Field(64, "ptr"),
    "locals": Field(72, "ptr"),
    "stack": Field(80, "ptr"),
    "stack_end": Field(88, "ptr"),
}

THREAD = {
    **{f"tid.{axis}": Field(4 * index, "i32") for index, axis in enumerate("xyz")},
    "index": Field(12, "i32"),
    "stop": Field(16, "i32"),
    "members": Field(20, "i32"),
    "argument": Field(24, "i32"),
    "participants": Field(28, "i32"),
    "value": Field(32, "i64"),
    "result": Field(40, "i64"),
}
THREAD_HEADER_SIZE = 48

# How many turns of its loops a kernel makes between checks for Ctrl-C and for the time limit.
FUEL = 1 << 14
# The low bits of a stop hold its `Wait`, and the rest its position in the kernel.
WAIT_BITS = 8
# Set beside a `Wait` if the mask of the lanes to wait for is known to name them all.
WHOLE_WARP = 0x80


class Wait(IntEnum):
    """Why a thread has stopped."""

    TURN = 1
    POLL = 2
    EXIT = 3
    BARRIER = 4
    BARRIER_COUNT = 5
    BARRIER_ARRIVE = 6
    WARP_SYNC = 7
    SHUFFLE = 8
    BALLOT = 9
    MATCH = 10
    REDUCE_ADD = 11
    REDUCE_MIN = 12
    REDUCE_MAX = 13
    REDUCE_AND = 14
    REDUCE_OR = 15
    REDUCE_XOR = 16


class Fault(IntEnum):
    """The errors that generated code reports by itself."""

    TRAP = 0
    STACK_OVERFLOW = 1
    BAD_JUMP = 2
    MISALIGNED = 3


# `odd` is not one of PTX's modes. A result that is rounded to odd can be rounded again, to a
# narrower type, without the error of rounding twice.
ROUNDING = {"rn": 0, "rz": 1, "rm": 2, "rp": 3, "odd": 4}


def entry_symbol(index: int) -> str:
    """Return the name of the code of a module's kernel at `index`."""
    return f"kernel_{index}"


def shape_symbol(index: int) -> str:
    """Return the name of the `KernelShape` of a module's kernel at `index`."""
    return f"shape_{index}"
