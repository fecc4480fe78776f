"""The hooks around each test. They are registered only in a run that measures something."""

from collections.abc import Generator
from typing import TYPE_CHECKING, final

import pytest

from pytest_devmem import _native
from pytest_devmem.backends import builtin_backends
from pytest_devmem.model.budgets import Verdict
from pytest_devmem.model.results import TestResult
from pytest_devmem.plugin import (
    conclusions,
    diagnostics,
    fixture_effects,
    internals,
    options,
    outcomes,
    publishing,
    thread_origins,
)
from pytest_devmem.plugin.attempt import Attempt, SetupWindow
from pytest_devmem.plugin.marker_names import asks_for_us, has_marker
from pytest_devmem.plugin.plain_test import PlainTest
from pytest_devmem.plugin.reporting import Results
from pytest_devmem.tracking import refusals, runtime, sites
from pytest_devmem.tracking.backend import Backend, Settings
from pytest_devmem.tracking.registry import registry
from pytest_devmem.tracking.scope import OpenBudget
from pytest_devmem.tracking.window import Window

if TYPE_CHECKING:
    from pytest_devmem.api.facade import Devmem
    from pytest_devmem.plugin.dry_run import SimulatedPhases

_DEFAULTS = Settings()
_SETUP_WINDOW = "devmem-setup-window"


@final
class _BuiltIn:
    @pytest.hookimpl(tryfirst=True)
    def pytest_devmem_backends(self) -> list[Backend]:
        return builtin_backends()


