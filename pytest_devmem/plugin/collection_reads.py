"""Reads that a dry run meets outside any test, and the tests that each of them counts for."""

import functools
from collections.abc import Generator
from pathlib import Path
from types import ModuleType
from typing import final

import pytest

from pytest_devmem.card.import_reads import ImportReads
from pytest_devmem.judge.messages import skip_reason
from pytest_devmem.measure import runtime, scope, sites
from pytest_devmem.model.caveats import Computed, Doubt

KEY = pytest.StashKey["CollectionReads"]()
_DOUBT = pytest.StashKey[Doubt]()
_COMPUTED = pytest.StashKey[Computed]()


@final
class CollectionReads:
    """It has to start before the first conftest is imported."""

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
        config.stash[KEY] = self
        config.pluginmanager.register(self, "devmem-collection-reads")

    def _note_outside(self, doubt: Doubt) -> None:
        # Once tests run, only a thread that outlived its test can read between two of them.
        if not self._imports.note(doubt) and not self._of_plugins:
            self._in_a_hook = self._in_a_hook or doubt

    def note_in_test(self, doubt: Doubt) -> None:
        self._imports.note(doubt)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        collecting = scope.Scope(trusted=self._trusted)
        collecting.doubt_listeners.append(self.note_in_test)
        scope.enter(collecting)
        try:
            report = yield
            runtime.current().poll()
        finally:
            scope.leave(collecting)
        collector.stash[_COMPUTED] = collecting.computed
        if (read := collecting.computed.free_memory) and Path(read.file) != collector.path:
            # A module is imported once, so later test modules may share a size that it keeps.
            self._outside.add_computed(Computed(free_memory=read))
        doubt = collecting.doubt
        if isinstance(collector, pytest.Module) and report.passed:
            # Another module may have imported this one first.
            doubt = doubt or self._imports.doubt_of(collector.obj)
        if doubt:
            collector.stash[_DOUBT] = doubt
        if report.failed and not self._trusted and (doubt := self._doubt_above(collector)):
            report.outcome = "skipped"
            report.longrepr = (str(collector.path), 1, f"Skipped: {skip_reason((), doubt)}")
        return report

    def _doubt_above(self, node: pytest.Collector | pytest.Item) -> Doubt | None:
        stashed = (each.stash[_DOUBT] for each in node.listchain() if _DOUBT in each.stash)
        return next(stashed, None) or self._in_a_hook

    def computed_before(self, item: pytest.Item) -> Computed:
        """What the card came up with for the test's module and conftests, as they were imported."""
        above = (node.stash[_COMPUTED] for node in item.listchain() if _COMPUTED in node.stash)
        return functools.reduce(Computed.merged, above, self._outside.computed)

    def doubt_of(self, item: pytest.Item) -> Doubt | None:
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
