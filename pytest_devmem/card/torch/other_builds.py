"""A build of PyTorch that cannot run on the simulated card, such as the CPU-only one.

The user's code is told that there are GPUs, as a CUDA build would tell it. Otherwise code that
picks its device would run on the CPU, and pass for a test of the GPU. Its first use of one then
skips the test. PyTorch itself gets the true answers, or even its CPU work would look for streams.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from pytest_devmem import _native
from pytest_devmem.backends.torch import builds
from pytest_devmem.errors import NotSimulated
from pytest_devmem.measure import runtime, scope

# The parts of PyTorch that ask about GPUs only because their caller has named or wants one.
_ON_THE_USERS_BEHALF = ("amp/", "__init__.py", "_utils.py", "serialization.py")
_FOLDS_CONSTANTS = "_dynamo/variables/torch.py"  # It makes the calls of code that it compiles.
_DEVICE_MODULES = ("cuda/", "accelerator/")
_COMPILERS = ("_dynamo/", "_inductor/")
# These need no GPU, and programs call them whatever device they use.
_HARMLESS = ("is_initialized", "manual_seed", "manual_seed_all", "seed", "seed_all")
_GET_ACCELERATOR = "_ZN2at11accelerator14getAcceleratorEb"
_OPTIONAL_CUDA = 0x0101  # a std::optional<c10::DeviceType> that holds CUDA


def install() -> None:
    """Called once such a build has been imported."""
    torch: Any = sys.modules["torch"]
    _skip_uses(torch)
    _skip_generators(torch)
    _show_gpus(torch)
    if not builds.cuda_release():
        _show_a_cuda_version(torch.version)
        _let_numbers_name_gpus()


def _needs_cuda(*args: object, **kwargs: object) -> NoReturn:
    """Skips the test, even if it catches the exception."""
    __tracebackhide__ = True
    current = scope.current()
    if current.test:
        current.trusted = False  # There is no estimate to trust.
    doubt = current.doubt_here("PyTorch was asked for a GPU")
    # As a late doubt it leaves no figure. A baseline would take a part of one for an improvement.
    current.add_doubt(doubt._replace(late=True, detail=f", but {builds.advice()}"))
    raise NotSimulated(builds.advice())


def _file_in_pytorch(frame: FrameType | None) -> str:
    """The frame's file, counted from PyTorch's folder. It is "" for a file elsewhere."""
    file = frame.f_code.co_filename if frame else ""
    folder = os.path.join(sys.modules["torch"].__path__[0], "")
    return file.removeprefix(folder) if file.startswith(folder) else ""


def _asker(frame: FrameType | None) -> str:
    """The file in PyTorch that called into `torch.cuda`, or "" if the user's code did."""
    while frame and (
        frame.f_globals is globals() or _file_in_pytorch(frame).startswith(_DEVICE_MODULES)
    ):
        frame = frame.f_back
    return _file_in_pytorch(frame)


def _asked_by_the_user() -> bool:
    file = _asker(sys._getframe())
    return not file or file.startswith((*_ON_THE_USERS_BEHALF, _FOLDS_CONSTANTS))


def _replace_for_users(owner: object, name: str, stand_in: Callable[..., object]) -> None:
    from pytest_devmem.backends.torch.private import never_compiled

    original = getattr(owner, name)

    @functools.wraps(original)
    @never_compiled
    def choose(*args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        return (stand_in if _asked_by_the_user() else original)(*args, **kwargs)

    setattr(owner, name, choose)


def _answer(owner: object, name: str, answer: object) -> None:
    if hasattr(owner, name):  # Builds of any age come here.
        _replace_for_users(owner, name, lambda *args, **kwargs: answer)


def _skip_uses(torch: Any) -> None:
    cuda = torch.cuda
    for module in filter(None, (cuda, cuda.memory, cuda.nvtx, vars(torch).get("accelerator"))):
        for name in module.__all__:
            if inspect.isfunction(getattr(module, name, None)) and name not in _HARMLESS:
                _replace_for_users(module, name, _needs_cuda)
    for kind in (cuda.Stream, cuda.Event, cuda.CUDAGraph):
        kind.__new__ = _needs_cuda
    torch.Tensor.pin_memory = _needs_cuda
    initialise = cuda._lazy_init

    def lazy_init() -> None:
        """PyTorch calls this before any work on a GPU, from its C++ too."""
        __tracebackhide__ = True
        caller = sys._getframe(1)
        is_a_query = _file_in_pytorch(caller).startswith(_DEVICE_MODULES)
        # The compilers probe for a GPU even for CPU work, and expect PyTorch's own error.
        if is_a_query and _asker(caller).startswith(_COMPILERS):
            initialise()
        else:
            _needs_cuda()

    cuda._lazy_init = lazy_init
    cuda._exchange_device = lambda index: _needs_cuda() if index >= 0 else -1


def _skip_generators(torch: Any) -> None:
    """`torch.Generator` is a class of PyTorch's C++, so its constructor cannot be patched."""
    real = torch.Generator

    class Meta(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return (real if cls is stand_in else cls) in type(instance).__mro__

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if "cuda" in str(kwargs.get("device", args[:1])):
                _needs_cuda()
            return real(*args, **kwargs) if cls is stand_in else super().__call__(*args, **kwargs)

    torch.Generator = stand_in = Meta("Generator", (real,), {"__module__": "torch"})


def _show_gpus(torch: Any) -> None:
    cards, cuda, accelerator = runtime.current().cards, torch.cuda, vars(torch).get("accelerator")
    for module in (cuda, accelerator):
        _answer(module, "is_available", True)
        _answer(module, "device_count", cards.number if cards else 0)
        _answer(module, "synchronize", None)
        _answer(module, "empty_cache", None)
    _answer(cuda, "current_device", 0)
    _answer(cuda, "is_bf16_supported", True)
    _answer(cuda, "is_current_stream_capturing", False)
    _answer(accelerator, "current_accelerator", torch.device("cuda"))
    _answer(torch._C, "_get_accelerator", torch.device("cuda"))
    _answer(torch.backends.cuda, "is_built", True)
    _answer(torch.backends.cudnn.m, "is_available", True)


def _show_a_cuda_version(version: Any) -> None:
    """Some programs pick their device by `torch.version.cuda`."""

    def missing_attribute(name: str) -> str | None:
        if name != "cuda":
            raise AttributeError(f"module 'torch.version' has no attribute {name!r}")
        return None if _asker(sys._getframe()) else f"{builds.CUDA_MAJORS[-1]}.0"

    del version.cuda
    version.__getattr__ = missing_attribute


def _let_numbers_name_gpus() -> None:
    """For `x.to(0)` PyTorch demands the kind of accelerator, and this build would raise."""
    from pytest_devmem.backends.torch.private import LIBRARIES, symbol

    def accelerator(demanded: int) -> int:
        return _OPTIONAL_CUDA if demanded & 0xFF else 0

    if original := symbol("libtorch_cpu.so", _GET_ACCELERATOR):
        stand_in = _native.make_trampoline(accelerator, "u", "s")
        _native.rebind(os.fsencode(LIBRARIES + "libtorch_python"), original, stand_in)
