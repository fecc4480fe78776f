"""Gathers each test's result, from any process, and writes what was asked for at the end."""

import importlib
import os
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, final

import pytest
from msgspec.structs import replace

from pytest_devmem.collector import no_collection
from pytest_devmem.errors import FileRefused
from pytest_devmem.files import check_writable
from pytest_devmem.measure.environment import environment, summary
from pytest_devmem.model.results import (
    FAILED,
    CallFigures,
    Report,
    RunResult,
    TestResult,
    from_json,
    to_json,
)
from pytest_devmem.model.runs import first_line, one_line
from pytest_devmem.model.text import counted, printable
from pytest_devmem.plugin import internals, options, outputs

if TYPE_CHECKING:
    from pytest_devmem.plugin.baselines import Baselines
    from pytest_devmem.plugin.run import Attempt

_BATCH, _MOST_SHOWN = 25, 25  # The second is the length of the longest list in a report.
_PHASES = ("setup", "call", "teardown")
_PASSED = ("passed", None)


def _outcome(report: pytest.TestReport) -> str:
    if hasattr(report, "wasxfail"):
        return "xfailed" if report.skipped else "xpassed"
    return "error" if report.failed and report.when != "call" else report.outcome


def _reason(report: Any) -> str | None:
    """The first line of what pytest's short summary says of a test that did not pass."""
    if hasattr(report, "wasxfail"):
        text = str(report.wasxfail or "")
    elif isinstance(report.longrepr, tuple):  # a skip's file, line and reason
        text = report.longrepr[2].removeprefix("Skipped: ")
    elif crash := getattr(report.longrepr, "reprcrash", None):
        text = crash.message.removeprefix("pytest_devmem.errors.")
    else:  # pytest has no exception for it, as with a strict xfail or a missing fixture.
        text = getattr(report.longrepr, "errorstring", None) or str(report.longrepr or "")
    return first_line(text) or None


@final
class _Courier:
    """Puts a result on its test's last report, which is all that leaves a worker or a fork."""

    def __init__(self) -> None:
        self.parcel: dict[str, object] | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        if self.parcel and report.when == "teardown":
            report.devmem, self.parcel = self.parcel, None
        return report


