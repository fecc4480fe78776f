"""From an item's markers to the budgets that apply to it."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pytest

from pytest_devmem.judge.budgets import devices_of
from pytest_devmem.measure.registry import registry
from pytest_devmem.model.budgets import Budget, make_budget
from pytest_devmem.model.devices import CPU, EACH_GPU
from pytest_devmem.model.measurement import Measurement
from pytest_devmem.plugin.internals import fixture_value
from pytest_devmem.plugin.marker_names import MISPLACED, has_marker
from pytest_devmem.plugin.options import DEBUG_MODES, Options, parse_debug

_KEYWORDS = {
    "max_peak": ("limit", "device", "at_least", "op", "include_setup"),
    "max_leak": ("limit", "device", "include_setup"),
    "max_allocations": ("limit", "device", "at_least", "include_setup"),
    "max_transfer": ("limit", "device", "at_least", "include_setup"),
}


class BadMarker(Exception):
    pass


class Declaration(NamedTuple):
    budget: Budget
    level: int  # 0 is the closest to the test
    include_setup: bool = False
    pending: dict[str, Any] | None = None  # the arguments, while some are still callables
    from_marker: bool = True


def _as_marks(stored: Any) -> list[pytest.Mark]:
    marks: list[Any] = stored if isinstance(stored, list) else [stored]
    return [m.mark if isinstance(m, pytest.MarkDecorator) else m for m in marks]


def _levels(item: pytest.Item) -> Iterator[list[pytest.Mark]]:
    """Closest first. pytest lists a parameter's marks after the function's, and bases first."""
    of_parameter = list(getattr(getattr(item, "callspec", None), "marks", ()))
    yield of_parameter
    own = list(item.own_markers)
    for mark in of_parameter:
        own.pop(max(index for index, other in enumerate(own) if other is mark))
    yield own
    for node in reversed(item.listchain()[:-1]):
        bases = node.obj.__mro__[1:] if isinstance(node, pytest.Class) else ()
        inherited = [_as_marks(vars(base).get("pytestmark", [])) for base in bases]
        theirs = {id(mark) for marks in inherited for mark in marks}
        yield [mark for mark in node.own_markers if id(mark) not in theirs]
        yield from inherited


def _arguments(mark: pytest.Mark) -> dict[str, Any]:
    keywords = _KEYWORDS[mark.name]
    if name := mark.kwargs.get(MISPLACED):
        raise TypeError(f"pytest would take this for decorating {name}: write limit={name}")
    if len(mark.args) > 2:
        raise TypeError("only the limit and the device can be given by position")
    arguments = dict(zip(keywords, mark.args, strict=False))
    for key, value in mark.kwargs.items():
        if key not in keywords:
            raise TypeError(f"unknown keyword {key!r}: it takes {', '.join(keywords)}")
        if key in arguments:
            raise TypeError(f"{key} is given twice")
        arguments[key] = value
    if "limit" not in arguments:
        raise TypeError("it needs a limit, or None to opt out")
    if not isinstance(arguments.get("include_setup", False), bool):
        raise TypeError(f"include_setup must be True or False, not {arguments['include_setup']!r}")
    return arguments


def _declare(mark: pytest.Mark, level: int) -> Declaration:
    try:
        arguments = _arguments(mark)
        include_setup = arguments.pop("include_setup", False)
        later = [key for key in ("limit", "at_least") if callable(arguments.get(key))]
        stand_ins = {key: 2**63 if key == "limit" else 0 for key in later}
        budget = make_budget(mark.name, **arguments | stand_ins)
    except (TypeError, ValueError) as error:
        raise BadMarker(f"{mark.name}: {error}") from None
    return Declaration(budget, level, include_setup, arguments if later else None)


def declarations(item: pytest.Item, options: Options) -> list[Declaration]:
    """Closest first, less those that a closer one hides on every device."""
    found: list[Declaration] = []
    levels = list(_levels(item)) if has_marker(item) else []
    if not levels and options.max_peak is None:
        return found
    for level, marks in enumerate(levels):
        here = [_declare(mark, level) for mark in marks if mark.name in _KEYWORDS]
        keys = [(d.budget.kind, d.budget.device, d.budget.op) for d in here]
        if twice := next((key for key in keys if keys.count(key) > 1), None):
            where = f"for {twice[1]}" if twice[1] else "with no device"
            raise BadMarker(f"{twice[0]}: a duplicate, it is given twice {where} in one place")
        found += here
    if options.max_peak is not None:
        found.append(
            Declaration(Budget("max_peak", options.max_peak), len(levels), False, None, False)
        )
    return [d for d in found if not any(_hides(closer, d) for closer in found)]


def _hides(closer: Declaration, other: Declaration) -> bool:
    a, b = closer.budget, other.budget
    if closer.level >= other.level or a.kind != b.kind:
        return False
    if a.opts_out and a.device is None and a.op is None:
        return True
    each_gpu = a.device == EACH_GPU and b.device not in (None, CPU)
    return a.op == b.op and (a.device == b.device or each_gpu)


def with_values(item: pytest.Item, declaration: Declaration) -> Declaration:
    """Calls the callable arguments, with the test's parameters and fixtures by name."""
    if declaration.pending is None:
        return declaration
    kind = declaration.budget.kind
    try:
        given = declaration.pending
        values = {k: _call(item, v) if callable(v) else v for k, v in given.items()}
        if values["limit"] is None and given["limit"] is not None:
            raise TypeError("it returned None")
        return declaration._replace(budget=make_budget(kind, **values), pending=None)
    except Exception as error:
        raise BadMarker(f"{kind}: the callable limit failed: {error!r}") from None


