"""The table of functions that compute the ops which the CPU lacks, or does in another way."""

import _thread
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import torch

from pytest_devmem import _native

_Function = TypeVar("_Function", bound=Callable[..., Any])


class StandIn(NamedTuple):
    """`function` takes the op's arguments, as CPU tensors, and gives its results.

    A result may be None if it is unknown, `...` if nothing reads it, or a function that fills in
    the card's tensor. For an op that draws random numbers, it is also given `draw`, which makes
    their generator. The `ignored` arguments are None.
    """

    function: Callable[..., Any]
    ignored: tuple[str, ...]


STAND_INS: dict[str, StandIn] = {}


def stands_in(names: str, ignored: str = "") -> Callable[[_Function], _Function]:
    """Enters a function for each of these ops, which are named with their overloads."""

    def enter(function: _Function) -> _Function:
        STAND_INS.update(dict.fromkeys(names.split(), StandIn(function, tuple(ignored.split()))))
        return function

    return enter


def gradients(
    forward: Callable[..., Sequence[Any]], inputs: Sequence[Any], given: Sequence[Any]
) -> list[Any]:
    """The gradient of each input, for those `given` for the outputs. None stands for an absent one.

    The calling thread may be in a backward pass, with the user's modes and hooks. A new one is not.
    """
    answer: Future[list[Any]] = Future()

    def differentiate() -> list[Any]:
        leaves = [each if each is None else each.clone().requires_grad_() for each in inputs]
        outputs = zip(forward(*leaves), given, strict=False)
        total = sum((output * weight).sum() for output, weight in outputs if weight is not None)
        wanted = [leaf for leaf in leaves if leaf is not None]
        found = iter(torch.autograd.grad(total, wanted, materialize_grads=True))
        return [leaf if leaf is None else next(found) for leaf in leaves]

    def run() -> None:
        try:
            with _native.Untracked():
                answer.set_result(differentiate())
        except BaseException as error:
            answer.set_exception(error)

    _thread.start_new_thread(run, ())
    return answer.result()


def dropout_mask(shape: Sequence[int], rate: float, seed: int) -> Any:
    """The factors by which dropout multiplies. A backward pass makes them again from the seed."""
    kept = torch.rand(shape, generator=torch.Generator().manual_seed(seed), device="cpu") >= rate
    return kept / (1 - rate) if rate < 1 else kept
