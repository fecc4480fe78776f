"""Runs the tests marked `gpu`, each in a process of its own, and saves each outcome at once."""

import json
import time
from collections import Counter
from pathlib import Path
from typing import Any

from gpu.steps import DONE, FAILED, ROOT, UNFINISHED, Refused, run_python

_PYTEST = ["-m", "pytest", "-p", "devmem", "-p", "no:cacheprovider", f"--rootdir={ROOT}", "-q"]
_PATIENCE = 330  # seconds. A test stops its own inner run at 300, and then has more to say.
_GOOD = ("passed", "skipped")


def run(path: Path, deadline: float, sample: int | None, retry: bool) -> int:
    """Adds the outcomes that the file at `path` lacks, and gives the exit status."""
    results = _read(path)
    # Other test files import packages that a machine with a card need not have.
    files = [
        file for file in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in file.read_text()
    ]
    status, output = run_python([*_PYTEST, "--collect-only", "-m", "gpu", *files], deadline)
    if status is None:
        return UNFINISHED
    names = [line for line in output.splitlines() if line.startswith("tests/") and "::" in line]
    if status or not names:
        print(f"tests: cannot be collected:\n{output[-6000:]}")
        return FAILED
    names = names[:sample]
    for name in names:
        if name in results and (results[name]["outcome"] in _GOOD or not retry):
            continue
        start = time.monotonic()
        status, output = run_python(
            [*_PYTEST, "-rs", f"{ROOT}/{name}"], min(deadline, start + _PATIENCE)
        )
        if status is None and time.monotonic() >= deadline:
            break
        outcome = _outcome(status, output)
        seconds = round(time.monotonic() - start, 1)
        results[name] = {"outcome": outcome, "seconds": seconds, "output": output[-50_000:]}
        unfinished = path.with_suffix(".tmp")
        unfinished.write_text(json.dumps(results, indent=1) + "\n")
        unfinished.replace(path)
        print(f"  {outcome} {name}")
    counts = Counter(results[name]["outcome"] for name in names if name in results)
    summary = "".join(f", {count} {outcome}" for outcome, count in counts.items())
    print(f"tests: {counts.total()} of {len(names)} run{summary}")
    return UNFINISHED if counts.total() < len(names) else FAILED if counts.keys() - _GOOD else DONE


def _outcome(status: int | None, output: str) -> str:
    if status != 0:
        return "timed out" if status is None else "failed"
    return "passed" if "\n1 passed" in output else "skipped"


def _read(path: Path) -> dict[str, dict[str, Any]]:
    try:
        results: dict[str, dict[str, Any]] = json.loads(path.read_text()) if path.exists() else {}
        if all(isinstance(result["outcome"], str) for result in results.values()):
            return results
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    raise Refused(f"{path} holds something other than the tests' outcomes: choose another folder")
