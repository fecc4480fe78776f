"""The file of GPU figures."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec

from pytest_devmem.errors import FileRefused
from pytest_devmem.files import check_replaceable, write_atomically

VERSION = 2
_START = re.compile(rb'\W*"card"\s*:')

Count = Annotated[int, msgspec.Meta(ge=0)]


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """Frozen plain data. A field that has its default value is left out of the JSON."""


class CardFacts(Record, frozen=True):
    name: str
    memory: Count
    multiprocessors: Count
    capability: tuple[Count, Count]
    l2_cache: Count = 0


class Block(Record, frozen=True, array_like=True):
    size: Count
    op: str
    freed_after: Count  # how many blocks the query had allocated by then


class Outcome(Record, frozen=True):
    """What one query gave. Sizes are in bytes."""

    peak: Count = 0
    error: str = ""
    blocks: tuple[Block, ...] | None = None  # in the order of their allocation
    answers: tuple[tuple[str, Any], ...] = ()  # to size queries, in each library's own units
    outside_pool: int = 0  # what the driver lost beyond CuPy's pool, as to a plan's own tables
    value: Any = None
    # Only a dry run has these.
    low: Count = 0
    high: Count | None = None
    traced: bool = False


class Figures(Record, frozen=True):
    card: CardFacts
    cupy: str
    workloads: dict[str, Outcome]  # by query
    torch: str = ""
    rehearsal: bool = False

    @property
    def simulated(self) -> bool:
        """The card's name tells this too, in case the flag is lost."""
        return self.rehearsal or "(simulated)" in self.card.name


class _Header(Record, frozen=True):
    version: Annotated[int, msgspec.Meta(ge=1)]


def read(path: Path) -> Figures:
    """Version 1 has only the peaks of the part "cupy". Its other fields get their defaults."""
    try:
        document = json.loads(path.read_bytes())
        version = msgspec.convert(document, _Header).version
        if version <= VERSION:
            return msgspec.convert(document, Figures)
        problem = f"its format version {version} is newer than {VERSION}"
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        problem = str(error)
    raise FileRefused(f"cannot read the file of GPU figures {path}: {problem}")


def check_output(path: Path) -> None:
    check_replaceable(path, "GPU figures", _START)


def write(path: Path, figures: Figures) -> None:
    """Each query has a line of its own, which keeps the file short and its diffs readable."""
    head = {**msgspec.to_builtins(figures), "version": VERSION}
    rows = [f"{json.dumps(key)}: {json.dumps(row)}" for key, row in head.pop("workloads").items()]
    write_atomically(
        path, [json.dumps(head)[:-1], ', "workloads": {\n', ",\n".join(rows), "\n}}\n"]
    )
