"""The hooks around each test. They are registered only in a run that measures something."""

import sys
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, final

import pytest

from pytest_devmem import _native
from pytest_devmem.api.check import warn
from pytest_devmem.backends import builtin_backends
from pytest_devmem.measure import runtime, scope, sites
from pytest_devmem.measure.backend import Backend
from pytest_devmem.measure.explain import out_of_memory
from pytest_devmem.measure.import_costs import uncharged
from pytest_devmem.measure.registry import registry
from pytest_devmem.model.text import counted
from pytest_devmem.plugin import internals, outcome
from pytest_devmem.plugin.markers import SetupError
from pytest_devmem.plugin.results import Results
from pytest_devmem.plugin.run import Attempt
from pytest_devmem.plugin.suite import Suite
from pytest_devmem.processes import follow_children, parent

if TYPE_CHECKING:
    from pytest_devmem.api.facade import Devmem
    from pytest_devmem.plugin.simulation import SimulatedPhases

_UNJUDGED = "devmem-unjudged"


def _leave_out_other_plugins(plugins: pytest.PytestPluginManager) -> None:
    """They work inside a test's call phase too. A library with a plugin in it is no such tool."""
    for _, distribution in plugins.list_plugin_distinfo():
        package = distribution.project_name.lower().replace("-", "_")
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        if package.startswith("pytest_") and sites.is_installed(file):
            sites.add_author(file.removesuffix("__init__.py"), _native.Author.tooling)


@final
class _BuiltIn:
    @pytest.hookimpl(tryfirst=True)
    def pytest_devmem_backends(self) -> list[Backend]:
        return builtin_backends()


@final
class _FixtureWindows:
    """Opens the windows over a test's fixtures. It is a plugin only in a run that has some."""

    def __init__(self, current: Callable[[], Attempt | None]) -> None:
        self._current = current

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        __tracebackhide__ = True
        attempt = self._current()
        if attempt is None or attempt.called or internals.is_parameter(fixturedef):
            return (yield)
        if fixturedef.scope == "function":
            attempt.open_setup()
            try:
                return (yield)
            except Exception as error:
                attempt.setup_failed(error)
                raise
        checks = [*filter(None, (attempt.setup_check, attempt.fixtures_check))]
        for check in checks:
            check.pause(True)  # Only the first test to use a wider fixture would pay for it.
        try:
            return (yield)
        finally:
            for check in checks:
                check.pause(False)


@final
class _Unjudged:
    """Counts the budgets of skipped tests, or fails those. Only a run with budgets has it."""

    def __init__(self, attempt_at: Callable[[pytest.Item], Attempt], *, strict: bool) -> None:
        self._attempt_at, self._strict = attempt_at, strict

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Generator[None, Any, Any]:
        report = yield
        # A subtest's report has a context. A test that fails as expected has run, and was judged.
        expected_to_fail = hasattr(report, "wasxfail")
        has_run = expected_to_fail and call.when != "setup"
        if not report.skipped or has_run or hasattr(report, "context"):
            return report
        by_us = call.excinfo is not None and internals.is_our_skip(call.excinfo.value)
        if call.when == "teardown":  # The attempt has ended, and only a block skips it so late.
            count = int(by_us)
        else:
            count = self._attempt_at(item).count_unjudged(skipped_by_us=by_us)
        if count and self._strict:
            why = report.wasxfail if expected_to_fail else report.longrepr[2]
            problem = f"{counted(count, 'budget')} not judged: {why.removeprefix('Skipped: ')}"
            report.outcome, report.longrepr = "failed", f"--devmem-strict: {problem}"
            vars(report).pop("wasxfail", None)
        elif count:
            report.devmem_unjudged = count
        return report


@final
class _CachedFixtures:
    """A cached fixture runs once, but what it did counts for every test that uses it."""

    def __init__(self) -> None:
        self._effects: dict[object, scope.Effects] = {}
        self._stopped: set[object] = set()

    def __call__(self, execute: Callable[[Any, Any], Any], fixture: Any, request: Any) -> Any:
        __tracebackhide__ = True
        current = scope.current()
        if current.trusted and fixture in self._stopped:  # A test with no trust cut it short.
            self._stopped.remove(fixture)
            internals.forget_fixture(fixture, request)
        cache, finish = internals.fixture_cache(fixture), current.start_recording()
        try:
            return execute(fixture, request)
        except internals.StoppedAtRead:
            self._stopped.add(fixture)
            raise
        finally:
            if internals.fixture_cache(fixture) is not cache:
                runtime.poll()
                self._effects[fixture] = finish()
            else:
                finish()
                if effects := self._effects.get(fixture):
                    current.inherit(effects)


