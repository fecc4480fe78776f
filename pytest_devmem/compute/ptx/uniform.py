"""Finds the instructions that give every thread of a block the same result.

A thread of an elementwise kernel spends most of its time on these: it reads the arguments, and
works out strides from them. They run once for the block instead.
"""

from collections import Counter
from collections.abc import Container

from pytest_devmem.compute.ptx.syntax import (
    Address,
    Function,
    Instruction,
    Operand,
    ParsedModule,
    Real,
    Register,
    Special,
    Variable,
    elements,
)

# None of these can fail, so it does no harm to run one that no thread would have reached.
_HARMLESS = frozenset(
    "mov cvt cvta add sub mul mad neg and or xor not shl shr popc min max".split()
)
_BLOCK_REGISTERS = ("%ntid.", "%ctaid.", "%nctaid.")


def assigned_once(program: ParsedModule) -> set[Register]:
    """Return the registers that only one instruction writes."""
    writes = Counter(
        result
        for function in program.functions
        for instruction in function.instructions()
        for operand in instruction.operands[:1]
        for result in elements(operand)
    )
    return {each for each, count in writes.items() if count == 1 and isinstance(each, Register)}


def moves_literal(op: Instruction) -> bool:
    """Whether the instruction only copies a number."""
    return op.opcode == "mov" and all(isinstance(each, int | Real) for each in op.operands[1:])


def is_uniform(op: Instruction, kernel: Function, uniform: Container[Register]) -> bool:
    """Whether an instruction of a kernel depends only on its arguments and its block."""

    def is_same_for_all(operand: Operand) -> bool:
        if isinstance(operand, Special):
            return operand.name.startswith(_BLOCK_REGISTERS)
        return isinstance(operand, int | Real) or operand in uniform

    if op.opcode == "ld":
        address = op.operands[-1]
        return (
            isinstance(address, Address)
            and isinstance(address.base, Variable)
            and address.base in kernel.parameters
            and 0 <= address.offset < address.base.size
        )
    return (
        op.opcode in _HARMLESS and not op.has("cc") and all(map(is_same_for_all, op.operands[1:]))
    )
