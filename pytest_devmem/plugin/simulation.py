"""Reads of values that no kernel has computed: they stop a test, or count for the tests after."""

import functools
from collections.abc import Callable, Generator
from pathlib import Path
from types import ModuleType
from typing import Any, final

import pytest

from pytest_devmem import _native
from pytest_devmem.card import foreign
from pytest_devmem.card.import_reads import ImportReads
from pytest_devmem.card.user_files import Rollback
from pytest_devmem.judge.messages import skip_reason
from pytest_devmem.measure import runtime, scope, sites
from pytest_devmem.model.caveats import Computed, Doubt
from pytest_devmem.model.locations import Location
from pytest_devmem.model.text import printable
from pytest_devmem.plugin import markers, options
from pytest_devmem.plugin.internals import ABORTS
from pytest_devmem.plugin.outcome import conclude
from pytest_devmem.plugin.run import Attempt
from pytest_devmem.plugin.stopping import Stopper

_READS = pytest.StashKey["CollectionReads"]()
_DOUBT = pytest.StashKey[Doubt]()
_COMPUTED = pytest.StashKey[Computed]()


def _not_simulated(report: Any) -> Exception | None:
    """Why a module could not be imported, if that is its own search for a card."""
    info = getattr(getattr(report, "call", None), "excinfo", None)
    # pytest wraps an ImportError in an error of its own.
    errors = filter(None, (info.value, info.value.__cause__) if info else ())
    return next(filter(None, map(foreign.as_not_simulated, errors)), None)


@final
class CollectionReads:
    """The reads outside any test, and the tests that each of them counts for.

    It has to start before the first conftest is imported.
    """

    def __init__(self, config: pytest.Config, *, trusted: bool) -> None:
        self._config, self._trusted, self._imports = config, trusted, ImportReads()
        self._in_a_hook: Doubt | None = None  # Its value could have gone anywhere.
        self._of_plugins: dict[Path, Doubt | None] = {}  # by a test's folder
        self._outside = outside = scope.Scope(trusted=trusted)
        outside.doubt_listeners.append(self._note_outside)
        scope.enter(outside)
        sites.set_root(str(config.rootpath))
        config.add_cleanup(self._imports.stop_watching)
        config.add_cleanup(lambda: scope.leave(outside))
        config.stash[_READS] = self
        config.pluginmanager.register(self, "devmem-collection-reads")

    def _note_outside(self, doubt: Doubt) -> None:
        # Once tests run, only a thread that outlived its test can read between two of them.
        if not self._imports.note(doubt) and not self._of_plugins:
            self._in_a_hook = self._in_a_hook or doubt

    def note_in_test(self, doubt: Doubt) -> None:
        """Marks the modules that are being imported as a test or a collector meets this doubt."""
        self._imports.note(doubt)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """Notes what a collector reads, and skips it if it fails after that."""
        collecting = scope.Scope(trusted=self._trusted)
        collecting.doubt_listeners.append(self.note_in_test)
        scope.enter(collecting)
        try:
            report = yield
            runtime.poll()
        finally:
            scope.leave(collecting)
        collector.stash[_COMPUTED] = collecting.computed._replace(blocks=collecting.own_blocks())
        if (read := collecting.computed.free_memory) and Path(read.file) != collector.path:
            # A module is imported once, so later test modules may share a size that it keeps.
            self._outside.add_computed(collecting.computed.of_free_memory())
        doubt = collecting.doubt
        if isinstance(collector, pytest.Module) and report.passed:
            # Another module may have imported this one first.
            doubt = doubt or self._imports.doubt_of(collector.obj)
        if doubt:
            collector.stash[_DOUBT] = doubt
        if report.failed and not self._trusted and (doubt := self._doubt_above(collector)):
            report.outcome = "skipped"
            report.longrepr = (str(collector.path), 1, f"Skipped: {skip_reason((), doubt)}")
        elif report.failed and (why := _not_simulated(report)):
            report.outcome, report.longrepr = "skipped", (str(collector.path), 1, f"Skipped: {why}")
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        """Tests that ask for zeros run last, so that no other test finds one in a cache."""
        yield
        items.sort(key=self._asks_for_zeros)

    def _asks_for_zeros(self, item: pytest.Item) -> bool:
        try:
            return markers.trusts_estimates(item, self._config.stash[options.KEY])
        except markers.BadMarker:  # Its setup will report that.
            return False

    def _doubt_above(self, node: pytest.Collector | pytest.Item) -> Doubt | None:
        stashed = (each.stash[_DOUBT] for each in node.listchain() if _DOUBT in each.stash)
        return next(stashed, None) or self._in_a_hook

    def computed_before(self, item: pytest.Item) -> Computed:
        """What the card came up with for the test's module and conftests, as they were imported."""
        above = (node.stash[_COMPUTED] for node in item.listchain() if _COMPUTED in node.stash)
        return functools.reduce(Computed.merged, above, self._outside.computed)

    def doubt_of(self, item: pytest.Item) -> Doubt | None:
        """The read whose value the test's module, conftests or plugins may hold."""
        folder = item.path.parent
        if folder not in self._of_plugins:
            self._of_plugins[folder] = self._doubt_of_plugins(folder)
        return self._doubt_above(item) or self._of_plugins[folder]

    def _doubt_of_plugins(self, folder: Path) -> Doubt | None:
        """A conftest serves the tests in its own folder and below. Any other plugin serves all."""
        for plugin in self._config.pluginmanager.get_plugins():
            if isinstance(plugin, ModuleType) and (doubt := self._imports.doubt_of(plugin)):
                path = Path(plugin.__file__ or "")
                if path.name != "conftest.py" or folder.is_relative_to(path.parent):
                    return doubt
        return None


