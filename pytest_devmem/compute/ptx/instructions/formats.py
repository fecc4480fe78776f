"""What the floating-point instructions share: subnormals, clamping and the 16-bit formats.

A 16-bit float is widened to a double, which holds it exactly, and each result is rounded back.
"""

from pytest_devmem.compute.ptx import abi
from pytest_devmem.compute.ptx.emitter import UNLIKELY, Emitter
from pytest_devmem.compute.ptx.ir import Value, constant
from pytest_devmem.compute.ptx.syntax import Instruction, Operand, Type

ROUNDINGS = "rn rz rm rp"
_FLUSHED_BY_CPU = ("add", "sub", "mul", "div", "fma", "mad", "sqrt", "setp")
_EXPONENT_MASKS = {16: 0x7C00, 32: 0x7F800000, 64: 0x7FF << 52}


def rounding(op: Instruction) -> str:
    """Return the instruction's rounding mode. Without one, it rounds to nearest."""
    return op.choice("rz", "rm", "rp") or "rn"


def mode(name: str) -> Value:
    """Return a rounding mode as an argument for a native function."""
    return constant("i32", abi.ROUNDING[name])


def flush(e: Emitter, value: Value) -> Value:
    """Replace a subnormal number by a zero of the same sign. An `i16` is taken as a float16."""
    if value in e.flushed:
        return value
    bits = e.as_integer(value)
    # Zero is left out of the test, so that the CPU can predict it and need not wait for it.
    mask = _EXPONENT_MASKS[value.bits]
    tiny = e.compare("ult", e.binary("sub", e.binary("shl", bits, 1), 1), 2 * (mask & -mask) - 1)
    zero = e.resize(e.binary("and", bits, 1 << (value.bits - 1)), value.type)
    result = e.value(value.type, f"select {tiny}, {zero}, {value}, {UNLIKELY}")
    e.flushed.add(result)
    return result


def _needs_flush(e: Emitter, op: Instruction) -> bool:
    """Whether the instruction has `.ftz`, and the CPU does not see to that."""
    if not op.has("ftz"):
        return False
    if not e.analysis.cpu_flushes or op.opcode not in _FLUSHED_BY_CPU or rounding(op) != "rn":
        return True
    # LLVM computes with literals itself, and takes `x * 1` for `x`.
    return op.has("sat") or any(map(e.is_literal, op.operands[1:]))


def clamp(e: Emitter, op: Instruction, value: Value) -> Value:
    """Apply `.sat`, which clamps to [0, 1] and makes NaN zero, or `.relu`, which keeps NaN."""
    if op.has("sat"):
        positive = e.select(e.compare("ogt", value, 0), value, 0)
        return e.select(e.compare("olt", positive, 1), positive, 1)
    if op.has("relu"):
        return e.select(e.compare("ugt", value, 0), value, 0)
    return value


def widen(e: Emitter, bits: Value, type_: Type) -> Value:
    """Return the value of a float16 or a bfloat16 as a double."""
    word = e.resize(bits, "i32")
    if type_.name.startswith("bf16"):
        return e.cast("fpext", e.resize(e.binary("shl", word, 16), "float"), "double")
    # With its fields moved to a float's places, the number is too small by the difference between
    # the two exponent biases. That holds for subnormals too, but not for infinity and NaN.
    moved = e.binary("shl", e.binary("and", word, 0x7FFF), 13)
    finite = e.as_integer(e.binary("fmul", e.resize(moved, "float"), 2.0**112))
    special = e.binary("or", moved, _EXPONENT_MASKS[32])
    magnitude = e.select(e.compare("ult", moved, _EXPONENT_MASKS[16] << 13), finite, special)
    sign = e.binary("shl", e.binary("and", word, 0x8000), 16)
    return e.cast("fpext", e.resize(e.binary("or", magnitude, sign), "float"), "double")


def narrow(e: Emitter, value: Value, type_: Type, rounding_mode: str = "rn") -> Value:
    """Round a float or a double to the bits of a float16 or a bfloat16."""
    name = f"devmem_to_{type_.name.removesuffix('x2')}"
    bits = e.call(name, "i32", e.cast("fpext", value, "double"), mode(rounding_mode))
    return e.resize(bits, "i16")


def read_floats(e: Emitter, op: Instruction, operand: Operand) -> list[Value]:
    """Return the one or two numbers in a source, with `.ftz` applied."""
    type_ = op.type
    value = e.read(operand, type_)
    if not type_.is_half:
        return [flush(e, value) if _needs_flush(e, op) else value]
    halves = e.split(value, type_.bits // 16)
    if op.has("ftz") and type_.name.startswith("f16"):
        halves = [flush(e, half) for half in halves]
    return [widen(e, half, type_) for half in halves]


def finish(e: Emitter, op: Instruction, result: Value) -> Value:
    """Give one result its final form: clamped, rounded to the instruction's type, and flushed."""
    result = clamp(e, op, result)
    if op.type.is_half:
        result = narrow(e, result, op.type)
    if not _needs_flush(e, op):
        return result
    if op.type.name.startswith("bf16"):
        # A bfloat16 is the high half of a float.
        return e.split(flush(e, e.join([constant("i16", 0), result])), 2)[1]
    return flush(e, result)
