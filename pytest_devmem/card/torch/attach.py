"""Puts the simulated card under PyTorch's CUDA build, before or after it has been imported."""

import functools
import os
import sys
from typing import Any

from pytest_devmem import _native
from pytest_devmem.backends.torch import builds
from pytest_devmem.card import free_memory
from pytest_devmem.card.doubts import unsimulated
from pytest_devmem.card.simulated import SimulatedCard
from pytest_devmem.card.torch import other_builds
from pytest_devmem.card.torch.calls import Calls
from pytest_devmem.errors import Unsupported
from pytest_devmem.measure.imports import is_loaded, when_imported
from pytest_devmem.measure.registry import registry

# Everything of NVIDIA's that could reach a card. The profiling interface reaches none alone.
_NVIDIA = """
    cuda[A-Z]* __cuda* cu[A-Z]* cublas* cudnn* cufft* curand* cusolver* cusparse* cudss* nccl*
    nvrtc* nvml* nvshmem*"""
_TEXT_AND_VERSIONS = """
    cu*GetErrorString cusparseGetErrorName cudnnGetLastErrorString ncclGetErrorString
    ncclGetVersion"""
_USED_TOO_EARLY = (
    "PyTorch used CUDA before the dry run could start. Use it from tests or conftest.py, "
    "not from a plugin or sitecustomize"
)


def check_unused() -> None:
    """A bare `import torch` does no harm, but what it has from a real card cannot be moved."""
    if is_loaded("torch") and not builds.why_not_traced():
        tracked = any(backend.module == "torch" for backend in registry.active)
        if tracked or sys.modules["torch"].cuda.is_initialized():
            raise Unsupported(_USED_TOO_EARLY)


def attach(card: SimulatedCard) -> None:
    """Waits for PyTorch's import."""
    calls = Calls()
    when_imported("torch._C", functools.partial(_attach, calls, card))
    when_imported("torch", functools.partial(_finish, calls, card))
    early = is_loaded("torch") and not builds.why_not_traced()
    # PyTorch counts the GPUs only once, so a count from before now is there to stay.
    if early and sys.modules["torch"]._C._cuda_getDeviceCount() != card.shared.gpus:
        raise Unsupported(_USED_TOO_EARLY)


def _attach(calls: Calls, card: SimulatedCard) -> None:
    if builds.why_not_traced():
        return
    # A run with no PyTorch is spared these imports.
    from pytest_devmem.card.torch import (
        device,
        distributed,
        inductor,
        libraries,
        nccl,
        runtime,
        triton,
    )

    # PyTorch would store the compiler's made-up code, for a later run on a card to load.
    os.environ["USE_PYTORCH_KERNEL_CACHE"] = "0"
    cuda = builds.cuda_release()
    calls.leave_unsimulated(_NVIDIA)
    calls.keep(_TEXT_AND_VERSIONS)
    _native.add_runtime_stand_ins(card.shared)
    device.install(calls, card, cuda)
    job = distributed.Ranks(card)
    runtime.install(calls, card, cuda, job)
    libraries.install(calls, card)
    nccl.install(calls, card, job)
    triton.install(card)
    inductor.install(card)
    free_memory.watch_torch()
    folder = os.path.join(os.path.dirname(sys.modules["torch._C"].__file__ or ""), "lib", "")
    calls.functions.add(card.values.lend)
    _native.attach_to_torch(os.fsencode(folder), card.values.lend)
    when_imported("torch.cuda", functools.partial(_replace_nvml, card), first=True)


def _finish(calls: Calls, card: SimulatedCard) -> None:
    if builds.why_not_traced():
        other_builds.install()
        return
    from pytest_devmem.backends.torch.private import never_compiled
    from pytest_devmem.card.torch import autograd

    autograd.install()
    _stall_at_sleeps(card)
    for function in calls.functions:
        never_compiled(function)
    if card.engine:
        card.engine.patch("torch")


def _stall_at_sleeps(card: SimulatedCard) -> None:
    """Tests keep a stream busy with `_sleep`, and expect `record_stream` to hold blocks back."""
    torch: Any = sys.modules["torch"]
    sleep = torch._C._cuda_sleep

    def stalling(cycles: int) -> None:
        sleep(cycles)
        card.streams.stall(torch.cuda.current_stream().cuda_stream)

    torch._C._cuda_sleep = stalling


def _replace_nvml(card: SimulatedCard) -> None:
    """PyTorch reaches NVML from Python: for a card's sensors, and to count GPUs before any use."""
    cuda: Any = sys.modules["torch.cuda"]
    cuda._device_count_nvml = lambda: card.shared.gpus
    cuda._get_pynvml_handler = unsimulated("NVML")
