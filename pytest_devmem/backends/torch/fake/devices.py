"""Stand-ins for `torch.cuda` and `torch.accelerator`. What has none skips the test."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses import fake_tensor

from pytest_devmem import _native
from pytest_devmem.backends.torch.fake.calls import Redirect
from pytest_devmem.backends.torch.fake.tensors import FakeTensor, gpu_of, refusal, thread
from pytest_devmem.backends.torch.private import never_compiled
from pytest_devmem.measure.imports import when_imported
from pytest_devmem.measure.sites import package_folder

_TORCH = os.path.join(package_folder("torch"), "")
_COMPILING = "torch.compile on a GPU"
_ON_THE_USERS_BEHALF = tuple(
    _TORCH + part
    for part in ("cuda/", "amp/", "__init__.py", "_utils.py", "_dynamo/variables/torch.py")
)


def _shown_to_users(answer: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch itself gets the true answer, or even its CPU work would look for streams."""

    @functools.wraps(original)
    @never_compiled
    def ask(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return answer
        file = sys._getframe(1).f_code.co_filename
        by_torch = file.startswith(_TORCH) and not file.startswith(_ON_THE_USERS_BEHALF)
        return original(*args, **kwargs) if by_torch else answer

    return ask


def _error(what: str) -> Exception:
    """The compiler probes for a GPU even for CPU work, and catches the error. That is no doubt."""
    return RuntimeError(f"{what} needs CUDA") if thread.unserved == _COMPILING else refusal(what)


def _refuse(what: str) -> Callable[..., Any]:
    def refuse(*args: object, **kwargs: object) -> None:
        raise _error(what)

    return refuse


def _refuse_on_error(what: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def attempt(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (AssertionError, AttributeError, RuntimeError) as error:
            raise _error(what) from error

    return attempt


def _load_on_the_host_only(storage: object, location: str) -> None:
    if location.startswith("cuda"):
        raise refusal("loading a file onto a GPU")


def _refuse_the_rest() -> None:
    cuda = torch.cuda
    for module in (cuda, cuda.memory, cuda.nvtx, torch.accelerator):
        for name in module.__all__:
            if inspect.isfunction(function := getattr(module, name, None)):
                setattr(module, name, _refuse_on_error(f"{module.__name__}.{name}", function))
    for kind in (cuda.Stream, cuda.Event, cuda.CUDAGraph, cuda.MemPool):
        kind.__new__ = _refuse(f"torch.cuda.{kind.__name__}")
    torch.serialization.register_package(0, lambda storage: None, _load_on_the_host_only)
    for name in (name for name in cuda.__all__ if name.endswith("Tensor")):
        members = {"__new__": _refuse(f"torch.cuda.{name}"), "__module__": cuda.__name__}
        setattr(cuda, name, type(name, (), members))
    for name in ("Generator", "Stream", "Event"):
        _on_the_host_only(name)
    cuda._lazy_init = _refuse("this use of torch.cuda")
    cuda.memory.memory_stats = cuda.memory_stats = _refuse("torch.cuda.memory_stats")
    for name in ("memory_stats", "memory_allocated", "max_memory_allocated", "memory_reserved"):
        setattr(torch.accelerator, name, _refuse(f"torch.accelerator.{name}"))


def _on_the_host_only(name: str) -> None:
    """Replaces a class of PyTorch's C++, whose constructor cannot be patched."""
    real = getattr(torch, name)

    class Meta(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return issubclass(type(instance), cls)

        def __subclasscheck__(cls, kind: type) -> bool:
            return (real if cls is stand_in else cls) in kind.__mro__

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if "cuda" in str(kwargs.get("device", args[:1])):
                raise refusal(f"a torch.{name} on a GPU")
            return real(*args, **kwargs) if cls is stand_in else super().__call__(*args, **kwargs)

    stand_in = Meta(name, (real,), {"__module__": "torch"})
    setattr(torch, name, stand_in)


def _show_cuda_as_the_device() -> None:
    inner = FakeTensor.device.fget

    def device(self: Any) -> Any:
        actual, gpu = inner(self), gpu_of(self)
        return actual if thread.inside or gpu is None else torch.device("cuda", gpu)

    FakeTensor.device = property(device)
    FakeTensor.__cuda_array_interface__ = property(_refuse("sharing a tensor with another library"))


def _leave_compiled_code_alone(redirect: Redirect) -> None:
    """Dynamo would trace the redirection. With fakes it skips: compiled code fuses results away."""
    context = sys.modules["torch._dynamo.eval_frame"].OptimizeContext
    initialise, core = context.__init__, torch._C

    def set_modes(modes: list[Any], unserved: str | None) -> None:
        while core._len_torch_function_stack():
            core._pop_torch_function_stack()
        for mode in modes:
            core._push_on_torch_function_stack(mode)
        thread.unserved = unserved

    def suspend() -> Callable[[], None]:
        modes = torch.overrides._get_current_function_mode_stack()
        unserved = thread.unserved
        set_modes([mode for mode in modes if mode is not redirect], _COMPILING)

        def resume() -> None:
            set_modes(modes, unserved)
            if "cuda" in str(sys.exc_info()[1]).lower():  # The code asked for a GPU.
                refusal(_COMPILING)

        return resume

    def with_our_hook(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        self.enter_exit_hooks.append(suspend)

    def init_gpu_context(device: object) -> None:
        """Dynamo is making a fake of its own on a GPU. Autograd would abort the process on it."""
        if thread.unserved == _COMPILING:
            raise refusal(_COMPILING)

    context.__init__, fake_tensor.init_gpu_context = with_our_hook, init_gpu_context


def stand_in(redirect: Redirect) -> None:
    cuda, accelerator = torch.cuda, torch.accelerator

    def exchange_device(device: Any) -> int:
        earlier = _native.simulated_device()
        if device != -1:
            _native.set_simulated_device(redirect.number(device) or 0)
        return earlier

    available = {module: module.is_available for module in (cuda, accelerator)}
    current = _shown_to_users(torch.device("cuda"), accelerator.current_accelerator)
    _refuse_the_rest()
    accelerator.current_accelerator = current
    for module, is_available in available.items():
        module.is_available = _shown_to_users(True, is_available)
        module.device_count = _shown_to_users(redirect.gpus, lambda: 0)
        module.synchronize = lambda device=None: None
        module.empty_cache = lambda: None
    torch.backends.cuda.is_built = _shown_to_users(True, torch.backends.cuda.is_built)
    # Dynamo tells these apart by identity, so each name needs a function of its own.
    cuda.current_device = lambda: _native.simulated_device()
    accelerator.current_device_index = lambda: _native.simulated_device()
    cuda.set_device = lambda device: exchange_device(device)
    accelerator.set_device_index = lambda device: exchange_device(device)
    cuda._exchange_device = exchange_device
    cuda._maybe_exchange_device = lambda device: exchange_device(device)
    cuda.is_current_stream_capturing = lambda: False
    cuda.is_bf16_supported = lambda including_emulation=True: True
    torch.backends.cudnn.is_acceptable = lambda tensor: False  # It would warn of this build.
    _show_cuda_as_the_device()
    when_imported("torch._dynamo.eval_frame", lambda: _leave_compiled_code_alone(redirect))
