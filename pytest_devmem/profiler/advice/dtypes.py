"""For which dtypes an elementwise op gives back the dtype that it was given.

A set of kinds stands for the dtypes that an array may have in any call: "b" for bool, "i" for
integers, "f" for floats, "c" for complex numbers, and "x" for strings and times. Arrays of objects
need no kind, since every op here gives objects for objects. The rules hold for NumPy 1 and 2, and
for CuPy.
"""

import ast
import enum
import re

from pytest_devmem.profiler.advice.vocabulary import ARITHMETIC, INEXACT

Kinds = frozenset[str]
ANY, INEXACT_KINDS = frozenset("bifcx"), frozenset("fc")

_NAMED = {
    "f": re.compile(r"float(16|32|64)?|f[248]"),
    "c": re.compile(r"complex(64|128)?|c8|c16"),
}
_KEPT_BY_UNARY = {"negative": "bifcx", "absolute": "bifx", "square": "ifcx"}


class Other(enum.Enum):
    """What an op's second operand is."""

    ABSENT = enum.auto()
    SAME_DTYPE = enum.auto()
    SMALL_INT = enum.auto()  # a literal that every integer dtype can hold
    INT = enum.auto()  # this and FLOAT are literals that float16 can hold
    FLOAT = enum.auto()
    UNKNOWN = enum.auto()


def literal(node: ast.expr) -> Other:
    """Classifies a number in the source. NumPy 1 widens the result for one that is too large."""
    negated = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub)
    inner = node.operand if isinstance(node, ast.UnaryOp) and negated else node
    number = inner.value if isinstance(inner, ast.Constant) else None
    if isinstance(number, bool) or not isinstance(number, (int, float)) or number >= 65000:
        return Other.UNKNOWN
    if isinstance(number, float):
        return Other.FLOAT
    return Other.SMALL_INT if number < 128 and not negated else Other.INT


def named(name: str) -> Kinds:
    """The kind of a dtype that is spelled `name`, if it is floating point."""
    return frozenset(kind for kind, names in _NAMED.items() if names.fullmatch(name)) or ANY


def _refuses_times_and_strings(op: str, other: Other) -> bool:
    return (
        op in INEXACT
        or op in ("square", "power")
        or (op, other) == ("multiply", Other.SAME_DTYPE)
        or (op in ("add", "subtract") and other is Other.FLOAT)
    )


def kept(op: str, other: Other) -> Kinds:
    """The kinds for which `op` keeps its operand's dtype, or else raises in either form."""
    if other is Other.UNKNOWN:
        kinds = ""
    elif other is Other.ABSENT:
        kinds = "fc" if op in INEXACT else _KEPT_BY_UNARY.get(op, "f")
    elif op in ARITHMETIC:
        kinds = {Other.SAME_DTYPE: "bifc", Other.SMALL_INT: "ifc"}.get(other, "fc")
    elif (op, other) == ("power", Other.SMALL_INT):
        kinds = "ifc"
    else:
        kinds = "fc" if op in ("divide", "power") else "f"
    if kinds and _refuses_times_and_strings(op, other):
        kinds += "x"
    return frozenset(kinds)


def result(op: str, kinds: Kinds, other: Other) -> Kinds:
    """The kinds that the result of `op` may have."""
    if other is Other.UNKNOWN:
        if op == "divide" or kinds <= INEXACT_KINDS:
            return frozenset("fcx")
        return ANY - {"b"} if op == "subtract" else ANY
    if _refuses_times_and_strings(op, other):
        kinds -= {"x"}
    if kinds <= kept(op, other):
        return kinds
    if op in INEXACT or op == "divide" or other is Other.FLOAT:
        return kinds - {"b", "i"} | {"f"}
    if op == "absolute":
        return kinds - {"c"} | {"f"}
    if other in (Other.SMALL_INT, Other.INT):
        kinds -= {"b"}
    return kinds | {"i", "f"}
