"""Stands in for the runner when nothing can be measured. Budgets fail, and other tests run."""

from collections.abc import Generator
from typing import NoReturn, final

import pytest

from pytest_devmem.errors import Unmeasured
from pytest_devmem.model.results import TestResult
from pytest_devmem.plugin import marker_names, options
from pytest_devmem.plugin.reporting import Results


@final
class _NoDevmem:
    """What the fixture gives. Only a test that goes on to use it fails."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __getattr__(self, name: str) -> NoReturn:
        __tracebackhide__ = True
        if name.startswith("_"):
            raise AttributeError(name)
        raise Unmeasured(self._message)


@final
class Unavailable:
    def __init__(self, config: pytest.Config, results: Results, error: Exception) -> None:
        self._options, self._results = config.stash[options.KEY], results
        self._cause = f"pytest-devmem cannot measure here: {type(error).__name__}: {error}"

    def facade(self, item: pytest.Item) -> _NoDevmem:
        return _NoDevmem(self._cause)

    def after_setup(self, item: pytest.Item) -> None:
        """A marker that a fixture has added is seen at the call."""

    def check_markers_were_seen(self, item: pytest.Item) -> None:
        """So is one that the test itself has added."""

    def _has_budget(self, item: pytest.Item) -> bool:
        bounded = {("max_peak", "None", "None"): self._options.max_peak is not None}
        # The closest marker comes last, so that `max_peak(None)` opts out as usual.
        for mark in reversed(list(item.iter_markers())):
            if mark.name in marker_names.BUDGETS:
                given = dict(zip(("limit", "device"), mark.args, strict=False), **mark.kwargs)
                opts_out = given.get("limit", 0) is None and given.get("at_least") is None
                bounded[mark.name, str(given.get("device")), str(given.get("op"))] = not opts_out
        baselines = self._results.baselines if self._options.compare else None
        return any(bounded.values()) or bool(baselines and baselines.entry_for(item))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        yield
        if self._has_budget(item):
            raise Unmeasured(self._cause)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        try:
            return (yield)
        finally:
            if self._options.measures_all or marker_names.asks_for_us(item):
                unmeasured = TestResult(
                    item.nodeid, "passed", (), {}, (), unmeasured=(self._cause,)
                )
                self._results.publish(item, unmeasured)
