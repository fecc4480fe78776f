"""Logic, shifts and bit fields."""

from pytest_devmem.compute.ptx.emitter import Emitter
from pytest_devmem.compute.ptx.instructions.table import BITS, INTEGERS, computes, instruction
from pytest_devmem.compute.ptx.ir import Value, constant
from pytest_devmem.compute.ptx.syntax import U32, Instruction, Operand

_FALSE = constant("i1", 0)


@computes("and or xor", types=f"pred {BITS}")
def logic(e: Emitter, op: Instruction, a: Value, b: Value) -> Value:
    """The operation on each pair of bits."""
    return e.binary(op.opcode, a, b)


@computes("not", types=f"pred {BITS}")
def invert(e: Emitter, op: Instruction, a: Value) -> Value:
    """Every bit flipped."""
    return e.invert(a)


@computes("cnot", types=BITS)
def is_zero(e: Emitter, op: Instruction, a: Value) -> Value:
    """C's `!a`."""
    return e.resize(e.compare("eq", a, 0), a.type)


@instruction("lop3", types="b32")
def truth_table(
    e: Emitter, op: Instruction, d: Operand, a: Operand, b: Operand, c: Operand, table: Operand
) -> None:
    """Any function of three bits. Bit `4a + 2b + c` of the table is its result."""
    if not isinstance(table, int):
        raise e.invalid("the table of lop3 must be a literal")
    inputs = [e.read(operand, U32) for operand in (c, b, a)]
    result = constant("i32", 0)
    for row in range(8):
        if table >> row & 1:
            term = constant("i32", -1)
            for place, value in enumerate(inputs):
                term = e.binary("and", term, value if row >> place & 1 else e.invert(value))
            result = e.binary("or", result, term)
    e.write(d, result)


def _shift(e: Emitter, operator: str, value: Value, distance: Value) -> Value:
    """Shift by any distance. LLVM leaves a distance of the whole width or more undefined."""
    clamped = e.resize(e.intrinsic("umin", distance, value.bits - 1), value.type)
    shifted = e.binary(operator, value, clamped)
    if operator == "ashr":
        return shifted
    return e.select(e.compare("ult", distance, value.bits), shifted, 0)


def _low_bits(e: Emitter, type_: str, count: Value) -> Value:
    return e.invert(_shift(e, "shl", constant(type_, -1), count))


@computes("shl", types=BITS, sources="same u32")
@computes("shr", types=f"{BITS} {INTEGERS}", sources="same u32")
def shift(e: Emitter, op: Instruction, a: Value, distance: Value) -> Value:
    """A shift. Bits that go past the end are lost, however far they go."""
    operator = "shl" if op.opcode == "shl" else "ashr" if op.type.signed else "lshr"
    return _shift(e, operator, a, distance)


@computes("shf", types="b32", modifiers="clamp wrap", one_of="l r")
def funnel_shift(e: Emitter, op: Instruction, low: Value, high: Value, distance: Value) -> Value:
    """The high word of two that are shifted left, or the low word of two shifted right."""
    distance = (
        e.intrinsic("umin", distance, 32) if op.has("clamp") else e.binary("and", distance, 31)
    )
    operator = "shl" if op.has("l") else "lshr"
    shifted = e.binary(operator, e.join([low, high]), e.resize(distance, "i64"))
    return e.split(shifted, 2)[op.has("l")]


@computes("popc", types="b32 b64")
def population_count(e: Emitter, op: Instruction, a: Value) -> Value:
    """The number of set bits."""
    return e.resize(e.intrinsic("ctpop", a), "i32")


@computes("clz", types="b32 b64")
def leading_zeros(e: Emitter, op: Instruction, a: Value) -> Value:
    """The number of clear bits above the highest set one."""
    return e.resize(e.intrinsic("ctlz", a, _FALSE), "i32")


@computes("brev", types="b32 b64")
def reverse(e: Emitter, op: Instruction, a: Value) -> Value:
    """The bits in the opposite order."""
    return e.intrinsic("bitreverse", a)


@computes("bfind", types="s32 u32 s64 u64", modifiers="shiftamt")
def find_highest(e: Emitter, op: Instruction, a: Value) -> Value:
    """The place of the highest bit that is not a sign bit, or -1 if there is none."""
    if op.type.signed:
        a = e.binary("xor", a, e.binary("ashr", a, a.bits - 1))
    zeros = leading_zeros(e, op, a)
    found = zeros if op.has("shiftamt") else e.binary("sub", constant("i32", a.bits - 1), zeros)
    return e.select(e.compare("ne", a, 0), found, -1)