@final
class SimulatedPhases:
    """Reads stop only a test's own phases. Between them pytest is at work, and must go on."""

    def __init__(self, config: pytest.Config, attempt_at: Callable[[pytest.Item], Attempt]) -> None:
        self._reads, self._attempt_at = config.stash[_READS], attempt_at
        self._in_call: Attempt | None = None
        self._stopper, self._files = Stopper(config), Rollback(str(config.rootpath))
        self._zeros: Location | None = None  # the first read at which a test went on with them

    def inherit_reads(self, attempt: Attempt) -> None:
        """A value that was read on import may be in any global that the test can reach."""
        __tracebackhide__ = True
        attempt.scope.earlier_zeros = self._zeros
        attempt.scope.add_computed(self._reads.computed_before(attempt.item))
        if doubt := self._reads.doubt_of(attempt.item):
            attempt.scope.meet(doubt)

    def _stopping(self, attempt: Attempt) -> Generator[None, None, None]:
        __tracebackhide__ = True
        self._files.resume()
        try:
            return (yield from self._stopper.phase(attempt.scope))
        finally:
            self._files.pause()
            self._zeros = self._zeros or attempt.scope.given_zeros

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        """Ends a test whose fixtures have read, with the verdicts that are in by then."""
        __tracebackhide__ = True
        attempt = self._attempt_at(item)
        scope, own = attempt.scope, None
        _native.take_deferred_error()  # An earlier test may have caught PyTorch's error for it.
        scope.doubt_listeners += [self._reads.note_in_test, self._files.note_read]
        try:
            yield from self._stopping(attempt)
        except ABORTS:
            raise
        except BaseException as error:
            own = error
        runtime.poll()
        # A thread may have read, or a fixture may have caught its stop.
        if own is None and (scope.trusted or not scope.doubt):
            return
        try:
            if scope.doubt:
                attempt.close_setup()
            verdicts = [*attempt.verdicts, *scope.take_unanswered()]
            own = conclude(own, verdicts, attempt.circumstances)
            if own is not None:
                raise own
        finally:
            own = None  # A cycle through this frame would keep the arrays.

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        """Lets a read stop the test itself."""
        __tracebackhide__ = True
        self._in_call = self._attempt_at(item)
        try:
            return (yield from self._stopping(self._in_call))
        finally:
            self._in_call = None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        """Lets a read stop the fixtures' finalizers, and mends the files that reads have spoilt."""
        __tracebackhide__ = True
        attempt = self._attempt_at(item)
        try:
            return (yield from self._stopping(attempt))
        finally:
            attempt.notes += tuple(map(printable, self._files.undo()))

    def pytest_sessionfinish(self) -> None:
        """Mends the files of a test that an interrupt left without its teardown."""
        self._files.undo()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: Any) -> None:
        """A subtest's failure is reported from inside the call, and never reaches its wrapper."""
        if self._in_call and call.excinfo:
            outcome = conclude(call.excinfo.value, (), self._in_call.circumstances)
            if outcome is not call.excinfo.value and isinstance(outcome, pytest.skip.Exception):
                try:
                    raise outcome
                except pytest.skip.Exception:
                    call.excinfo = pytest.ExceptionInfo.from_current()
