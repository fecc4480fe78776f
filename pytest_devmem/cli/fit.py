"""`fit`: the largest n for which a script's arguments, or a function, stay within some memory."""

import argparse
import os
import runpy
import shlex
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable

from pytest_devmem.cli import scripts
from pytest_devmem.cli.arguments import AddParser, checked
from pytest_devmem.cli.scripts import Job
from pytest_devmem.errors import FileRefused, Undecided, Unmeasured
from pytest_devmem.measure import scope
from pytest_devmem.model.budgets import make_budget
from pytest_devmem.model.devices import AbsentDevice
from pytest_devmem.model.text import printable

_PLACE = "{n}"
_LAST_LINES = 20


class _TrialFailed(Exception):
    """The script has ended with a status other than 0."""


def _within(text: str) -> str:
    make_budget("fits", text)
    return text


def add_commands(add: AddParser) -> None:
    """Declares the command."""
    parser = add("fit", help=f"find the largest {_PLACE} in a script's arguments that fits")
    within = "a card or a size (default: the run's card)"
    parser.add_argument("--within", type=checked(_within), metavar="SIZE", help=within)
    parser.add_argument("--low", type=int, default=1, help="the smallest n to try")
    parser.add_argument("--high", type=int, help="the largest n to try")
    scripts.add_options(parser, "script.py[:function]")
    parser.set_defaults(run=lambda chosen: _fit(parser, chosen))


def _fit(parser: argparse.ArgumentParser, chosen: argparse.Namespace) -> int:
    job, name, tried = scripts.job_of(chosen), "", list[int]()
    if not any(_PLACE in argument for argument in job.arguments):
        script, _, name = job.target.rpartition(":")
        if job.is_module or not script:
            raise FileRefused(
                f"put {_PLACE} into the arguments of {job.target}, or write script.py:function"
            )
        parser.parse_args(job.arguments, chosen)  # A function takes none, so these are options.
        if chosen.steps:
            raise FileRefused(f"--steps ends a script, not a function: use {_PLACE}")
        job = Job(script, [])
    devmem = scripts.start(chosen, job)
    scripts.protect_files(
        job, chosen.steps, lambda: print(f"the sizes tried so far: {tried}", file=sys.stderr)
    )
    work = _function(job, name) if name else lambda n: _run_apart(job, n)

    def trial(n: int) -> None:
        tried.append(n)
        work(n)

    try:
        fit = devmem.largest_fit(trial, chosen.within, chosen.low, chosen.high)
    except AbsentDevice as error:
        problem = str(error).replace("--devmem-", "--")
        raise FileRefused(problem if chosen.within else f"{problem}; or give --within") from None
    except Undecided as error:
        can_trust = not scope.root().trusted and error.likely is None
        raise Undecided(f"{error}. {scripts.TRUST}" if can_trust else str(error)) from None
    except (ValueError, _TrialFailed, Unmeasured) as error:
        print(f"error: {error}", file=sys.stderr)
        return scripts.CANNOT_TELL if isinstance(error, Unmeasured) else 1
    print(fit, flush=True)
    if fit.likely != fit:  # Scripts read the standard output as one number.
        print(f"that is certain; by the estimates, {fit.likely} is likely to fit", file=sys.stderr)
    return 0


def _function(job: Job, name: str) -> Callable[[int], object]:
    function: object = runpy.run_path(os.path.abspath(job.target)).get(name)
    if not callable(function):
        raise FileRefused(f"{job.target} has no function {name}")
    return function


def _run_apart(job: Job, n: int) -> None:
    """Each trial is a new process, so that it finds nothing that another has left."""
    words = job._replace(arguments=[each.replace(_PLACE, str(n)) for each in job.arguments]).words
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        command = [sys.executable, *words]
        status = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        if status:
            output.seek(0)
            lines = [printable(line.rstrip()) for line in deque(output, _LAST_LINES)]
            head = printable(f"`python {shlex.join(words)}` ended with status {status}:")
            raise _TrialFailed("\n".join([head, *lines]))