@final
class Runner:
    """Takes one `Attempt` after another through its phases."""

    _current: Attempt | None = None
    _watches_fixtures = False
    _phases: "SimulatedPhases | None" = None

    def __init__(self, config: pytest.Config, results: Results) -> None:
        self._plugins, self._results = config.pluginmanager, results
        self._suite = Suite(config, results.baselines)
        self._listeners = config.hook.pytest_devmem_measured.get_hookimpls
        sites.set_root(str(config.rootpath))
        self._plugins.register(_BuiltIn(), "devmem-backends")
        registry.add(b for listed in config.hook.pytest_devmem_backends() for b in listed)
        _leave_out_other_plugins(self._plugins)
        config.add_cleanup(follow_children())
        internals.wrap_fixture_requests(config, _CachedFixtures())
        config.add_cleanup(out_of_memory.listen(self._note_refusal))
        internals.wrap_assertion_printing(config, uncharged)
        if self._suite.options.dry_run:
            from pytest_devmem.plugin.simulation import SimulatedPhases

            self._phases = SimulatedPhases(config, self._attempt)
            self._plugins.register(self._phases, "devmem-phases")

    def expect_budgets(self) -> None:
        """Starts to look for the budgets that skips leave unjudged."""
        if not self._plugins.has_plugin(_UNJUDGED):
            strict = self._suite.options.strict
            self._plugins.register(_Unjudged(self._attempt, strict=strict), _UNJUDGED)

    def _attempt(self, item: pytest.Item) -> Attempt:
        """The item's attempt, which begins now if it has not yet."""
        if self._current is None or self._current.item is not item:
            self._end()
            self._current = Attempt(item, self._suite)
        return self._current

    def _end(self) -> None:
        attempt, self._current = self._current, None
        if attempt:
            attempt.end()
            parent.publish()

    def _note_refusal(self, request: _native.GuessRow, library: str) -> None:
        if attempt := self._current:
            attempt.note_refusal(request, library)

    def facade(self, item: pytest.Item) -> "Devmem":
        """What the `devmem` fixture gives this item."""
        from pytest_devmem.api.facade import Devmem

        self.expect_budgets()
        self._attempt(item).use_fixture()
        return Devmem(self._suite.policy)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Runs after pytest has looked at skip marks, and before any fixture."""
        __tracebackhide__ = True
        attempt = self._attempt(item)
        attempt.before_setup()
        parent.publish()
        if not self._watches_fixtures and (self._suite.steadies or attempt.wants_setup):
            self._watches_fixtures = True
            self._plugins.register(_FixtureWindows(lambda: self._current), "devmem-fixtures")
        if self._phases:
            self._phases.inherit_reads(attempt)

    def after_setup(self, item: pytest.Item) -> None:
        """Called once the fixtures of an item with a marker are ready."""
        __tracebackhide__ = True
        self.expect_budgets()
        self._attempt(item).after_setup()
        parent.publish()

    def check_markers_were_seen(self) -> None:
        """Called in the teardown of an item with a marker, which the test itself may have added."""
        __tracebackhide__ = True
        attempt = self._current
        # With no attempt, this very marker is what started the runner.
        if attempt is None or (attempt.called and attempt.has_new_markers):
            raise SetupError("a budget marker was added after setup, so it is unmeasured")

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        """Measures the call phase, and raises what its verdicts call for."""
        __tracebackhide__ = True
        attempt, has_listeners = self._attempt(item), bool(self._listeners())
        attempt.open_call(has_listeners=has_listeners)
        own: BaseException | None = None
        try:
            yield
        except internals.ABORTS:
            attempt.abandon()
            raise
        except BaseException as error:
            own = error
        try:
            waiting = internals.waiting_failures(item)
            own = waiting[0].value if waiting else own
            attempt.scope.stop_at_read = None
            measurement = attempt.close_call(own, has_listeners=has_listeners)
            if measurement and has_listeners:
                item.ihook.pytest_devmem_measured(item=item, measurement=measurement)
            ending = outcome.of_call(attempt, own)
            attempt.passed = ending is None
            if ending is not own:
                waiting.clear()
            if ending is not own and isinstance(ending, AssertionError):
                outcome.raise_at(item, ending)
            if ending is not None and not waiting:
                raise ending
            if attempt.passed and attempt.verdicts:
                warn(attempt.verdicts, attempt.code.first_line)
        finally:
            own = ending = None  # A cycle through this frame would keep the arrays.

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        """Judges the blocks that end with the fixtures, and publishes the result."""
        __tracebackhide__ = True
        attempt = self._attempt(item)
        attempt.abandon()  # Its setup may have failed.
        own: BaseException | None = None
        try:
            try:
                yield
            except internals.ABORTS:
                raise
            except BaseException as error:
                own = error
            if (own := outcome.of_teardown(attempt, own)) is not None:
                raise own
        finally:
            own = None
            if attempt.measured or attempt.notes:
                self._results.publish_attempt(attempt)
            self._end()

    def pytest_sessionfinish(self) -> None:
        """Ends the attempt that an interrupt left without its teardown."""
        self._end()
