"""Finds what a name means in PTX's nested `{ }` scopes."""

from pytest_devmem.compute.ptx.syntax import Label, Register, Symbol
from pytest_devmem.compute.ptx.tokens import Token
from pytest_devmem.compute.ptx.types import Type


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
