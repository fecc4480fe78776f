"""The hooks around each test. They are registered only in a run that measures something."""

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, final

import pytest

from pytest_devmem import _native
from pytest_devmem.backends import builtin_backends
from pytest_devmem.measure import runtime, scope, sites
from pytest_devmem.measure.backend import Backend
from pytest_devmem.measure.explain import out_of_memory
from pytest_devmem.measure.import_costs import uncharged
from pytest_devmem.measure.registry import registry
from pytest_devmem.plugin import internals, options, outcome
from pytest_devmem.plugin.markers import SetupError
from pytest_devmem.plugin.results import Results
from pytest_devmem.plugin.run import Attempt, Suite

if TYPE_CHECKING:
    from pytest_devmem.api.facade import Devmem
    from pytest_devmem.plugin.simulation import SimulatedPhases


@final
class _BuiltIn:
    @pytest.hookimpl(tryfirst=True)
    def pytest_devmem_backends(self) -> list[Backend]:
        return builtin_backends()


@final
class _SetupWindow:
    """Opens the window of `include_setup`. It is a plugin only while such a test runs."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        __tracebackhide__ = True
        attempt = self._attempt
        if fixturedef.scope == "function" and not (attempt.setup_check or attempt.called):
            attempt.open_setup()
        if fixturedef.scope == "function" or attempt.setup_check is None or attempt.called:
            return (yield)
        window = attempt.setup_check.window.native
        window.pause()  # Only the first test to use a wider fixture would pay for it.
        try:
            return (yield)
        finally:
            window.resume()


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
                runtime.current().poll()
                self._effects[fixture] = finish()
            else:
                finish()
                if effects := self._effects.get(fixture):
                    current.inherit(effects)


@final
class Runner:
    """Takes one `Attempt` after another through its phases."""

    _current: Attempt | None = None
    _setup_window: _SetupWindow | None = None
    _phases: "SimulatedPhases | None" = None

    def __init__(self, config: pytest.Config, results: Results) -> None:
        self._plugins, self._results = config.pluginmanager, results
        self._suite = Suite(config.stash[options.KEY], results.baselines)
        self._listeners = config.hook.pytest_devmem_measured.get_hookimpls
        sites.set_root(str(config.rootpath))
        self._plugins.register(_BuiltIn(), "devmem-backends")
        registry.add(b for listed in config.hook.pytest_devmem_backends() for b in listed)
        internals.wrap_fixture_requests(config, _CachedFixtures())
        config.add_cleanup(out_of_memory.listen(self._note_refusal))
        internals.wrap_assertion_printing(config, uncharged)
        if self._suite.options.dry_run:
            from pytest_devmem.plugin.simulation import SimulatedPhases

            self._phases = SimulatedPhases(config, self._attempt)
            self._plugins.register(self._phases, "devmem-phases")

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
        if self._setup_window:
            self._plugins.unregister(self._setup_window)
            self._setup_window = None

    def _note_refusal(self, request: _native.GuessRow, library: str) -> None:
        if attempt := self._current:
            attempt.note_refusal(request, library)

    def facade(self, item: pytest.Item) -> "Devmem":
        """What the `devmem` fixture gives this item."""
        from pytest_devmem.api.facade import Devmem

        self._attempt(item).use_fixture()
        return Devmem(self._suite.policy)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Runs after pytest has looked at skip marks, and before any fixture."""
        __tracebackhide__ = True
        attempt = self._attempt(item)
        attempt.before_setup()
        if attempt.declared and attempt.wants_setup:
            self._setup_window = _SetupWindow(attempt)
            self._plugins.register(self._setup_window)
        if self._phases:
            self._phases.inherit_reads(attempt)

    def after_setup(self, item: pytest.Item) -> None:
        """Called once the fixtures of an item with a marker are ready."""
        __tracebackhide__ = True
        self._attempt(item).after_setup()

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
            measurement = attempt.close_call(own)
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
                self._suite.policy.caution(attempt.verdicts, attempt.code.first_line)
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
            if attempt.measured:
                self._results.publish(item, attempt.result())
            self._end()

    def pytest_sessionfinish(self) -> None:
        """Ends the attempt that an interrupt left without its teardown."""
        self._end()
