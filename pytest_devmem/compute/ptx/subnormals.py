"""Decides whether the CPU can flush a module's subnormal numbers to zero by itself.

CuPy compiles with `-ftz=true`, and testing each operand and result doubles the time of a kernel
that computes with floats. x86-64 has a switch that flushes at no cost, but it acts on all
arithmetic. So it suits only a module that has no doubles and flushes everywhere.
"""

import platform

from pytest_devmem.compute.ptx.syntax import Instruction, ParsedModule

_ONLY_COPY = ("ld", "ldu", "st", "mov", "selp", "copysign")


def cpu_can_flush(program: ParsedModule) -> bool:
    """Whether all the arithmetic of the module is on floats, with `.ftz`."""
    return platform.machine() == "x86_64" and all(
        _allows_flushing(each) for function in program.functions for each in function.instructions()
    )


def _allows_flushing(op: Instruction) -> bool:
    floats = {type_.name for type_ in op.types if "f" in type_.name}
    if not floats or op.opcode in _ONLY_COPY or (op.opcode == "cvt" and op.type.is_integer):
        return True
    return floats == {"f32"} and op.has("ftz")
