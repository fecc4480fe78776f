"""The pytest entry point. Until a test needs measuring, it loads next to nothing."""

import contextlib
import sys
from collections.abc import Callable, Generator, Iterable
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn, cast, final

import pytest

from pytest_devmem.errors import Unmeasured, why_no_native_module
from pytest_devmem.plugin import internals, markers, options

if TYPE_CHECKING:
    from pytest_devmem.api.facade import Devmem
    from pytest_devmem.measure.backend import Backend
    from pytest_devmem.model.measurement import Measurement
    from pytest_devmem.plugin.hooks import Runner
    from pytest_devmem.plugin.results import Results

_RUNNER = pytest.StashKey["Runner | _Unavailable"]()
_RESULTS = pytest.StashKey["Results"]()
_STOP_FOLLOWING = pytest.StashKey[Callable[[], None]]()
_kept_modules: dict[str, ModuleType] = {}


class _Hooks:
    """The hooks that this plugin adds to pytest."""

    @pytest.hookspec
    def pytest_devmem_backends(self) -> "Iterable[Backend] | None":
        """Return backends to add. Called once, when tracking starts."""

    @pytest.hookspec
    def pytest_devmem_measured(self, item: pytest.Item, measurement: "Measurement") -> None:
        """Called after each measured test's call phase, in the process that ran it."""


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    """Declares our two hooks."""
    pluginmanager.add_hookspecs(_Hooks)


