"""Fills a file of figures part by part, and goes on where an earlier run stopped."""

import math
import time
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from pytest_devmem.cli.gpu import figures, supervisor
from pytest_devmem.cli.gpu.figures import Figures
from pytest_devmem.cli.gpu.parts import PARTS
from pytest_devmem.errors import FileRefused, Unsupported
from pytest_devmem.measure.driver import real_gpus


def begin(path: Path, *, rehearse: bool = False, resume: bool = False) -> Figures:
    """With `resume`, the result has the figures that are in the file already."""
    if not (rehearse or real_gpus()):
        raise Unsupported("there is no GPU here, so there are no real figures to record")
    figures.check_output(path)
    here = supervisor.describe_card(rehearse)
    if not (resume and path.is_file() and path.stat().st_size):
        return here
    earlier = figures.read(path)
    if replace(earlier, workloads={}) != here:
        raise FileRefused(
            f"{path} is from {_origin(earlier)}, and this is {_origin(here)}: choose another path"
        )
    return earlier


def _origin(found: Figures) -> str:
    card = f"{found.card.name} of {found.card.memory:,} B"
    return f"{card} with CuPy {found.cupy} and PyTorch {found.torch or '(none)'}"


def record(
    path: Path, found: Figures, part: str, queries: Iterable[str], deadline: float = math.inf
) -> None:
    """Adds the queries that `found` lacks, and saves each as it comes."""
    missing = tuple(query for query in queries if query not in found.workloads)
    job = supervisor.Job(part, missing, rehearse=found.rehearsal)
    next_save = 0.0
    try:
        for query, outcome in supervisor.outcomes(job, deadline):
            found.workloads[query] = outcome
            if (now := time.monotonic()) >= next_save:
                figures.write(path, found)
                # Thousands of quick queries must not spend their time on rewriting the file.
                next_save = now + 10 * (time.monotonic() - now)
    finally:
        if found.workloads:
            figures.write(path, found)


def sample(part: str, count: int | None) -> list[str]:
    """About `count` of a part's queries, evenly spread. None stands for all."""
    queries = PARTS[part].queries
    return queries[:: -(-len(queries) // count)] if count else queries
