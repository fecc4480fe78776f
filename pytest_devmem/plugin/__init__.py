"""The pytest entry point. Until a test needs measuring, it loads next to nothing."""

import contextlib
import importlib
from collections.abc import Generator
from typing import TYPE_CHECKING, cast

import pytest

from pytest_devmem.plugin import hookspecs, internals, marker_names, module_cache, options

if TYPE_CHECKING:
    from pytest_devmem.api.facade import Devmem
    from pytest_devmem.plugin.reporting import Results
    from pytest_devmem.plugin.runner import Runner
    from pytest_devmem.plugin.unavailable import Unavailable

_RUNNER = pytest.StashKey["Runner | Unavailable"]()
_RESULTS = pytest.StashKey["Results"]()


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    _prepare(early_config, early_config.known_args_namespace)
    return (yield)


def _prepare(config: pytest.Config, arguments: object) -> None:
    """What must happen before a conftest imports CuPy or writes a marker."""
    config.stash[options.KEY] = chosen = options.read_options(config, arguments)
    with contextlib.suppress(TypeError):  # `internals.check` will report it to the first budget.
        marker_names.install(config)
    module_cache.keep_modules(config)
    if not chosen.op_hooks:
        from pytest_devmem.measure import op_hooks

        op_hooks.turn_off()
    if chosen.dry_run or chosen.emulate or chosen.spread_gpus:
        from pytest_devmem.plugin import hardware

        hardware.prepare(config, chosen)


def pytest_configure(config: pytest.Config) -> None:
    if options.KEY not in config.stash:  # loaded late, by a conftest
        _prepare(config, config.option)
    for line in marker_names.HELP.values():
        config.addinivalue_line("markers", line)
    chosen = config.stash[options.KEY]
    if chosen.spread_gpus:
        from pytest_devmem.plugin.hardware import Spreading

        config.pluginmanager.register(Spreading(), "devmem-spreading")
    if chosen.measures_all or chosen.dry_run:
        _results(config)


def _results(config: pytest.Config) -> "Results":
    if _RESULTS not in config.stash:
        from pytest_devmem.plugin.reporting import Results

        config.stash[_RESULTS] = Results(config)
        config.pluginmanager.register(config.stash[_RESULTS], "devmem-results")
    return config.stash[_RESULTS]


def _runner(config: pytest.Config, *, expects_budgets: bool = True) -> "Runner | Unavailable":
    if _RUNNER not in config.stash:
        config.stash[_RUNNER] = _new_runner(config, _results(config), expects_budgets)
        config.pluginmanager.register(config.stash[_RUNNER], "devmem-runner")
    return config.stash[_RUNNER]


def _new_runner(
    config: pytest.Config, results: "Results", expects_budgets: bool
) -> "Runner | Unavailable":
    try:
        importlib.import_module("pytest_devmem._native")
        internals.check()
    except (ImportError, AttributeError, TypeError) as error:
        from pytest_devmem.plugin.unavailable import Unavailable

        return Unavailable(config, results, error)
    from pytest_devmem.plugin.runner import Runner

    return Runner(config, results, expects_budgets)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    chosen = session.config.stash[options.KEY]
    if session.config.option.collectonly or not session.items:
        return
    if chosen.skip_frames:
        from pytest_devmem.plugin import skip_frames

        skip_frames.install(session, chosen)
    has_budgets = any(map(marker_names.asks_for_us, session.items))
    if chosen.measures_all or chosen.dry_run or has_budgets:
        _runner(session.config, expects_budgets=has_budgets)


@pytest.hookimpl(trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Fixtures are ready by now, and may have added a marker."""
    __tracebackhide__ = True
    if marker_names.has_marker(item):
        _runner(item.config).after_setup(item)


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item: pytest.Item) -> None:
    __tracebackhide__ = True
    if marker_names.has_marker(item):
        _runner(item.config).check_markers_were_seen(item)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config) -> None:
    # A controller collects nothing, so it cannot know whether its workers will measure.
    _results(config)


@pytest.fixture
def devmem(request: pytest.FixtureRequest) -> "Devmem":
    """Windows, budgets, profiles and memory statistics inside a test."""
    return cast("Devmem", _runner(request.config).facade(request.node))
