"""The markers: their names, and the budgets that they declare for an item."""

import fnmatch
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, final

import pytest

from pytest_devmem.model.devices import CPU, EACH_GPU
from pytest_devmem.plugin import internals
from pytest_devmem.plugin.options import DEBUG_MODES, Options, parse_debug

if TYPE_CHECKING:
    from pytest_devmem.model.budgets import Budget
    from pytest_devmem.model.tolerance import Tolerance

HELP = {
    "max_peak": "max_peak(limit, device=None, *, at_least=None, op=None, include_setup=False): "
    "bound the most memory that the test holds at once",
    "max_leak": "max_leak(limit, device=None, *, include_setup=False): "
    "bound what the test leaves live after a collection",
    "max_allocations": "max_allocations(limit, device=None, *, at_least=None, "
    "include_setup=False): bound the number of allocations",
    "max_transfer": "max_transfer(limit, device=None, *, at_least=None, include_setup=False): "
    "bound the bytes copied between host and GPU",
    "max_reserved": "max_reserved(limit, device=None, *, at_least=None, include_setup=False): "
    "bound what the pools take from the card",
    "fits": "fits(within): run the test, with all its fixtures, in a card's memory or in a size",
    "devmem_debug": "devmem_debug(*modes): run on the debug allocators, 'guard' and 'nan'",
    "devmem_trust_estimates": "devmem_trust_estimates(trust=True): in a dry run, go on past reads "
    "with zeros, and judge estimates as if they were real",
    "devmem_emulate": "devmem_emulate(False): under --devmem-emulate, run this test as a plain "
    "dry run, which computes no values",
    "devmem_tolerance": "devmem_tolerance(tolerance): the growth to allow this test against the "
    "baseline, such as '20%'; None leaves it unguarded",
}
BUDGETS = {  # with their arguments
    "max_peak": ("limit", "device", "at_least", "op", "include_setup"),
    "max_leak": ("limit", "device", "include_setup"),
    "max_allocations": ("limit", "device", "at_least", "include_setup"),
    "max_transfer": ("limit", "device", "at_least", "include_setup"),
    "max_reserved": ("limit", "device", "at_least", "include_setup"),
    "fits": ("limit",),
}
_MISPLACED = "_function_as_limit"


class BadMarker(Exception):
    """A marker's arguments are wrong, or its callable limit has failed."""


class SetupError(pytest.fail.Exception):  # type: ignore[misc,name-defined]
    """A mistake in a test's declarations. It never depends on values."""

    def __init__(self, message: str) -> None:
        super().__init__(message, pytrace=False)


class Declaration(NamedTuple):
    """A budget, with what else its marker says."""

    budget: "Budget"
    level: int  # 0 is the closest to the test
    include_setup: bool = False
    pending: dict[str, Any] | None = None  # the arguments, while some are still callables


def has_marker(node: Any) -> bool:
    """True if one of our markers applies. It is plain loops, since every test of a suite pays."""
    while node is not None:
        for mark in node.own_markers:
            if mark.name in HELP:
                return True
        node = node.parent
    return False


def asks_for_us(item: pytest.Item) -> bool:
    """True if the item has one of our markers, or the `devmem` fixture."""
    return "devmem" in getattr(item, "fixturenames", ()) or has_marker(item)


@final
class _BudgetDecorator(pytest.MarkDecorator):
    """pytest takes `@pytest.mark.max_peak(f)` for decorating `f`, and the test would vanish."""

    test_names: list[str]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and inspect.isroutine(args[0]):
            name = args[0].__name__
            is_test = any(name.startswith(p) or fnmatch.fnmatch(name, p) for p in self.test_names)
            if name != "<lambda>" and not is_test:
                return self.with_args(**{_MISPLACED: name})
        return super().__call__(*args, **kwargs)


def install(config: pytest.Config) -> None:
    """Puts our own decorators on `pytest.mark`, before any test module writes a marker."""
    for name in BUDGETS:
        decorator = internals.mark_decorator(_BudgetDecorator, name)
        decorator.test_names = ["test", *config.getini("python_functions")]
        setattr(pytest.mark, name, decorator)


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
    keywords = BUDGETS[mark.name]
    if name := mark.kwargs.get(_MISPLACED):
        raise TypeError(f"pytest would take this for decorating {name}: write limit={name}")
    if mark.name == "fits":
        given = [*mark.args, *mark.kwargs.values()]
        if len(given) != 1 or mark.kwargs.keys() - {"within"} or callable(given[0]):
            raise TypeError("it takes one argument: a card such as 'rtx-4090', a size, or None")
        return {"limit": given[0], "include_setup": given[0] is not None}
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


