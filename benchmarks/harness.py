"""Runs variants of one workload in turn, each in a new process, and keeps each one's best time."""

import os
import re
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

FOLDER = Path(tempfile.mkdtemp(prefix="devmem-benchmarks-"))
ENVIRONMENT = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"}
ENVIRONMENT.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
misses = []


def write(name, source):
    (FOLDER / name).write_text(textwrap.dedent(source))
    return name


def pytest(*arguments):
    return ["-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]


def execute(arguments):
    """The seconds taken, the peak resident bytes, and the numbers printed as `RESULT a b ...`."""
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        command = [sys.executable, *arguments]
        child = subprocess.Popen(command, cwd=FOLDER, env=ENVIRONMENT, stdout=output, stderr=output)
        _, status, usage = os.wait4(child.pid, 0)
        taken, child.returncode = time.perf_counter() - start, status
        output.seek(0)
        text = output.read()
    if status:
        raise RuntimeError(f"{command} failed:\n{text[-2000:]}")
    found = re.search(r"RESULT (.*)", text)
    return taken, usage.ru_maxrss * 1024, [float(n) for n in found[1].split()] if found else []


def best(variants, rounds):
    """What a variant reports as its first result, or else the time of its whole process."""
    times = {name: [] for name in variants}
    for _ in range(rounds):
        for name, arguments in variants.items():
            taken, _, results = execute(arguments)
            times[name].append(results[0] if results else taken)
    return {name: min(values) for name, values in times.items()}


def row(work, value, target, unit="x", peers="", *, at_least=False):
    met = value >= target if at_least else value <= target
    misses.extend([] if met else [work])
    figure = f"{value:,.0f}" if value >= 100 else f"{value:.2f}"
    goal = f"{'≥' if at_least else '≤'} {target:,}{unit}"
    print(f"| {work} | {figure}{unit}{'' if met else ' **miss**'} | {goal} | {peers} |", flush=True)


def ratios(times, *names):
    return ", ".join(f"{name} {times[name] / times['plain']:.2f}x" for name in names)
