"""How a run ended, for the head of every report."""

import time
from collections.abc import Iterable, Sequence

from pytest_devmem.model.results import RunResult
from pytest_devmem.model.text import counted, printable

UNFINISHED = "it is still running, or its process crashed or was killed"
_REASONS, _LENGTH = 10, 500


def first_line(text: str) -> str:
    """The start of a message, short and safe enough for a summary."""
    line = text.strip().partition("\n")[0]
    return printable(f"{line[:_LENGTH]}..." if len(line) > _LENGTH else line)


def run_result(status: int | None, reasons: Iterable[str], began: float) -> RunResult:
    """`began` is a `time.time()`. Any status but 0 and 1 means that the run was cut short."""
    outcome = {0: "passed", 1: "failed", None: "unfinished"}.get(status, "stopped")
    started = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(began))
    return RunResult(outcome, status, _few(reasons), started, round(time.time() - began, 2))


def _few(reasons: Iterable[str]) -> tuple[str, ...]:
    lines = [*dict.fromkeys(map(first_line, reasons))]
    rest = [f"and {counted(len(lines) - _REASONS, 'more reason')}"] if lines[_REASONS:] else []
    return (*lines[:_REASONS], *rest)


def joined(runs: Sequence[RunResult]) -> RunResult:
    """The shards of one run end as the worst of them did."""
    worst = max(runs, key=lambda run: (run.status is None, run.status != 0, run.status or 0))
    reasons = _few(reason for run in runs if run.status != 0 for reason in run.reasons)
    started, seconds = min(run.started for run in runs), max(run.seconds for run in runs)
    return RunResult(worst.outcome, worst.status, reasons, started, seconds)


def one_line(run: RunResult) -> str:
    """The outcome, its reasons and its time."""
    reasons = f": {'; '.join(run.reasons).rstrip('.')}" if run.reasons else ""
    return f"{run.headline}{reasons}. {run.time}"
