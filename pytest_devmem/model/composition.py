"""What a peak is made of, in the terms of a PyTorch model."""

from collections import Counter
from collections.abc import Iterable, Mapping

from pytest_devmem.model.sizes import format_size

Composition = tuple[tuple[str, int], ...]  # parts and their bytes, largest first
Modules = tuple[tuple[str, Composition], ...]  # likewise, by the path of a module

_OF_A_MODEL = (
    "parameters",
    "buffers",
    "gradients",
    "optimiser_state",
    "backward_temporaries",
    "optimiser_temporaries",
)
PARTS = (*_OF_A_MODEL, "activations", "workspace", "other")
_LEAST_SHARE = 0.05  # of a peak, that the known parts must have to be worth showing
_PARTS_OF_PURPOSES = {
    "none": "other",
    "in_graph": "activations",
    "cache": "workspace",
    "convolution_workspace": "workspace",
}


def role_of(purpose: str) -> str:
    """The part that one of the ledger's purposes is shown as."""
    return _PARTS_OF_PURPOSES.get(purpose, purpose)


def compose(purposes: Mapping[str, int]) -> Composition:
    """From the ledger's bytes for each purpose. It is empty where it would tell nothing."""
    parts = Counter[str]()
    for name, size in purposes.items():
        parts[role_of(name)] += size
    # Every tensor with no other purpose is booked as an activation, even where there is no model.
    if not any(parts[name] for name in _OF_A_MODEL):
        parts["other"] += parts.pop("activations", 0)
    known = parts.total() - parts["other"]
    return tuple((+parts).most_common()) if known > _LEAST_SHARE * parts.total() else ()


def with_other(parts: Composition, size: int) -> Composition:
    """Adds memory whose purpose is unknown."""
    return tuple((Counter(dict(parts)) + Counter(other=size)).most_common()) if parts else ()


def title(part: str) -> str:
    return part.replace("_", " ")


def describe(parts: Iterable[tuple[str, int]]) -> list[str]:
    """A phrase for each part, such as "optimiser state 2.00 GiB"."""
    return [f"{title(part)} {format_size(size)}" for part, size in parts]


def never_used(size: int) -> str:
    """The sentence for activations that autograd kept, though no backward pass ran."""
    return (
        f"{format_size(size)} of the peak is tensors that autograd recorded for a backward pass "
        "that never ran. If no gradients are needed, run that code under torch.no_grad()."
    )


def left_out(parts: Iterable[str]) -> str:
    """The sentence for a peak with no parameters in it, or else ""."""
    if "parameters" in (names := {*parts}) or not names & {"activations", "gradients"}:
        return ""
    return "A model from before the window, as from a fixture, is not part of its peak."
