"""The fake tensors, and their blocks in the ledger.

Every storage counts towards the estimate. It counts towards the low bound only once a call has
handed it to Python, because any route must make a call's results. What the call makes on the way,
or saves for the backward pass, belongs to the CPU's route alone.
"""

import collections
import dataclasses
import threading
import weakref
from typing import Any, final

import torch
from torch._subclasses import fake_tensor
from torch.utils._pytree import tree_leaves, tree_map

from pytest_devmem import _native
from pytest_devmem.backends.torch import builds
from pytest_devmem.errors import NotSimulated
from pytest_devmem.measure import runtime, scope

aten, FakeTensor = torch.ops.aten, fake_tensor.FakeTensor
_READS = (aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default)
# On zeros, transformers' `generate` never ends, and each turn is a slow forward pass.
_GENERATION_PATIENCE = 12
_LIMITS_OF_FAKES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedFakeTensorException,
    fake_tensor.UnsupportedOperatorException,
    NotImplementedError,
)


def refusal(what: str) -> NotSimulated:
    """Notes that the test cannot be followed from here, and gives the exception to raise."""
    cause = f"{what} is not simulated, since {builds.why_not_traced()}"
    if not builds.cuda_release():
        cause += " (`pip install torch` on Linux gives one)"
    current = scope.current()
    current.add_doubt(current.doubt_here(cause))
    return NotSimulated(cause)


@dataclasses.dataclass(eq=False)
class Call:
    """One call of PyTorch from Python that works on fakes."""

    name: str
    gpu: int
    creates: bool  # It names a device, so even host operands give a fake.
    autocast: bool = False  # Autocast had a say in its types, and CUDA's rules are not the CPU's.
    overflowed = False  # The estimate went past the card's capacity.


class _Thread(threading.local):
    call: Call | None = None
    inside = False  # A call or an op is running, and must see the fakes as CPU tensors.
    dispatching = in_kernel = False
    unserved: str | None = "CUDA work on another thread"  # why calls are not redirected


thread = _Thread()


@dataclasses.dataclass
class _Block:
    gpu: int
    size: int
    booking: _native.Booking | None
    call: Call | None  # the one that made it
    avoidable: bool  # It is a copy that a card may not need.
    low: int = 0


_blocks: dict[int, _Block] = {}  # by storage
_uncertain: collections.Counter[int] = collections.Counter()  # bytes above the low bound, by GPU