@final
class Runner:
    def __init__(self, config: pytest.Config, results: Results) -> None:
        self._config, self._results = config, results
        self._options = chosen = config.stash[options.KEY]
        # The running test is one of these two.
        self._attempt: Attempt | None = None
        self._plain: PlainTest | None = None
        self._declares_for_all = chosen.max_peak is not None or chosen.debug or chosen.allocator
        self._watches_driver = chosen.shows_figures and not chosen.dry_run
        self._measures_all = chosen.measures_all
        # Without -v, the terminal's table shows only a test's totals, its ops and its top lines.
        table_only = config.get_verbosity() <= 0 and not (
            chosen.files or chosen.save or chosen.compare or chosen.profile or chosen.advise
        )
        self._allows_plain = not (self._declares_for_all or chosen.dry_run) and (
            not chosen.measures_all or (table_only and not chosen.device)
        )
        self._threads = thread_origins.of(config)
        config.add_cleanup(refusals.listen(self._note_refusal))
        sites.set_root(str(config.rootpath))
        config.pluginmanager.register(_BuiltIn(), "devmem-backends")
        registry.add(b for listed in config.hook.pytest_devmem_backends() for b in listed)
        self._listeners = config.hook.pytest_devmem_measured.get_hookimpls
        fixture_effects.install(config)
        self._phases: SimulatedPhases | None = None
        if chosen.dry_run:
            from pytest_devmem.plugin import dry_run

            self._phases = dry_run.SimulatedPhases(config, self._attempt_at)
            config.pluginmanager.register(self._phases, "devmem-phases")

    def _attempt_at(self, item: pytest.Item) -> Attempt:
        if plain := self._plain:
            self._attempt, self._plain = Attempt(plain.item, self._options, plain), None
        if self._attempt is None or self._attempt.item is not item:
            if self._attempt:
                self._end_attempt()
            self._attempt = Attempt(item, self._options)
        return self._attempt

    def _begin_plain(self, item: pytest.Item) -> bool:
        if self._allows_plain and not (self._plain or self._attempt or runtime.current().cards):
            self._plain = PlainTest(item, self._options, self._threads)
            return True
        return False

    def _end_plain(self, plain: PlainTest) -> bool:
        """False if it takes an attempt to end it."""
        if plain.window or not plain.scope.withdraw():
            return False
        self._plain, item = None, plain.item
        self._threads.note(item.nodeid)
        if self._measures_all:
            self._results.publish(
                item, plain.result or TestResult(item.nodeid, "passed", (), {}, ())
            )
        return True

    def _note_refusal(self, request: _native.GuessRow, library: str) -> None:
        if (plain := self._plain) and plain.window:
            plain.refusal = refusals.describe(request, library)

    def _end_attempt(self) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt:
            attempt.end()
            if attempt.declared and self._config.pluginmanager.has_plugin(_SETUP_WINDOW):
                self._config.pluginmanager.unregister(name=_SETUP_WINDOW)
        if registry.settings != _DEFAULTS:
            registry.configure(_DEFAULTS)

    def facade(self, item: pytest.Item) -> "Devmem":
        from pytest_devmem.api.facade import Devmem

        attempt = self._attempt_at(item)
        if not attempt.uses_fixture:  # It was asked for by name, while the test runs.
            attempt.uses_fixture = True
            attempt.choose_allocator()
        return Devmem(attempt.policy)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Runs after pytest has looked at skip marks, and before any fixture."""
        __tracebackhide__ = True
        if not asks_for_us(item) and self._begin_plain(item):
            return
        attempt = self._attempt_at(item)
        if self._declares_for_all or attempt.uses_fixture or has_marker(item):
            attempt.declare()
            if attempt.wants_setup:
                self._config.pluginmanager.register(SetupWindow(attempt), _SETUP_WINDOW)
        if self._phases:
            self._phases.inherit_reads(attempt)

    def after_setup(self, item: pytest.Item) -> None:
        __tracebackhide__ = True
        attempt = self._attempt_at(item)
        if attempt.count_marks() != attempt.marks_seen:
            wanted = attempt.wants_setup
            attempt.declare()
            if attempt.wants_setup and not wanted:
                raise outcomes.SetupError("include_setup: a fixture added this marker too late")
        if attempt.declared:
            attempt.resolve_limits()

    def check_markers_were_seen(self, item: pytest.Item) -> None:
        __tracebackhide__ = True
        attempt = self._attempt_at(item) if self._plain else self._attempt
        # With no attempt, this very marker is what started the runner.
        if attempt is None or (attempt.called and attempt.count_marks() != attempt.marks_seen):
            raise outcomes.SetupError("a budget marker was added after setup, so it is unmeasured")

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        watches_driver = self._watches_driver and registry.may_see_gpus
        free = diagnostics.driver_and_pools() if watches_driver else {}
        plain = self._plain
        wants_more = free or self._listeners()
        if plain and plain.item is item and not (wants_more or plain.called or plain.scope.made):
            plain.called, of_fixtures = True, []
            if self._measures_all:
                plain.open()
        else:
            of_fixtures = self._open(self._attempt_at(item))
        raised: BaseException | None = None
        try:
            yield
        except outcomes.ABORTS:
            self._attempt_at(item).abandon()
            raise
        except BaseException as error:
            raised = error
        waiting = internals.waiting_failures(item)
        own = waiting[0].value if waiting else raised
        if own is None and self._plain and self._plain.close():
            return
        attempt = self._attempt_at(item)
        attempt.scope.stop_at_read = None
        try:
            verdicts = self._close(attempt, attempt.window, own, free) if attempt.window else []
            outcome = conclusions.of_call(attempt, own, verdicts, of_fixtures, self._options)
            attempt.passed = outcome is None
            if outcome is not own:
                waiting.clear()
            if outcome is not own and isinstance(outcome, AssertionError):
                outcomes.raise_at(item, outcome)
            if outcome is not None and not waiting:
                raise outcome
        finally:
            own = raised = outcome = None  # A cycle through this frame would keep the arrays.

    def _open(self, attempt: Attempt) -> list[OpenBudget]:
        """Begins the call phase. Gives the blocks that fixtures have left open."""
        attempt.called = True
        of_fixtures = [*attempt.scope.open_budgets]
        if (baselines := self._results.baselines) and baselines.isolates_caches:
            attempt.mark_caches()
        if attempt.measured:
            attempt.open()
        return of_fixtures

    def _close(
        self, attempt: Attempt, window: Window, own: BaseException | None, free: dict[str, int]
    ) -> list[Verdict]:
        """Ends the call phase's window. Gives the verdicts of the markers and of the baseline."""
        __tracebackhide__ = True
        item, measurement = attempt.item, attempt.close(own)
        attempt.result = publishing.call_result(attempt, measurement, own, free, self._options)
        attempt.profile = attempt.before_doubt = None
        verdicts = attempt.verdicts
        if self._options.compare and (baselines := self._results.baselines):
            attempt.result, failed = baselines.compare(item, attempt.result, measurement, window)
            verdicts = [*verdicts, *failed]
        if self._listeners():
            item.ihook.pytest_devmem_measured(item=item, measurement=measurement)
        return verdicts

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        is_plain = self._plain.item is item if self._plain else self._begin_plain(item)
        if not is_plain and (attempt := self._attempt_at(item)).setup_window:
            attempt.abandon()  # The call phase never ran.
        own: BaseException | None = None
        try:
            try:
                yield
            except outcomes.ABORTS:
                raise
            except BaseException as error:
                own = error
            if own is None and self._plain and self._end_plain(self._plain):
                return
            if (outcome := conclusions.of_teardown(self._attempt_at(item), own)) is not None:
                raise outcome
        finally:
            own = outcome = None
            if self._attempt or self._plain:
                if (attempt := self._attempt_at(item)).measured:
                    self._results.publish(item, publishing.final_result(attempt))
                self._end_attempt()

    def pytest_sessionfinish(self) -> None:
        if self._plain:
            self._attempt_at(self._plain.item)
        self._end_attempt()
