"""`run` and `fit`: measure a script, outside pytest."""

import argparse
import atexit
import contextlib
import functools
import multiprocessing
import os
import runpy
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_devmem.api.facade import Devmem
from pytest_devmem.card.cards import find_card
from pytest_devmem.card.start import start_dry_run
from pytest_devmem.card.user_files import Protection
from pytest_devmem.cli.arguments import AddParser, checked
from pytest_devmem.compute.start import start_emulation
from pytest_devmem.errors import EndlessRead, FileRefused
from pytest_devmem.judge import messages
from pytest_devmem.measure import scope
from pytest_devmem.measure.environment import summary
from pytest_devmem.model.sizes import parse_size
from pytest_devmem.model.text import printable
from pytest_devmem.processes import parent

_CANNOT_TELL = 3


def add_commands(add: AddParser) -> None:
    run = add("run", help="print a script's peak and sites")
    fit = add("fit", help="find the largest n for which a function stays within a size")
    for parser in (run, fit):
        parser.add_argument("--dry-run", action="store_true", help="simulate the GPU")
        parser.add_argument("--emulate", action="store_true", help="and compute its values")
        parser.add_argument("--emulate-limit", type=checked(parse_size), metavar="SIZE")
        parser.add_argument("--gpu", type=checked(find_card), metavar="CARD")
        parser.add_argument("--gpu-memory", type=checked(parse_size), metavar="SIZE")
        parser.add_argument("--gpus", type=int, default=1, choices=range(1, 64), metavar="N")
        parser.add_argument("--trust-estimates", action="store_true")
    run.add_argument("script")
    run.add_argument("arguments", nargs=argparse.REMAINDER)
    run.set_defaults(run=_run)
    fit.add_argument("target", metavar="script.py:function")
    fit.add_argument("--within", type=checked(parse_size), required=True, metavar="SIZE")
    fit.add_argument("--low", type=int, default=1)
    fit.add_argument("--high", type=int)
    fit.set_defaults(run=_fit)


def _start(chosen: argparse.Namespace, script: str, arguments: list[str]) -> Devmem:
    if not os.path.isfile(script):
        raise FileRefused(f"there is no script {script}")
    cards = chosen.gpu, chosen.gpu_memory, chosen.gpus
    if chosen.emulate:
        progress = functools.partial(print, "devmem:", file=sys.stderr)
        start_emulation(*cards, chosen.emulate_limit, progress=progress)
    elif chosen.dry_run:
        start_dry_run(*cards)
    if chosen.dry_run or chosen.emulate:
        scope.root().trusted = chosen.trust_estimates
    sys.argv = [script, *arguments]
    sys.path[0] = os.path.dirname(os.path.abspath(script))
    return Devmem()


def _protect_files(script: str, report: Callable[[], object]) -> Protection:
    """Ends the process at a line that would change an older file. An exception could be caught."""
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
        os._exit(_CANNOT_TELL)

    return Protection(script, stop, parent.protect_files_for(script))


def _run(chosen: argparse.Namespace) -> int:
    devmem, status = _start(chosen, chosen.script, chosen.arguments), 0
    with contextlib.ExitStack() as ending:
        ending.callback(lambda: _report(window, chosen.trust_estimates, files.made()))
        window = ending.enter_context(devmem.measure())
        files = _protect_files(chosen.script, ending.close)
        try:
            runpy.run_path(os.path.abspath(chosen.script), run_name="__main__")
        except SystemExit as stop:
            status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
            if isinstance(stop.code, str):
                print(stop.code, file=sys.stderr)
        except (Exception, EndlessRead):
            traceback.print_exc()
            status = _CANNOT_TELL if scope.current().doubt else 1
    return _CANNOT_TELL if window.doubt and not chosen.trust_estimates else status


def _report(window: Any, trusted: bool, made: list[Path]) -> None:
    print(f"devmem: {summary(trusted)}")
    for process in window.result.processes:
        where = printable(f" in {process.child}") if process.child else ""
        for usage in sorted(process.usages, key=lambda usage: -usage.peak):
            if usage.allocations or (usage.device in process.judged and not where):
                peak = messages.describe_range(usage.peak_range)
                print(f"{usage.device} peak {peak} ({usage.peak:,} B, {usage.basis}){where}")
                print(*messages.site_lines(usage.sites), sep="\n")
    if window.doubt:
        print(f"{messages.skip_reason((), window.doubt)}; what came later is not certain")
        for path in made:
            print(printable(f"the script made {path}, which may hold made-up values"))
    unmeasured = (unseen[:2] for each in window.result.processes for unseen in each.unmeasured)
    for device, reason in dict.fromkeys(unmeasured):
        print(printable(f"{device} is not fully measured: {reason}"))


def _fit(chosen: argparse.Namespace) -> int:
    script, _, name = chosen.target.rpartition(":")
    if not script:
        raise FileRefused(f"write the target as script.py:function, not {chosen.target}")
    devmem, tried = _start(chosen, script, []), list[int]()
    _protect_files(script, lambda: print(f"the sizes tried so far: {tried}", file=sys.stderr))
    function: Any = runpy.run_path(os.path.abspath(script)).get(name)
    if not callable(function):
        raise FileRefused(f"{script} has no function {name}")

    def trial(n: int) -> None:
        tried.append(n)
        function(n)

    try:
        fit = devmem.largest_fit(trial, chosen.within, chosen.low, chosen.high)
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(fit, flush=True)
    if fit.likely != fit:  # Scripts read the standard output as one number.
        print(f"that is certain; by the estimates, {fit.likely} is likely to fit", file=sys.stderr)
    return 0
