"""The table of instructions.

To serve a new instruction, write a function in the module for its kind, and decorate it with the
types and modifiers that it handles. Most instructions compute one result from their sources:

    @computes("popc", types="b32 b64")
    def population_count(e: Emitter, op: Instruction, a: Value) -> Value:
        return e.resize(e.intrinsic("ctpop", a), "i32")

`@instruction` hands over the operands themselves, for one that needs more. A form with a type or
a modifier that no entry lists is refused by name, so nothing is ever half translated. Then add a
model of the instruction to `tests/compute/kernels`. A test there fails until each entry has one.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from pytest_devmem.compute.ptx.emitter import Emitter
from pytest_devmem.compute.ptx.ir import Value
from pytest_devmem.compute.ptx.syntax import TYPES, Instruction, Operand, UnsupportedPtx

SIGNED = "s16 s32 s64"
INTEGERS = f"{SIGNED} u16 u32 u64"
BITS = "b16 b32 b64"
FLOATS = "f32 f64"
HALVES = "f16 bf16 f16x2 bf16x2"

_Translator = TypeVar("_Translator", bound=Callable[..., None])
_Formula = TypeVar("_Formula", bound=Callable[..., Value])


class Entry(NamedTuple):
    """The forms of an opcode that one function translates."""

    types: frozenset[str]
    type_count: int
    modifiers: frozenset[str]
    required: frozenset[str]
    operand_counts: range
    translate: Callable[..., None]

    def serves(self, op: Instruction) -> bool:
        """Whether the instruction's suffixes are among these forms."""
        return (
            len(op.types) == self.type_count
            and all(type_.name in self.types for type_ in op.types)
            and self.modifiers.issuperset(op.modifiers)
            and (not self.required or len(self.required.intersection(op.modifiers)) == 1)
        )


TABLE: dict[str, list[Entry]] = defaultdict(list)


def operand_counts(function: Callable[..., object], extra: int = 0) -> range:
    """Return how many operands a function takes after `e` and `op`, plus `extra`."""
    parameters = list(inspect.signature(function).parameters.values())[2:]
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return range(len(parameters) - 1 + extra, 100)
    needed = sum(each.default is each.empty for each in parameters)
    return range(needed + extra, len(parameters) + extra + 1)


def instruction(
    opcodes: str,
    *,
    types: str = "",
    type_count: int = 1,
    modifiers: str = "",
    one_of: str = "",
    counts: range | None = None,
) -> Callable[[_Translator], _Translator]:
    """Enter a function `(e, op, *operands)` in the table. Lists are separated by spaces.

    Args:
        opcodes: The opcodes that it translates.
        types: The type suffixes that it handles, if the instruction has any.
        type_count: How many type suffixes the instruction has.
        modifiers: The other suffixes that it handles.
        one_of: More of those, of which the instruction must have exactly one.
        counts: How many operands it takes, where the function's signature does not say.
    """

    def enter(function: _Translator) -> _Translator:
        entry = Entry(
            frozenset(types.split()),
            type_count if types else 0,
            frozenset(f"{modifiers} {one_of}".split()),
            frozenset(one_of.split()),
            counts or operand_counts(function),
            function,
        )
        for opcode in opcodes.split():
            TABLE[opcode].append(entry)
        return function

    return enter


def computes(
    opcodes: str, *, types: str, modifiers: str = "", one_of: str = "", sources: str = ""
) -> Callable[[_Formula], _Formula]:
    """Enter a function `(e, op, *values)` that returns the value of the first operand.

    The other operands are read as the instruction's type, unless `sources` lists their types.
    In that list, `same` stands for the instruction's type.
    """

    def enter(formula: _Formula) -> _Formula:
        def translate(e: Emitter, op: Instruction, result: Operand, *operands: Operand) -> None:
            names = sources.split() or ["same"] * len(operands)
            pairs = zip(operands, names, strict=True)
            values = [e.read(operand, TYPES.get(name, op.type)) for operand, name in pairs]
            e.write(result, formula(e, op, *values))

        counts = operand_counts(formula, extra=1)
        instruction(opcodes, types=types, modifiers=modifiers, one_of=one_of, counts=counts)(
            translate
        )
        return formula

    return enter


def find_entry(op: Instruction) -> Entry:
    """Return the entry that serves an instruction. Raises UnsupportedPtx if there is none."""
    for entry in TABLE.get(op.opcode, ()):
        if entry.serves(op):
            return entry
    raise UnsupportedPtx(f"the PTX instruction {op.name}")


def translate_instruction(e: Emitter, op: Instruction) -> None:
    """Emit the code of one instruction, without its guard."""
    e.line = op.line
    entry = find_entry(op)
    if len(op.operands) not in entry.operand_counts:
        raise e.invalid(f"{op.name} does not take {len(op.operands)} operands")
    entry.translate(e, op, *op.operands)
