"""Sees each call of PyTorch from Python, and turns requests for "cuda" into fakes."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any, final

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_leaves, tree_map

from pytest_devmem import _native
from pytest_devmem.backends.torch.fake import routes, tensors
from pytest_devmem.backends.torch.fake.tensors import (
    MODE,
    Call,
    download,
    gpu_of,
    is_fake,
    refusal,
    thread,
)
from pytest_devmem.errors import NotSimulated
from pytest_devmem.measure import sites

Tensor = torch.Tensor
_MOVES = (Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.type_as)
_TAKE_A_DEVICE = (Tensor.to, torch._C._nn._parse_to, torch.device)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
_READS = ("tolist", "__format__", "__repr__", "__reduce_ex__")  # The rest arrive as ops.
_NEED_MEMORY = (
    "data_ptr",
    "const_data_ptr",
    "storage",
    "__dlpack__",
    "pin_memory",
    "record_stream",
)
# An error that names a device or a missing feature may be one that a card would not raise.
_OF_THIS_BUILD = re.compile(
    "cpu|cuda|meta|fake|accelerator|pin_memory|support|implemented|not allocated", re.IGNORECASE
)


def run(gpu: int, creates: bool, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `func` on fakes, and books its results. With `creates`, it asked for this GPU."""
    operands = list(filter(is_fake, tree_leaves((args, kwargs))))
    call = Call(getattr(func, "__name__", ""), gpu, creates)
    if operands:
        makers = filter(None, map(tensors.maker_of, operands))
        call.autocast = torch.is_autocast_enabled("cuda") or any(m.autocast for m in makers)
    outer, thread.call, thread.inside = (thread.call, thread.inside), call, True
    try:
        with MODE:
            result = routes.call_as_on_cuda(func, args, kwargs)
        if not routes.may_be_fused():
            tensors.confirm(result, call)
        tensors.check_room(call)
    except (NotSimulated, torch.OutOfMemoryError):
        raise
    except RuntimeError as error:
        if _OF_THIS_BUILD.search(str(error)) or (call.autocast and "type" in str(error)):
            raise refusal(f"this use of {call.name}") from error
        raise
    finally:
        thread.call, thread.inside = outer
    return result


@final
class _Transfer(torch.autograd.Function):  # type: ignore[misc]
    """A copy between the host and a GPU. Its gradient goes back the other way."""

    @staticmethod
    def forward(context: Any, tensor: Any, gpu: int | None, options: dict[str, Any]) -> Any:
        context.source = gpu_of(tensor), {"dtype": tensor.dtype}
        if gpu is None:
            return download(tensor).to(**options)
        like = torch.empty_like(tensor, device="meta", **options)
        _native.track_transfer(gpu + 1, like.nbytes, 0, 0, 0)
        shape, strides = like.shape, like.stride()
        return run(gpu, True, torch.empty_strided, shape, strides, dtype=like.dtype, device="cpu")

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        with torch._C.DisableTorchFunction(), unset_fake_temporarily():
            return _Transfer.apply(gradient, *context.source), None, None


