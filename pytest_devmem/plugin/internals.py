"""Every use of a private part of pytest. `check` tells whether this version still fits them."""

import contextlib
import inspect
import operator
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import pytest

Decorator = TypeVar("Decorator", bound=pytest.MarkDecorator)
FixtureWrapper = Callable[[Callable[[Any, Any], Any], Any, Any], Any]
ABORTS = (KeyboardInterrupt, pytest.exit.Exception)  # These end the run, and not just a test.
_ASSERTION_HELPERS = ("_saferepr", "_call_reprcompare", "_format_assertmsg")


def check() -> Exception | None:
    """An exception that names the part, if one that budgets depend on has changed."""
    try:
        parameters = list(inspect.signature(_fixture_class().execute).parameters)
        if parameters != ["self", "request"]:
            return TypeError(f"FixtureDef.execute now takes {', '.join(parameters)}")
        mark_decorator(pytest.MarkDecorator, "max_peak")
        skip_at_test("")
        operator.attrgetter(*_ASSERTION_HELPERS)(sys.modules["_pytest.assertion.rewrite"])
    except (ImportError, AttributeError, TypeError) as error:
        return error
    return None


def mark_decorator(kind: type[Decorator], name: str) -> Decorator:
    """What `pytest.mark.NAME` would give, but of this class."""
    return kind(pytest.Mark(name, (), {}, _ispytest=True), _ispytest=True)


def skip_at_test(reason: str) -> BaseException:
    """A skip that is reported at the test's first line, and not where it is raised."""
    skip = pytest.skip.Exception(reason, _use_item_location=True)
    vars(skip)["by_devmem"] = True
    return skip


def is_our_skip(error: BaseException) -> bool:
    """True if this plugin skipped the test, and not the test itself or its marks."""
    return isinstance(error, StoppedAtRead) or hasattr(error, "by_devmem")


class StoppedAtRead(pytest.skip.Exception):  # type: ignore[misc,name-defined]
    """Ends a test before it sees a value that no kernel has computed.

    It is a skip, so `except Exception` lets it through, and so do libraries such as Hypothesis.
    """


def _fixture_class() -> Any:
    from _pytest.fixtures import FixtureDef

    return FixtureDef


def wrap_fixture_requests(config: pytest.Config, wrapper: FixtureWrapper) -> None:
    """No hook fires for a cached fixture, so this wraps the method that every request calls.

    `wrapper` gets that method, the fixture and the request, for scopes wider than a function.
    """
    kind = _fixture_class()
    execute = kind.execute

    def wrapped(self: Any, request: Any) -> Any:
        __tracebackhide__ = True
        return (
            execute(self, request) if self.scope == "function" else wrapper(execute, self, request)
        )

    kind.execute = wrapped
    config.add_cleanup(lambda: setattr(kind, "execute", execute))


def wrap_assertion_printing(
    config: pytest.Config, around: Callable[[], AbstractContextManager[None]]
) -> None:
    """Runs the helpers that a rewritten `assert` calls, once it has failed, inside `around()`."""
    from _pytest.assertion import rewrite

    def wrap(helper: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*args: Any) -> Any:
            with around():
                return helper(*args)

        return wrapped

    patches = pytest.MonkeyPatch()
    config.add_cleanup(patches.undo)
    for name in _ASSERTION_HELPERS:
        patches.setattr(rewrite, name, wrap(getattr(rewrite, name)))


def is_parameter(fixture: Any) -> bool:
    """True for the fixture that pytest makes up to hand out a value of `parametrize`."""
    return getattr(fixture.func, "__name__", "") == "get_direct_param_fixture_func"


def fixture_cache(fixture: Any) -> object:
    """An object that stays the same for as long as the fixture is not run again."""
    return fixture.cached_result


def forget_fixture(fixture: Any, request: Any) -> None:
    """Tears a cached fixture down, so that its next request runs it again."""
    fixture.finish(request)


def fixture_value(item: Any, name: str) -> object:
    """The value of a fixture or parameter of the item, which is set up now if need be."""
    return item._request.getfixturevalue(name)


def has_no_parameters(item: pytest.Item) -> bool:
    """True for the item that pytest makes in place of an empty list of parameters."""
    values = getattr(getattr(item, "callspec", None), "params", {}).values()
    return any(type(value).__name__ == "NotSetType" for value in values)


def waiting_failures(item: pytest.Item) -> list[pytest.ExceptionInfo[BaseException]]:
    """A TestCase's failures are not raised. They wait in this list, and replace what is."""
    return getattr(item, "_excinfo", None) or []


def typed_setting(config: pytest.Config, name: str) -> object:
    """A setting as TOML gave it. pytest 9 refuses a number or boolean where text is declared."""
    raw: Any = getattr(config, "_inicfg", {}).get(name)
    return raw.value if hasattr(raw, "value") else config.getini(name)


def uncaptured(config: pytest.Config) -> contextlib.AbstractContextManager[object]:
    """Inside it, the standard streams are the terminal's."""
    capture: Any = config.pluginmanager.get_plugin("capturemanager")
    return capture.global_and_fixture_disabled() if capture else contextlib.nullcontext()


def add_junit_error(config: pytest.Config, name: str, message: str) -> None:
    """Adds a failed case to pytest's JUnit report, if there is one, and to no other."""
    for plugin in config.pluginmanager.get_plugins():
        if type(plugin).__name__ == "LogXML":
            report = pytest.CollectReport(name, "failed", message, [])
            plugin.pytest_collectreport(report)
