"""Fills a file of figures part by part, and goes on where an earlier run stopped."""

import math
import time
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from gpu import figures, supervisor
from gpu.figures import Figures
from gpu.parts import PARTS
from gpu.steps import DONE, FAILED, UNFINISHED
from pytest_devmem.errors import FileRefused, Unsupported
from pytest_devmem.model.text import printable


def run(
    path: Path, parts: list[str], deadline: float, *, count: int | None, retry: bool, rehearse: bool
) -> int:
    """Records `count` queries of each part, or all. Prints how it went, and gives the status."""
    found = begin(path, rehearse=rehearse)
    statuses = {DONE}
    for part in parts:
        queries = _sample(part, count)
        for query in queries:
            if retry and query in found.workloads and found.workloads[query].error:
                del found.workloads[query]
        try:
            record(path, found, part, queries, deadline)
        except Unsupported as error:
            lines = map(printable, str(error).splitlines())
            print(f"{part}: cannot be set up:", *lines, sep="\n  ")
            statuses.add(FAILED)
        else:
            statuses.add(_summarise(found, part, queries))
    return max(statuses)


def _summarise(found: Figures, part: str, queries: list[str]) -> int:
    done = {query: found.workloads[query] for query in queries if query in found.workloads}
    failed = [f"{query}: {outcome.error}" for query, outcome in done.items() if outcome.error]
    summary = f"{part}: {len(done)} of {len(queries)} recorded, {len(failed)} with an error"
    print(summary, *(printable(line)[:200] for line in failed[:3]), sep="\n  ")
    if len(done) < len(queries):
        return UNFINISHED
    return FAILED if failed else DONE


def begin(path: Path, *, rehearse: bool = False) -> Figures:
    """The figures that are in the file already, which must be from this card and libraries."""
    figures.check_output(path)
    here = supervisor.describe_card(rehearse)
    if not (path.is_file() and path.stat().st_size):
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


def _sample(part: str, count: int | None) -> list[str]:
    """About `count` of a part's queries, evenly spread. None stands for all."""
    queries = PARTS[part].queries
    return queries[:: -(-len(queries) // count)] if count else queries