def _deepcopy(tensor: Any, memo: dict[Any, Any]) -> Any:
    """Tensors that share a storage still do so in the copy."""
    storage = tensor.untyped_storage()
    key = storage._cdata, tensor.dtype
    if key not in memo:
        memo[key] = tensor.new_empty(storage.nbytes() // tensor.itemsize)
    twin = memo[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
    vars(twin).update(vars(tensor))
    return twin.requires_grad_(tensor.requires_grad)


def _naming_cuda(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A bare number names a GPU, but this build cannot tell of which kind."""

    def named(device: object) -> object:
        return f"cuda:{device}" if type(device) is int else device

    at = func is Tensor.to
    args = (*args[:at], *map(named, args[at : at + 1]), *args[at + 1 :])
    return args, kwargs | ({"device": named(kwargs["device"])} if "device" in kwargs else {})


def _is_foreign(data: object) -> bool:
    return not isinstance(data, Tensor) and hasattr(data, "__cuda_array_interface__")


def _leaves(roots: Any) -> Iterator[Any]:
    """The tensors whose `grad` a backward pass from `roots` can fill."""
    nodes: list[Any] = [getattr(root, "grad_fn", None) for root in roots]
    seen: set[object] = {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += [later for later, _ in node.next_functions]
            yield from [node.variable] if hasattr(node, "variable") else []


@final
class Redirect(TorchFunctionMode):  # type: ignore[misc]
    """Leaves calls alone unless they name a GPU or are given a fake."""

    def __init__(self, gpus: int) -> None:
        super().__init__()
        self.gpus = gpus

    def install(self) -> None:
        engine = torch.autograd._engine_run_backward
        push_hooks = torch._C._autograd._push_saved_tensors_default_hooks

        def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            result = self._calling_back(engine, roots, *args, **kwargs)
            if thread.inside and (call := thread.call):
                call.autocast = False  # A gradient has the type of its leaf.
                tensors.confirm([leaf.grad for leaf in _leaves(roots)], call)
            return result

        def push_saved_tensors_hooks(pack: Any, unpack: Any) -> None:
            traced = thread.unserved or isinstance(pack, torch.fx.GraphModule)
            push_hooks(pack if traced else functools.partial(self._calling_back, pack), unpack)

        torch.autograd._engine_run_backward = run_backward
        torch._C._autograd._push_saved_tensors_default_hooks = push_saved_tensors_hooks
        thread.unserved = None
        self.__enter__()

    def _calling_back(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Hooks and checkpoints run the user's code inside a call. Its calls must be seen too."""
        if not thread.inside:
            return func(*args, **kwargs)
        thread.inside = False
        try:
            with self:
                return func(*args, **kwargs)
        finally:
            thread.inside = True

    def number(self, device: Any) -> int | None:
        """The GPU that `device` names, or None if it names none."""
        if device is None or (not isinstance(device, int) and torch.device(device).type != "cuda"):
            return None
        index = device if isinstance(device, int) else torch.device(device).index
        number = _native.simulated_device() if index is None else index
        if not 0 <= number < self.gpus:
            raise RuntimeError(f"invalid device ordinal {number}: see --devmem-gpus")
        return number

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The backward pass keeps the fake mode on, and host work inside it must stay real.
        with unset_fake_temporarily() if thread.call else contextlib.nullcontext():
            return self._serve(func, args, dict(kwargs or {}))

    def _serve(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if func in _TAKE_A_DEVICE:
            args, kwargs = _naming_cuda(func, args, kwargs)
        if func in _MOVES:
            return self._move(func, *args, **kwargs)
        if func in (torch._C._nn._parse_to, torch.device):
            return func(*args, **kwargs)
        device = kwargs.get("device")
        if device is None and func in _device._device_constructors():
            device = _device.CURRENT_DEVICE
        target = self.number(device)
        fakes = list(filter(is_fake, tree_leaves((args, kwargs))))
        if kwargs.get("pin_memory") or (name == "pin_memory" and not fakes):
            raise refusal("pinned memory")
        if func in _FROM_DATA and args and _is_foreign(args[0]):
            raise refusal("a tensor from another library's array")
        if target is None and not fakes:
            if name == "type" and "cuda" in str(args[1:]):
                raise refusal("Tensor.type")
            return func(*args, **kwargs)
        if func in _FROM_DATA and args:
            return self._from_data(func, device, *args, **kwargs)
        if target is not None:
            return run(target, True, func, *args, **kwargs | {"device": "cpu"})
        if device is not None and (name.endswith("_like") or name.startswith("new_")):
            args = (self._move(Tensor.to, args[0], "meta"), *tree_map(download, args[1:]))
            return func(*args, **kwargs)
        return self._use(func, name, fakes[0], args, kwargs)

    def _use(self, func: Any, name: str, fake: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A call that is given `fake`, and names no device."""
        gpu = gpu_of(fake) or 0
        if name in ("__get__", "__set__"):
            attribute = getattr(func.__self__, "__name__", "")
            if attribute in ("is_cuda", "is_cpu"):
                return attribute == "is_cuda"
            if (name, attribute) == ("__set__", "data"):
                return routes.set_data(*args)
            return func(*args)
        if name == "get_device":
            return gpu
        # pytest prints the operands of a failure, and that must not turn it into a skip.
        if name in _READS and (name != "__repr__" or sites.users_line()):
            return func(*tree_map(download, args), **kwargs)
        if name in ("numpy", "__array__"):
            if kwargs.get("force"):
                return download(fake).numpy()
            raise TypeError(f"can't convert cuda:{gpu} device type tensor to numpy: call cpu()")
        if name in _NEED_MEMORY or (name == "type" and not isinstance(args[-1], torch.dtype)):
            raise refusal(f"Tensor.{name}")
        if name == "__deepcopy__" and fake.is_leaf:
            twin = run(gpu, False, _deepcopy, *args)
            if fake.grad is not None and not isinstance(fake, torch.nn.Parameter):
                twin.grad = run(gpu, False, _deepcopy, fake.grad, args[1])
            return twin
        return run(gpu, False, func, *args, **kwargs)

    def _from_data(self, func: Any, where: Any, data: Any, /, *args: Any, **kwargs: Any) -> Any:
        where = f"cuda:{where}" if isinstance(where, int) else where
        needs_grad, dtype = kwargs.pop("requires_grad", False), kwargs.get("dtype")
        if is_fake(data):
            copies = func is torch.tensor or bool(kwargs.get("copy"))
            data = data.detach() if func is torch.tensor else data
            made = self._move(Tensor.to, data, where, next(iter(args), dtype), copy=copies)
        else:
            data = tree_map(download, data) if any(map(is_fake, tree_leaves(data))) else data
            made = self._move(Tensor.to, func(data, *args, **kwargs | {"device": "cpu"}), where)
        return made.requires_grad_() if needs_grad else made

    def _move(self, func: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        source, asked = gpu_of(tensor), {k: v for k, v in kwargs.items() if k != "copy"}
        dtype = None
        if func is Tensor.cuda:
            device = next(iter(args), kwargs.get("device"))
            device = "cuda" if device is None else device
        elif func is Tensor.cpu:
            device = "cpu"
        elif isinstance(other := next(iter(args), kwargs.get("other")), Tensor):
            device, dtype = other.device, other.dtype
        else:
            device, dtype = torch._C._nn._parse_to(*args, **asked)[:2]
        target = source if device is None else self.number(device)
        if target is None and source is None:
            return func(tensor, *args, **kwargs)
        layout = kwargs.get("memory_format") or torch.preserve_format
        options = {"dtype": dtype or tensor.dtype, "memory_format": layout}
        if source is not None and target is not None:
            copies = kwargs.get("copy", False) or source != target
            return run(target, source != target, Tensor.to, tensor, copy=copies, **options)
        if tensor.is_meta:
            return tensor.cpu()  # PyTorch raises its own error, since there is nothing to copy.
        if tensor.layout is not torch.strided or tensor.is_nested or is_lazy(tensor):
            raise refusal("a sparse, nested or lazy tensor")
        if target is None and torch.device(device).type == "meta":
            return torch.empty(tensor.shape, dtype=options["dtype"], device="meta")
        return _Transfer.apply(tensor, target, options)
