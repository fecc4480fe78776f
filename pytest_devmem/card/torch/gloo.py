"""gloo, which moves CUDA tensors through the host, and must not wait for mirrors.

Functions of ours go in front of the ops through which PyTorch calls any process group.
"""

import ctypes
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from pytest_devmem import _native
from pytest_devmem.backends.torch.private import data_address, never_compiled
from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.card.memory import ByteRange
from pytest_devmem.card.simulated import SimulatedCard
from pytest_devmem.card.values import Values
from pytest_devmem.measure import own_calls

_UNKNOWN = "a rank's were not computed"
_ONLY_WAIT = ("barrier", "monitored_barrier_")
_REDUCE = ("allreduce_", "allreduce_coalesced_", "reduce_")
_GATHER = ("allgather_", "gather_", "_allgather_base_")


@functools.cache
def install(card: SimulatedCard) -> None:
    """Call it before gloo's first group is made."""
    library = torch._C._dispatch_library("IMPL", "c10d", "", __file__, 0)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # Its end would undo the overrides.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns of the first override.
        for key in ("CPU", "CUDA") if card.world_size else ("CUDA",):
            for name in torch._C._dispatch_get_registrations_for_dispatch_key(key):
                if not name.startswith("c10d::"):
                    continue
                schema = torch._C._get_schema(name, "")
                if "process_group" in (each.name for each in schema.arguments):
                    kernel = torch.library.get_kernel(name, key).call_boxed
                    library.impl(name, key, functools.partial(_call, card, schema, kernel), True)


def _tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)
    elif isinstance(value, torch.Tensor):
        yield value


@never_compiled
def _call(
    card: SimulatedCard, schema: Any, kernel: Callable[..., Any], keys: Any, *args: Any
) -> Any:
    __tracebackhide__ = True
    given = dict(zip((each.name for each in schema.arguments), args, strict=False))
    group, name = dist.ProcessGroup.unbox(given["process_group"]), schema.name[len("c10d::") :]
    first = next(_tensors(args), None)
    if first is None or not isinstance(group._get_backend(first.device), dist.ProcessGroupGloo):
        return kernel(keys, *args)
    if card.world_size and group.size() > 1:
        with torch.no_grad():
            _mirror(name, group, given, *args[:2])
        return _finished(schema, args[0])
    if name in _ONLY_WAIT:
        return kernel(keys, *args)
    is_own = name != "broadcast_" or group.rank() == given["root_rank"]
    sources = [*_tensors(args[1])] or [*_tensors(args[0])]
    if _all_know(group, not is_own or all(_is_known(card.values, each) for each in sources)):
        return kernel(keys, *args)
    # The ranks still meet, but what passes through the host is no read, and arrives unknown.
    with own_calls.copying():
        result = kernel(keys, *args)
        dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    for each in _tensors(args[0]):
        card.values.forget(_span(each), _UNKNOWN)
    return result


def _span(tensor: Any) -> ByteRange:
    last = sum(
        (length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return ByteRange(data_address(tensor), (last + 1) * tensor.itemsize if tensor.numel() else 0)


def _is_known(values: Values, tensor: Any) -> bool:
    return tensor.layout is not torch.strided or values.allows([_span(tensor)], ())


def _all_know(group: Any, own: bool) -> bool:
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.MIN
    with _native.Untracked():
        flag = torch.tensor([int(own)], device="cpu")
        group._get_backend(torch.device("cuda")).allreduce([flag], options).wait()
        return bool(flag)


def _mirror(name: str, group: Any, given: dict[str, Any], written: Any, read: Any) -> None:
    __tracebackhide__ = True
    if name in _REDUCE:
        op = given["reduce_op"].op()
        for each in _tensors(written):
            if op == dist.ReduceOp.SUM.value:
                each.mul_(True if each.dtype is torch.bool else group.size())
            elif op == dist.ReduceOp.PRODUCT.value:
                each.pow_(group.size())
            elif op == dist.ReduceOp.BXOR.value:
                each.mul_(group.size() % 2)
    elif name in _GATHER:
        (own,) = _tensors(read)
        for each in _tensors(written):
            each.view(-1, own.numel() or 1).copy_(own.reshape(1, -1) if own.numel() else 0)
    elif not (name in _ONLY_WAIT or (name == "broadcast_" and given["root_rank"] == group.rank())):
        raise not_simulated(f"gloo's {name.strip('_')} among the mirrors of --devmem-world-size")


def _finished(schema: Any, written: Any) -> Any:
    """What the op returns: what it has written, if anything, and work that is done."""
    future = torch.futures.Future()
    future.set_result([*_tensors(written)])
    work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return {0: None, 1: work, 2: (written, work)}[len(schema.returns)]
