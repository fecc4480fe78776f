"""Compares variants of one workload, each in a new process.

A shared machine's speed can halve from one second to the next. So the variants run at the same
time on one core, where they take turns every few milliseconds, and their CPU times are compared.
"""

import math
import os
import re
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(tempfile.mkdtemp(prefix="devmem-benchmarks-"))
ENVIRONMENT = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"}
ENVIRONMENT["PYTHONHASHSEED"] = "0"  # Each variant then has the same sets and dictionaries.
ENVIRONMENT["TMPDIR"] = str(FOLDER)  # A run that is stopped leaves its temporary files.
ENVIRONMENT.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
CORE = {max(os.sched_getaffinity(0))}
misses = []


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    resident: int
    results: list[float]  # printed as `RESULT a b ...`


def write(name, source):
    (FOLDER / name).write_text(textwrap.dedent(source))
    return name


def pytest(*arguments):
    return ["-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]


def _start(arguments):
    output = tempfile.TemporaryFile("w+")  # noqa: SIM115 (_finish closes it)
    command = [sys.executable, *arguments]
    child = subprocess.Popen(command, cwd=FOLDER, env=ENVIRONMENT, stdout=output, stderr=output)
    os.sched_setaffinity(child.pid, CORE)
    return child, output, time.perf_counter()


def _finish(child, output, start):
    _, child.returncode, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    with output:
        output.seek(0)
        text = output.read()
    if child.returncode:
        raise RuntimeError(f"{child.args} failed:\n{text[-2000:]}")
    found = re.search(r"RESULT (.*)", text)
    results = [float(n) for n in found[1].split()] if found else []
    return Run(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, results)


def execute(arguments):
    return _finish(*_start(arguments))


def _cost(run):
    return (*run.results, run.cpu_seconds)[0]


def costs(variants):
    """What each variant reports as its first result, or else its whole process's CPU time."""
    started = {name: _start(arguments) for name, arguments in variants.items()}
    runs = {name: _finish(*parts) for name, parts in started.items()}
    return {name: _cost(run) for name, run in runs.items()}


def ratio(plain, other, rounds=5):
    """The median of the rounds."""
    return ratios(plain, {"other": other}, rounds)["other"]


def ratios(plain, variants, rounds):
    """The median for each variant. They all share each round's plain run."""
    found = [costs({"plain": plain, **variants}) for _ in range(rounds)]
    return {name: statistics.median(c[name] / c["plain"] for c in found) for name in variants}


def beside_small(large, small):
    """One long run, and the short runs that fit beside it."""
    child, *rest = _start(large)
    runs = []
    while not os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        runs.append(execute(small))
    return _finish(child, *rest), runs


def peers(plain, variants, rounds=1):
    return ", ".join(f"{name} {ratio(plain, v, rounds):.2f}x" for name, v in variants.items())


def memray(tests, most=4, patience=60):
    """pytest-memray's cost. It is stopped after `most` times the plain run's CPU time, or after
    `patience` seconds if that is more, since a large suite would take it many minutes."""
    first, second = _start(tests), _start([*tests, "-pmemray", "--memray"])
    plain, child = _finish(*first), second[0]
    limit = math.ceil(max(most * plain.cpu_seconds, patience))
    resource.prlimit(child.pid, resource.RLIMIT_CPU, (limit, limit))
    try:
        other = _finish(*second)
    except RuntimeError:
        if child.returncode != signal.SIGKILL:
            raise
        return f"pytest-memray over {most}x (stopped)"
    return f"pytest-memray {_cost(other) / _cost(plain):.2f}x"


def row(work, value, target, unit="x", beside="", *, at_least=False, unhooked=None):
    """`unhooked` is the same figure with op hooks off."""
    met = value >= target if at_least else value <= target
    misses.extend([] if met else [work])
    figure = f"{value:,.0f}" if value >= 100 else f"{value:.2f}"
    goal = f"{'≥' if at_least else '≤'} {target:,}{unit}"
    measured = f"{figure}{unit}{'' if met else ' **miss**'}"
    without = "" if unhooked is None else f"{unhooked:.2f}{unit}"
    print(f"| {work} | {measured} | {without} | {goal} | {beside} |", flush=True)


def overhead_row(work, tests, target, rounds, *, flags=("--devmem-report",), others=None):
    """A pytest run with the plugin, with and without op hooks, beside pytest-memray."""
    ours = [*tests, "-pdevmem", *flags]
    found = ratios(tests, {"on": ours, "off": [*ours, "--no-devmem-op-hooks"]}, rounds)
    beside = ", ".join(filter(None, [memray(tests), peers(tests, others or {})]))
    row(work, found["on"], target, beside=beside, unhooked=found["off"])
