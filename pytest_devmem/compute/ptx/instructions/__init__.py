"""The instructions that the emulator serves. `table` says how to add one."""

# Importing a module enters its instructions in the table.
from pytest_devmem.compute.ptx.instructions import (  # noqa: F401
    bits,
    compare,
    control,
    convert,
    floats,
    integers,
    memory,
    warps,
)
from pytest_devmem.compute.ptx.instructions.table import translate_instruction

__all__ = ["translate_instruction"]
