"""Runs queries in other processes, so that a crash, a hang or a CUDA fault costs only one query."""

import contextlib
import json
import math
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from gpu.figures import CardFacts, Figures, Outcome, Record
from gpu.steps import ROOT
from pytest_devmem.errors import Unsupported

STARTING = "starting"
_PATIENCE = 120  # seconds, for a part's set-up or for one query


class Job(Record, frozen=True):
    """It runs on the real card, unless `dry_on` or `rehearse` is set."""

    part: str | None = None
    queries: tuple[str, ...] = ()
    dry_on: CardFacts | None = None
    rehearse: bool = False


class _WorkerFailed(Unsupported):
    pass


def describe_card(rehearse: bool) -> Figures:
    """The card and the libraries' versions, with no figures yet."""
    with contextlib.closing(_messages(Job(rehearse=rehearse), math.inf)) as messages:
        return msgspec.convert(next(messages), Figures)


def outcomes(job: Job, deadline: float = math.inf) -> Iterator[tuple[str, Outcome]]:
    """Each query with its outcome, until `time.monotonic()` reaches the deadline.

    Raises Unsupported if the part cannot be set up.
    """
    left = list(job.queries)
    while left and time.monotonic() < deadline:
        running, at_first = False, len(left)
        try:
            with contextlib.closing(_messages(replace(job, queries=tuple(left)), deadline)) as said:
                for message in said:
                    running = message == STARTING
                    if not running:
                        yield left.pop(0), msgspec.convert(message, Outcome)
                    if not left:
                        return
        except _WorkerFailed as failure:
            if running:
                yield left.pop(0), Outcome(error=str(failure))
            elif len(left) == at_first:
                raise


def _messages(job: Job, deadline: float) -> Generator[Any, None, None]:
    """What one worker prints before the deadline. Raises _WorkerFailed once it ends or hangs."""
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen(output: Iterable[bytes]) -> None:
        for line in output:
            lines.put(line)
        lines.put(b"")

    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "wb") as log:
        order = Path(folder, "job.json")
        order.write_bytes(msgspec.json.encode(job))
        command = [sys.executable, "-m", "gpu.worker", str(order)]
        # There Python finds the worker, and not the checkout's unbuilt package.
        worker = subprocess.Popen(command, cwd=ROOT / "tools", stdout=subprocess.PIPE, stderr=log)
        threading.Thread(target=listen, args=[worker.stdout], daemon=True).start()
        try:
            while (seconds := min(_PATIENCE, deadline - time.monotonic())) > 0:
                line = lines.get(timeout=seconds)
                if not line.endswith(b"\n"):
                    status = worker.wait(seconds)
                    said = Path(log.name).read_text(errors="replace").strip()[-2000:]
                    raise _WorkerFailed(f"the process ended with status {status}: {said}")
                yield json.loads(line)
        except (queue.Empty, subprocess.TimeoutExpired):
            if time.monotonic() < deadline:
                raise _WorkerFailed(f"the process gave no answer in {_PATIENCE} s") from None
        finally:
            worker.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # It can be stuck in the driver.
                worker.wait(10)
