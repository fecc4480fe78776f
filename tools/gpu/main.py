"""A visit to a card: builds offline, runs the `gpu` tests, and records the card's figures.

The results go into FOLDER as they come: tests.json and figures.json. The same command goes on
where the last one stopped, on any machine with the same card and libraries that has those files.

Exit status: 0 all is done, 1 done but something failed, 2 it could not start, 3 time ran out.

With --compare FILE it runs a file's queries on the simulated card instead, and prints each
difference. It then exits with 1 if a figure is wrong, and with 3 if nothing could be compared.
"""

import argparse
import contextlib
import fcntl
import os
import runpy
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from gpu import build, gpu_tests
from gpu.steps import DONE, REFUSED, ROOT, UNFINISHED, Refused

_RECORDED = ["device", "cupy", "torch", "cusolver", "cusparse", "cccl", "cufft"]
_PARTS = ["build", "tests", *_RECORDED]


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def _path(text: str) -> Path:
    return Path(text).resolve()


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    cache = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache") / "pytest-devmem"
    add("folder", metavar="FOLDER", nargs="?", type=_path)
    add("parts", metavar="PART", nargs="*", help=f"by default all of {', '.join(_PARTS)}")
    add("--compare", type=_path, metavar="FILE", help="compare the dry run with these figures")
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
    chosen = parser.parse_intermixed_args(arguments)
    if bool(chosen.folder) == bool(chosen.compare):
        parser.error("give either a FOLDER to record into, or --compare FILE")
    if unknown := [part for part in chosen.parts if part not in _PARTS]:
        parser.error(f"unknown part {unknown[0]!r}: choose from {', '.join(_PARTS)}")
    if chosen.wheels and not any(chosen.wheels.glob("*.whl")):
        parser.error(f"there are no wheels in {chosen.wheels}")
    if chosen.wheels and chosen.no_build:
        parser.error("--wheels has no effect with --no-build")
    if chosen.rehearse and chosen.folder and chosen.folder.is_relative_to(ROOT / "tests"):
        parser.error(
            "a rehearsal's figures are not a card's, and must not be stored with the tests"
        )
    chosen.parts, chosen.kernels = chosen.parts or _PARTS, cache / "kernels"
    return chosen


def _prepare(chosen: argparse.Namespace) -> None:
    needs_card = not chosen.rehearse and set(chosen.parts) != {"build"}
    driver = runpy.run_path(str(ROOT / "pytest_devmem/measure/driver.py"))
    if needs_card and not driver["real_gpus"]():
        raise Refused("there is no GPU here. To try the visit on the emulator, add --rehearse")
    for folder in (chosen.folder, chosen.work):
        folder.mkdir(parents=True, exist_ok=True)
    try:  # The lock lasts until this process ends.
        fcntl.flock(os.open(chosen.folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Refused(f"another visit is writing to {chosen.folder}") from None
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


@contextlib.contextmanager
def _using_the_package() -> Iterator[None]:
    """The package can be imported only after the build. Its refusals become the visit's."""
    try:
        from pytest_devmem.errors import FileRefused, Unsupported
    except ImportError as error:
        raise Refused(f"pytest-devmem is not installed: {error}") from None
    try:
        yield
    except (FileRefused, Unsupported) as error:
        raise Refused(str(error)) from None


def _record(chosen: argparse.Namespace, parts: list[str], path: Path, deadline: float) -> int:
    if time.monotonic() >= deadline:
        return UNFINISHED
    with _using_the_package():
        from gpu import recording

        return recording.run(
            path, parts, deadline, count=chosen.sample, retry=chosen.retry, rehearse=chosen.rehearse
        )


def _compare(chosen: argparse.Namespace) -> int:
    with _using_the_package():
        from gpu import comparison

        return comparison.run(chosen.compare, rehearse=chosen.rehearse)


def _visit(chosen: argparse.Namespace) -> int:
    deadline = time.monotonic() + chosen.seconds
    _prepare(chosen)
    if not chosen.no_build:
        build.build(
            chosen.work, sorted(chosen.wheels.glob("*.whl")) if chosen.wheels else [], deadline
        )
    prefix, statuses = "rehearsal-" if chosen.rehearse else "", {DONE}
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
        print(f"Next, on any machine: tools/gpu-visit --compare {figures}")
    return max(statuses)


def main(arguments: list[str] | None = None) -> int:
    """Runs the command line, and gives the exit status."""
    chosen = _parse(arguments)
    if paths := os.getenv("PYTHONPATH"):  # The children run in other folders.
        os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    try:
        return _compare(chosen) if chosen.compare else _visit(chosen)
    except (Refused, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return REFUSED
