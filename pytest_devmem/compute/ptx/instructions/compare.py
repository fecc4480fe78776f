"""Comparison and selection."""

from pytest_devmem.compute.ptx.emitter import Emitter
from pytest_devmem.compute.ptx.instructions import formats
from pytest_devmem.compute.ptx.instructions.table import (
    BITS,
    FLOATS,
    HALVES,
    INTEGERS,
    computes,
    instruction,
)
from pytest_devmem.compute.ptx.ir import Value, constant
from pytest_devmem.compute.ptx.syntax import PRED, Instruction, Operand, elements

# LLVM's condition for each of PTX's.
_ORDERS = ("lt", "le", "gt", "ge")
_UNSIGNED = {"eq": "eq", "ne": "ne", "lo": "ult", "ls": "ule", "hi": "ugt", "hs": "uge"}
_UNSIGNED |= {name: f"u{name}" for name in _ORDERS}
_SIGNED = _UNSIGNED | {name: f"s{name}" for name in _ORDERS}
_FLOAT = {name: f"o{name}" for name in ("eq", "ne", *_ORDERS)}
_FLOAT |= {f"{name}u": f"u{name}" for name in _FLOAT} | {"num": "ord", "nan": "uno"}

_CONDITIONS = " ".join(_SIGNED | _FLOAT)
_SCALARS = f"{BITS} {INTEGERS} {FLOATS}"
_MODIFIERS = "ftz and or xor"
_ONES = {"f16": 0x3C00, "bf16": 0x3F80, "f32": 0x3F800000}


def _compare(e: Emitter, op: Instruction, a: Operand, b: Operand) -> list[Value]:
    """Return the outcome of the comparison, or one for each half of a pair."""
    if "f" in op.type.name:
        conditions = _FLOAT
        left, right = formats.read_floats(e, op, a), formats.read_floats(e, op, b)
    else:
        conditions = _SIGNED if op.type.signed else _UNSIGNED
        left, right = [e.read(a, op.type)], [e.read(b, op.type)]
    name = op.choice(*conditions)
    if name is None:
        raise e.invalid(f"the condition of {op.name} does not fit its type")
    return [e.compare(conditions[name], x, y) for x, y in zip(left, right, strict=True)]


def _combine(e: Emitter, op: Instruction, outcomes: list[Value], c: Operand | None) -> list[Value]:
    operator = op.choice("and", "or", "xor")
    if operator is None and c is None:
        return outcomes
    if operator is None or c is None:
        raise e.invalid(f"{op.name} has the wrong number of operands")
    other = e.read(c, PRED)
    return [e.binary(operator, outcome, other) for outcome in outcomes]


@instruction("setp", types=f"{_SCALARS} {HALVES}", modifiers=_MODIFIERS, one_of=_CONDITIONS)
def set_predicate(
    e: Emitter, op: Instruction, d: Operand, a: Operand, b: Operand, c: Operand | None = None
) -> None:
    """Compare. In `p|q`, `q` gets the opposite outcome, or that of the high halves of pairs."""
    outcomes, results = _compare(e, op, a, b), elements(d)
    if len(results) > len(outcomes):
        outcomes.append(e.invert(outcomes[0]))
    for result, outcome in zip(results, _combine(e, op, outcomes, c), strict=False):
        e.write(result, outcome)


@instruction(
    "set", types=f"{_SCALARS} {HALVES}", type_count=2, modifiers=_MODIFIERS, one_of=_CONDITIONS
)
def set_number(
    e: Emitter, op: Instruction, d: Operand, a: Operand, b: Operand, c: Operand | None = None
) -> None:
    """Compare. True is 1.0 in a float, and all ones in an integer."""
    outcomes = _combine(e, op, _compare(e, op, a, b), c)
    target = op.types[0]
    true = constant(
        f"i{target.bits // len(outcomes)}", _ONES.get(target.name.removesuffix("x2"), -1)
    )
    e.write(d, e.join([e.select(outcome, true, 0) for outcome in outcomes]))


@computes("selp", types=_SCALARS, sources="same same pred")
def select(e: Emitter, op: Instruction, a: Value, b: Value, condition: Value) -> Value:
    """`a` if the predicate is true, and else `b`."""
    return e.select(condition, a, b)


@instruction("slct", types=_SCALARS, type_count=2, modifiers="ftz")
def select_by_sign(
    e: Emitter, op: Instruction, d: Operand, a: Operand, b: Operand, c: Operand
) -> None:
    """`a` if `c` is zero or more, and else `b`."""
    if op.type.name == "f32":
        condition = e.compare("oge", formats.read_floats(e, op, c)[0], 0)
    elif op.type.name == "s32":
        condition = e.compare("sge", e.read(c, op.type), 0)
    else:
        raise e.invalid("slct tests an s32 or an f32")
    e.write(d, e.select(condition, e.read(a, op.types[0]), e.read(b, op.types[0])))
