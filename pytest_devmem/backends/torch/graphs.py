"""What a tensor or an autograd graph keeps alive, which Python's collector cannot see."""

import contextlib
from typing import Any

import torch


def kept_by(candidate: Any) -> tuple[list[object], list[object]]:
    """A tensor keeps its gradient, and as a graph the node that made it. A node is all graph."""
    if issubclass(type(candidate), torch.Tensor):
        with torch._C.DisableTorchFunction():
            return ([candidate.grad], []) if candidate.is_leaf else ([], [candidate.grad_fn])
    if not hasattr(type(candidate), "next_functions"):
        return [], []
    kept: list[object] = [getattr(candidate, "variable", None)]
    with contextlib.suppress(RuntimeError):  # The node of a `Function` may outlive its graph.
        kept += [node for node, _ in candidate.next_functions]
    # The ordinary attributes would unpack what is saved, and so run a checkpoint again.
    for name in (name for name in dir(type(candidate)) if name.startswith("_raw_saved_")):
        with contextlib.suppress(RuntimeError):  # A backward pass has freed it.
            saved = getattr(candidate, name)
            kept += [
                getattr(each, "data", None) for each in (saved if type(saved) is tuple else [saved])
            ]
    return [], kept
