"""The signatures of cuSOLVER's size queries, from which a stand-in reads the problem."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pytest_devmem.card.workspaces import cusolver
from pytest_devmem.card.workspaces.cusolver import ITEM_SIZES, Problem
from pytest_devmem.card.workspaces.models import Workspace

RESULTS = ("size", "host_size")  # the arguments through which a query answers
# The arguments that follow the handle. An underscore is one that is not needed. A matrix is square
# if there is no `m`. These are named with a type's letter, and count in items.
_TYPED = {
    "getrf": "m n _ _ size",
    "potrf": "_ n _ _ size",
    "sytrf": "n _ _ size",
    "geqrf": "m n _ _ size",
    "orgqr": "m n _ _ _ _ size",
    "ormqr": "side _ m n k _ _ _ _ _ size",
    "gebrd": "m n size",
    "gesvd": "m n size",
    "gesvdj": "_ econ m n _ _ _ _ _ _ _ size _",
    "gesvdjBatched": "_ m n _ _ _ _ _ _ _ size _ batch",
    "gesvdaStridedBatched": "_ _ m n _ _ _ _ _ _ _ _ _ _ _ size batch",
    "syevd": "_ _ n _ _ _ size",
    "syevj": "_ _ n _ _ _ size _",
    "syevjBatched": "_ _ n _ _ _ size _ batch",
}
# These are named with an X in place of the type's letter, and count in bytes.
_GENERIC = {
    "potrf": "_ _ n kind _ _ _ size host_size",
    "sytrs": "_ n _ kind _ _ _ _ _ _ size host_size",
    "geqrf": "_ m n kind _ _ _ _ _ size host_size",
    "syevd": "_ _ _ n kind _ _ _ _ _ size host_size",
    "syevBatched": "_ _ _ n kind _ _ _ _ _ size host_size batch",
    "geev": "_ _ _ n kind _ _ _ _ _ _ _ _ _ _ _ size host_size",
}
# These refine a solution. A second letter names their lowest precision, and they count in bytes.
_REFINING = {"gesv": "n nrhs _ _ _ _ _ _ _ _ size", "gels": "m n nrhs _ _ _ _ _ _ _ size"}
_PRECISIONS = "SS SX SH SB DD DS DX DH DB CC CY CK CE ZZ ZC ZY ZK ZE".split()
_COMPLEX_NAMES = {
    "orgqr": "ungqr",
    "ormqr": "unmqr",
    "syevd": "heevd",
    "syevj": "heevj",
    "syevjBatched": "heevjBatched",
}
_LETTERS = {0: "S", 1: "D", 4: "C", 5: "Z"}  # by cudaDataType
_LARGEST_INT = 2**31 - 1


class Query(NamedTuple):
    """The size query of `cusolverDn<name>`."""

    name: str
    routine: str
    arguments: str
    letter: str | None  # None if the argument `kind` gives the type
    in_items: bool  # It counts items in a C int, and not bytes in a size_t.

    def answer(self, values: Mapping[str, int]) -> tuple[Workspace, int]:
        """The workspace for these arguments, and the number that the query gives for it."""
        letter = self.letter or _LETTERS[values["kind"]]
        sizes = {name: int(value) for name, value in values.items() if name in Problem._fields}
        sizes.setdefault("m", sizes["n"])
        workspace = cusolver.workspace(self.routine, Problem(letter, **sizes))
        if not self.in_items:
            return workspace, workspace.estimate
        items = min(workspace.estimate // ITEM_SIZES[letter], _LARGEST_INT)
        return workspace._replace(estimate=items * ITEM_SIZES[letter]), items


def queries() -> Iterator[Query]:
    """Every size query that has a model."""
    for routine, arguments in _TYPED.items():
        for letter in ITEM_SIZES:
            name = _COMPLEX_NAMES.get(routine, routine) if letter in "CZ" else routine
            yield Query(letter + name, routine, arguments, letter, in_items=True)
    for routine, arguments in _GENERIC.items():
        yield Query(f"X{routine}", routine, arguments, None, in_items=False)
    for routine, arguments in _REFINING.items():
        for letters in _PRECISIONS:
            yield Query(letters + routine, routine, arguments, letters[0], in_items=False)
