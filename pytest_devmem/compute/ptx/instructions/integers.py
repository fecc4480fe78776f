"""Integer arithmetic."""

from pytest_devmem.compute.ptx.emitter import CARRY, Emitter
from pytest_devmem.compute.ptx.instructions.table import INTEGERS, SIGNED, computes, instruction
from pytest_devmem.compute.ptx.ir import Value, constant
from pytest_devmem.compute.ptx.syntax import PRED, TYPES, U32, Instruction, Operand

_WORDS = "s32 u32 s64 u64"


@computes("add sub", types=INTEGERS)
def add_or_subtract(e: Emitter, op: Instruction, a: Value, b: Value) -> Value:
    """The sum or the difference, which wraps."""
    return e.binary(op.opcode, a, b)


@computes("add sub", types="s32", one_of="sat")
def add_or_subtract_saturating(e: Emitter, op: Instruction, a: Value, b: Value) -> Value:
    """The sum or the difference, clamped to the type's range."""
    return e.intrinsic(f"s{op.opcode}.sat", a, b)


@computes("add sub", types=_WORDS, one_of="cc")
@computes("addc subc", types=_WORDS, modifiers="cc")
def add_or_subtract_in_chain(e: Emitter, op: Instruction, a: Value, b: Value) -> Value:
    """One word of a longer sum. `addc` takes the carry in, and `.cc` passes it on.

    A card subtracts by adding the complement, so its flag is set when there is no borrow. PTX's
    manual says the opposite, but NVRTC's own 128-bit division reads that flag with `addc`.
    """
    subtracts, wide = op.opcode.startswith("sub"), f"i{2 * a.bits}"
    carry = e.read(CARRY if op.opcode.endswith("c") else int(subtracts), PRED)
    total = e.binary("add", e.resize(a, wide), e.resize(e.invert(b) if subtracts else b, wide))
    total = e.binary("add", total, e.resize(carry, wide))
    low, high = e.split(total, 2)
    if op.has("cc"):
        e.write(CARRY, e.compare("ne", high, 0))
    return low


@computes("mul", types=INTEGERS, one_of="lo hi")
@computes("mul", types="s16 u16 s32 u32", one_of="wide")
def multiply(e: Emitter, op: Instruction, a: Value, b: Value) -> Value:
    """The low half, the high half or the whole of the product."""
    if op.has("lo"):
        return e.binary("mul", a, b)
    a, b = (e.resize(each, f"i{2 * each.bits}", signed=op.type.signed) for each in (a, b))
    product = e.binary("mul", a, b)
    return product if op.has("wide") else e.split(product, 2)[1]


@computes("mad", types=INTEGERS, one_of="lo hi")
def multiply_add(e: Emitter, op: Instruction, a: Value, b: Value, c: Value) -> Value:
    """Half of the product, plus `c`."""
    return e.binary("add", multiply(e, op, a, b), c)


@instruction("mad", types="s16 u16 s32 u32", one_of="wide")
def multiply_add_wide(
    e: Emitter, op: Instruction, d: Operand, a: Operand, b: Operand, c: Operand
) -> None:
    """The whole product, plus a `c` of the same width."""
    product = multiply(e, op, e.read(a, op.type), e.read(b, op.type))
    e.write(d, e.binary("add", product, e.read(c, TYPES[f"b{product.bits}"])))


@computes("mad madc", types=_WORDS, modifiers="cc", one_of="lo hi")
def multiply_add_in_chain(e: Emitter, op: Instruction, a: Value, b: Value, c: Value) -> Value:
    """Half of the product plus `c`, as one word of a longer sum."""
    return add_or_subtract_in_chain(e, op, multiply(e, op, a, b), c)


@computes("mul24", types="s32 u32", one_of="lo hi")
def multiply_24(e: Emitter, op: Instruction, a: Value, b: Value) -> Value:
    """The low or the high 32 bits of the 48-bit product of two 24-bit numbers."""
    a, b = (e.resize(e.resize(each, "i24"), "i64", signed=op.type.signed) for each in (a, b))
    return e.resize(e.binary("lshr", e.binary("mul", a, b), 16 if op.has("hi") else 0), "i32")


@computes("mad24", types="s32 u32", one_of="lo hi")
def multiply_add_24(e: Emitter, op: Instruction, a: Value, b: Value, c: Value) -> Value:
    """`mul24`, plus `c`."""
    return e.binary("add", multiply_24(e, op, a, b), c)


@computes("div rem", types=INTEGERS)
def divide(e: Emitter, op: Instruction, a: Value, b: Value) -> Value:
    """The quotient, rounded towards zero, or the remainder.

    A CPU traps where a card does not: on a divisor of zero, and on the lowest number divided by
    -1. PTX leaves the result of dividing by zero open. Here it has every bit set.
    """
    signed = op.type.signed

    def without_dividing() -> Value:
        by_minus_one = negate(e, op, a) if op.opcode == "div" else constant(a.type, 0)
        return e.select(e.compare("ne", b, 0), by_minus_one, -1)

    def in_full() -> Value:
        usual = e.compare("ugt", e.binary("add", b, signed), signed)
        operator = op.type.name[0] + op.opcode
        return e.either(usual, lambda: e.binary(operator, a, b), without_dividing)

    if op.opcode == "div" or b.is_literal:
        return in_full()
    # Dividing is slow, and an index that is wrapped to a range mostly lies in it already.
    in_range = e.compare("ult", a, e.intrinsic("smax", b, 0) if signed else b)
    return e.either(in_range, lambda: a, in_full)


@computes("neg", types=SIGNED)
def negate(e: Emitter, op: Instruction, a: Value) -> Value:
    """Zero minus `a`."""
    return e.binary("sub", constant(a.type, 0), a)


@computes("abs", types=SIGNED)
def absolute(e: Emitter, op: Instruction, a: Value) -> Value:
    """The magnitude. That of the lowest number is itself."""
    return e.intrinsic("abs", a, constant("i1", 0))


@computes("min max", types=INTEGERS)
def extreme(e: Emitter, op: Instruction, a: Value, b: Value) -> Value:
    """The smaller or the larger number."""
    return e.intrinsic(op.type.name[0] + op.opcode, a, b)


@computes("sad", types=INTEGERS)
def add_absolute_difference(e: Emitter, op: Instruction, a: Value, b: Value, c: Value) -> Value:
    """`|a - b| + c`"""
    larger, smaller = (e.intrinsic(op.type.name[0] + name, a, b) for name in ("max", "min"))
    return e.binary("add", e.binary("sub", larger, smaller), c)


@instruction("dp4a", types="s32 u32", type_count=2)
@instruction("dp2a", types="s32 u32", type_count=2, one_of="lo hi")
def dot_product(
    e: Emitter, op: Instruction, d: Operand, a: Operand, b: Operand, c: Operand
) -> None:
    """The dot product of the bytes or halves of `a` with bytes of `b`, plus `c`."""
    left = e.split(e.read(a, U32), 4 if op.opcode == "dp4a" else 2)
    right = e.split(e.read(b, U32), 4)[2 if op.has("hi") else 0 :]
    total = e.read(c, U32)
    for pair in zip(left, right, strict=False):
        x, y = (e.resize(v, "i32", signed=t.signed) for v, t in zip(pair, op.types, strict=True))
        total = e.binary("add", total, e.binary("mul", x, y))
    e.write(d, total)
