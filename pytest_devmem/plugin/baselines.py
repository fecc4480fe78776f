"""`--devmem-save` and `--devmem-compare` over a session."""

from collections.abc import Generator, Sequence
from typing import Any, final

import pytest

from pytest_devmem.baseline import comparison, file
from pytest_devmem.baseline.entries import Entry, entry_of, why_unguarded
from pytest_devmem.baseline.inventory import Inventory, Missing
from pytest_devmem.baseline.keys import Keys
from pytest_devmem.baseline.summary import Summary, summarise, terminal_lines
from pytest_devmem.errors import FileRefused
from pytest_devmem.files import check_writable
from pytest_devmem.measure import environment, runtime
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
from pytest_devmem.plugin.options import Options

_RECORD_IT = "if that is intended, record it with --devmem-save"
_OUTCOMES = {"grew": "exceeded", "same": "held", "improved": "held"}


def _verdict(change: ChangeResult, blame: Sequence[str], measurement: Measurement) -> Verdict:
    return Verdict(
        Budget("baseline", change.limit, change.device),
        change.device,
        Figure.exactly(change.after),
        _OUTCOMES.get(change.status, "undecided"),  # type: ignore[arg-type]
        measurement,
        text="\n".join([change.headline, *blame, _RECORD_IT]).lstrip(),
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
        self._environment, self._other_environments = environment.name(), list(stored)
        self._entries = stored.get(self._environment, {})
        # A comparison must measure as its entries were measured.
        warm = any(g.warm_caches for entry in self._entries.values() for g in entry.values())
        self.isolates_caches = options.save or not warm
        self.key_of: dict[str, str] = {}  # by node id, for the tests that have ended
        self._keys = Keys(path, config.rootpath)
        self._inventory, self._missing = Inventory(), Missing()
        cards = runtime.current().cards
        tolerance, models = options.tolerance or Tolerance(), cards.models if cards else None
        self._rules = comparison.Rules(tolerance, models, self._keys.still_in_source)
        # A run that saves is there to renew lost guards, and to add the missing ones.
        self._strict = options.strict_compare and not options.save
        self._latest: BaselineResult | None = None  # of the call phase that has just ended
        self._summary: Summary | None = None
        self._messages: list[str] = []
        self._failure = ""

    def key(self, item: pytest.Item) -> str:
        """The name that the item's entry is saved under."""
        return self._keys.of_test(item.path, item.nodeid)

    def entry_for(self, item: pytest.Item) -> Entry | None:
        """The item's entry for this environment, if the baseline has one."""
        return self._entries.get(self._stored_key(item))

    def _stored_key(self, item: pytest.Item) -> str:
        key = self.key(item)
        if key in self._entries:
            return key
        nodeid = self._keys.node_id(item.path, item.nodeid) or key
        return nodeid if any(g.by_node_id for g in self._entries.get(nodeid, {}).values()) else key

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        """Notes which files were collected whole, since only their entries can be called gone."""
        report = yield
        name, files = self._keys.of_path(collector.path), self._inventory.files
        if report.skipped:
            self._inventory.skipped.add(name)
        if not isinstance(collector, (pytest.Directory, pytest.Session)):
            files[name] = files.get(name, True) and report.passed
        return report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Notes each test, also one that is then deselected."""
        self._inventory.tests.append((self._stored_key(item), self.key(item)))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Finds the entries with no test. A worker sends them on: the controller collects none."""
        config, selected = session.config, len(session.items)
        narrowed = any("::" in arg for arg in config.args) or bool(config.getoption("lf", False))
        self._missing = self._inventory.missing(self._entries, selected, narrowed=narrowed)
        if hasattr(config, "workeroutput"):
            config.workeroutput["devmem"] = to_json(self._missing)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Workers all collect the same tests. One that crashes sends nothing, and fails the run."""
        if output := getattr(node, "workeroutput", {}).get("devmem"):
            self._missing = from_json(output, Missing)

    def compare(
        self, item: pytest.Item, figures: CallFigures, measurement: Measurement | None
    ) -> tuple[BaselineResult | None, list[Verdict]]:
        """Compares a test with its entry. With no `measurement`, its call phase never ran."""
        compared = comparison.compare(figures, self.entry_for(item), self._rules)
        if compared is None:
            return None, []
        if measurement is None:
            return compared.result, []
        self._latest = found = compared.result
        if found.status == "unmeasured":
            budget, unknown = Budget("baseline", None), Figure(0, 0, None)
            device, reason = measurement.device, found.reason or ""
            return found, [Verdict(budget, device, unknown, "undecided", measurement, reason)]
        return found, [
            _verdict(change, compared.blame.get(change.device, ()), measurement)
            for change in found.changes
            if change.device in measurement.judged or change.status == "grew"
        ]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """A strict comparison overrules a pass, a skip and an xfail, so it changes the report."""
        report = yield
        if not self._strict or hasattr(report, "context"):  # That marks a subtest.
            return report
        found, self._latest = self._latest, None
        if report.when == "setup" and report.skipped and self.entry_for(item):
            reason = getattr(report, "wasxfail", None) or report.longrepr[2]
            found = BaselineResult("lost", {}, f"the test no longer runs ({reason})")
        if found and not report.failed and found.status not in ("same", "improved"):
            problem = {
                "new": "the baseline has no entry for this test; record one with --devmem-save",
                "grew": "the peak grew, in a test that is expected to fail",
            }.get(found.status, f"{found.status}: {found.reason}")
            report.outcome, report.longrepr = "failed", f"--devmem-strict-compare: {problem}"
            vars(report).pop("wasxfail", None)
        return report

    @property
    def run(self) -> BaselineRun:
        """What the reports say of the baseline as a whole."""
        missing, compared = self._missing, self._options.compare
        return BaselineRun(compared, missing.gone, missing.skipped if compared else ())

    def finish(self, tests: Sequence[TestResult], session: pytest.Session) -> None:
        """Saves, and fails a strict run that has gaps. Raises FileRefused if it cannot save."""
        self._summary = summary = summarise(tests, self.run)
        if self._options.save:
            self._save(tests, complete=session.exitstatus == pytest.ExitCode.OK)
        if self._strict and (summary.nothing_compared or self.run.lost):
            problem = "nothing was compared" if summary.nothing_compared else "guards were lost"
            self._failure = f"--devmem-strict-compare: {problem}"
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def _save(self, tests: Sequence[TestResult], *, complete: bool) -> None:
        missing, path = self._missing, self._options.baseline
        entries = {
            self.key_of[test.nodeid]: entry_of(test, self._rules.models)
            for test in tests
            if not why_unguarded(test)
        }
        renamed = [old for old, key in missing.renamed.items() if key in entries]
        unguarded = [self.key_of[t.nodeid] for t in tests if t.outcome not in FAILED]
        stale = {*missing.elsewhere, *missing.skipped, *(self._entries.keys() & unguarded)}
        stale -= entries.keys()
        may_remove = complete and not missing.partial
        gone = {*missing.gone} if may_remove else set()
        if self._options.prune and may_remove:
            gone |= stale
        if entries or gone:
            file.save(path, self._environment, entries, [*gone, *renamed])
        removed = f", and removed {len(gone):,} that are gone" if gone else ""
        self._messages.append(f"saved {counted(len(entries), 'test')} to {path}{removed}")
        if self._options.prune and not may_remove:
            self._messages.append("nothing was pruned, since the run failed or left tests out")
        if stale and not self._options.prune:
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
            others = "; ".join(map(repr, self._other_environments)) or "none"
            for line in (
                "NOTHING WAS COMPARED: the baseline has no matching entry for these tests",
                f"this environment is {self._environment!r}, and the baseline's are {others}",
            ):
                terminal.write_line(printable(line), red=True, bold=True)
        compared, verbose = self._options.compare, terminal.verbosity > 0
        lines = terminal_lines(summary, compared=compared, verbose=verbose)
        for line in (*lines, *self._messages):
            terminal.write_line(printable(line))
        if self._failure:
            terminal.write_line(self._failure, red=True, bold=True)
