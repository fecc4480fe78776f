"""The workspaces of cuSOLVER's dense routines, in bytes.

The formulas follow what cuSOLVER 12.0 answers to size queries, which it does without a card. No
bound is published, so the high bounds leave room above all that `tools/workspace_bounds.py` has
seen versions 11.7 and 12.0 ask for.
"""

from collections.abc import Callable
from typing import NamedTuple

from pytest_devmem.card.workspaces.models import Workspace

ITEM_SIZES = {"S": 4, "D": 8, "C": 8, "Z": 16}  # by LAPACK's letter for the type
_LARGEST_JACOBI = 32  # Larger matrices do not fit the batched Jacobi kernels' shared memory.
_NEVER_ANSWERED = ("geev",)  # Its size query needs a card.


class Problem(NamedTuple):
    """What a routine is asked to do, in the names of cuSOLVER's manual."""

    letter: str
    m: int  # rows
    n: int  # columns
    k: int = 0  # Householder reflectors
    nrhs: int = 0  # right-hand sides
    batch: int = 1
    side: int = 0  # 1 if Q multiplies from the right
    econ: int = 1  # 0 if U and V are square


def workspace(routine: str, problem: Problem) -> Workspace:
    """`routine` is named as for real types, and without the type's letter."""
    items = max(1, ITEMS[routine](problem))
    most = 2 * items + problem.batch * problem.m * problem.n + (1 << 20)
    size = ITEM_SIZES[problem.letter]
    high = None if routine in _NEVER_ANSWERED else most * size
    return Workspace(items * size, 0, high, f"cuSOLVER {routine}")


def _one_copy(p: Problem) -> int:
    return p.m * p.n


def _geqrf(columns: int) -> int:
    return 1024 * max(columns, 256) + (512 << 10)


def _orgqr(p: Problem) -> int:
    panel = min(p.n, 128)
    return panel * (p.m + panel) + 256 * max(p.n, 128)


def _reflections(length: int, count: int, others: int) -> int:
    """Applying `count` reflectors of `length` items to as many vectors as `others`."""
    return count * (length + count) + 256 * length + 512 * others + 66_000


def _ormqr(p: Problem) -> int:
    return _reflections(p.n, p.k, p.m) if p.side else _reflections(p.m, p.k, p.n)


def _gesvd(p: Problem) -> int:
    """A tall matrix is first reduced to its square factor R."""
    items = 3 * p.m * p.n + 256 * p.m + 66_000
    return items if p.m == p.n else max(items + 3 * p.n**2, p.m * p.n + _geqrf(p.n))


def _gesvdj(p: Problem) -> int:
    if p.m == p.n:
        return 2 * p.n**2 + 72 * p.n + 3000
    short, long = sorted((p.m, p.n))
    transposed = p.m * p.n if p.m < p.n else 0
    return transposed + max(_geqrf(short), _reflections(long, short, short if p.econ else long))


def _gesvda(p: Problem) -> int:
    """It finds the eigenvectors of the Gram matrix, always in double precision."""
    solver = _jacobi(p.n) if p.n <= _LARGEST_JACOBI else _divide_and_conquer(p.n)
    return (p.batch * (p.m * p.n + p.n**2 + solver) + 1028) * (2 if p.letter in "SC" else 1)


def _divide_and_conquer(n: int) -> int:
    return 4 * n**2 + 96 * n + 600 * min(n, 128) + 68_000


def _jacobi(n: int) -> int:
    return n**2 + (2 if n <= _LARGEST_JACOBI else 32) * n + 1025


# The items that each routine asks for.
ITEMS: dict[str, Callable[[Problem], int]] = {
    # The manual gives one copy. Version 12.0 takes it only for large complex128 matrices.
    "getrf": _one_copy,
    "potrf": lambda p: p.n**2 // (256 * ITEM_SIZES[p.letter]) + 40,
    "sytrf": lambda p: max(16_000, (64 if p.n <= 4096 else 128) * p.n),
    "geqrf": lambda p: _geqrf(p.n),
    "orgqr": _orgqr,
    "ormqr": _ormqr,
    "gebrd": lambda p: 66 * max(p.m, p.n) + 64 * min(p.m, p.n) + 64,
    "gesvd": _gesvd,
    "gesvdj": _gesvdj,
    "gesvdjBatched": lambda p: 992,
    "gesvdaStridedBatched": _gesvda,
    "syevd": lambda p: _divide_and_conquer(p.n),
    "syevBatched": lambda p: p.batch * _divide_and_conquer(p.n),
    "syevj": lambda p: p.n**2 + 40 * p.n + 1900,
    "syevjBatched": lambda p: p.batch * _jacobi(p.n) + 1028,
    "gesv": lambda p: p.n * (p.n + 256 + 3 * p.nrhs) + 6000,
    "gels": lambda p: p.m * (p.n + 280 + 4 * p.nrhs) + 1000 * p.n + 200_000,
    # These two are guesses.
    "geev": _one_copy,
    "sytrs": _one_copy,
}
