"""Splits PTX text into tokens, and steps through them for the parser."""

import re
from typing import NamedTuple

from pytest_devmem.compute.ptx.syntax import PtxSyntaxError, Real

# A word keeps its dotted suffixes, so `ld.global.u32` and `%tid.x` are one token each.
_TOKEN = re.compile(
    r"""[ \t\r\f]*(?:
      (?P<word>[A-Za-z_$%][\w$]*(?:\.\w+(?:::\w+)*)*)
    | (?P<mark>[,;:(){}\[\]<>+\-@!|=])
    | (?P<blank>\n|//[^\n]*|/\*.*?\*/|\Z)
    | (?P<number>\d+\.\d*(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+|\d\w*)
    | (?P<directive>\.[A-Za-z_]\w*)
    | (?P<string>"[^"\n]*")
    | (?P<stray>.)
    )""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_INTEGER = re.compile(r"(0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,64}|(0[0-7]{0,22})|[1-9]\d{0,19})U?")
_FLOAT_BITS = re.compile(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}")
_DECIMAL = re.compile(r"\d+(\.\d*([eE][-+]?\d+)?|[eE][-+]?\d+)")


class Token(NamedTuple):
    """A piece of text. Its kind is the name of a group of the pattern above, or `end`."""

    kind: str
    text: str
    line: int


def tokenize(text: str) -> list[Token]:
    """Return the tokens of `text` without its comments, followed by one of the kind `end`."""
    tokens, line = [], 1
    for match in _TOKEN.finditer(text):
        kind = str(match.lastgroup)
        if kind == "blank":
            line += match[kind].count("\n")
        elif kind == "stray":
            raise PtxSyntaxError(line, f"unexpected character {match[kind]!r}")
        else:
            tokens.append(Token(kind, match[kind], line))
    tokens.append(Token("end", "", line))
    return tokens


class Cursor:
    """A position in a list of tokens."""

    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens
        self.index = 0
        self.next = tokens[0]

    def take(self) -> Token:
        """Return the next token and move past it."""
        token = self.next
        if token.kind == "end":
            raise self.error("the text ends too early")
        self.index += 1
        self.next = self.tokens[self.index]
        return token

    def accept(self, text: str) -> bool:
        """Move past the next token if it is `text`, and say whether it was."""
        if self.next.text != text:
            return False
        self.take()
        return True

    def expect(self, text: str) -> None:
        """Move past the next token, which must be `text`."""
        if not self.accept(text):
            raise self.expected(repr(text))

    def word(self) -> str:
        """Take a name."""
        if self.next.kind != "word":
            raise self.expected("a name")
        return self.take().text

    def number(self) -> int | Real:
        """Take a literal, which may have a minus sign."""
        negative = self.accept("-")
        text = self.next.text
        if match := _INTEGER.fullmatch(text):
            self.take()
            value = int(match[1], 8 if match[2] else 0)
            return -value if negative else value
        if _FLOAT_BITS.fullmatch(text):
            bits, width = int(text[2:], 16), 4 * len(text[2:])
        elif _DECIMAL.fullmatch(text):
            bits, width = Real.of(float(text)).bits, 64
        else:
            raise self.expected("a number")
        self.take()
        return Real(bits ^ (negative << (width - 1)), width)

    def integer(self) -> int:
        """Take an integer literal."""
        value = self.number()
        if not isinstance(value, int):
            raise self.error("expected an integer, found a floating-point number")
        return value

    def count(self) -> int:
        """Take an integer literal that gives a size or a number of things."""
        value = self.integer()
        if not 0 <= value < 1 << 40:
            raise self.error(f"{value} is out of range")
        return value

    def skip_line(self) -> None:
        """Move past the rest of the line. A few directives end there, with no semicolon."""
        line = self.next.line
        while self.next.line == line and self.next.kind != "end":
            self.take()

    def skip_past(self, text: str) -> None:
        """Move past the next token that is `text`."""
        while self.take().text != text:
            pass

    def error(self, problem: str) -> PtxSyntaxError:
        """Return an error at this position, for the caller to raise."""
        return PtxSyntaxError(self.next.line, problem)

    def expected(self, what: str) -> PtxSyntaxError:
        """Return an error that says what should have come in place of the next token."""
        found = repr(self.next.text) if self.next.text else "the end of the text"
        return self.error(f"expected {what}, found {found}")
