"""cuFFT, at its C interface, so that CuPy's own plans and plan cache run."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any, final

from pytest_devmem import _native
from pytest_devmem.card.cupy.standins import expect, ignore
from pytest_devmem.card.doubts import unsimulated
from pytest_devmem.card.simulated import Symbol
from pytest_devmem.card.values import Values
from pytest_devmem.card.workspaces import cufft
from pytest_devmem.card.workspaces.models import Workspace
from pytest_devmem.measure.imports import when_imported

CALLBACKS = "cupy.fft._callback"
_DOUBLE_PLANS = (0x69, 0x6A, 0x6C)  # Z2Z, D2Z, Z2D
_COMPLEX_PLANS = (0x29, 0x69)  # C2C, Z2Z
_INVALID_SIZE = 8


def _typed_workspace(batch: int, shape: Sequence[int], kind: int) -> Workspace:
    """For a plan of a cufftType."""
    complex_size = 16 if kind in _DOUBLE_PLANS else 8
    return cufft.plan(batch, shape, complex_size, real=kind not in _COMPLEX_PLANS)


def _leave_out_legacy_callbacks() -> None:
    """CuPy would build a module with cuFFT linked into it. Only that code looks for nvcc here."""
    vars(sys.modules[CALLBACKS])["get_nvcc_path"] = unsimulated("a legacy callback of cuFFT")


@final
class Cufft:
    """A cuFFT that sizes the work areas of its plans, and transforms nothing."""

    def __init__(self, cuda_version: int, values: Values) -> None:
        self.version = 12000 if cuda_version >= 13000 else 11400
        self._values = values

    def symbol(self, name: str) -> Symbol | None:
        """The stand-in for a C function, and the codes of its arguments."""
        if name.startswith("cufftExec") or name == "cufftXtExec":
            return self.execute, "ppp"
        if name[5:] in ("Destroy", "SetAutoAllocation", "SetStream", "SetWorkArea"):
            return ignore, ""
        others: dict[str, Symbol] = {
            "cufftCreate": (self._create, "p"),
            "cufftGetVersion": (self._get_version, "p"),
            "cufftMakePlan1d": (self._plan_1d, "iiiip"),
            "cufftMakePlanMany": (self._plan_many, "iippiipiiiip"),
            "cufftXtMakePlanMany": (self._plan_xt, "iippppipppippi"),
        }
        return others.get(name)

    def patch(self, module: Any) -> None:
        """Makes callbacks unsimulated in CuPy's wrapper, once that is loaded."""
        if hasattr(module, "setJITCallback"):
            module.setJITCallback = unsimulated("cufft.setJITCallback")
        when_imported(CALLBACKS, _leave_out_legacy_callbacks)

    def _create(self, plan: int) -> None:
        ctypes.c_int.from_address(plan).value = _native.new_handle() % 2**31 + 1

    def _get_version(self, version: int) -> None:
        ctypes.c_int.from_address(version).value = self.version

    def execute(self, plan: int, source: int, target: int) -> None:
        """Notes what a transform would write."""
        self._values.drop_upload(source)  # complex-to-real transforms overwrite their input
        self._values.drop_upload(target)

    def _size(
        self,
        model: Callable[..., Workspace],
        result: int,
        batch: int,
        shape: list[int],
        *types: int,
    ) -> int:
        if not shape or min(batch, *shape) < 1:
            return _INVALID_SIZE
        workspace = model(batch, shape, *types)
        ctypes.c_size_t.from_address(result).value = workspace.estimate
        expect(workspace)
        return 0

    def _plan_1d(self, plan: int, points: int, kind: int, batch: int, result: int) -> int:
        return self._size(_typed_workspace, result, batch, [points], kind)

    def _plan_many(self, plan: int, rank: int, shape: int, *rest: int) -> int:
        kind, batch, result = rest[-3:]
        sizes = list((ctypes.c_int * rank).from_address(shape))
        return self._size(_typed_workspace, result, batch, sizes, kind)

    def _plan_xt(self, plan: int, rank: int, shape: int, *rest: int) -> int:
        _, _, _, source, _, _, _, target, batch, result, kind = rest
        sizes = list((ctypes.c_longlong * rank).from_address(shape))
        return self._size(cufft.xt_plan, result, batch, sizes, source, target, kind)
