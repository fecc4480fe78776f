"""`--devmem-save` and `--devmem-compare` over a session."""

import os
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, final

import pytest

from pytest_devmem.baseline import comparison, file
from pytest_devmem.baseline.entries import Entry, entry_of, why_unguarded
from pytest_devmem.baseline.inventory import Inventory, Missing
from pytest_devmem.baseline.keys import Keys, file_of
from pytest_devmem.baseline.summary import Summary, summarise, terminal_lines, why_nothing_compared
from pytest_devmem.errors import FileRefused
from pytest_devmem.files import check_writable
from pytest_devmem.measure import environment, runtime
from pytest_devmem.model import next_steps
from pytest_devmem.model.budgets import Budget, Verdict
from pytest_devmem.model.measurement import Figure, Measurement
from pytest_devmem.model.results import (
    FAILED,
    BaselineResult,
    BaselineRun,
    CallFigures,
    ChangeResult,
    TestResult,
    from_json,
    to_json,
)
from pytest_devmem.model.text import counted, printable
from pytest_devmem.model.tolerance import Tolerance
from pytest_devmem.plugin import markers
from pytest_devmem.plugin.internals import has_no_parameters
from pytest_devmem.plugin.options import Options

_PARTIAL_FLAGS = {"--lf": "lf", "--stepwise": "stepwise", "--setup-only": "setuponly"}
_OUTCOMES = {"grew": "exceeded", "same": "held", "improved": "held"}


def _verdict(change: ChangeResult, blame: Sequence[str], measurement: Measurement) -> Verdict:
    return Verdict(
        Budget("baseline", change.limit, change.device),
        change.device,
        Figure.exactly(change.after),
        _OUTCOMES.get(change.status, "undecided"),  # type: ignore[arg-type]
        measurement,
        text="\n".join([change.headline, *blame]).lstrip(),
    )


