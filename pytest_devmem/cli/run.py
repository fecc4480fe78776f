"""`run`: measures a script that nobody has edited, and says whether it fits."""

import argparse
import os
import runpy
import shlex
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import final

from msgspec.structs import replace

from pytest_devmem import reports
from pytest_devmem.api.check import Check, Policy
from pytest_devmem.backends.torch import steps
from pytest_devmem.card import foreign
from pytest_devmem.cli import scripts
from pytest_devmem.cli.arguments import AddParser
from pytest_devmem.cli.scripts import CANNOT_TELL, Job
from pytest_devmem.errors import EndlessRead, Undecided
from pytest_devmem.files import is_special
from pytest_devmem.judge import fitting, messages
from pytest_devmem.measure import room, runtime, scope
from pytest_devmem.measure.environment import environment, summary
from pytest_devmem.measure.explain import out_of_memory
from pytest_devmem.model.budgets import Verdict
from pytest_devmem.model.devices import CPU
from pytest_devmem.model.measurement import Measurement
from pytest_devmem.model.results import Report
from pytest_devmem.model.runs import UNFINISHED, run_result
from pytest_devmem.model.sizes import format_size
from pytest_devmem.model.summaries import script_result
from pytest_devmem.model.text import counted, printable
from pytest_devmem.reports import html, json_report


def add_commands(add: AddParser) -> None:
    """Declares the command."""
    parser = add("run", help="say whether a script fits, and what its peak is made of")
    parser.add_argument("--json", type=Path, metavar="PATH", help="write a JSON report")
    parser.add_argument("--html", type=Path, metavar="PATH", help="write the page")
    scripts.add_options(parser, "script.py")
    parser.set_defaults(run=lambda chosen: _Run(chosen).run())


