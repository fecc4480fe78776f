"""`record-gpu` and `compare-gpu`: figures from a real card, and the dry run against them."""

import argparse
import math
import time
from pathlib import Path

from pytest_devmem.cli.arguments import AddParser, checked
from pytest_devmem.cli.gpu import comparison, figures, recording
from pytest_devmem.cli.gpu.parts import PARTS
from pytest_devmem.errors import FileRefused, Unsupported
from pytest_devmem.model.text import printable


def add_commands(add: AddParser) -> None:
    compare = add("compare-gpu", help="run a corpus on the GPU and dry, and print each difference")
    where = compare.add_mutually_exclusive_group(required=True)
    where.add_argument("-o", "--output", type=Path, help="run on the GPU, and save its figures")
    where.add_argument("--against", type=Path, help="use figures that were saved before")
    compare.set_defaults(run=_compare)

    record = add("record-gpu", help="add the GPU's figures to a file; exits with 3 if time ran out")
    record.add_argument("parts", nargs="*", type=checked(_part), help=", ".join(PARTS))
    record.add_argument("-o", "--output", type=Path, required=True)
    record.add_argument("--seconds", type=checked(_positive), default=math.inf, help="time limit")
    record.add_argument("--sample", type=checked(_positive), metavar="N", help="queries a part")
    record.add_argument("--retry", action="store_true", help="run failed queries again")
    record.set_defaults(run=_record)
    for parser, effect in ((record, "record on the emulator"), (compare, "accept its figures")):
        parser.add_argument("--rehearse", action="store_true", help=f"a rehearsal: {effect}")


def _part(name: str) -> str:
    if name not in PARTS:
        raise ValueError(f"unknown part {name!r}: choose from {', '.join(PARTS)}")
    return name


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ValueError(f"{text!r} is not a whole number from 1")
    return int(text)


def _compare(chosen: argparse.Namespace) -> int:
    if chosen.against:
        real = figures.read(chosen.against)
        if real.simulated and not chosen.rehearse:
            raise FileRefused(f"{chosen.against} is from a rehearsal, and not from a card")
    elif chosen.rehearse:
        raise Unsupported("--rehearse goes with --against: `record-gpu --rehearse` makes the file")
    else:
        real = recording.begin(chosen.output)
        recording.record(chosen.output, real, "cupy", PARTS["cupy"].queries)
    return comparison.status(comparison.compare(real))


def _record(chosen: argparse.Namespace) -> int:
    deadline = time.monotonic() + chosen.seconds
    found = recording.begin(chosen.output, rehearse=chosen.rehearse, resume=True)
    unfinished = broken = False
    for part in chosen.parts or PARTS:
        queries = recording.sample(part, chosen.sample)
        for query in queries:
            if chosen.retry and query in found.workloads and found.workloads[query].error:
                del found.workloads[query]
        try:
            recording.record(chosen.output, found, part, queries, deadline)
        except Unsupported as error:
            broken = True
            print(
                f"{part}: cannot be set up:", *map(printable, str(error).splitlines()), sep="\n  "
            )
            continue
        done = {query: found.workloads[query] for query in queries if query in found.workloads}
        failed = [f"{query}: {outcome.error}" for query, outcome in done.items() if outcome.error]
        unfinished |= len(done) < len(queries)
        broken |= bool(failed)
        summary = f"{part}: {len(done)} of {len(queries)} recorded, {len(failed)} with an error"
        print(summary, *(printable(line)[:200] for line in failed[:3]), sep="\n  ", flush=True)
    return 3 if unfinished else int(broken)
