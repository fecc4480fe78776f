"""The tree that the parser builds.

Names are already resolved in it. PTX lets nested scopes reuse a name, so registers, variables,
labels and functions compare by identity.
"""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias


class PtxSyntaxError(ValueError):
    """The text is not valid PTX."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line} of the PTX: {problem}")
        self.line = line


class UnsupportedPtx(Exception):
    """The module uses something that the emulator does not serve. The message names it."""


class Type(NamedTuple):
    """A type such as `u32`, and the LLVM type that holds its values."""

    name: str
    bits: int
    llvm: str

    @property
    def size(self) -> int:
        """The bytes that a value takes in memory."""
        return (self.bits + 7) // 8

    @property
    def signed(self) -> bool:
        """Whether this is a signed integer type."""
        return self.name[0] == "s"

    @property
    def is_integer(self) -> bool:
        """Whether this is a signed or an unsigned integer type."""
        return self.name[0] in "su"

    @property
    def is_half(self) -> bool:
        """Whether this is a 16-bit float, or a pair of them. LLVM holds these as integers."""
        return "f16" in self.name


_ALL = [
    *(Type(f"{kind}{bits}", bits, f"i{bits}") for kind in "bsu" for bits in (8, 16, 32, 64)),
    Type("b128", 128, "i128"),
    Type("pred", 1, "i1"),
    Type("f16", 16, "i16"),
    Type("bf16", 16, "i16"),
    Type("f16x2", 32, "i32"),
    Type("bf16x2", 32, "i32"),
    Type("f32", 32, "float"),
    Type("f64", 64, "double"),
]
TYPES = {type_.name: type_ for type_ in _ALL}

PRED, U32, U64, F32 = (TYPES[name] for name in ("pred", "u32", "u64", "f32"))


SPACES = ("global", "shared", "local", "const", "param")


@dataclass(eq=False, slots=True)
class Register:
    """A register of one thread."""

    name: str
    type: Type


@dataclass(eq=False, slots=True)
class Label:
    """A place in a function. The label of a `.branchtargets` list has `targets` instead."""

    name: str
    targets: list["Label"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Variable:
    """Named memory in one of the `SPACES`.

    Attributes:
        external: It is declared here and defined elsewhere. In the shared space, that means the
            dynamic shared memory of the launch.
        initial: Its first bytes. The rest start as zeros.
        pointers: The addresses in its initial value, by their offset in it.
    """

    name: str
    space: str
    size: int
    align: int
    external: bool = False
    initial: bytearray = field(default_factory=bytearray)
    pointers: dict[int, "InitialPointer"] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class InitialPointer:
    """The address of `target` plus `offset`, in the initial value of a variable."""

    target: "Variable | Function"
    offset: int


@dataclass(frozen=True, slots=True)
class Real:
    """A floating-point literal, as the bits of a float that is 32 or 64 bits wide."""

    bits: int
    width: int

    @classmethod
    def of(cls, value: float) -> "Real":
        """Return the 64-bit literal for a Python number."""
        return cls(int.from_bytes(struct.pack("<d", value), "little"), 64)

    def bits_as(self, width: int) -> int:
        """Return the bits of the nearest float of that width."""
        if width == self.width:
            return self.bits
        source, target = ("<f", "<d") if width == 64 else ("<d", "<f")
        (value,) = struct.unpack(source, self.bits.to_bytes(self.width // 8, "little"))
        try:
            packed = struct.pack(target, value)
        except OverflowError:
            packed = struct.pack(target, math.copysign(math.inf, value))
        return int.from_bytes(packed, "little")


@dataclass(frozen=True, slots=True)
class Special:
    """A name that PTX itself defines: a special register such as `%tid.x`, or the sink `_`."""

    name: str


@dataclass(frozen=True, slots=True)
class Negated:
    """`!p`"""

    predicate: Register


@dataclass(frozen=True, slots=True)
class Address:
    """`[base + offset]`, or `variable + offset` as the source of a move."""

    base: Register | Variable | None
    offset: int


@dataclass(frozen=True, slots=True)
class Vector:
    """`{a, b}`, the two results `a|b`, or the list `(a, b)` of a call."""

    items: tuple["Operand", ...]


@dataclass(eq=False, slots=True)
class Instruction:
    """One instruction. In `ld.global.u32` the opcode is `ld`, and the rest are suffixes.

    Attributes:
        modifiers: The suffixes that are not types.
        guard: The predicate under which it runs, if it has one.
    """

    name: str
    operands: tuple["Operand", ...]
    guard: Register | Negated | None
    line: int
    opcode: str = field(init=False)
    modifiers: tuple[str, ...] = field(init=False)
    types: tuple[Type, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.opcode, *suffixes = self.name.replace("::cta", "").split(".")
        self.modifiers = tuple(suffix for suffix in suffixes if suffix not in TYPES)
        self.types = tuple(TYPES[suffix] for suffix in suffixes if suffix in TYPES)

    @property
    def type(self) -> Type:
        """The last type suffix, which is the type of the sources."""
        return self.types[-1]

    @property
    def space(self) -> str | None:
        """The state space that it names. A memory access with none takes a generic address."""
        return self.choice(*SPACES)

    def has(self, modifier: str) -> bool:
        """Whether it has that modifier."""
        return modifier in self.modifiers

    def choice(self, *options: str) -> str | None:
        """Return the first of its modifiers that is among `options`."""
        return next((modifier for modifier in self.modifiers if modifier in options), None)

    def leaves(self) -> Iterator["Operand"]:
        """Yield its operands, with vectors and addresses replaced by what they hold."""
        for operand in self.operands:
            for item in elements(operand):
                yield item.base if isinstance(item, Address) and item.base else item


@dataclass(eq=False, slots=True)
class Function:
    """A kernel or a device function. One that is only declared has no body.

    Attributes:
        max_threads: The bound on a block's threads that `.maxntid` or `.reqntid` gives.
    """

    name: str
    is_kernel: bool
    parameters: list[Variable] = field(default_factory=list)
    results: list[Variable] = field(default_factory=list)
    body: list[Instruction | Label] | None = None
    max_threads: int | None = None

    def instructions(self) -> Iterator[Instruction]:
        """Yield the body without its labels."""
        return (item for item in self.body or () if isinstance(item, Instruction))


@dataclass(slots=True)
class ParsedModule:
    """A whole module. `variables` includes those that are declared inside functions."""

    functions: list[Function] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)


Symbol: TypeAlias = Register | Variable | Label | Function
Operand: TypeAlias = Symbol | Special | Negated | Address | Vector | Real | int


def elements(operand: Operand) -> tuple[Operand, ...]:
    """Return the items of a vector, or else the operand alone."""
    return operand.items if isinstance(operand, Vector) else (operand,)