@final
class _Run:
    _refusal: out_of_memory.Refusal | None = None
    _error: BaseException | None = None
    _status = 0

    def __init__(self, chosen: argparse.Namespace) -> None:
        self._job, self._steps = scripts.job_of(chosen), chosen.steps
        wanted = ((chosen.json, json_report), (chosen.html, html))
        self._reporters = [(path.absolute(), reporter) for path, reporter in wanted if path]
        for path, reporter in self._reporters:
            reports.check(reporter, path)
        self._began = time.time()
        self._write(Report({}, (), run=run_result(None, [UNFINISHED], self._began)))
        scripts.start(chosen, self._job)
        budgets = [room.of_the_run()] if room.capacity() else []
        self._check = Check(Policy(), "call", budgets, curve=bool(self._reporters))
        self._files = scripts.protect_files(self._job, self._steps, self._stopped)
        self._counter = steps.Counter(self._steps) if self._steps else None
        out_of_memory.listen(self._note_refusal)

    def _note_refusal(self, request: out_of_memory.Request, library: str) -> None:
        self._refusal = out_of_memory.describe(request, library)

    def run(self) -> int:
        """Runs the job in this process, and gives the command's status."""
        try:
            _execute(self._job)
        except SystemExit as stop:
            self._status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
            if isinstance(stop.code, str):
                print(stop.code, file=sys.stderr)
            # A launcher may pass a child's failure on as its own status.
            self._error = RuntimeError(f"exit status {self._status}") if self._status else None
        except (Exception, EndlessRead, KeyboardInterrupt) as error:
            traceback.print_exc()
            in_doubt = scope.current().doubt and not scope.current().trusted
            ours = runtime.current().simulated and foreign.as_not_simulated(error)
            self._error = ours or error
            cannot_tell = in_doubt or isinstance(self._error, (Undecided, EndlessRead))
            self._status = CANNOT_TELL if cannot_tell else 1
        return self._finish()

    def _stopped(self) -> None:
        self._error, self._status = Undecided("it would have changed a file"), CANNOT_TELL
        self._finish()

    def _finish(self) -> int:
        self._files.end()
        ran_out = room.ran_out(self._error)
        histories = out_of_memory.histories(self._check.window) if ran_out else {}
        verdicts = self._check.close(raised=self._error is not None, error=self._error)
        found = self._check.measurement
        if not found.occupied:  # It is no verdict on a card that a script has not used.
            verdicts = [each for each in verdicts if each.unmeasured != fitting.NOTHING_RAN]
        if self._error:
            verdicts = [each for each in verdicts if each.outcome != "held"]
        print(f"devmem: {summary(found.trusted)}")
        note = None
        if self._error and ran_out:
            print(note := out_of_memory.note(self._error, self._refusal, found, histories))
        else:
            print(*_figures(found), sep="\n")
        answer = [*self._caveats(found), *map(_answer, verdicts)]
        print(*answer, sep="\n", end="\n" if answer else "")
        status = self._final_status(found, verdicts)
        reason = answer[-1] if status and answer else None
        result = script_result(printable(shlex.join(self._job.words)), found, verdicts)
        outcome = {0: "passed", CANNOT_TELL: "skipped"}.get(status, "failed")
        result = replace(result, outcome=outcome, reason=reason, diagnosis=note)
        run = run_result(status, filter(None, [reason]), self._began)
        self._write(Report(environment(found.trusted), (result,), run=run))
        for path, _ in self._reporters:
            print(f"devmem: wrote {path}")
        return status

    def _write(self, report: Report) -> None:
        for path, reporter in self._reporters:
            if report.tests or not is_special(path):
                reports.write(reporter, path, report)

    def _final_status(self, found: Measurement, verdicts: list[Verdict]) -> int:
        if any(each.outcome == "exceeded" for each in verdicts):
            return 1
        if found.doubt and not found.trusted:
            return CANNOT_TELL
        is_open = any(each.outcome == "undecided" for each in verdicts)
        return self._status or (CANNOT_TELL if is_open else 0)

    def _caveats(self, found: Measurement) -> Iterator[str]:
        unmeasured = (unseen[:2] for each in found.processes for unseen in each.unmeasured)
        for device, reason in dict.fromkeys(unmeasured):
            yield printable(f"{device} is not fully measured: {reason}")
        if self._counter and self._counter.made < self._steps and not found.children:
            yield f"the script ended after {counted(self._counter.made, 'optimiser step')}"
        if found.doubt:
            for path in self._files.made():
                yield printable(f"the script made {path}, which may hold made-up values")
            later = "is taken on trust" if found.trusted else "is not certain"
            yield f"{messages.skip_reason((), found.doubt)}; what came later {later}"
            if not found.trusted and found.doubt.trust_would_help:
                yield scripts.TRUST
        if self._error and not room.ran_out(self._error):
            cause = str(self._error).partition("\n")[0] or type(self._error).__name__
            yield printable(f"the script did not finish, so it may need more: {cause}")


def _execute(job: Job) -> None:
    if job.is_module:
        runpy.run_module(job.target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(job.target), run_name="__main__")


def _figures(found: Measurement) -> Iterator[str]:
    """A line for each process and device. Only the largest GPU's, or the host's, is explained."""
    rows = [
        (usage, process)
        for process in found.processes
        for usage in process.usages
        if usage.allocations or (usage.device in process.judged and not process.child)
    ]
    rows.sort(key=lambda row: (row[0].device == CPU or not row[0].peak, -row[0].peak))
    for rank, (usage, process) in enumerate(rows):
        where = printable(f" in {process.child}") if process.child else ""
        peak = messages.describe_range(usage.peak_range)
        if found.trusted and usage.basis == "estimated":
            peak = f"about {format_size(usage.peak)}"
        yield f"{usage.device} peak {peak} ({usage.peak:,} B, {usage.basis}){where}"
        if rank == 0:
            yield from [f"the pools reserved {format_size(usage.reserved)}"] if usage.pooled else []
            yield from messages.peak_lines(usage)


def _answer(verdict: Verdict) -> str:
    used, limit = verdict.figure.value, verdict.budget.limit or 0
    if verdict.outcome == "held":
        return (
            f"it fits: {verdict.device} holds at most {format_size(used)} of {format_size(limit)}, "
            f"which leaves {format_size(limit - used)} of headroom"
        )
    if verdict.outcome == "exceeded":
        return f"it does not fit: {messages.failure(verdict).splitlines()[0]}"
    if verdict.unmeasured or verdict.measurement.doubt:
        return f"cannot tell whether it fits {verdict.device}"
    return f"cannot tell whether it fits: {messages.open_question(verdict)}"
