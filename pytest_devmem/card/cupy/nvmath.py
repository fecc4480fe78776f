"""nvmath-python's FFT, which cupy.fft prefers from CuPy 14.3.

Its own code decides the copies, the workspace's life and the result's layout. Only its calls into
cuFFT and the driver are replaced.
"""

import contextlib
import functools
import sys
import threading
from types import SimpleNamespace
from typing import Any, final

from pytest_devmem import _native
from pytest_devmem.card.cupy.cufft import Cufft
from pytest_devmem.card.cupy.standins import expect, ignore, replace_all
from pytest_devmem.card.doubts import not_simulated, unsimulated
from pytest_devmem.card.simulated import SimulatedCard, StandIn
from pytest_devmem.card.workspaces import models
from pytest_devmem.card.workspaces.cufft import xt_plan
from pytest_devmem.measure.imports import when_imported

_FFT, _CUPY_SIDE = "nvmath.fft.fft", "cupy.fft._fft_nvmath"
_SCOPES = "nvmath._internal.cuda_scopes"
# Each of these bindings is stopped where its use begins, as its handle is made.
_OTHER_LIBRARIES = "cublas cublasLt cudss curand cusolverDn cusolverSp cusparse cutensor".split()
_SUPPORTED = "1.1."
SCALING_CODE = b"\0"  # stands for the compiled callback with which CuPy scales an FFT's output


def install(cufft: Cufft, card: SimulatedCard) -> None:
    """Patches each of nvmath's modules if and when it is imported."""
    when_imported(_FFT, lambda: _patch_nvmath(cufft, card), first=True)
    when_imported(_CUPY_SIDE, _patch_cupy, first=True)
    when_imported(_SCOPES, lambda: _replace(_SCOPES, "ThreadLocalCudaScopes", _NoScopes))
    for library in _OTHER_LIBRARIES:
        module = f"nvmath.bindings.{library}"
        name = "create_generator" if library == "curand" else "create"
        when_imported(
            module, functools.partial(_replace, module, name, unsimulated(f"{module}.{name}"))
        )


def _replace(module: str, name: str, stand_in: object) -> None:
    setattr(sys.modules[module], name, stand_in)


@final
class _NoScopes:
    """Every operation of nvmath's on a GPU starts with a scope. Only the FFT's is simulated."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        __tracebackhide__ = True
        raise not_simulated("an operation of nvmath-python other than its FFT")


def _version() -> str:
    import importlib.metadata

    return importlib.metadata.version("nvmath-python")


@final
class _Bindings:
    """Each method stands in for the function of that name in nvmath.bindings.cufft."""

    destroy = set_stream = set_auto_allocation = staticmethod(ignore)
    set_work_area = xt_set_jit_callback = staticmethod(ignore)

    def __init__(self, cufft: Cufft) -> None:
        self._cufft = cufft
        self.thread = threading.local()  # Its `planned` is the workspace of its newest plan.

    def get_version(self) -> int:
        return self._cufft.version

    def create(self) -> int:
        return _native.new_handle()

    def xt_make_plan_many(self, plan: int, rank: int, shape: list[int], *rest: int) -> int:
        _, _, _, source, _, _, _, target, batch, kind = rest
        self.thread.planned = workspace = xt_plan(batch, shape, source, target, kind)
        return workspace.estimate

    def xt_exec(self, plan: int, source: int, target: int, direction: int) -> None:
        self._cufft.execute(plan, source, target)


@final
class _Scopes:
    """Stands for a device's scope, and for a launch's, which needs no event here."""

    def __init__(self, device: int, blocking: bool) -> None:
        self.local = self
        self.device_scope = sys.modules["cupy"].cuda.Device(device)

    def launch_scope(self, *args: object, **kwargs: object) -> Any:
        return contextlib.nullcontext((None, SimpleNamespace(data=None)))


def _patch_nvmath(cufft: Cufft, card: SimulatedCard) -> None:
    if not _version().startswith(_SUPPORTED):
        return
    import cupy
    from nvmath.internal import package_ifc, tensor_ifc_cupy, utils

    fft: Any = sys.modules[_FFT]
    bindings = _Bindings(cufft)
    real_resolver = fft.create_stream_resolver_for_stateful_api

    def hold(stream: Any) -> Any:
        stream = stream or cupy.cuda.get_current_stream()
        device = cupy.cuda.runtime.getDevice()
        return package_ifc.StreamHolder(
            ctx=stream, device_id=device, external=stream, obj=None, package="cupy", ptr=stream.ptr
        )

    def resolver(**facts: Any) -> Any:
        if facts["execution_space"] != "cuda":
            return real_resolver(**facts)
        if facts["operand_package"] != "cupy":
            raise not_simulated(f"nvmath's FFT of a {facts['operand_package']} array")
        return hold

    def find(name: str) -> StandIn | None:
        return card.function("nvmath.cufft", name, getattr(bindings, name, None))

    replace_all(fft.cufft, find, in_c=lambda name: False)
    fft.ThreadLocalCudaScopes = _Scopes
    fft.create_stream_resolver_for_stateful_api = resolver
    _announce_workspaces(fft.Workspace, bindings)
    utils.device_ctx = cupy.cuda.Device
    tensor_ifc_cupy.CupyTensor.copy_ = lambda self, src, stream_holder: cupy.copyto(
        self.tensor, src.tensor
    )


def _announce_workspaces(holder_type: Any, bindings: _Bindings) -> None:
    """nvmath gives a plan's size to its holder at once, and allocates when the plan is run."""
    set_size, enter = holder_type.set_size, holder_type.__enter__
    # Plans of one size can differ in their bounds, so each is known by its holder's id.
    planned: dict[int, models.Workspace] = {}

    def set_modelled_size(holder: Any, size: int) -> None:
        planned.pop(id(holder), None)
        workspace = vars(bindings.thread).pop("planned", None)
        if workspace and workspace.estimate == size:
            planned[id(holder)] = workspace
        set_size(holder, size)

    def enter_as_estimate(holder: Any) -> Any:
        if holder.ptr is None and holder.size and id(holder) in planned:
            expect(planned[id(holder)])
        return enter(holder)

    holder_type.set_size, holder_type.__enter__ = set_modelled_size, enter_as_estimate


def _patch_cupy() -> None:
    module: Any = sys.modules[_CUPY_SIDE]

    def decline(*args: object, **kwargs: object) -> None:
        """CuPy's own path follows, which gives the right shapes but other allocations."""
        not_simulated(f"this FFT through nvmath-python {_version()}")

    def scaling_code(dtype: Any, architecture: object) -> bytes:
        # The scale factor is allocated next. With a cuFFT before 11.3 it never is.
        size = dtype.itemsize // (2 if dtype.kind == "c" else 1)
        expect(models.Workspace(size, 0, size, "cuFFT scale factor"))
        return SCALING_CODE

    if not _version().startswith(_SUPPORTED):
        module._try_use_nvmath = decline
        return
    module._warn_fallback = decline
    module._supports_lto_callbacks = lambda: True
    module._get_scaling_ltoir = scaling_code
