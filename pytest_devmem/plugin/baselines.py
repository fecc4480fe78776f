"""`--devmem-save` and `--devmem-compare` over a session."""

from collections.abc import Generator, Sequence
from typing import Any, final

import pytest

from pytest_devmem.baseline import comparison as baselines
from pytest_devmem.baseline import file as baseline
from pytest_devmem.baseline import summary as baseline_summary
from pytest_devmem.baseline.entries import entry_of, why_unguarded
from pytest_devmem.errors import FileRefused
from pytest_devmem.files import check_writable
from pytest_devmem.measure import environment, runtime
from pytest_devmem.model.budgets import Budget, Verdict
from pytest_devmem.model.devices import CPU
from pytest_devmem.model.guards import Entry, comparable_name
from pytest_devmem.model.measurement import Figure, Measurement
from pytest_devmem.model.results import FAILED, BaselineResult, BaselineRun, CallFigures, TestResult
from pytest_devmem.model.text import counted, printable
from pytest_devmem.model.tolerance import Tolerance
from pytest_devmem.plugin.baseline_keys import Keys, without_group
from pytest_devmem.plugin.inventory import Inventory
from pytest_devmem.plugin.options import Options

_RECORD_IT = "if that is intended, record it with --devmem-save"
_OUTCOMES = {"grew": "exceeded", "same": "held", "improved": "held"}


def _verdict(change: baselines.DeviceChange, measurement: Measurement) -> Verdict:
    return Verdict(
        Budget("baseline", change.limit, change.device),
        change.device,
        Figure.exactly(change.after),
        _OUTCOMES.get(change.status, "undecided"),  # type: ignore[arg-type]
        measurement,
        text="\n".join([*change.details, _RECORD_IT]),
    )


@final
class Baselines:
    def __init__(self, config: pytest.Config, options: Options) -> None:
        self._options, path = options, options.baseline
        if options.compare and not options.save and not path.exists():
            raise FileRefused(f"there is no baseline {path}: record one with --devmem-save")
        stored = baseline.load(path) if path.exists() else {}
        if options.save:
            check_writable(path)
        full_name, cards = environment.full_name(), runtime.current().cards
        self._environment, self._other_environments = comparable_name(full_name), list(stored)
        self._entries: dict[str, Entry] = {}
        self._stored_as: dict[str, list[str]] = {}  # The first release kept xdist's group names.
        for key, entry in baseline.entries_for(stored, full_name).items():
            self._entries.setdefault(without_group(key), entry)
            self._stored_as.setdefault(without_group(key), []).append(key)
        # The first release left caches warm. Its entries are those with no figure for the host.
        self.isolates_caches = options.save or all(CPU in each for each in self._entries.values())
        self.keys = Keys(path, config.rootpath)
        self.key_of: dict[str, str] = {}  # by node id, for the tests that have ended
        self._inventory = Inventory(config, self.keys, self._entries.keys())
        config.pluginmanager.register(self._inventory, "devmem-inventory")
        tolerance, models = options.tolerance or Tolerance(), cards.models if cards else None
        self._rules = baselines.Rules(tolerance, models, self.keys.still_in_source)
        # A run that saves is there to renew lost guards, and to add the missing ones.
        self._strict = options.strict_compare and not options.save
        self._latest: BaselineResult | None = None  # of the call phase that has just ended
        self._summary: baseline_summary.Summary | None = None
        self._messages: list[str] = []
        self._failure = ""

    def entry_for(self, item: pytest.Item) -> Entry | None:
        entry = self._entries.get(self.keys.of_item(item))
        return entry or self._entries.get(self.keys.first_key(item) or "")

    def key(self, item: pytest.Item) -> str:
        """The name of the item's entry."""
        return self.keys.of_item(item)

    def compare(
        self, item: pytest.Item, figures: CallFigures, measurement: Measurement | None
    ) -> tuple[BaselineResult | None, list[Verdict]]:
        """Compares a test with its entry. With no `measurement`, its call phase never ran."""
        comparison = baselines.compare(figures, self.entry_for(item), self._rules)
        if comparison is None or measurement is None:
            return comparison.result if comparison else None, []
        self._latest = found = comparison.result
        if found.status == "unmeasured":
            budget, unknown = Budget("baseline", None), Figure(0, 0, None)
            device, reason = measurement.device, found.reason or ""
            return found, [Verdict(budget, device, unknown, "undecided", measurement, reason)]
        return found, [
            _verdict(change, measurement)
            for change in comparison.changes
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
        if found and not report.failed and found.status in ("grew", *baselines.UNGUARDED):
            problem = {
                "new": "the baseline has no entry for this test; record one with --devmem-save",
                "grew": "the peak grew, in a test that is expected to fail",
            }.get(found.status, f"{found.status}: {found.reason}")
            report.outcome, report.longrepr = "failed", f"--devmem-strict-compare: {problem}"
            vars(report).pop("wasxfail", None)
        return report

    @property
    def run(self) -> BaselineRun:
        found, compared = self._inventory.found, self._options.compare
        return BaselineRun(compared, found.gone, found.skipped if compared else ())

    def finish(self, tests: Sequence[TestResult], session: pytest.Session) -> None:
        self._summary = summary = baseline_summary.summarise(tests, self.run)
        if self._options.save:
            self._save(tests, complete=session.exitstatus == pytest.ExitCode.OK)
        if self._strict and (summary.nothing_compared or self.run.lost):
            problem = "nothing was compared" if summary.nothing_compared else "guards were lost"
            self._failure = f"--devmem-strict-compare: {problem}"
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def _save(self, tests: Sequence[TestResult], *, complete: bool) -> None:
        found, path = self._inventory.found, self._options.baseline
        entries = {
            self.key_of[test.nodeid]: entry_of(test, self._rules.models)
            for test in tests
            if not why_unguarded(test)
        }
        renamed = [old for old, key in found.renamed.items() if key in entries]
        unguarded = [self.key_of[t.nodeid] for t in tests if t.outcome not in FAILED]
        stale = {*found.elsewhere, *found.skipped, *(self._entries.keys() & unguarded)}
        stale -= entries.keys()
        gone = {*found.gone} if complete and not found.partial else set()
        if self._options.prune and complete and not found.partial:
            gone, stale = gone | stale, set()
        elif self._options.prune:
            self._messages.append("nothing was pruned, since the run failed or left tests out")
        if entries or gone:
            dropped = [
                k for key in (*gone, *renamed, *entries) for k in self._stored_as.get(key, ())
            ]
            baseline.save(path, self._environment, entries, dropped)
        removed = f", and removed {len(gone):,} that are gone" * bool(gone)
        self._messages.insert(0, f"saved {counted(len(entries), 'test')} to {path}{removed}")
        if stale and not self._options.prune:
            self._messages.append(
                f"kept the entries of {counted(len(stale), 'test')} that this run did not measure; "
                "--devmem-prune removes them"
            )

    def summarise(self, terminal: Any) -> None:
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
        lines = baseline_summary.terminal_lines(summary, compared=compared, verbose=verbose)
        for line in (*lines, *self._messages):
            terminal.write_line(printable(line))
        if self._failure:
            terminal.write_line(self._failure, red=True, bold=True)
