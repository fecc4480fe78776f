"""cuSOLVER's dense routines. They leave their results and their status on the device."""

from functools import partial

from pytest_devmem.card.torch.calls import Calls, set_int, set_word
from pytest_devmem.card.torch.libraries.sizes import for_next_call, size_query
from pytest_devmem.card.workspaces.cusolver import Problem
from pytest_devmem.card.workspaces.cusolver_queries import Query, queries

_WITHOUT_WORKSPACE = "cusolverDn?getrs cusolverDn?potrs cusolverDn?potr[fs]Batched"
_SETTINGS = "cusolverDnDestroy* cusolverDnSetStream cusolverDnXgesvdjSet* cusolverDnXsyevjSet*"


def _answer(query: Query, size: int, host_size: int | None = None, **values: int) -> None:
    workspace, number = query.answer(values)
    for_next_call(workspace)
    (set_int if query.in_items else set_word)(size, number)
    if host_size is not None:
        set_word(host_size, 0)


def install(calls: Calls) -> None:
    """Adds the rules for this library."""
    calls.makes_handle("cusolverDnCreate cusolverDnCreateParams cusolverDnCreate*Info")
    calls.succeed(f"{_WITHOUT_WORKSPACE} {_SETTINGS}")
    for query in queries():
        if query.routine in ("gesv", "gels"):  # These give a count of iterations to the host.
            continue
        narrow = Problem._fields if query.letter else ("kind",)
        stand_in = size_query(f"_ {query.arguments}", partial(_answer, query), narrow)
        calls.succeed(f"cusolverDn{query.name}")
        calls.serve(f"cusolverDn{query.name}_bufferSize", stand_in)