def _budget(kind: str, **arguments: Any) -> "Budget":
    """The model is loaded only now, so that a suite with no budget does not pay for it."""
    from pytest_devmem.model.budgets import make_budget

    return make_budget(kind, **arguments)


def _declare(mark: pytest.Mark, level: int) -> Declaration:
    try:
        arguments = _arguments(mark)
        include_setup = arguments.pop("include_setup", False)
        later = [key for key in ("limit", "at_least") if callable(arguments.get(key))]
        stand_ins = {key: 2**63 if key == "limit" else 0 for key in later}
        budget = _budget(mark.name, **arguments | stand_ins)
    except (TypeError, ValueError) as error:
        raise BadMarker(f"{mark.name}: {error}") from None
    return Declaration(budget, level, include_setup, arguments if later else None)


def declarations(item: pytest.Item, options: Options) -> list[Declaration]:
    """The item's budgets, less those that a closer one hides on every device.

    They come in order of precedence: the closest level first, and within it a named device.
    """
    found: list[Declaration] = []
    levels = list(_levels(item)) if has_marker(item) else []
    for level, marks in enumerate(levels):
        here = [_declare(mark, level) for mark in marks if mark.name in BUDGETS]
        keys = [(d.budget.kind, d.budget.device, d.budget.op) for d in here]
        if twice := next((key for key in keys if keys.count(key) > 1), None):
            where = f"for {twice[1]}" if twice[1] else "with no device"
            raise BadMarker(f"{twice[0]}: a duplicate, it is given twice {where} in one place")
        found += sorted(here, key=lambda d: {None: 2, EACH_GPU: 1}.get(d.budget.device, 0))
    if options.max_peak is not None:
        default = _budget("max_peak", limit=options.max_peak)._replace(suite_wide=True)
        found.append(Declaration(default, len(levels)))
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
        return declaration._replace(budget=_budget(kind, **values), pending=None)
    except Exception as error:
        raise BadMarker(f"{kind}: the callable limit failed: {error!r}") from None


def _call(item: Any, function: Callable[..., object]) -> object:
    given = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if name in item.funcargs or parameter.default is parameter.empty:
            try:
                given[name] = internals.fixture_value(item, name)
            except pytest.FixtureLookupError:
                raise LookupError(f"the test has no parameter or fixture {name!r}") from None
    return function(**given)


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
    """True if the test runs on past reads, and has its estimates judged as if they were real."""
    return _switch(item, "devmem_trust_estimates", options.trust_estimates)


def emulates(item: pytest.Item) -> bool:
    """False if the test asks for a plain dry run where the others are emulated."""
    return _switch(item, "devmem_emulate", True)


def count_budgets(item: pytest.Item) -> int:
    """How many budgets the item's own markers declare. A bad marker counts as one."""
    try:
        return sum(not each.budget.opts_out for each in declarations(item, Options()))
    except BadMarker:
        return 1


def is_exempt(item: pytest.Item) -> bool:
    """True if the test is left out of the baseline on purpose."""
    mark = _closest(item, "devmem_tolerance") if has_marker(item) else None
    return mark is not None and [*mark.args, *mark.kwargs.values()] == [None]


def tolerance(item: pytest.Item) -> "Tolerance | None":
    """The test's own tolerance against the baseline, if it has one."""
    mark = _closest(item, "devmem_tolerance")
    if mark is None or is_exempt(item):
        return None
    from pytest_devmem.model.tolerance import parse_tolerance

    given = [*mark.args, *mark.kwargs.values()]
    try:
        if len(given) != 1 or mark.kwargs.keys() - {"tolerance"}:
            raise ValueError("it takes one argument, such as '20%', '1 MiB' or None")
        return parse_tolerance(str(given[0]))
    except ValueError as error:
        raise BadMarker(f"devmem_tolerance: {error}") from None


def debug_modes(item: pytest.Item, options: Options) -> frozenset[str]:
    """The debug allocators that the test runs on."""
    mark = _closest(item, "devmem_debug")
    if mark is None:
        return options.debug
    try:
        if mark.kwargs:
            raise ValueError("it takes no keywords: write devmem_debug('guard', 'nan')")
        return parse_debug(",".join(map(str, mark.args or DEBUG_MODES)))
    except ValueError as error:
        raise BadMarker(f"devmem_debug: {error}") from None
