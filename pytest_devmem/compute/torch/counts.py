"""Answers the reads by which an op that has launched learns the size of its own result.

With known inputs, the CPU works the count out early. With unknown ones, a test that trusts
estimates gets the largest count that there can be.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from pytest_devmem import _native
from pytest_devmem.card import doubts
from pytest_devmem.card.memory import ByteRange
from pytest_devmem.card.values import Values
from pytest_devmem.compute.torch.cpu_calls import cpu_kernels
from pytest_devmem.compute.torch.operands import Operand, operands_in
from pytest_devmem.compute.torch.ops import Op

# `nonzero` counts a huge tensor in chunks of this many items, and reads all their counts at once.
_CHUNK = 1 << 30


class _Count(NamedTuple):
    """Both functions take the op's arguments: `exact` as CPU tensors, and `most` as operands."""

    exact: Callable[..., Any]
    most: Callable[..., int]


def _distinct(x: Any, *_: Any) -> Any:
    return x.sum() if x.dtype is torch.bool else x.unique().numel()  # It counts the true ones.


def _most_distinct(x: Operand, *_: Any) -> int:
    return x.items // 2 if x.dtype is torch.bool else x.items


def _runs(x: Any, inverse: bool = False, counts: bool = False, dim: int | None = None) -> Any:
    return x.unique_consecutive(dim=dim).shape[dim or 0]


def _most_runs(x: Operand, inverse: bool = False, counts: bool = False, dim: Any = None) -> int:
    return x.items if dim is None else x.shape[dim]


_COUNTS = {
    "nonzero": _Count(torch.count_nonzero, lambda x: x.items),
    "_unique": _Count(_distinct, _most_distinct),
    "_unique2": _Count(_distinct, _most_distinct),
    "unique_consecutive": _Count(_runs, _most_runs),
    "unique_dim": _Count(
        lambda x, dim, *_: x.unique(dim=dim).shape[dim], lambda x, dim, *_: x.shape[dim]
    ),
    "unique_dim_consecutive": _Count(
        lambda x, dim, *_: _runs(x, dim=dim), lambda x, dim, *_: x.shape[dim]
    ),
    "_coalesce": _Count(lambda at: at.unique(dim=1).shape[1], lambda at: at.shape[1]),
    "equal": _Count(torch.equal, lambda x, y: 0),
    "torchvision::nms": _Count(
        lambda boxes, scores, overlap: len(_nms(boxes, scores, overlap)),
        lambda boxes, *_: boxes.shape[0],
    ),
}


def _nms(boxes: Any, scores: Any, overlap: float) -> Any:
    dtype = torch.promote_types(boxes.dtype, torch.float32)
    return torch.ops.torchvision.nms(boxes.to(dtype), scores.to(dtype), overlap)


def answer(op: Op, args: Sequence[Any], read: ByteRange, values: Values) -> bytes:
    """The first bytes for a read by this call of an op."""
    __tracebackhide__ = True
    if (count := _COUNTS.get(op.name)) is None:
        doubts.withdraw_trust(f"they steer {op.name}")
        doubts.read_unknown(f"{op.name} read values that the emulator has only when that op ends")
        return b""
    with _native.Untracked(), cpu_kernels():
        inputs = [each.span for each in operands_in(args) if each.items]
        # A sparse tensor is given as its first part, which is its indices.
        given = [next(operands_in(each), each) for each in args]
        if is_exact := values.allows(inputs, ()):
            number = int(count.exact(*(a.on_cpu if isinstance(a, Operand) else a for a in given)))
    if is_exact:
        doubts.note_computed_read()
    else:
        unknown = (span for span in inputs if not values.readable(span))
        values.read_unknown(next(unknown, inputs[0]).address)
        number = count.most(*given)
    if op.name != "nonzero":
        return number.to_bytes(read.size, "little")
    chunks = range(0, read.size // 4 * _CHUNK, _CHUNK)
    parts = [number] if read.size == 4 else [min(_CHUNK, max(0, number - at)) for at in chunks]
    return b"".join(part.to_bytes(4, "little") for part in parts)