def pytest_addoption(parser: pytest.Parser) -> None:
    """Declares each flag and its setting."""
    options.add_options(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    """Prepares the process before a conftest can import CuPy or write a marker."""
    _prepare(early_config, early_config.known_args_namespace)
    return (yield)


def _prepare(config: pytest.Config, arguments: object) -> None:
    config.stash[options.KEY] = chosen = options.Options()
    _keep_modules(config)
    try:
        options.read_into(chosen, config, arguments)
    finally:
        if chosen.files:
            from pytest_devmem.plugin import outputs

            outputs.of(config, chosen)
    with contextlib.suppress(TypeError):  # `internals.check` will report it to the first budget.
        markers.install(config)
    if not chosen.op_hooks:
        from pytest_devmem.measure import op_hooks

        op_hooks.turn_off()
    if chosen.dry_run or chosen.emulate or chosen.spread_gpus or chosen.world_size:
        from pytest_devmem.plugin import hardware

        hardware.prepare(config, chosen)
    if (chosen.measures_all or chosen.dry_run) and not why_no_native_module():
        from pytest_devmem.processes import follow_children

        config.stash[_STOP_FOLLOWING] = follow_children()
        config.add_cleanup(config.stash[_STOP_FOLLOWING])


def _keep_modules(config: pytest.Config) -> None:
    """pytester forgets the modules that a run imported, but the patches of ours stay in force."""

    def remember() -> None:
        ours = (name for name in sys.modules if name.startswith("pytest_devmem."))
        _kept_modules.update({name: sys.modules[name] for name in ours})

    for name, module in _kept_modules.items():
        sys.modules.setdefault(name, module)
    config.add_cleanup(remember)


def pytest_configure(config: pytest.Config) -> None:
    """Registers the markers, and the plugins that the options call for."""
    if options.KEY not in config.stash:  # loaded late, by a conftest
        _prepare(config, config.option)
    for line in markers.HELP.values():
        config.addinivalue_line("markers", line)
    chosen = config.stash[options.KEY]
    if chosen.spread_gpus:
        from pytest_devmem.plugin.hardware import Spreading

        config.pluginmanager.register(Spreading(), "devmem-spreading")
    if chosen.measures_all or chosen.dry_run:
        _results(config)


def _results(config: pytest.Config) -> "Results":
    if _RESULTS not in config.stash:
        from pytest_devmem.plugin.results import Results

        config.stash[_RESULTS] = Results(config)
        config.pluginmanager.register(config.stash[_RESULTS], "devmem-results")
    return config.stash[_RESULTS]


def _runner(config: pytest.Config) -> "Runner | _Unavailable":
    if _RUNNER not in config.stash:
        results = _results(config)
        if problem := why_no_native_module() or internals.check():
            config.stash[_RUNNER] = _Unavailable(config, results, problem)
        else:
            from pytest_devmem.plugin.hooks import Runner

            config.stash[_RUNNER] = Runner(config, results)
        config.pluginmanager.register(config.stash[_RUNNER], "devmem-runner")
    return config.stash[_RUNNER]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    """Starts measuring, if an option or a test asks for it."""
    chosen = session.config.stash[options.KEY]
    if session.config.option.collectonly or not session.items:
        return
    if chosen.skip_frames and not why_no_native_module():
        _skip_frames(session, chosen.skip_frames)
    if chosen.max_peak is not None or any(map(markers.asks_for_us, session.items)):
        _runner(session.config).expect_budgets()
    elif chosen.measures_all or chosen.dry_run:
        _runner(session.config)


def _skip_frames(session: pytest.Session, packages: tuple[str, ...]) -> None:
    """The packages are looked for only now, since collection completes `sys.path`."""
    from pytest_devmem.measure.sites import skip_packages

    config = session.config
    try:
        config.add_cleanup(skip_packages(packages))
    except ValueError as error:
        given = config.getoption("devmem_skip_frames") is not None
        message = f"{'--devmem-skip-frames' if given else 'devmem_skip_frames'}: {error}"
        if not hasattr(config, "workerinput"):
            raise pytest.UsageError(message) from None
        # xdist drops a worker's usage error, but shows its collection errors.
        session.items.clear()
        config.hook.pytest_collectreport(report=pytest.CollectReport("", "failed", message, []))


@pytest.hookimpl(trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Fixtures are ready by now, and may have added a marker."""
    __tracebackhide__ = True
    if markers.has_marker(item):
        _runner(item.config).after_setup(item)


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item: pytest.Item) -> None:
    """Fails a test whose budget was never measured, also in a run that has no runner."""
    __tracebackhide__ = True
    if handles := sys.modules.get("pytest_devmem.api.handles"):
        handles.require_entered()
    if markers.has_marker(item):
        _runner(item.config).check_markers_were_seen()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config) -> None:
    """A controller collects nothing, so it cannot know whether its workers will measure."""
    _results(config)
    if stop_following := config.stash.get(_STOP_FOLLOWING, None):
        stop_following()  # The workers are no test's children.


@pytest.fixture
def devmem(request: pytest.FixtureRequest) -> "Devmem":
    """Windows, budgets, profiles and memory statistics inside a test."""
    return cast("Devmem", _runner(request.config).facade(request.node))


@final
class _NoDevmem:
    """What the fixture gives. Only a test that goes on to use it fails."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __getattr__(self, name: str) -> NoReturn:
        __tracebackhide__ = True
        if name.startswith("_"):
            raise AttributeError(name)
        raise Unmeasured(self._message)


@final
class _Unavailable:
    """Stands in for the runner when nothing can be measured. Budgets fail, and other tests run."""

    def __init__(self, config: pytest.Config, results: "Results", error: Exception) -> None:
        self._options, self._results = config.stash[options.KEY], results
        self._cause = f"pytest-devmem cannot measure here: {type(error).__name__}: {error}"

    def facade(self, item: pytest.Item) -> _NoDevmem:
        return _NoDevmem(self._cause)

    def expect_budgets(self) -> None:
        """Every budget fails here, so none is left unjudged."""

    def after_setup(self, item: pytest.Item) -> None:
        """A marker that a fixture has added is seen at the call."""

    def check_markers_were_seen(self) -> None:
        """So is one that the test itself has added."""

    def _has_budget(self, item: pytest.Item) -> bool:
        bounded = {("max_peak", "None", "None"): self._options.max_peak is not None}
        # The closest marker comes last, so that `max_peak(None)` opts out as usual.
        for mark in reversed(list(item.iter_markers())):
            if mark.name in markers.BUDGETS:
                given = dict(zip(("limit", "device"), mark.args, strict=False), **mark.kwargs)
                opts_out = given.get("limit", 0) is None and given.get("at_least") is None
                bounded[mark.name, str(given.get("device")), str(given.get("op"))] = not opts_out
        baselines = self._results.baselines if self._options.compare else None
        return any(bounded.values()) or bool(baselines and baselines.entry_for(item))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        yield
        if self._has_budget(item):
            raise Unmeasured(self._cause)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        try:
            return (yield)
        finally:
            if self._options.measures_all or markers.asks_for_us(item):
                self._results.publish_unmeasured(item, self._cause)
