"""The report files of one run. However it ends, none of them is left to pass for a good one's."""

import contextlib
import importlib
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, final

import pytest

from pytest_devmem import reports
from pytest_devmem.errors import FileRefused
from pytest_devmem.files import MAX_BYTES, is_special
from pytest_devmem.model.results import Report, RunResult
from pytest_devmem.model.runs import UNFINISHED, run_result
from pytest_devmem.model.text import counted
from pytest_devmem.plugin.options import Options

KEY = pytest.StashKey["Outputs"]()
_STATUSES = {2: "it was interrupted", 3: "pytest had an internal error", 5: "no test was run"}


def _describe(error: BaseException) -> str:
    text = "; ".join(map(str, error.args)) if isinstance(error, pytest.UsageError) else str(error)
    return " ".join(text.split()) or type(error).__name__


def _last_line(report: Any) -> str:
    """pytest prints a traceback for a file that fails to import, with the cause at its end."""
    lines = str(report.longrepr).strip().splitlines() or [""]
    causes = [line[1:].strip() for line in lines if line.startswith("E ")]
    return (causes or lines)[-1]


@final
class Outputs:
    """Register it as a plugin before any conftest is imported, since that can end the run too."""

    def __init__(self, config: pytest.Config, chosen: Options) -> None:
        self._config, self._began = config, time.time()
        self._paths = [*chosen.files.values(), chosen.baseline]
        self._reporters: dict[Path, reports.Reporter] = {
            path: importlib.import_module(f"pytest_devmem.reports.{module}")
            for module, path in chosen.files.items()
        }
        self._problems: list[str] = []
        self._is_written = False
        self.written: list[Path] = []
        self.warnings: list[str] = []
        config.add_cleanup(self._write_an_early_end)

    def check(self) -> None:
        """Raises FileRefused if a report cannot be written, or would replace something else."""
        if len({path.resolve() for path in self._paths}) < len(self._paths):
            raise FileRefused("each report and the baseline need a path each")
        for path, reporter in self._reporters.items():
            reports.check(reporter, path)

    @property
    def _is_the_writer(self) -> bool:
        only_collects = getattr(self._config.option, "collectonly", False)
        return not (only_collects or hasattr(self._config, "workerinput"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        """A process that is killed gets no chance to say so, so the files say it from the start."""
        self._write_bare(run_result(None, [UNFINISHED], self._began))

    def _write_an_early_end(self) -> None:
        """pytest cleans up while the error that ended it is still on its way out."""
        error = sys.exc_info()[1]
        reasons = [*self._problems, *([_describe(error)] if error else [])]
        status = 3 if self._problems else pytest.ExitCode.USAGE_ERROR
        if reasons and not self._is_written:
            self._write_bare(run_result(int(status), reasons, self._began))

    def _write_bare(self, run: RunResult) -> None:
        with contextlib.suppress(FileRefused):  # The run fails of that in its own time.
            self.check()
            for path, reporter in self._reporters.items():
                if self._is_the_writer and not is_special(path):
                    reports.write(reporter, path, Report({}, (), run=run))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """Notes a file that could not be imported."""
        if report.failed:
            name = report.nodeid or "the suite"
            self._problems.append(f"{name} could not be collected: {_last_line(report)}")

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        """Notes Ctrl-C, and a call of `pytest.exit`."""
        if not self._problems:  # pytest also stops in this way after errors in collection.
            self._problems.append(f"it was interrupted: {_describe(excinfo.value)}")

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        """Notes an error of pytest's, or of a plugin's."""
        self._problems.append(f"pytest had an internal error: {_describe(excinfo.value)}")

    def ending(self, session: pytest.Session, ended: int, own: Iterable[str]) -> RunResult:
        """`ended` tests have run to their end, and `own` are this plugin's reasons to fail."""
        status, error = int(session.exitstatus), sys.exc_info()[1]
        if not status:
            return run_result(0, [], self._began)
        reasons = [*self._problems, *own]
        reasons += [_describe(error)] if isinstance(error, pytest.UsageError) else []
        if 0 < ended < session.testscollected:
            reasons.append(f"only {ended:,} of {counted(session.testscollected, 'test')} ran")
        fallback = _STATUSES.get(status, "a plugin or a hook set that status; see pytest's output")
        return run_result(status, reasons or [fallback], self._began)

    def write(self, report: Report) -> list[str]:
        """Writes each file, and gives the errors of those that could not be written."""
        self._is_written, errors = True, []
        for path, reporter in self._reporters.items() if self._is_the_writer else ():
            try:
                reports.write(reporter, path, report)
            except FileRefused as error:
                errors.append(str(error))
                continue
            self.written += [] if path in self.written else [path]
            if os.path.isfile(path) and path.stat().st_size > MAX_BYTES:
                self.warnings.append(f"{path} is too large to be read back: run in shards")
        return errors


def of(config: pytest.Config, chosen: Options) -> Outputs:
    """The run's own, which is made at the first call."""
    if KEY not in config.stash:
        config.stash[KEY] = Outputs(config, chosen)
        config.pluginmanager.register(config.stash[KEY], "devmem-outputs")
    return config.stash[KEY]
