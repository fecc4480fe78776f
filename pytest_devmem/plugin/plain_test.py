"""The short way through a test that has nothing to be judged, as most tests of a suite have."""

import functools
from typing import final

import pytest

from pytest_devmem import _native
from pytest_devmem.model.devices import CPU
from pytest_devmem.model.refusals import Refusal
from pytest_devmem.model.results import TestResult
from pytest_devmem.plugin.item_scope import scope_of
from pytest_devmem.plugin.options import Options
from pytest_devmem.plugin.thread_origins import ThreadOrigins
from pytest_devmem.tracking.bare_window import BareWindow
from pytest_devmem.tracking.brief import brief_result
from pytest_devmem.tracking.scope import Deferred


@final
class PlainTest:
    """One run of a test with no marker and no `devmem` fixture, which at most fills a table's row.

    It decides nothing. As soon as there is more to say, such as an exception, a `with` block or a
    GPU's figures, an `Attempt` takes over its scope and its window, and goes on from there.
    """

    called = False
    passed = False  # of the call phase
    window: BareWindow | None = None
    refusal: Refusal | None = None  # the last one
    result: TestResult | None = None  # of the call phase

    def __init__(self, item: pytest.Item, options: Options, threads: ThreadOrigins) -> None:
        self.item = item
        self.scope = Deferred(functools.partial(scope_of, item, options, threads.note("")))

    def open(self) -> None:
        _native.reset_all_stats()
        self.window = BareWindow()

    def close(self) -> bool:
        """Ends a call phase that raised nothing. If this is False, an attempt has to do it."""
        if self.scope.made:
            return False
        if self.window:
            if (host := brief_result(self.window)) is None:
                return False
            self.window = None
            self.result = TestResult(self.item.nodeid, "passed", (), {CPU: host}, (), (CPU,))
        self.passed = True
        return True