@final
class Results:
    """It runs in every process: tests publish in a worker, and the controller gathers."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._options = chosen = config.stash[options.KEY]
        wanted = chosen.shows_figures or chosen.save or chosen.compare
        self._keeps = wanted and not hasattr(config, "workerinput")
        has_junit = getattr(config.option, "xmlpath", None)
        self._junit = importlib.import_module("pytest_devmem.reports.junit") if has_junit else None
        self._results: dict[str, TestResult] = {}
        self._outcomes: dict[str, tuple[str, str | None]] = {}  # with pytest's reason
        self._notes: dict[str, None] = {}
        self._errors: list[str] = []
        self._failure = ""  # of the comparison as a whole
        self._announced = False
        self._unjudged = 0  # the budgets of skipped tests
        self._home = None if hasattr(config, "workerinput") else os.getpid()
        self._courier: _Courier | None = None
        self._published: dict[str, tuple[TestResult, str]] = {}  # with the baseline's key
        self._waiting: dict[str, Attempt] = {}  # until pytest's last report of each
        self._passed: dict[str, Attempt] = {}  # until there is a batch of them
        self._carried = 0  # how many of those the last batch left
        self._outputs = outputs.of(config, chosen)
        self._ending: RunResult | None = None
        self.baselines: Baselines | None = None
        try:
            self._check_paths()
        except FileRefused as error:
            raise pytest.UsageError(f"devmem: {error}") from None

    def _check_paths(self) -> None:
        chosen = self._options
        if chosen.save or chosen.compare:
            from pytest_devmem.plugin.baselines import Baselines

            self.baselines = Baselines(self._config, chosen)
            self._config.pluginmanager.register(self.baselines, "devmem-baselines")
        self._outputs.check()
        if chosen.profile:
            from pytest_devmem.profiler.files import can_write_xspace

            check_writable(chosen.profile / "x")
            self._outputs.written.append(chosen.profile)
            if not can_write_xspace():
                self._notes["no XSpace was written: install pytest-devmem[protobuf]"] = None

    def _header(self) -> str:
        return f"devmem: {summary(self._options.trust_estimates)}"

    def pytest_report_header(self) -> str | None:
        """Names the devices and the mode, in a run that an option has asked to measure."""
        chosen = self._options
        self._announced = chosen.measures_all or chosen.dry_run or bool(chosen.automatic)
        return self._header() if self._announced else None

    def pytest_report_collectionfinish(self) -> list[str]:
        """Does the same in a run that only its markers have asked to measure."""
        return [] if self._announced or self._config.option.verbose < 0 else [self._header()]

    def publish_attempt(self, attempt: "Attempt") -> None:
        """Takes an attempt at the end of its teardown. A plain one's result is worked out later."""
        if attempt.waiting and not self._junit and os.getpid() == self._home:
            self._waiting[attempt.item.nodeid] = attempt
        else:
            self.publish(attempt.item, attempt.result())

    def _finish_waiting(self, *, is_last: bool) -> None:
        """Only a test that some report shows with its lines needs them, so the largest wait on."""
        # This needs the compiled module, and a run that has none still writes its reports.
        from pytest_devmem.measure.usages import Detail

        chosen, largest = self._options, set[str]()
        detail = Detail.OPS if chosen.report else Detail.FIGURES
        is_verbose = chosen.report and self._config.option.verbose > 0
        if chosen.keeps_curves or chosen.save or is_verbose:
            detail = Detail.LINES
        elif chosen.shows_figures:
            plain = [(each.waiting, name) for name, each in self._passed.items() if each.waiting]
            peaks = sorted((-figures.peak, name) for figures, name in plain)
            left = sorted((-figures.retained, name) for figures, name in plain if figures.retained)
            largest = {name for _, name in (*peaks[:_MOST_SHOWN], *left[:_MOST_SHOWN])}
        with no_collection():
            for name in [name for name in self._passed if is_last or name not in largest]:
                attempt = self._passed[name]
                result = attempt.result(Detail.LINES if name in largest else detail)
                self._gather(result, self._key(attempt.item), *_PASSED)
        self._carried = len(self._passed)

    def _key(self, item: pytest.Item) -> str:
        return self.baselines.key(item) if self.baselines else ""

    def publish(self, item: pytest.Item, result: TestResult) -> None:
        """Takes a test's result at the end of its teardown."""
        key = self._key(item)
        if os.getpid() == self._home:
            self._published[item.nodeid] = result, key
        else:
            if self._courier is None:
                self._courier = _Courier()
                self._config.pluginmanager.register(self._courier, "devmem-courier")
            self._courier.parcel = {"result": to_json(result), "key": key}
        if junit := self._junit:
            # A rerun uses the same item, so the last attempt's properties are still there.
            kept = [p for p in item.user_properties if not str(p[0]).startswith(junit.PREFIX)]
            item.user_properties[:] = [*kept, *junit.properties(result)]

    def publish_unmeasured(self, item: pytest.Item, cause: str) -> None:
        """Takes the result of a test in a process that can measure nothing."""
        comparison = None
        if self._options.compare and self.baselines:
            comparison, _ = self.baselines.compare(item, CallFigures({}, (cause,)), None)
        result = TestResult(
            item.nodeid, "passed", (), {}, (), unmeasured=(cause,), baseline=comparison
        )
        self.publish(item, result)

    def pytest_runtest_logreport(self, report: Any) -> None:
        """Adds pytest's outcome to a result, once the test's last report is in."""
        if report.skipped:
            self._unjudged += getattr(report, "devmem_unjudged", 0)
        if report.outcome == "rerun":
            self._outcomes.pop(report.nodeid, None)
        elif report.outcome != "passed" or hasattr(report, "wasxfail"):
            counts = report.failed or not hasattr(report, "context")  # That marks a subtest.
            if counts and self._outcomes.get(report.nodeid, _PASSED)[0] not in FAILED:
                self._outcomes[report.nodeid] = _outcome(report), _reason(report)
        nodeid = report.nodeid
        if report.when not in _PHASES and report.failed:  # Its process died, with its figures.
            self._outcomes.pop(nodeid, None)
            self._gather(TestResult(nodeid, "passed", (), {}, ()), "", "failed", _reason(report))
        if report.when != "teardown":
            return
        ending, published = self._outcomes.pop(nodeid, _PASSED), self._published.pop(nodeid, None)
        if attempt := self._waiting.pop(nodeid, None):
            if ending is _PASSED:
                self._passed[nodeid] = attempt
                if len(self._passed) >= self._carried + _BATCH:
                    self._finish_waiting(is_last=False)
                return
            published = attempt.result(), self._key(attempt.item)
        if not published and self._home and (parcel := vars(report).pop("devmem", None)):
            published = from_json(parcel["result"], TestResult), parcel["key"]
        if published:
            self._gather(*published, *ending)

    def _gather(self, result: TestResult, key: str, outcome: str, reason: str | None) -> None:
        self._passed.pop(result.nodeid, None)  # It has run again.
        if result.notes:
            self._notes.update(dict.fromkeys(result.notes))
        if self._keeps:
            if outcome != result.outcome:
                result = replace(result, outcome=outcome, reason=reason)
            self._results[result.nodeid] = result
            if self.baselines:
                self.baselines.key_of[result.nodeid] = key

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        """The baseline can fail the run, so it comes first. The reports come after every plugin."""
        if self._passed:
            self._finish_waiting(is_last=True)
        if not self._keeps or self._config.option.collectonly:
            return (yield)
        tests = tuple(self._results[key] for key in sorted(self._results))
        if self.baselines:
            self._finish_baseline(self.baselines, tests, session)
        yield
        if errors := self._outputs.write(self._conclude(tests, session)):
            # The files that could be written must tell of the one that could not.
            self._errors += errors
            self._outputs.write(self._conclude(tests, session))
        return None

    def _finish_baseline(
        self, baselines: "Baselines", tests: tuple[TestResult, ...], session: pytest.Session
    ) -> None:
        passed = not session.exitstatus
        try:
            self._failure = baselines.finish(tests, passed=passed)
        except FileRefused as error:
            self._errors.append(str(error))
        if self._failure:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
        if passed and (problem := self._failure or "; ".join(self._errors)):
            internals.add_junit_error(self._config, "devmem baseline", problem)

    def _conclude(self, tests: tuple[TestResult, ...], session: pytest.Session) -> Report:
        if self._errors:
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR
        failed = sum(test.outcome in FAILED for test in tests)
        own = [f"{counted(failed, 'test')} failed"] if failed else []
        own += filter(None, [self._failure, *self._errors])
        self._ending = self._outputs.ending(session, len(tests), own)
        found = environment(self._options.trust_estimates) if self._options.files else {}
        return Report(found, tests, self.baselines.run if self.baselines else None, self._ending)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        """Prints the table, the baseline's summary and the notes."""
        chosen, terminal = self._options, terminalreporter
        if self._config.option.collectonly:
            return
        if chosen.report:
            from pytest_devmem.reports.terminal import report_lines

            terminal.write_sep("=", "devmem report")
            if run := self._ending:
                terminal.write_line(one_line(run), red=bool(run.status))
            terminal.write_line(summary(chosen.trust_estimates))
            columns = max(80, self._config.get_terminal_writer().fullwidth)
            tests = list(self._results.values())
            for line in report_lines(tests, columns, verbose=terminal.verbosity > 0):
                terminal.write_line(line)
        if self.baselines:
            self.baselines.summarise(terminal)
        if self._unjudged:
            count = counted(self._unjudged, "declared budget")
            line = f"devmem: skips left {count} not judged; --devmem-strict fails such tests"
            terminal.write_line(line, yellow=True)
        for note in (*self._notes, *self._outputs.warnings):
            terminal.write_line(f"devmem: {printable(note)}", yellow=True)
        for error in self._errors:
            terminal.write_line(f"devmem: {printable(error)}", red=True, bold=True)
        for path in self._outputs.written:
            terminal.write_line(f"devmem: wrote {path}")
