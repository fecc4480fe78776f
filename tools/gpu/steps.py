"""What the steps of a visit share."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DONE, FAILED, REFUSED, UNFINISHED = range(4)  # the exit statuses


class Refused(Exception):
    """The visit cannot start. The text says what to do."""


def run_python(arguments: Sequence[str | Path], deadline: float) -> tuple[int | None, str]:
    """Its exit status and output. The status is None if it was stopped at the deadline."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments], stdout=log, stderr=log, start_new_session=True
        )
        status: int | None
        try:
            status = process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            status = None
        finally:
            if process.returncode is None:  # Its own children could keep hold of the card.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return status, log.read()
