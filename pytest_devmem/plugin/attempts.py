"""The full way through a test: from its markers to its verdicts and its published result."""

from typing import TYPE_CHECKING, final

import pytest
from msgspec.structs import replace

from pytest_devmem.measure.backend import Settings
from pytest_devmem.measure.explain.blame import blame
from pytest_devmem.measure.explain.cycles import no_collection
from pytest_devmem.measure.registry import registry
from pytest_devmem.measure.window import Window
from pytest_devmem.model.budgets import Verdict
from pytest_devmem.model.summaries import budget_results
from pytest_devmem.plugin import conclusions, internals, options, outcomes, publishing
from pytest_devmem.plugin.attempt import Attempt, SetupWindow
from pytest_devmem.plugin.marker_names import has_marker
from pytest_devmem.plugin.reporting import Results
from pytest_devmem.plugin.short_way import PlainTest

if TYPE_CHECKING:
    from pytest_devmem.api.facade import Devmem
    from pytest_devmem.plugin.dry_run import SimulatedPhases

_DEFAULTS = Settings()
_SETUP_WINDOW = "devmem-setup-window"


@final
class Attempts:
    """Takes one `Attempt` after another through its phases, as the runner's hooks call for."""

    current: Attempt | None = None

    def __init__(self, config: pytest.Config, results: Results) -> None:
        self._config, self._results = config, results
        self._options = config.stash[options.KEY]
        self._phases: SimulatedPhases | None = None
        if self._options.dry_run:
            from pytest_devmem.plugin import dry_run

            self._phases = dry_run.SimulatedPhases(config, self.at)
            config.pluginmanager.register(self._phases, "devmem-phases")

    def take_over(self, plain: PlainTest) -> None:
        self.current = Attempt(plain.item, self._options, plain)

    def at(self, item: pytest.Item) -> Attempt:
        """The item's attempt, which begins now if it has not yet."""
        if self.current is None or self.current.item is not item:
            if self.current:
                self.end()
            self.current = Attempt(item, self._options)
        return self.current

    def end(self) -> None:
        attempt, self.current = self.current, None
        if attempt:
            attempt.end()
            if attempt.declared and self._config.pluginmanager.has_plugin(_SETUP_WINDOW):
                self._config.pluginmanager.unregister(name=_SETUP_WINDOW)
        if registry.settings != _DEFAULTS:
            registry.configure(_DEFAULTS)

    def facade(self, item: pytest.Item) -> "Devmem":
        from pytest_devmem.api.facade import Devmem

        attempt = self.at(item)
        if not attempt.uses_fixture:  # It was asked for by name, while the test runs.
            attempt.uses_fixture = True
            attempt.choose_allocator()
        return Devmem(attempt.policy)

    def before_setup(self, item: pytest.Item) -> None:
        __tracebackhide__ = True
        attempt = self.at(item)
        if self._options.declares_for_all or attempt.uses_fixture or has_marker(item):
            attempt.declare()
            if attempt.wants_setup:
                self._config.pluginmanager.register(SetupWindow(attempt), _SETUP_WINDOW)
        if self._phases:
            self._phases.inherit_reads(attempt)

    def after_setup(self, item: pytest.Item) -> None:
        __tracebackhide__ = True
        attempt = self.at(item)
        if attempt.count_marks() != attempt.marks_seen:
            wanted = attempt.wants_setup
            attempt.declare()
            if attempt.wants_setup and not wanted:
                raise outcomes.SetupError("include_setup: a fixture added this marker too late")
        if attempt.declared:
            attempt.resolve_limits()

    def check_markers_were_seen(self) -> None:
        __tracebackhide__ = True
        attempt = self.current
        # With no attempt, this very marker is what started the runner.
        if attempt is None or (attempt.called and attempt.count_marks() != attempt.marks_seen):
            raise outcomes.SetupError("a budget marker was added after setup, so it is unmeasured")

    def before_call(self, item: pytest.Item) -> None:
        attempt = self.at(item)
        attempt.called = True
        attempt.blocks_of_fixtures = (*attempt.scope.open_budgets,)
        if (baselines := self._results.baselines) and baselines.isolates_caches:
            attempt.mark_caches()
        if attempt.measured:
            attempt.open()

    def after_call(
        self, item: pytest.Item, own: BaseException | None, free: dict[str, int]
    ) -> BaseException | None:
        """What the call phase raises, given that the test raised `own`.

        `free` is the GPUs' free memory as it began.
        """
        __tracebackhide__ = True
        attempt, waiting = self.at(item), internals.waiting_failures(item)
        attempt.scope.stop_at_read = None
        try:
            verdicts = self._close(attempt, attempt.window, own, free) if attempt.window else []
            outcome = conclusions.of_call(attempt, own, verdicts, self._options)
            attempt.passed = outcome is None
            if outcome is not own:
                waiting.clear()
            if outcome is not own and isinstance(outcome, AssertionError):
                outcomes.raise_at(item, outcome)
            return outcome
        finally:
            own = outcome = None  # A cycle through this frame would keep the arrays.

    def _close(
        self, attempt: Attempt, window: Window, own: BaseException | None, free: dict[str, int]
    ) -> list[Verdict]:
        """Ends the call phase's window. Gives the verdicts of the markers and of the baseline."""
        __tracebackhide__ = True
        with no_collection():
            item, measurement = attempt.item, attempt.close(own)
            attempt.result = publishing.call_result(attempt, measurement, own, free, self._options)
            attempt.profile = attempt.before_doubt = None
            verdicts = attempt.verdicts
            if self._options.compare and (baselines := self._results.baselines):
                found, compared = baselines.compare(item, attempt.result, measurement)  # type: ignore[arg-type]
                compared = blame(compared, window)
                budgets = (*attempt.result.budgets, *budget_results(compared))
                attempt.result = replace(attempt.result, baseline=found, budgets=budgets)
                verdicts = [*verdicts, *(verdict for verdict in compared if verdict.fails)]
        if self._config.hook.pytest_devmem_measured.get_hookimpls():
            item.ihook.pytest_devmem_measured(item=item, measurement=measurement)
        return verdicts

    def before_teardown(self, item: pytest.Item) -> None:
        if (attempt := self.at(item)).setup_window:  # The call phase never ran.
            attempt.abandon()

    def after_teardown(self, item: pytest.Item, own: BaseException | None) -> BaseException | None:
        """What the teardown raises, given that its fixtures raised `own`."""
        return conclusions.of_teardown(self.at(item), own)

    def finish(self, item: pytest.Item) -> None:
        if (attempt := self.at(item)).measured:
            self._results.publish(item, publishing.final_result(attempt))
        self.end()
