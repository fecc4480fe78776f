"""Floating-point arithmetic.

An instruction that a card only approximates, such as `ex2.approx`, gets the host's more accurate
result.
"""

from collections.abc import Callable
from typing import TypeVar

from pytest_devmem.compute.ptx.emitter import Emitter
from pytest_devmem.compute.ptx.instructions import formats
from pytest_devmem.compute.ptx.instructions.formats import ROUNDINGS
from pytest_devmem.compute.ptx.instructions.table import (
    FLOATS,
    HALVES,
    computes,
    instruction,
    operand_counts,
)
from pytest_devmem.compute.ptx.ir import Value, constant
from pytest_devmem.compute.ptx.syntax import Instruction, Operand

_Formula = TypeVar("_Formula", bound=Callable[..., Value])
_FUNCTIONS = {"ex2": "exp2", "lg2": "log2", "sin": "sin", "cos": "cos", "tanh": "tanh"}


def arithmetic(opcodes: str, *, types: str, modifiers: str = "") -> Callable[[_Formula], _Formula]:
    """Enter a formula on floats or doubles, as `computes` does.

    The entry takes care of `.ftz`, `.sat` and `.relu`, of 16-bit types, and of pairs of them.
    """

    def enter(formula: _Formula) -> _Formula:
        def translate(e: Emitter, op: Instruction, result: Operand, *operands: Operand) -> None:
            columns = zip(*(formats.read_floats(e, op, each) for each in operands), strict=True)
            results = [formats.finish(e, op, formula(e, op, *values)) for values in columns]
            e.write(result, e.join(results) if len(results) > 1 else results[0])

        counts = operand_counts(formula, extra=1)
        instruction(opcodes, types=types, modifiers=f"ftz {modifiers}", counts=counts)(translate)
        return formula

    return enter


def _rounded(e: Emitter, name: str, rounding: str, *values: Value) -> Value:
    """Apply `add`, `sub`, `mul`, `div`, `fma` or `sqrt`. Native code does directed rounding."""
    first = values[0]
    if rounding != "rn":
        return e.call(f"devmem_{name}_f{first.bits}", first.type, *values, formats.mode(rounding))
    if name in ("fma", "sqrt"):
        return e.intrinsic(name, *values)
    return e.binary(f"f{name}", *values)


@arithmetic("add sub mul", types=FLOATS, modifiers=f"{ROUNDINGS} sat")
@arithmetic("add sub mul", types=HALVES, modifiers="rn sat")
@arithmetic("div", types=FLOATS, modifiers=f"{ROUNDINGS} approx full")
def binary(e: Emitter, op: Instruction, a: Value, b: Value) -> Value:
    """The sum, difference, product or quotient."""
    names_rounding = any(map(op.has, ROUNDINGS.split()))
    if op.opcode != "div" and op.type.name in FLOATS.split() and not names_rounding:
        # PTX lets such a product and sum be fused, and tests that were tuned on a card rely on it.
        return e.binary(f"f{op.opcode} contract", a, b)
    return _rounded(e, op.opcode, formats.rounding(op), a, b)


@arithmetic("fma mad", types=FLOATS, modifiers=f"{ROUNDINGS} sat")
@arithmetic("fma", types=HALVES, modifiers="rn sat relu")
def fused_multiply_add(e: Emitter, op: Instruction, a: Value, b: Value, c: Value) -> Value:
    """`a * b + c`, rounded once."""
    # The exact result for bfloat16 may not fit the double, which is rounded again afterwards.
    rounding = "odd" if op.type.name.startswith("bf16") else formats.rounding(op)
    return _rounded(e, "fma", rounding, a, b, c)


@arithmetic("sqrt", types=FLOATS, modifiers=f"{ROUNDINGS} approx")
def square_root(e: Emitter, op: Instruction, a: Value) -> Value:
    """The square root."""
    return _rounded(e, "sqrt", formats.rounding(op), a)


@arithmetic("rcp", types=FLOATS, modifiers=f"{ROUNDINGS} approx")
def reciprocal(e: Emitter, op: Instruction, a: Value) -> Value:
    """`1 / a`"""
    return _rounded(e, "div", formats.rounding(op), constant(a.type, 1), a)


@arithmetic("rsqrt", types=FLOATS, modifiers="approx")
def reciprocal_square_root(e: Emitter, op: Instruction, a: Value) -> Value:
    """`1 / sqrt(a)`"""
    root = e.intrinsic("sqrt", e.cast("fpext", a, "double"))
    return e.cast("fptrunc", e.binary("fdiv", constant("double", 1), root), a.type)


@arithmetic("lg2 sin cos", types="f32", modifiers="approx")
@arithmetic("ex2 tanh", types=f"f32 {HALVES}", modifiers="approx")
def elementary_function(e: Emitter, op: Instruction, a: Value) -> Value:
    """The function of the same meaning in C's library."""
    return e.call(_FUNCTIONS[op.opcode] + ("f" if a.bits == 32 else ""), a.type, a)


@arithmetic("neg", types=f"{FLOATS} {HALVES}")
def negate(e: Emitter, op: Instruction, a: Value) -> Value:
    """`a` with the other sign."""
    return e.value(a.type, f"fneg {a}")


@arithmetic("abs", types=f"{FLOATS} {HALVES}")
def absolute(e: Emitter, op: Instruction, a: Value) -> Value:
    """`a` without its sign."""
    return e.intrinsic("fabs", a)


@arithmetic("min max", types=f"{FLOATS} {HALVES}", modifiers="NaN")
def extreme(e: Emitter, op: Instruction, a: Value, b: Value) -> Value:
    """The smaller or the larger number, where -0 is below +0. NaN loses, unless `.NaN` is given."""
    if not op.has("NaN"):
        a = e.select(e.compare("uno", a, a), b, a)
        b = e.select(e.compare("uno", b, b), a, b)
    return e.intrinsic(f"{op.opcode}imum", a, b)


@computes("copysign", types=FLOATS)
def copy_sign(e: Emitter, op: Instruction, sign: Value, magnitude: Value) -> Value:
    """The second source with the sign of the first, which is the reverse of C's order."""
    return e.intrinsic("copysign", magnitude, sign)


# The bits of `llvm.is.fpclass` for each class. PTX counts zero as normal.
_CLASSES = {
    "finite": 0b0111111000,
    "infinite": 0b1000000100,
    "number": 0b1111111100,
    "notanumber": 0b0000000011,
    "normal": 0b0101101000,
    "subnormal": 0b0010010000,
}


@computes("testp", types=FLOATS, one_of=" ".join(_CLASSES))
def is_in_class(e: Emitter, op: Instruction, a: Value) -> Value:
    """Whether the number is of that class."""
    classes = constant("i32", _CLASSES[op.modifiers[0]])
    return e.call(f"llvm.is.fpclass.f{a.bits}", "i1", a, classes)