@computes("bfe", types="s32 u32 s64 u64", sources="same u32 u32")
def extract_field(e: Emitter, op: Instruction, a: Value, start: Value, length: Value) -> Value:
    """`length` bits from `start` on. A signed field is extended with its last bit."""
    start, length = e.binary("and", start, 255), e.binary("and", length, 255)
    mask = _low_bits(e, a.type, length)
    shifted = _shift(e, "ashr" if op.type.signed else "lshr", a, start)
    field = e.binary("and", shifted, mask)
    if not op.type.signed:
        return field
    last_bit = e.resize(_shift(e, "ashr", shifted, e.binary("sub", length, 1)), "i1")
    negative = e.binary("and", last_bit, e.compare("ne", length, 0))
    return e.select(negative, e.binary("or", field, e.invert(mask)), field)


@computes("bfi", types="b32 b64", sources="same same u32 u32")
def insert_field(
    e: Emitter, op: Instruction, field: Value, base: Value, start: Value, length: Value
) -> Value:
    """`base`, with `length` bits from `start` on replaced by the low bits of `field`."""
    start, length = e.binary("and", start, 255), e.binary("and", length, 255)
    mask = _shift(e, "shl", _low_bits(e, base.type, length), start)
    inserted = e.binary("and", _shift(e, "shl", field, start), mask)
    return e.binary("or", e.binary("and", base, e.invert(mask)), inserted)


@computes("bmsk", types="b32", one_of="clamp wrap")
def field_mask(e: Emitter, op: Instruction, start: Value, length: Value) -> Value:
    """`length` set bits from `start` on."""
    if op.has("wrap"):
        start, length = e.binary("and", start, 31), e.binary("and", length, 31)
    return _shift(e, "shl", _low_bits(e, "i32", length), start)


@computes("prmt", types="b32")
def permute_bytes(e: Emitter, op: Instruction, a: Value, b: Value, selectors: Value) -> Value:
    """Four of the eight bytes of `a` and `b`. A selector's top bit asks for its byte's sign."""
    source, picked = e.join([a, b]), []
    for selector in e.split(e.resize(selectors, "i16"), 4):
        distance = e.binary("shl", e.resize(e.binary("and", selector, 7), "i64"), 3)
        byte = e.resize(e.binary("lshr", source, distance), "i8")
        picked.append(e.select(e.compare("slt", selector, 0), e.binary("ashr", byte, 7), byte))
    return e.join(picked)


# For each mode of `prmt`, the selectors that the low two bits of its last source stand for.
_BYTE_PATTERNS = {
    "f4e": 0x6543_5432_4321_3210,
    "b4e": 0x0123_7012_6701_5670,
    "rc8": 0x3333_2222_1111_0000,
    "ecl": 0x3333_3222_3211_3210,
    "ecr": 0x3210_2210_1110_0000,
    "rc16": 0x3232_1010_3232_1010,
}


@computes("prmt", types="b32", one_of=" ".join(_BYTE_PATTERNS))
def permute_by_pattern(e: Emitter, op: Instruction, a: Value, b: Value, choice: Value) -> Value:
    """Four of the eight bytes of `a` and `b`, in one of the mode's four patterns."""
    distance = e.resize(e.binary("shl", e.binary("and", choice, 3), 4), "i64")
    patterns = constant("i64", _BYTE_PATTERNS[op.modifiers[0]])
    return permute_bytes(e, op, a, b, e.binary("lshr", patterns, distance))


@computes("szext", types="s32 u32", one_of="clamp wrap")
def extend(e: Emitter, op: Instruction, a: Value, length: Value) -> Value:
    """The low `length` bits, extended with zeros or with the last of them."""
    length = e.intrinsic("umin", length, 32) if op.has("clamp") else e.binary("and", length, 31)
    return extract_field(e, op, a, constant("i32", 0), length)


@computes("fns", types="b32")
def find_nth_set(e: Emitter, op: Instruction, mask: Value, start: Value, count: Value) -> Value:
    """The place of the `count`th set bit from `start` on, or downwards if that is negative."""
    return e.call("devmem_find_nth_set", "i32", mask, start, count)