@final
class Baselines:
    """Compares each test with its entry in the baseline, and saves new entries at the end.

    Register it as a plugin. It compares in the process that runs a test, and saves in the one that
    gathers the results. Making one raises FileRefused if the file cannot be read or written.
    """

    def __init__(self, config: pytest.Config, options: Options) -> None:
        self._options, path = options, options.baseline
        if options.compare and not options.save and not path.exists():
            raise FileRefused(f"there is no baseline {path}: record one with --devmem-save")
        stored = file.load(path) if path.exists() else {}
        if options.save:
            check_writable(path)
        self._environment, self._environments = environment.name(), tuple(stored)
        self._entries = stored.get(self._environment, {})
        # A comparison must measure as its entries were measured. Where they differ, measuring in
        # today's way can only raise the others' figures, so no growth is hidden.
        guards = [guard for entry in self._entries.values() for guard in entry.values()]
        self.steadies = options.save or not guards or not all(guard.plain for guard in guards)
        self.isolates_caches = self.steadies or not any(guard.warm_caches for guard in guards)
        self.key_of: dict[str, str] = {}  # by node id, for the tests that have ended
        self._item_keys: dict[pytest.Item, tuple[str, str]] = {}
        self._keys = Keys(path, config.rootpath)
        self._inventory, self._missing = Inventory(), Missing()
        cards = runtime.current().cards
        tolerance, models = options.tolerance or Tolerance(), cards.models if cards else None
        self._rules = comparison.Rules(tolerance, models, self._keys.still_in_source)
        # A run that saves is there to renew lost guards, and to add the missing ones.
        self._strict = options.strict_compare and not options.save
        # Of a call phase that has just ended, if a strict comparison fails it.
        self._gap: BaselineResult | None = None
        self._summary: Summary | None = None
        self._messages: list[str] = []
        self._failure = ""
        if self._strict:
            config.pluginmanager.register(_Strict(self), "devmem-strict-compare")

    def key(self, item: pytest.Item) -> str:
        """The name that the item's entry is saved under."""
        return self._keys_of(item)[1]

    def _keys_of(self, item: pytest.Item) -> tuple[str, str]:
        """The key that its entry is stored under, and its own."""
        if item not in self._item_keys:
            self._item_keys[item] = self._find_keys(item)
        return self._item_keys[item]

    def cannot_fail(self, item: pytest.Item, peak: int, fixtures_peak: int) -> bool:
        """As `comparison.cannot_fail`, for an item with no marker."""
        entry = self._entries.get(self._keys_of(item)[0])
        return comparison.cannot_fail(entry, peak, fixtures_peak, self._rules)

    def entry_for(self, item: pytest.Item) -> Entry | None:
        """The item's entry for this environment, if the baseline has one and it is not exempt."""
        return None if markers.is_exempt(item) else self._entries.get(self._keys_of(item)[0])

    def _find_keys(self, item: pytest.Item) -> tuple[str, str]:
        key = self._keys.of_test(item.path, item.nodeid)
        if key in self._entries:
            return key, key
        nodeid = self._keys.node_id(item.path, item.nodeid) or key
        is_old = any(guard.by_node_id for guard in self._entries.get(nodeid, {}).values())
        return (nodeid if is_old else key), key

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        """Notes which files were collected whole, since only their entries can be called gone."""
        report = yield
        name, files = self._keys.of_path(collector.path), self._inventory.files
        if report.skipped:
            self._inventory.skipped[name] = printable(report.longrepr[2].removeprefix("Skipped: "))
        if not isinstance(collector, (pytest.Directory, pytest.Session)):
            files[name] = files.get(name, True) and report.passed
        return report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Notes each test, also one that is then deselected."""
        self._inventory.tests.append(self._keys_of(item))
        if has_no_parameters(item):
            self._inventory.without_parameters.add(self.key(item).partition("[")[0])

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Finds the entries with no test. A worker sends them on: the controller collects none."""
        config = session.config
        narrowed = any("::" in arg for arg in config.args) or bool(config.getoption("lf", False))
        left_out = self._left_out(session) if self._options.prune else ""
        self._missing = self._inventory.missing(self._entries, left_out, narrowed=narrowed)
        if hasattr(config, "workeroutput"):
            config.workeroutput["devmem"] = to_json(self._missing)

    def _left_out(self, session: pytest.Session) -> str:
        """What shows that this run is only a part of the suite, or ""."""
        config = session.config
        # A setting that always ignores a folder is a part of the suite's definition.
        words = [*config.invocation_params.args, *os.environ.get("PYTEST_ADDOPTS", "").split()]
        if flag := next((word for word in words if word.startswith("--ignore")), None):
            return f"it was given {flag}"
        for flag, name in _PARTIAL_FLAGS.items():
            if config.getoption(name, False):
                return f"it was given {flag}"
        if len(session.items) < len(self._inventory.tests):
            return "some tests were deselected"
        base = config.invocation_params.dir
        paths = [Path(os.path.abspath(base / argument)) for argument in config.args]
        if config.args_source is config.ArgsSource.ARGS:
            if part := next((path for path in paths if not path.is_dir()), None):
                return f"it was given {part.name}, which is no folder"
        elif config.args_source is config.ArgsSource.TESTPATHS:
            return ""
        outside = (key for key in self._entries if self._keys.lies_outside(key, paths))
        return next((f"it did not look at {file_of(key)}" for key in outside), "")

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Workers all collect the same tests. One that crashes sends nothing, and fails the run."""
        if output := getattr(node, "workeroutput", {}).get("devmem"):
            self._missing = from_json(output, Missing)

    def compare(
        self,
        item: pytest.Item,
        figures: CallFigures,
        measurement: Measurement | None,
        tolerance: Tolerance | None = None,
    ) -> tuple[BaselineResult | None, list[Verdict]]:
        """Compares a test with its entry. With no `measurement`, its call phase never ran."""
        rules = self._rules if tolerance is None else self._rules._replace(tolerance=tolerance)
        compared = comparison.compare(figures, self.entry_for(item), rules)
        if compared is None:
            return None, []
        if measurement is None:
            return compared.result, []
        found = compared.result
        if found.status not in ("same", "improved"):
            self._gap = found
        if found.status == "unmeasured":
            budget, unknown = Budget("baseline", None), Figure(0, 0, None)
            device, reason = measurement.device, found.reason or ""
            return found, [Verdict(budget, device, unknown, "undecided", measurement, reason)]
        return found, [
            _verdict(change, compared.blame.get(change.subject, ()), measurement)
            for change in found.changes
            if change.status == "grew" or change.subject in measurement.judged
        ]

    def overrule(self, item: pytest.Item, report: Any) -> None:
        """A strict comparison overrules a pass, a skip and an xfail, so it changes the report."""
        found, self._gap = self._gap, None
        if report.when == "setup" and report.skipped and self.entry_for(item):
            reason = getattr(report, "wasxfail", None) or report.longrepr[2]
            why = f"the test no longer runs ({reason})"
            found = BaselineResult("lost", {}, why, next_step=next_steps.RESTORE)
        if found and not report.failed:
            problem = {
                "new": "the baseline has no entry for this test",
                "grew": "the peak grew, in a test that is expected to fail",
            }.get(found.status, f"{found.status}: {found.reason}")
            if report.skipped and report.when == "call" and isinstance(report.longrepr, tuple):
                problem += f" ({report.longrepr[2]})"
            report.outcome = "failed"
            report.longrepr = f"--devmem-strict-compare: {problem}; next: {found.next_step}"
            vars(report).pop("wasxfail", None)

    @property
    def run(self) -> BaselineRun:
        """What the reports say of the baseline as a whole."""
        missing, compared = self._missing, self._options.compare
        lost = missing.skipped if compared else {}
        return BaselineRun(compared, missing.gone, tuple(lost), lost, self._environments)

    def finish(self, tests: Sequence[TestResult], *, passed: bool) -> str:
        """Saves, or says why a comparison with gaps fails. Raises FileRefused if it cannot save."""
        run = self.run
        self._summary = summary = summarise(tests, run)
        if self._options.save:
            self._save(tests, passed=passed)
        elif self._strict and run.lost:
            reasons = "; ".join([*dict.fromkeys(run.why_lost.values())][:3])
            count = counted(len(run.lost), "test")
            self._failure = f"--devmem-strict-compare: guards were lost, of {count}: {reasons}"
        elif summary.nothing_compared or (passed and not tests):
            self._failure = "--devmem-compare: nothing was compared"
        return self._failure

    def _save(self, tests: Sequence[TestResult], *, passed: bool) -> None:
        missing, path = self._missing, self._options.baseline
        entries = {
            self.key_of[test.nodeid]: entry_of(test, self._rules.models)
            for test in tests
            if not why_unguarded(test)
        }
        renamed = [old for old, key in missing.renamed.items() if key in entries]
        unguarded = self._entries.keys() & (
            self.key_of[test.nodeid] for test in tests if test.outcome not in FAILED
        )
        stale = sorted(
            {*missing.gone, *missing.elsewhere, *missing.skipped, *unguarded} - {*entries}
        )
        obstacle = missing.left_out or ("" if passed else "it did not pass")
        pruned = stale if self._options.prune and not obstacle else []
        if entries or pruned:
            file.save(path, self._environment, entries, [*pruned, *renamed])
        self._messages.append(f"saved {counted(len(entries), 'test')} to {path}")
        self._messages += [f"removed {key}" for key in pruned]
        if self._options.prune and obstacle:
            raise FileRefused(f"nothing was pruned: that needs a whole run, and {obstacle}")
        if stale and not pruned:
            self._messages.append(
                f"kept the entries of {counted(len(stale), 'test')} that this run did not measure; "
                "--devmem-prune removes them"
            )

    def summarise(self, terminal: Any) -> None:
        """Writes the section "devmem baseline", if `finish` was called."""
        if (summary := self._summary) is None:
            return
        terminal.write_sep("=", "devmem baseline")
        if summary.nothing_compared:
            why = why_nothing_compared(self.run, self._environment)
            terminal.write_line(printable(f"NOTHING WAS COMPARED: {why}"), red=True, bold=True)
        compared, verbose = self._options.compare, terminal.verbosity > 0
        lines = terminal_lines(summary, compared=compared, verbose=verbose)
        for line in (*lines, *self._messages):
            terminal.write_line(printable(line))
        if self._failure:
            terminal.write_line(self._failure, red=True, bold=True)


@final
class _Strict:
    """A hook around each report costs time, so only a strict comparison has this one."""

    def __init__(self, baselines: Baselines) -> None:
        self._baselines = baselines

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if not hasattr(report, "context"):  # That marks a subtest.
            self._baselines.overrule(item, report)
        return report
