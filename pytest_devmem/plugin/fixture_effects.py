"""A cached fixture runs once, but what it did counts for every test that uses it."""

from collections.abc import Callable
from typing import Any

import pytest

from pytest_devmem import _native
from pytest_devmem.measure import runtime, scope
from pytest_devmem.model.caveats import Computed
from pytest_devmem.plugin import internals

_NO_EFFECTS = scope.Effects(0, None, [], Computed())


def install(config: pytest.Config) -> None:
    effects: dict[object, scope.Effects] = {}
    stopped: set[object] = set()

    def execute_or_recall(execute: Callable[[Any, Any], Any], fixture: Any, request: Any) -> Any:
        __tracebackhide__ = True
        if runtime.current().cards:
            return with_all_effects(execute, fixture, request)
        # On real memory nothing is in doubt, so the devices that it used are its only effect.
        cache, earlier = internals.fixture_cache(fixture), _native.exchange_touched(0)
        try:
            return execute(fixture, request)
        finally:
            if internals.fixture_cache(fixture) is not cache:
                effects[fixture] = _NO_EFFECTS._replace(devices=_native.touched())
            _native.touch(earlier | effects.get(fixture, _NO_EFFECTS).devices)

    def with_all_effects(execute: Callable[[Any, Any], Any], fixture: Any, request: Any) -> Any:
        __tracebackhide__ = True
        current = scope.current()
        if current.trusted and fixture in stopped:  # It was cut short for a test with no trust.
            stopped.remove(fixture)
            internals.forget_fixture(fixture, request)
        cache, finish = internals.fixture_cache(fixture), current.start_recording()
        try:
            return execute(fixture, request)
        except internals.StoppedAtRead:
            stopped.add(fixture)
            raise
        finally:
            ran = internals.fixture_cache(fixture) is not cache
            if ran:
                runtime.current().poll()
            done = finish()
            if ran:
                effects[fixture] = done
            elif fixture in effects:
                current.inherit(effects[fixture])

    internals.wrap_fixture_requests(config, execute_or_recall)
