"""What `run` and `fit` share: their options, the card, and the safety of the user's files."""

import argparse
import atexit
import functools
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

from pytest_devmem.api.facade import Devmem
from pytest_devmem.card.start import start_dry_run
from pytest_devmem.card.user_files import Protection
from pytest_devmem.cli.arguments import checked
from pytest_devmem.compute.start import start_emulation
from pytest_devmem.errors import FileRefused
from pytest_devmem.measure import scope
from pytest_devmem.measure.imports import source_paths
from pytest_devmem.model.cards import find_card
from pytest_devmem.model.sizes import parse_positive, parse_size
from pytest_devmem.model.text import printable
from pytest_devmem.processes import parent

CANNOT_TELL = 3
TRUST = "If no size depends on those values, as with a loss that is logged, add --trust-estimates."


class Job(NamedTuple):
    """A script or a module, with its arguments."""

    target: str
    arguments: list[str]
    is_module: bool = False

    @property
    def words(self) -> list[str]:
        """What follows `python` on its command line."""
        return [*(["-m"] if self.is_module else []), self.target, *self.arguments]

    @property
    def file(self) -> str:
        """A file in the job's own folder, which is protected wherever it lies."""
        return os.path.abspath("__main__" if self.is_module else self.target)

    def check(self) -> None:
        """Raises FileRefused if there is nothing to run. It imports none of the job's code."""
        if not self.is_module:
            if not os.path.isfile(self.target):
                raise FileRefused(f"there is no script {self.target}")
            return
        try:
            source_paths(self.target)
        except ValueError as error:
            raise FileRefused(str(error)) from None


def _memory(text: str) -> int:
    if not (size := parse_size(text)):
        raise ValueError("a card needs more than 0 bytes")
    return size


def add_options(parser: argparse.ArgumentParser, target: str) -> None:
    """Declares the shared options. All that follows the `target` belongs to the job."""
    add = parser.add_argument
    add("--dry-run", action="store_true", help="simulate the GPU")
    add("--emulate", action="store_true", help="simulate the GPU, and compute small values")
    add("--emulate-limit", type=checked(parse_size), metavar="SIZE", help="the largest to compute")
    add("--gpu", type=checked(find_card), metavar="CARD", help="the card to simulate, such as l4")
    add("--gpu-memory", type=checked(_memory), metavar="SIZE", help="its usable memory")
    add("--gpus", type=int, default=1, choices=range(1, 64), metavar="N", help="how many cards")
    add("--world-size", type=checked(parse_positive), metavar="N", help="be rank 0 of N like ranks")
    add("--trust-estimates", action="store_true", help="go on past unknown values")
    add("--steps", type=checked(parse_positive), metavar="N", help="end after N optimiser steps")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, with its arguments")
    add("target", nargs="?", metavar=target)
    add("arguments", nargs=argparse.REMAINDER)


def job_of(chosen: argparse.Namespace) -> Job:
    """The job that the command line names."""
    if chosen.module:
        # argparse ends the module's arguments at a `--`, and takes the rest for a script's.
        rest = ["--", chosen.target, *chosen.arguments] if chosen.target else []
        return Job(chosen.module[0], [*chosen.module[1:], *rest], is_module=True)
    if not chosen.target:
        raise FileRefused("name a script, or a module with -m")
    return Job(chosen.target, chosen.arguments)


def start(chosen: argparse.Namespace, job: Job) -> Devmem:
    """Starts the card, and makes this process look as Python's would for the job."""
    sys.argv = [job.target, *job.arguments]
    sys.path[0] = os.path.dirname(job.file)
    job.check()
    cards = chosen.gpu, chosen.gpu_memory, chosen.gpus, chosen.world_size
    if chosen.emulate:
        progress = functools.partial(print, "devmem:", file=sys.stderr)
        start_emulation(*cards, chosen.emulate_limit, progress=progress)
    elif chosen.dry_run:
        start_dry_run(*cards)
    elif chosen.gpu or chosen.gpu_memory or chosen.world_size:
        raise FileRefused(
            "--gpu, --gpu-memory and --world-size need a simulated card: add --emulate"
        )
    if chosen.dry_run or chosen.emulate:
        scope.root().trusted = chosen.trust_estimates
    return Devmem()


def protect_files(job: Job, steps: int | None, report: Callable[[], object]) -> Protection:
    """Ends the process at a line that would change an older file. An exception could be caught.

    The job's child processes protect the files too, and end after `steps`.
    """
    process, stopping = os.getpid(), threading.Lock()

    def stop(change: str) -> None:
        if not stopping.acquire(blocking=False):
            return
        where = scope.current().doubt_here("").where
        message = (
            f"stopped at {where}, which would {change}. Give the script another path to write."
        )
        print(printable(f"devmem: {message}"), file=sys.stderr)
        if os.getpid() == process:
            report()
            for child in multiprocessing.active_children():
                child.terminate()
            atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(CANNOT_TELL)

    return Protection(job.file, stop, parent.size_script(job.file, steps))