def _rounded(size: int) -> int:
    return -(-size // 512) * 512


def is_fake(item: object) -> bool:
    """False for the fakes that torch.compile or the user makes."""
    return type(item) is FakeTensor and item.fake_mode is MODE  # type: ignore[attr-defined]


def gpu_of(item: object) -> int | None:
    return getattr(item, "_devmem_gpu", 0) if is_fake(item) else None


def maker_of(tensor: Any) -> Call | None:
    block = _blocks.get(tensor.untyped_storage()._cdata)
    return block.call if block else None


def download(item: Any) -> Any:
    """Reads a fake, which stops the test or gives zeros. Anything else is given back."""
    if (gpu := gpu_of(item)) is None:
        return item
    _native.track_transfer(gpu + 1, item.nbytes, 0, 0, 0)
    current = scope.current()
    generating = "/transformers/generation/" in current.doubt_here("").where.file
    current.read_unknown(patience=_GENERATION_PATIENCE if generating else None)
    with fake_tensor.unset_fake_temporarily():
        return torch.zeros(item.shape, dtype=item.dtype, device="cpu")


def confirm(results: object, call: Call) -> None:
    """Raises the low bound by the `results` that `call` made."""
    tensor: Any
    for tensor in filter(is_fake, tree_leaves(results)):
        block = _blocks.get(tensor.untyped_storage()._cdata)
        if not block or not block.booking or block.call is not call or block.avoidable:
            continue
        itemsize = 2 if call.autocast and tensor.dtype is torch.float32 else tensor.itemsize
        low = min(block.size, _rounded(tensor.numel() * itemsize))
        if low > block.low:
            block.booking.raise_low(low)
            _uncertain[block.gpu] -= low - block.low
            block.low = low


def _excess(gpu: int) -> int:
    cards = runtime.current().cards
    capacity = cards and cards.capacity
    return max(0, _native.memory_info(gpu + 1).current - capacity) if capacity else 0


def check_room(call: Call) -> None:
    """Raises as a full card would, but only if the card is certain to be full."""
    if call.overflowed:
        if _excess(call.gpu) > _uncertain[call.gpu] or scope.current().trusted:
            raise torch.OutOfMemoryError(f"CUDA out of memory in {call.name} (simulated)")
        raise refusal("a card that may be full")


def _release(key: int) -> None:
    if block := _blocks.pop(key, None):
        _uncertain[block.gpu] -= block.size - block.low


def _is_avoidable(op: Any, source: object) -> bool:
    """`contiguous`, `reshape` and `to` copy only what has the wrong layout or type.

    A card may have given their operand another one, unless the user's code created it.
    """
    if op not in (aten.clone.default, aten._to_copy.default) or not is_fake(source):
        return False
    maker = maker_of(source)
    if op is aten._to_copy.default:
        return not maker or maker.autocast
    asked = thread.call and thread.call.name in ("clone", "__deepcopy__")
    return not (asked or (maker and maker.creates))


def _book(tensor: Any, op: Any, operands: list[Any]) -> None:
    if tensor.layout is not torch.strided:
        raise refusal("a sparse tensor")
    storage, call = tensor.untyped_storage(), thread.call
    key, size = storage._cdata, _rounded(storage.nbytes())
    block = _blocks.get(key)
    gpus = [block.gpu if block else None, call.gpu if call and call.creates else None]
    gpus += [*map(gpu_of, operands), call.gpu if call else _native.simulated_device()]
    gpu = tensor._devmem_gpu = next(gpu for gpu in gpus if gpu is not None)
    if block and block.size == size:
        return
    if block is None:
        builds.fakes_used = True
        weakref.finalize(storage, _release, key).atexit = False
    _release(key)  # `resize_` and `out=` give a storage a new size.
    booking = None
    if size:
        _native.mark_estimated(gpu + 1, None)
        booking = _native.Booking(gpu + 1, 0, size, tensor, certain=False)
    _blocks[key] = _Block(gpu, size, booking, call, _is_avoidable(op, next(iter(operands), None)))
    _uncertain[gpu] += size
    if call and size and _excess(gpu):
        call.overflowed = True


def _writes_to_the_host(op: Any, args: Any, kwargs: Any) -> bool:
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    written = (a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)
    targets = tree_leaves([given.get(name) for name in written])
    return any(isinstance(item, torch.Tensor) and not is_fake(item) for item in targets)


@final
class _BookingMode(fake_tensor.FakeTensorMode):  # type: ignore[misc]
    """Sees each op below autograd, where it books the results and notices reads."""

    avoid_device_init = True

    @property
    def in_kernel_invocation(self) -> bool:
        """PyTorch asks this at every use of a fake, so it shows the uses that we cannot follow."""
        if thread.unserved:
            refusal(thread.unserved)  # It is not raised, since a test may wait for this thread.
        return thread.in_kernel

    @in_kernel_invocation.setter
    def in_kernel_invocation(self, value: bool) -> None:
        thread.in_kernel = value

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if thread.dispatching or func.namespace == "prim":
            return super().dispatch(func, types, args, kwargs)
        inside, thread.inside, thread.dispatching = thread.inside, True, True
        try:
            with torch._C.DisableTorchFunction():
                return self._run(func, types, args, kwargs or {})
        except _LIMITS_OF_FAKES as error:
            raise refusal(str(func)) from error
        finally:
            thread.inside, thread.dispatching = inside, False

    def _run(self, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        operands = [item for item in tree_leaves((args, kwargs)) if isinstance(item, torch.Tensor)]
        on_host = [item for item in operands if not is_fake(item)]
        creates = op is aten.lift_fresh.default or (thread.call and thread.call.creates)
        host_work = on_host and len(on_host) == len(operands) and not creates
        if host_work or op in _READS or (on_host and _writes_to_the_host(op, args, kwargs)):
            return op(*tree_map(download, args), **tree_map(download, kwargs))
        if on_host and op is aten.copy_.default:
            _native.track_transfer(args[0]._devmem_gpu + 1, args[1].nbytes, 0, 0, 0)
        result = super().dispatch(op, types, args, kwargs)
        for tensor in filter(is_fake, tree_leaves(result)):
            _book(tensor, op, operands)
        return result


# A fallback kernel would run on real zeros, of the full size.
MODE = _BookingMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
