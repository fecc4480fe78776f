"""The hooks around each test. They are registered only in a run that measures something.

A test starts as a `PlainTest` where it can. `Attempts` takes all others, and any plain test that
turns out to need more. A run that has only plain tests never loads the code that judges.
"""

import importlib
from collections.abc import Generator
from typing import TYPE_CHECKING, final

import pytest

from pytest_devmem import _native
from pytest_devmem.backends import builtin_backends
from pytest_devmem.measure import refusals, runtime, sites
from pytest_devmem.measure.backend import Backend
from pytest_devmem.measure.imports import when_imported
from pytest_devmem.measure.registry import registry
from pytest_devmem.model.devices import CPU
from pytest_devmem.plugin import diagnostics, fixture_effects, internals, options, thread_origins
from pytest_devmem.plugin.marker_names import asks_for_us
from pytest_devmem.plugin.reporting import Results
from pytest_devmem.plugin.short_way import PlainTest, allows_plain_tests

if TYPE_CHECKING:
    from pytest_devmem.api.facade import Devmem
    from pytest_devmem.plugin.attempts import Attempts


@final
class _BuiltIn:
    @pytest.hookimpl(tryfirst=True)
    def pytest_devmem_backends(self) -> list[Backend]:
        return builtin_backends()


def _load_attempts() -> None:
    importlib.import_module("pytest_devmem.plugin.attempts")


@final
class Runner:
    _plain: PlainTest | None = None  # the running test, for as long as it is plain
    _loaded: "Attempts | None" = None

    def __init__(self, config: pytest.Config, results: Results, expects_budgets: bool) -> None:
        self._config, self._results = config, results
        self._options = chosen = config.stash[options.KEY]
        self._watches_driver = chosen.shows_figures and not chosen.dry_run
        self._measures_all = chosen.measures_all
        self._allows_plain = allows_plain_tests(config, chosen)
        self._threads = thread_origins.of(config)
        sites.set_root(str(config.rootpath))
        config.pluginmanager.register(_BuiltIn(), "devmem-backends")
        registry.add(b for listed in config.hook.pytest_devmem_backends() for b in listed)
        self._listeners = config.hook.pytest_devmem_measured.get_hookimpls
        fixture_effects.install(config)
        config.add_cleanup(refusals.listen(self._note_refusal))
        # Where attempts are likely, their code is loaded before a fixture can mock imports.
        for backend in registry.known.values():
            if backend.devices != (CPU,):
                when_imported(backend.module, _load_attempts)
        if expects_budgets or not self._allows_plain:
            self._attempts()

    def _attempts(self) -> "Attempts":
        """This is no property, since pytest 8 reads every attribute of a plugin."""
        if self._loaded is None:
            from pytest_devmem.plugin.attempts import Attempts

            self._loaded = Attempts(self._config, self._results)
        return self._loaded

    def _in_full(self) -> "Attempts":
        """The running test is not plain, or no longer."""
        attempts = self._attempts()
        if plain := self._plain:
            attempts.take_over(plain)
            self._plain = None
        return attempts

    def _in_test(self) -> bool:
        return bool(self._plain or (self._loaded and self._loaded.current))

    def _begin_plain(self, item: pytest.Item) -> bool:
        if self._allows_plain and not (self._in_test() or runtime.current().cards):
            self._plain = PlainTest(item, self._options, self._threads)
            return True
        return False

    def _note_refusal(self, request: _native.GuessRow, library: str) -> None:
        if (plain := self._plain) and plain.window:
            plain.refusal = refusals.describe(request, library)

    def facade(self, item: pytest.Item) -> "Devmem":
        return self._in_full().facade(item)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Runs after pytest has looked at skip marks, and before any fixture."""
        __tracebackhide__ = True
        if asks_for_us(item) or not self._begin_plain(item):
            self._in_full().before_setup(item)

    def after_setup(self, item: pytest.Item) -> None:
        __tracebackhide__ = True
        self._in_full().after_setup(item)

    def check_markers_were_seen(self, item: pytest.Item) -> None:
        __tracebackhide__ = True
        self._in_full().check_markers_were_seen()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        watches_driver = self._watches_driver and registry.may_see_gpus
        free = diagnostics.driver_and_pools() if watches_driver else {}
        plain = self._plain
        if free or self._listeners() or not (plain and plain.open(item, self._measures_all)):
            self._in_full().before_call(item)
        own: BaseException | None = None
        try:
            yield
        except internals.ABORTS:
            self._in_full().at(item).abandon()
            raise
        except BaseException as error:
            own = error
        try:
            waiting = internals.waiting_failures(item)
            own = waiting[0].value if waiting else own
            if not (self._plain and self._plain.close(own)):
                own = self._in_full().after_call(item, own, free)
            if own is not None and not waiting:
                raise own
        finally:
            own = None  # A cycle through this frame would keep the arrays.

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if not (self._plain.item is item if self._plain else self._begin_plain(item)):
            self._in_full().before_teardown(item)
        own: BaseException | None = None
        try:
            try:
                yield
            except internals.ABORTS:
                raise
            except BaseException as error:
                own = error
            if own is None and (plain := self._plain) and plain.end():
                self._plain = None
                if self._measures_all:
                    self._results.publish(item, plain.result or plain.without_figures())
            elif (own := self._in_full().after_teardown(item, own)) is not None:
                raise own
        finally:
            own = None
            if self._in_test():
                self._in_full().finish(item)

    def pytest_sessionfinish(self) -> None:
        if self._plain or self._loaded:
            self._in_full().end()
