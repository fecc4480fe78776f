"""Parses the declarations of registers and variables, with their initial values."""

import math

from pytest_devmem.compute.ptx.syntax import (
    SPACES,
    TYPES,
    Function,
    InitialPointer,
    Label,
    Real,
    Register,
    Symbol,
    Type,
    UnsupportedPtx,
    Variable,
)
from pytest_devmem.compute.ptx.tokens import Cursor, Token


class Names:
    """The names that one scope declares."""

    def __init__(self, outer: "Names | None" = None) -> None:
        self.outer = outer
        self.symbols: dict[str, Symbol] = {}
        # `.reg .b32 %r<100>` declares %r0 to %r99. Each is made when it is first used.
        self.ranges: dict[str, tuple[Type, int]] = {}

    def find(self, name: str) -> Symbol | None:
        """Return what the name means here, looking outwards."""
        if name in self.symbols:
            return self.symbols[name]
        prefix = name.rstrip("0123456789")
        digits = name[len(prefix) :]
        if prefix in self.ranges and 0 < len(digits) < 12:
            type_, count = self.ranges[prefix]
            if int(digits) < count:
                register = self.symbols[name] = Register(name, type_)
                return register
        return self.outer.find(name) if self.outer else None


def labels_by_scope(tokens: list[Token]) -> dict[int, list[Label]]:
    """Return each scope's labels, by the index of the token that opens it.

    A label may be used before it is defined, so the parser needs these on entering the scope.
    """
    labels: dict[int, list[Label]] = {}
    opened: list[int] = []
    for index, token in enumerate(tokens):
        if token.text == "{":
            opened.append(index)
        elif token.text == "}" and opened:
            opened.pop()
        elif token.text == ":" and opened:
            labels.setdefault(opened[-1], []).append(Label(tokens[index - 1].text))
    return labels


_OPAQUE_TYPES = (".texref", ".surfref", ".samplerref")
_VECTORS = {".v2": 2, ".v4": 4}
_LARGEST_VARIABLE = 1 << 40
_LARGEST_INITIALIZER = 1 << 28


def parse_registers(cursor: Cursor, names: Names) -> None:
    """Parse what follows `.reg`, up to the semicolon, and declare the registers."""
    if cursor.next.text in _VECTORS:
        raise UnsupportedPtx("PTX vector registers")
    type_ = _type(cursor)
    while True:
        name = cursor.word()
        if cursor.accept("<"):
            names.ranges[name] = (type_, cursor.count())
            cursor.expect(">")
        else:
            names.symbols[name] = Register(name, type_)
        if not cursor.accept(","):
            return


def parse_variables(cursor: Cursor, names: Names, *, several: bool) -> list[Variable]:
    """Parse a declaration from its state space on, and declare its variables.

    A comma starts another variable only if `several` is true. In a list of parameters it starts
    another declaration.
    """
    space = cursor.take().text[1:]
    type_, width, align = _attributes(cursor)
    variables = []
    while True:
        variable = Variable(cursor.word(), space, 0, align)
        names.symbols[variable.name] = variable
        shape = []
        while cursor.accept("["):
            shape.append(0 if cursor.next.text == "]" else cursor.count())
            cursor.expect("]")
        if width > 1:
            shape.append(width)
        variable.size = math.prod(shape) * type_.size
        if variable.size > _LARGEST_VARIABLE or len(shape) > 32:
            raise cursor.error(f"{variable.name} is too large")
        if cursor.accept("="):
            _initializer(cursor, names, variable, type_, shape)
            if variable.size and len(variable.initial) > variable.size:
                raise cursor.error(f"{variable.name} has more initial values than it holds")
            variable.size = variable.size or len(variable.initial)
        variables.append(variable)
        if not (several and cursor.accept(",")):
            return variables


def _type(cursor: Cursor) -> Type:
    if cursor.next.text in _OPAQUE_TYPES:
        raise UnsupportedPtx(f"the PTX type {cursor.next.text}")
    if cursor.next.kind != "directive" or cursor.next.text[1:] not in TYPES:
        raise cursor.expected("a type")
    return TYPES[cursor.take().text[1:]]


def _attributes(cursor: Cursor) -> tuple[Type, int, int]:
    """Parse up to a variable's name. Return its type, its vector width and its alignment."""
    width, align = 1, 1
    while True:
        if cursor.accept(".align"):
            align = cursor.count()
            if align.bit_count() != 1 or align > 1 << 16:
                raise cursor.error(f"{align} is not a valid alignment")
        elif cursor.accept(".attribute"):
            cursor.skip_past(")")
        elif cursor.next.text in _VECTORS:
            width = _VECTORS[cursor.take().text]
        else:
            break
    type_ = _type(cursor)
    # These describe the memory that a parameter points to, and not the parameter.
    if cursor.accept(".ptr"):
        if cursor.next.text[1:] in SPACES:
            cursor.take()
        if cursor.accept(".align"):
            cursor.count()
    return type_, width, max(align, type_.size * width)


def _initializer(
    cursor: Cursor, names: Names, variable: Variable, type_: Type, shape: list[int]
) -> None:
    if not shape:
        _initial_value(cursor, names, variable, type_)
        return
    cursor.expect("{")
    row_size = math.prod(shape[1:]) * type_.size
    while True:
        end = len(variable.initial) + row_size
        if end > _LARGEST_INITIALIZER:
            raise cursor.error(f"the initial value of {variable.name} is too large")
        _initializer(cursor, names, variable, type_, shape[1:])
        if len(variable.initial) > end:
            raise cursor.error(f"{variable.name} has more initial values than it holds")
        variable.initial += bytes(end - len(variable.initial))
        if not cursor.accept(","):
            break
    cursor.expect("}")


def _initial_value(cursor: Cursor, names: Names, variable: Variable, type_: Type) -> None:
    bits = 0
    if cursor.next.kind == "word":
        if type_.bits != 64:
            raise cursor.error("an address needs 64 bits")
        variable.pointers[len(variable.initial)] = _initial_pointer(cursor, names)
    else:
        value = cursor.number()
        if cursor.next.text == "(":
            raise UnsupportedPtx("a PTX variable that starts with single bytes of an address")
        if isinstance(value, Real):
            if type_.bits not in (32, 64):
                raise cursor.error(f"a floating-point number does not fit .{type_.name}")
            bits = value.bits_as(type_.bits)
        elif type_.name in ("f32", "f64"):
            bits = Real.of(value).bits_as(type_.bits)
        else:
            bits = value % (1 << type_.bits)
    variable.initial += bits.to_bytes(type_.size, "little")


def _initial_pointer(cursor: Cursor, names: Names) -> InitialPointer:
    generic = cursor.accept("generic")
    if generic:
        cursor.expect("(")
    name = cursor.word()
    target = names.find(name)
    if not isinstance(target, Variable | Function):
        raise cursor.error(f"{name} is not a variable or a function")
    if generic:
        cursor.expect(")")
    return InitialPointer(target, cursor.integer() if cursor.accept("+") else 0)
