"""Writes LLVM IR as text.

llvmlite has a builder of its own, but it makes an object for every value and type, and
translation is on the path of every kernel that is not in the cache.
"""

from typing import NamedTuple

_FLOAT_BITS = {"float": 32, "double": 64}


class Value(NamedTuple):
    """An LLVM value. It prints with its type, as most operands are written."""

    type: str
    text: str

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    @property
    def is_float(self) -> bool:
        """Whether its type is `float` or `double`."""
        return self.type in _FLOAT_BITS

    @property
    def is_literal(self) -> bool:
        """Whether no instruction computes it."""
        return self.text[0] != "%"

    @property
    def bits(self) -> int:
        """The width of a number."""
        return width_of(self.type)


def width_of(type_: str) -> int:
    """Return the bits in an LLVM integer or floating-point type."""
    return _FLOAT_BITS.get(type_) or int(type_[1:])


def constant(type_: str, number: float) -> Value:
    """Return a literal. An integer wraps to its type, and a float must be exact in its type."""
    if type_ in _FLOAT_BITS:
        return Value(type_, f"{number:.17e}")
    return Value(type_, str(int(number) % (1 << width_of(type_))))


def _like(model: Value, operand: Value | float) -> Value:
    return operand if isinstance(operand, Value) else constant(model.type, operand)


class Builder:
    """Appends instructions to `lines`. A Python number takes the type of the operand beside it."""

    def __init__(self, declarations: dict[str, str]) -> None:
        self.lines: list[str] = []
        self._declarations = declarations
        self._count = 0

    def fresh(self) -> str:
        """Return a name that is new in this function, for a value or a label."""
        self._count += 1
        return f"v{self._count}"

    def value(self, type_: str, expression: str) -> Value:
        """Append any instruction that has a result."""
        name = f"%{self.fresh()}"
        self.lines.append(f"{name} = {expression}")
        return Value(type_, name)

    def binary(self, operator: str, left: Value, right: Value | float) -> Value:
        """Append an operator such as `add` or `fmul`."""
        return self.value(left.type, f"{operator} {left}, {_like(left, right).text}")

    def invert(self, value: Value) -> Value:
        """Flip every bit."""
        return self.binary("xor", value, -1)

    def compare(self, condition: str, left: Value, right: Value | float) -> Value:
        """Append a comparison with an LLVM condition such as `ult` or `oeq`."""
        operator = "fcmp" if left.is_float else "icmp"
        return self.value("i1", f"{operator} {condition} {left}, {_like(left, right).text}")

    def select(self, condition: Value, chosen: Value, otherwise: Value | float) -> Value:
        """Pick one of two values."""
        return self.value(chosen.type, f"select {condition}, {chosen}, {_like(chosen, otherwise)}")

    def cast(self, operator: str, value: Value, type_: str) -> Value:
        """Append a conversion such as `zext`, unless the value has that type already."""
        if value.type == type_:
            return value
        if operator == "bitcast" and value.is_literal:
            return Value(type_, f"bitcast ({value} to {type_})")
        return self.value(type_, f"{operator} {value} to {type_}")

    def as_integer(self, value: Value) -> Value:
        """Return the bits of a number."""
        return self.cast("bitcast", value, f"i{value.bits}")

    def resize(self, value: Value, type_: str, *, signed: bool = False) -> Value:
        """Truncate or extend the bits of a number, and read them as another type."""
        if value.type == type_:
            return value
        if value.bits != (bits := width_of(type_)):
            operator = "trunc" if bits < value.bits else "sext" if signed else "zext"
            value = self.cast(operator, self.as_integer(value), f"i{bits}")
        return self.cast("bitcast", value, type_)

    def split(self, value: Value, count: int) -> list[Value]:
        """Cut a number into `count` equal integers, lowest first."""
        whole, bits = self.as_integer(value), value.bits // count
        shifted = [whole, *(self.binary("lshr", whole, bits * i) for i in range(1, count))]
        return [self.resize(part, f"i{bits}") for part in shifted]

    def join(self, parts: list[Value]) -> Value:
        """Put numbers of equal width side by side in one integer, lowest first."""
        type_ = f"i{parts[0].bits * len(parts)}"
        whole = self.resize(parts[0], type_)
        for index, part in enumerate(parts[1:], 1):
            shifted = self.binary("shl", self.resize(part, type_), part.bits * index)
            whole = self.binary("or", whole, shifted)
        return whole

    def call(self, name: str, type_: str, *arguments: Value) -> Value:
        """Call a function from outside the module, and declare it. `type_` may be `void`."""
        types = ", ".join(argument.type for argument in arguments)
        self._declarations[name] = f"declare {type_} @{name}({types})"
        expression = f"call {type_} @{name}({', '.join(map(str, arguments))})"
        if type_ != "void":
            return self.value(type_, expression)
        self.lines.append(expression)
        return Value("void", "")

    def intrinsic(self, name: str, first: Value, *others: Value | float) -> Value:
        """Call an LLVM intrinsic whose result has the type of its first argument."""
        suffix = f"f{first.bits}" if first.is_float else first.type
        arguments = (_like(first, other) for other in others)
        return self.call(f"llvm.{name}.{suffix}", first.type, first, *arguments)

    def offset(self, pointer: Value, distance: Value | int) -> Value:
        """Add bytes to a pointer. An offset in a narrow integer counts as unsigned."""
        if isinstance(distance, int):
            if distance == 0:
                return pointer
            distance = constant("i64", distance)
        return self.value("ptr", f"getelementptr i8, {pointer}, {self.resize(distance, 'i64')}")

    def load(self, type_: str, pointer: Value) -> Value:
        """Read memory, at any alignment."""
        return self.value(type_, f"load {type_}, {pointer}, align 1")

    def store(self, value: Value, pointer: Value) -> None:
        """Write memory, at any alignment."""
        self.lines.append(f"store {value}, {pointer}, align 1")
