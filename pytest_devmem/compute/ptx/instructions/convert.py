"""`cvt`: conversion between the number types."""

from pytest_devmem.compute.ptx.emitter import Emitter
from pytest_devmem.compute.ptx.instructions import formats
from pytest_devmem.compute.ptx.instructions.formats import ROUNDINGS
from pytest_devmem.compute.ptx.instructions.table import FLOATS, INTEGERS, instruction
from pytest_devmem.compute.ptx.ir import Value, constant
from pytest_devmem.compute.ptx.syntax import F32, Instruction, Operand, Type, UnsupportedPtx

_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


@instruction(
    "cvt",
    types=f"s8 u8 {INTEGERS} {FLOATS} f16 bf16",
    type_count=2,
    modifiers=f"{ROUNDINGS} {' '.join(_TO_WHOLE)} ftz sat relu",
)
def convert(e: Emitter, op: Instruction, d: Operand, a: Operand) -> None:
    """Convert from the second type to the first."""
    target, source = op.types
    value = e.read(a, source)
    if source.is_integer and target.is_integer:
        result = _integer_to_integer(e, op, value)
    elif source.is_integer:
        result = _to_float(e, op, _integer_to_float(e, op, value), target)
    else:
        if source.is_half:
            value = formats.widen(e, value, source)
        elif source is F32 and op.has("ftz"):
            value = formats.flush(e, value)
        if whole := op.choice(*_TO_WHOLE):
            value = e.intrinsic(_TO_WHOLE[whole], value)
        if target.is_integer:
            result = _float_to_integer(e, op, value)
        else:
            result = _to_float(e, op, value, target)
    e.write(d, result, signed=target.signed)


@instruction("cvt", types="f16x2 bf16x2 f32", type_count=2, modifiers="relu", one_of="rn rz")
def convert_pair(e: Emitter, op: Instruction, d: Operand, high: Operand, low: Operand) -> None:
    """Round two floats into one register."""
    target, source = op.types
    if source is not F32:
        raise UnsupportedPtx(f"the PTX instruction {op.name}")
    e.write(d, e.join([_to_float(e, op, e.read(each, F32), target) for each in (low, high)]))


def _integer_to_integer(e: Emitter, op: Instruction, value: Value) -> Value:
    target, source = op.types
    if op.has("sat"):
        # Twice the wider type holds every value of both as a signed number.
        value = e.resize(value, f"i{2 * max(source.bits, target.bits)}", signed=source.signed)
        limit = 1 << (target.bits - target.signed)
        value = e.intrinsic("smax", value, -limit if target.signed else 0)
        value = e.intrinsic("smin", value, limit - 1)
    return e.resize(value, target.llvm, signed=source.signed)


def _integer_to_float(e: Emitter, op: Instruction, value: Value) -> Value:
    """Convert to the target type, or to a double if the target is a 16-bit float."""
    target, source = op.types
    type_, bits = ("double", 64) if target.is_half else (target.llvm, target.bits)
    rounding = "odd" if target.is_half else formats.rounding(op)
    if rounding == "rn" or source.bits < bits:
        return e.cast("sitofp" if source.signed else "uitofp", value, type_)
    wide = e.resize(value, "i64", signed=source.signed)
    return e.call(f"devmem_{source.name[0]}64_to_f{bits}", type_, wide, formats.mode(rounding))


def _float_to_integer(e: Emitter, op: Instruction, value: Value) -> Value:
    """Convert with saturation. NaN gives zero, or only the top bit if either type has 64 bits."""
    target, source = op.types
    name = f"llvm.fpto{target.name[0]}i.sat.{target.llvm}.f{value.bits}"
    result = e.call(name, target.llvm, value)
    if 64 not in (source.bits, target.bits):
        return result
    top_bit = constant(target.llvm, 1 << (target.bits - 1))
    return e.select(e.compare("uno", value, value), top_bit, result)


def _to_float(e: Emitter, op: Instruction, value: Value, target: Type) -> Value:
    rounding = formats.rounding(op)
    value = formats.clamp(e, op, value)
    if target.is_half:
        return formats.narrow(e, value, target, rounding)
    if value.bits <= target.bits:
        value = e.cast("fpext", value, target.llvm)
    elif rounding == "rn":
        value = e.cast("fptrunc", value, "float")
    else:
        value = e.call("devmem_f64_to_f32", "float", value, formats.mode(rounding))
    return formats.flush(e, value) if target is F32 and op.has("ftz") else value
