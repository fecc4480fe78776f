"""The short way through a test that has nothing to be judged, as most tests of a suite have."""

import functools
from typing import TYPE_CHECKING, final

import pytest

from pytest_devmem import _native
from pytest_devmem.errors import EndlessRead, Undecided, is_out_of_memory
from pytest_devmem.measure.bare_window import BareWindow
from pytest_devmem.measure.brief import brief_result
from pytest_devmem.measure.scope import Deferred
from pytest_devmem.model.devices import CPU
from pytest_devmem.model.results import TestResult
from pytest_devmem.plugin.item_scope import scope_of
from pytest_devmem.plugin.options import Options
from pytest_devmem.plugin.thread_origins import ThreadOrigins

if TYPE_CHECKING:
    from pytest_devmem.model.refusals import Refusal


def allows_plain_tests(config: pytest.Config, chosen: Options) -> bool:
    """Without -v, the terminal's table shows only a test's totals, its ops and its top lines."""
    if chosen.declares_for_all or chosen.dry_run:
        return False
    stores = chosen.files or chosen.save or chosen.compare or chosen.profile
    wants_more = stores or chosen.advise or chosen.device or config.get_verbosity() > 0
    return not (chosen.measures_all and wants_more)


@final
class PlainTest:
    """One run of a test with no marker and no `devmem` fixture, which at most fills a table's row.

    It decides nothing. As soon as there is more to say, such as a `with` block or a GPU's figures,
    its methods answer False. An `Attempt` then takes over its scope and window, and goes on.
    """

    called = False
    passed = False  # of the call phase
    window: BareWindow | None = None
    refusal: "Refusal | None" = None  # the last one
    result: TestResult | None = None  # of the call phase

    def __init__(self, item: pytest.Item, options: Options, threads: ThreadOrigins) -> None:
        self.item, self._threads = item, threads
        self.scope = Deferred(functools.partial(scope_of, item, options, threads.note("")))

    def open(self, item: pytest.Item, measured: bool) -> bool:
        """Begins the call phase."""
        if item is not self.item or self.called or self.scope.made:
            return False
        self.called = True
        if measured:
            _native.reset_all_stats()
            self.window = BareWindow(costs=False)
        return True

    def close(self, own: BaseException | None) -> bool:
        """Ends the call phase, in which the test raised `own`."""
        if self.scope.made or (own is not None and _concerns_us(own)):
            return False
        if self.window:
            if (host := brief_result(self.window)) is None:
                return False
            self.window = None
            self.result = TestResult(self.item.nodeid, "passed", (), {CPU: host}, (), (CPU,))
        self.passed = own is None
        return True

    def end(self) -> bool:
        if self.window or not self.scope.withdraw():
            return False
        self._threads.note(self.item.nodeid)
        return True

    def without_figures(self) -> TestResult:
        """The result of a test whose call phase never ran."""
        return TestResult(self.item.nodeid, "passed", (), {}, ())


def _concerns_us(error: BaseException) -> bool:
    """Whether we would explain this exception, or raise another in its place."""
    return is_out_of_memory(error) or isinstance(error, (Undecided, EndlessRead))
