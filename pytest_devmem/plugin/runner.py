"""The hooks around each test. They are registered only in a run that measures something."""

from collections.abc import Generator
from typing import TYPE_CHECKING, final

import pytest

from pytest_devmem.api.settling import inform, warn
from pytest_devmem.backends import builtin_backends
from pytest_devmem.core.errors import Unmeasured
from pytest_devmem.judging import cautions, messages
from pytest_devmem.model.budgets import Verdict
from pytest_devmem.model.devices import CPU
from pytest_devmem.model.results import TestResult
from pytest_devmem.plugin import (
    diagnostics,
    fixture_effects,
    internals,
    options,
    outcomes,
    publishing,
)
from pytest_devmem.plugin.attempt import Attempt, SetupWindow
from pytest_devmem.plugin.marker_names import has_marker
from pytest_devmem.plugin.reporting import Results
from pytest_devmem.tracking import runtime, sites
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
        self._attempt: Attempt | None = None
        self._declares_for_all = chosen.max_peak is not None or chosen.debug or chosen.allocator
        self._watches_driver = chosen.shows_figures and not chosen.dry_run
        # Without -v, the terminal's table shows only a test's totals, its ops and its top lines.
        self._table_only = config.get_verbosity() <= 0 and not (
            chosen.files or chosen.save or chosen.compare or chosen.profile or chosen.advise
        )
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
        if self._attempt is None or self._attempt.item is not item:
            if self._attempt:
                self._end_attempt()
            self._attempt = Attempt(item, self._options)
        return self._attempt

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
        attempt = self._attempt
        # With no attempt, this very marker is what started the runner.
        if attempt is None or (attempt.called and attempt.count_marks() != attempt.marks_seen):
            raise outcomes.SetupError("a budget marker was added after setup, so it is unmeasured")

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        attempt = self._attempt_at(item)
        attempt.called = True
        of_fixtures = [*attempt.scope.open_budgets]
        watches_driver = self._watches_driver and registry.may_see_gpus
        free = diagnostics.driver_and_pools() if watches_driver else {}
        if (baselines := self._results.baselines) and baselines.isolates_caches:
            attempt.mark_caches()
        if attempt.measured:
            attempt.open()
        raised: BaseException | None = None
        try:
            yield
        except outcomes.ABORTS:
            attempt.abandon()
            raise
        except BaseException as error:
            raised = error
        attempt.scope.stop_at_read = None
        waiting = internals.waiting_failures(item)
        own = waiting[0].value if waiting else raised
        try:
            if self._table_only and own is None and not free:
                self._close_briefly(attempt)
            verdicts = self._close(attempt, attempt.window, own, free) if attempt.window else []
            outcome = self._conclude(attempt, own, verdicts, of_fixtures)
            attempt.passed = outcome is None
            if outcome is not own:
                waiting.clear()
            if outcome is not own and isinstance(outcome, AssertionError):
                outcomes.raise_at(item, outcome)
            if outcome is not None and not waiting:
                raise outcome
        finally:
            own = raised = outcome = None  # A cycle through this frame would keep the arrays.

    def _close_briefly(self, attempt: Attempt) -> None:
        """Ends the window of a test that has nothing to be judged, if its totals say it all."""
        if attempt.declared or self._options.device or self._listeners() or not attempt.window:
            return
        if host := attempt.window.close_briefly():
            attempt.window = None
            attempt.result = TestResult(attempt.item.nodeid, "passed", (), {CPU: host}, (), (CPU,))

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

    def _conclude(
        self,
        attempt: Attempt,
        own: BaseException | None,
        verdicts: list[Verdict],
        of_fixtures: list[OpenBudget],
    ) -> BaseException | None:
        __tracebackhide__ = True
        item, scope = attempt.item, attempt.scope
        if self._phases:
            runtime.current().poll()
        has_blocks = scope.verdicts or scope.open_budgets or scope.unentered
        if own is None and not (verdicts or attempt.debug or scope.doubt or has_blocks):
            return None
        verdicts = [*verdicts, *scope.take_unanswered()]
        # A finalizer may still leave a block that is open, but it cannot undo a breach.
        for block in [block for block in scope.open_budgets if block not in of_fixtures]:
            verdicts += block.abandon() if block.already_breached() else []
        outcome = outcomes.conclude(own, verdicts, attempt.circumstances)
        if outcome is own and (failed := [verdict for verdict in verdicts if verdict.fails]):
            item.add_report_section("call", "devmem", str(messages.failure_of(failed)))
        if attempt.debug and (damage := diagnostics.overwrites()):
            if outcome is None or isinstance(outcome, pytest.skip.Exception):
                return AssertionError(damage)
            item.add_report_section("call", "devmem", damage)
        if outcome is None and scope.unentered:
            where = next(iter(scope.unentered.values()))
            return Unmeasured(
                f"the budget at {where} measured nothing: use it in a `with` statement"
            )
        if outcome is None and attempt.verdicts:
            self._caution(attempt)
        return outcome

    def _caution(self, attempt: Attempt) -> None:
        __tracebackhide__ = True
        verdicts, where = attempt.verdicts, attempt.code.first_line
        written = {id(d.budget) for d in attempt.declared if d.from_marker}
        warn(cautions.saw_nothing, [v for v in verdicts if id(v.budget) in written], where)
        if not self._options.device:
            for_host = {d.budget.kind for d in attempt.declared if d.budget.device == CPU}
            others = [verdict for verdict in verdicts if verdict.budget.kind not in for_host]
            warn(cautions.missed_the_host, others, where)
        inform(cautions.missed_other_memory, verdicts, where)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        attempt = self._attempt_at(item)
        if attempt.setup_window:  # The call phase never ran.
            attempt.abandon()
        own: BaseException | None = None
        try:
            try:
                yield
            except outcomes.ABORTS:
                raise
            except BaseException as error:
                own = error
            if (outcome := self._conclude_teardown(attempt, own)) is not None:
                raise outcome
        finally:
            own = outcome = None
            if attempt.measured:
                self._results.publish(item, publishing.final_result(attempt))
            self._end_attempt()

    def _conclude_teardown(
        self, attempt: Attempt, own: BaseException | None
    ) -> BaseException | None:
        """A block in a fixture or on another thread can end as late as this."""
        scope = attempt.scope
        if own is None and not (scope.open_budgets or scope.verdicts or attempt.debug):
            return None
        never_left = [verdict for block in [*scope.open_budgets] for verdict in block.abandon()]
        # A test that ended early had no chance to leave its blocks.
        verdicts = [v for v in never_left if attempt.passed or not attempt.called or v.over_limit]
        verdicts += scope.take_unanswered()
        if attempt.debug and own is None and (damage := diagnostics.overwrites()):
            return AssertionError(damage)
        if own is None and all(verdict.outcome == "held" for verdict in verdicts):
            return None
        outcome = outcomes.conclude(own, verdicts, attempt.circumstances)
        skips_again = outcome is not own and isinstance(outcome, pytest.skip.Exception)
        return None if skips_again and not attempt.passed else outcome

    def pytest_sessionfinish(self) -> None:
        self._end_attempt()