def _call(item: Any, function: Callable[..., object]) -> object:
    given = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if name in item.funcargs or parameter.default is parameter.empty:
            try:
                given[name] = fixture_value(item, name)
            except pytest.FixtureLookupError:
                raise LookupError(f"the test has no parameter or fixture {name!r}") from None
    return function(**given)


def winners(declared: list[Declaration], measurement: Measurement) -> list[tuple[Declaration, str]]:
    """Per kind and device the closest level wins, and within it a named device."""
    chosen: dict[tuple[str, str | None, str], Declaration] = {}
    specific = {None: 2, EACH_GPU: 1}
    for item in sorted(declared, key=lambda d: (d.level, specific.get(d.budget.device, 0))):
        budget = item.budget
        if budget.opts_out and budget.device not in (None, CPU) and not registry.gpus():
            continue
        devices = (
            (budget.device,) if budget.device not in specific else devices_of(budget, measurement)
        )
        for device in filter(None, devices):
            chosen.setdefault((budget.kind, budget.op, device), item)
    return [(item, key[2]) for key, item in chosen.items() if not item.budget.opts_out]


def _closest(item: pytest.Item, name: str) -> pytest.Mark | None:
    if not any(mark.name == name for mark in item.iter_markers()):
        return None
    return next(mark for level in _levels(item) for mark in level if mark.name == name)


def _switch(item: pytest.Item, name: str, default: bool) -> bool:
    mark = _closest(item, name)
    if mark is None:
        return default
    if mark.kwargs or [type(value) for value in mark.args] not in ([], [bool]):
        raise BadMarker(f"{name}: it takes no argument, or False to opt out")
    return all(mark.args)


def trusts_estimates(item: pytest.Item, options: Options) -> bool:
    return _switch(item, "devmem_trust_estimates", options.trust_estimates)


def emulates(item: pytest.Item) -> bool:
    """False if the test asks for a plain dry run where the others are emulated."""
    return _switch(item, "devmem_emulate", True)


def debug_modes(item: pytest.Item, options: Options) -> frozenset[str]:
    mark = _closest(item, "devmem_debug")
    if mark is None:
        return options.debug
    try:
        if mark.kwargs:
            raise ValueError("it takes no keywords: write devmem_debug('guard', 'nan')")
        return parse_debug(",".join(map(str, mark.args or DEBUG_MODES)))
    except ValueError as error:
        raise BadMarker(f"devmem_debug: {error}") from None
