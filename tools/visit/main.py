"""A visit to a card: builds offline, runs the `gpu` tests, and records the card's figures.

The results go into FOLDER as they come: tests.json and figures.json. The same command goes on
where the last one stopped, on any machine with the same card and libraries that has those files.

Exit status: 0 all is done, 1 done but something failed, 2 it could not start, 3 time ran out.
"""

import argparse
import fcntl
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

from visit import build, gpu_tests
from visit.steps import DONE, FAILED, REFUSED, ROOT, UNFINISHED, Refused

_RECORDED = ["device", "cupy", "torch", "cusolver", "cusparse", "cccl", "cufft"]
_PARTS = ["build", "tests", *_RECORDED]


def _positive(text):
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def _path(text):
    return Path(text).resolve()


def _parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    cache = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache") / "pytest-devmem"
    add("folder", metavar="FOLDER", type=_path)
    add("parts", metavar="PART", nargs="*", help=f"by default all of {', '.join(_PARTS)}")
    add("--seconds", type=_positive, default=450, help="stop after this long (default 450)")
    add("--wheels", type=_path, metavar="DIR", help="wheels of packages that this Python lacks")
    add(
        "--work",
        type=_path,
        metavar="DIR",
        default=str(cache / "visit"),
        help="for the build and kernels",
    )
    add("--no-build", action="store_true", help="use the pytest-devmem that is installed")
    add("--retry", action="store_true", help="run again what failed before")
    add("--sample", type=_positive, metavar="N", help="only N tests or queries of each part")
    add("--rehearse", action="store_true", help="run on the emulator, into rehearsal-*.json")
    chosen = parser.parse_intermixed_args()
    if unknown := [part for part in chosen.parts if part not in _PARTS]:
        parser.error(f"unknown part {unknown[0]!r}: choose from {', '.join(_PARTS)}")
    if chosen.wheels and not any(chosen.wheels.glob("*.whl")):
        parser.error(f"there are no wheels in {chosen.wheels}")
    if chosen.wheels and chosen.no_build:
        parser.error("--wheels has no effect with --no-build")
    if chosen.rehearse and chosen.folder.is_relative_to(ROOT / "tests"):
        parser.error(
            "a rehearsal's figures are not a card's, and must not be stored with the tests"
        )
    chosen.parts, chosen.kernels = chosen.parts or _PARTS, cache / "kernels"
    return chosen


def _prepare(chosen):
    needs_card = not chosen.rehearse and set(chosen.parts) != {"build"}
    if needs_card and not runpy.run_path(ROOT / "pytest_devmem/measure/driver.py")["real_gpus"]():
        raise Refused("there is no GPU here. To try the visit on the emulator, add --rehearse")
    for folder in (chosen.folder, chosen.work):
        folder.mkdir(parents=True, exist_ok=True)
    try:  # The lock lasts until this process ends.
        fcntl.flock(os.open(chosen.folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Refused(f"another visit is writing to {chosen.folder}") from None
    if paths := os.getenv("PYTHONPATH"):
        os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    os.chdir(chosen.work)
    # Each test has a new home folder, in which it would compile every kernel again.
    os.environ.setdefault("CUPY_CACHE_DIR", str(chosen.work / "cupy-kernels"))
    os.environ.setdefault("PYTEST_DEVMEM_CACHE_DIR", str(chosen.kernels))
    os.environ.update(
        DEVMEM_REHEARSAL="1" if chosen.rehearse else "",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        PYTEST_ADDOPTS="",
        PY_COLORS="0",
    )


def _record(chosen, parts, path, deadline):
    if (seconds := int(deadline - time.monotonic())) < 1:
        return UNFINISHED
    options = [f"--output={path}", f"--seconds={seconds}"]
    options += ["--rehearse"] * chosen.rehearse + ["--retry"] * chosen.retry
    options += [f"--sample={chosen.sample}"] if chosen.sample else []
    status = subprocess.call(
        [sys.executable, "-m", "pytest_devmem", "record-gpu", *parts, *options]
    )
    return status if status in (DONE, REFUSED, UNFINISHED) else FAILED


def _visit(chosen):
    deadline = time.monotonic() + chosen.seconds
    _prepare(chosen)
    if not chosen.no_build:
        build.build(
            chosen.work, sorted(chosen.wheels.glob("*.whl")) if chosen.wheels else [], deadline
        )
    prefix, statuses = "rehearsal-" * chosen.rehearse, {DONE}
    if "tests" in chosen.parts:
        path = chosen.folder / f"{prefix}tests.json"
        statuses.add(gpu_tests.run(path, deadline, chosen.sample, chosen.retry))
    figures = chosen.folder / f"{prefix}figures.json"
    if parts := [part for part in chosen.parts if part in _RECORDED]:
        statuses.add(_record(chosen, parts, figures, deadline))
    if UNFINISHED in statuses:
        print("Time ran out. Run the same command again to go on.")
    if chosen.rehearse:
        print("This was a rehearsal on the emulator. Nothing ran on a card.")
    elif figures.exists():
        print(f"Next, on any machine: python -m pytest_devmem compare-gpu --against {figures}")
    return REFUSED if REFUSED in statuses else max(statuses)


def main():
    sys.stdout.reconfigure(line_buffering=True)
    try:
        return _visit(_parse())
    except (Refused, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return REFUSED
