"""What is asked of a card.

A query is a Python expression. Before it may come a statement that builds its inputs, and "; ".
Its text is its key in a file of figures, so a query that is reworded loses its recorded figures.
"""

import zlib
from typing import NamedTuple

from gpu.parts import (
    cccl,
    cufft,
    cupy_corpus,
    cusolver,
    cusparse,
    device,
    torch_corpus,
)


class Part(NamedTuple):
    setup: str  # runs once in each process, and defines the names that the queries use
    queries: list[str]
    library: str = "cupy"
    keeps_values: bool = False  # The result of a query is the figure, and not its memory.
    sized_by: str = ""  # CuPy's wrapper of the library whose answers to size queries are kept


def _mixed(queries: list[str]) -> list[str]:
    """A fixed order in which a sweep that is cut short has still seen every kind of query."""
    return sorted(set(queries), key=lambda query: (zlib.crc32(query.encode()), query))


# The longest sweep is last, so that it cannot take the others' time.
PARTS = {
    "device": Part(device.SETUP, device.QUERIES, keeps_values=True),
    "cupy": Part(cupy_corpus.SETUP, cupy_corpus.QUERIES),
    "torch": Part(torch_corpus.SETUP, torch_corpus.QUERIES, library="torch"),
    "cusolver": Part(cusolver.SETUP, _mixed(cusolver.QUERIES), sized_by="cusolver"),
    "cusparse": Part(cusparse.SETUP, _mixed(cusparse.QUERIES), sized_by="cusparse"),
    "cccl": Part(cccl.SETUP, _mixed(cccl.QUERIES)),
    "cufft": Part(cufft.SETUP, _mixed(cufft.QUERIES)),
}
