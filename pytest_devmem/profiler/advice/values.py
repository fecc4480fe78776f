"""What is known about a value on every path through a function, and who else may reach it."""

import ast
import enum
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, final

from pytest_devmem.profiler.advice import dtypes

# An object is known by its origin: the expression that made it, or the parameter that it came by.
Origins = frozenset[ast.AST]
SCALAR = "scalar"


class Form(enum.Enum):
    """What sort of object a value is."""

    NEW = enum.auto()  # a whole, writable array of one or more dimensions, made by this function
    ARRAY = enum.auto()  # any array, or a scalar
    CONTAINER = enum.auto()  # a list, tuple, set or dict that this function made
    NUMBER = enum.auto()  # or another constant of Python's
    UNKNOWN = enum.auto()


class Value(NamedTuple):
    """`dtype`, `shape` and `layout` are labels: values with one label agree in every call."""

    origins: Origins = frozenset()
    form: Form = Form.UNKNOWN
    kinds: dtypes.Kinds = dtypes.ANY
    dtype: object = None
    shape: object = None
    fits: object = None  # the label of a shape that it broadcasts to, or SCALAR for any shape
    layout: object = None  # the order of its axes in memory
    c_order: bool = False
    bound: bool = True  # False for a variable that some path leaves without a value

    @property
    def is_array(self) -> bool:
        return self.form in (Form.NEW, Form.ARRAY)

    def labelled(self, label: object) -> "Value":
        """Gives `label` to whatever has none."""
        return self._replace(
            dtype=self.dtype or label, shape=self.shape or label, layout=self.layout or label
        )

    def unlabelled(self) -> "Value":
        return self._replace(dtype=None, shape=None, fits=None, layout=None)

    def leaves_layout_of(self, other: "Value") -> bool:
        """True if NumPy lays out the result of an op on the two as it would for `other` alone."""
        is_scalar = self.form is Form.NUMBER or self.fits == SCALAR
        return is_scalar or other.c_order or (bool(self.layout) and self.layout == other.layout)

    def broadcasts_to(self, other: "Value") -> bool:
        if self.form is Form.NUMBER or self.fits == SCALAR:
            return True
        return other.shape is not None and other.shape in (self.shape, self.fits)


def either(a: Value, b: Value) -> Value:
    """What holds for a value that may be `a` or `b`."""
    numeric = all(value.is_array or value.form is Form.NUMBER for value in (a, b))
    return Value(
        a.origins | b.origins,
        a.form if a.form is b.form else Form.ARRAY if numeric else Form.UNKNOWN,
        a.kinds | b.kinds,
        a.dtype if a.dtype == b.dtype else None,
        a.shape if a.shape == b.shape else None,
        a.fits if a.fits == b.fits else None,
        a.layout if a.layout == b.layout else None,
        a.c_order and b.c_order,
        a.bound and b.bound,
    )


class Hazard(enum.Enum):
    """What may befall an object."""

    ESCAPED = enum.auto()  # code that cannot be read may have it, and may do anything
    LENT = enum.auto()  # it may have been changed or kept, but only by a proper reference
    WRITTEN = enum.auto()
    FOREIGN = enum.auto()  # unknown code made it, so dropping it may run a finalizer


@final
class Heap:
    """Which objects may refer to which, and what may befall each, anywhere in one function."""

    def __init__(self) -> None:
        self._refers: defaultdict[ast.AST, set[ast.AST]] = defaultdict(set)
        self._hazards: dict[tuple[Hazard, ast.AST], str] = {}
        # Expressions that might have returned their argument, but made a copy in this run.
        self.copies: set[ast.AST] = set()
        # Calls that may change objects which they were not given, such as globals.
        self.impure: set[ast.AST] = set()

    def refer(self, holders: Iterable[ast.AST], values: Iterable[Value]) -> None:
        held = {origin for value in values for origin in value.origins}
        for holder in holders:
            self._refers[holder] |= held

    def mark(self, hazard: Hazard, values: Iterable[Value], why: str) -> None:
        for value in values:
            for origin in value.origins:
                self._hazards.setdefault((hazard, origin), why)

    def reach(self, origins: Iterable[ast.AST], *, as_run: bool = False) -> set[ast.AST]:
        """All that these objects may keep alive: in any call, or else in the run that was seen."""
        found, pending = set(), list(origins)
        while pending:
            if (origin := pending.pop()) not in found:
                found.add(origin)
                if not (as_run and origin in self.copies):
                    pending += self._refers.get(origin, ())
        return found

    def hazard(
        self, origins: Iterable[ast.AST], *hazards: Hazard, as_run: bool = False
    ) -> str | None:
        """Describes one of `hazards` that may befall these objects, or what refers to them."""
        wanted = set(origins)
        for (hazard, origin), why in self._hazards.items():
            if hazard in hazards and wanted & self.reach([origin], as_run=as_run):
                return why
        return None

    def foreign(self, origins: Iterable[ast.AST]) -> str | None:
        """Describes an object of unknown type that dropping these would drop too."""
        reached = self.reach(origins, as_run=True)
        marked = self._hazards.items()
        return next((why for (h, at), why in marked if h is Hazard.FOREIGN and at in reached), None)
