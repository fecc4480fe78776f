"""Answers size queries, and tells the ledger which of PyTorch's requests are the workspaces."""

from collections.abc import Callable, Container
from inspect import Parameter, Signature

from pytest_devmem import _native
from pytest_devmem.card.torch.calls import Int, Served
from pytest_devmem.card.workspaces import models
from pytest_devmem.card.workspaces.models import Workspace

_planned: dict[int, Workspace] = {}


def for_next_call(workspace: Workspace) -> int:
    """The size to give PyTorch where it asks before each call."""
    _native.model_request(*workspace[:3], False, workspace.name)
    return workspace.estimate


def for_plan(workspace: Workspace, added: int = 0) -> int:
    """The size to give PyTorch for a plan that it caches, and so never asks about again.

    `added` is what the caller will add to that size before it allocates. A workspace with no name
    is none at all.
    """
    estimate, low, high, name = workspace
    if not name:
        return 0
    total = Workspace(estimate + added, low + added, None if high is None else high + added, name)
    request, low, high, _ = models.recognisable(total)
    # Two plans may still meet in one size. The wider bounds then hold for both.
    if other := _planned.get(request):
        low, high = min(low, other.low), high and other.high and max(high, other.high)
    _planned[request] = Workspace(request, low, high, name)
    _native.model_request(request, low, high, True, name)
    return request - added


def size_query(arguments: str, answer: Callable[..., None], narrow: Container[str] = ()) -> Served:
    """A stand-in that passes a few of a long list of arguments to `answer`, by name.

    `arguments` names them in order, with an underscore for each that is not needed. Those in
    `narrow` are C ints.
    """
    names = arguments.split()

    def query(*values: int) -> None:
        answer(**{name: value for name, value in zip(names, values, strict=True) if name != "_"})

    parameters = [
        Parameter(f"_{i}", Parameter.POSITIONAL_ONLY, annotation=Int if name in narrow else int)
        for i, name in enumerate(names)
    ]
    vars(query)["__signature__"] = Signature(parameters)
    return query
