"""cuFFT's plans. The dry run makes each and sizes its workspace; here its layout is kept too."""

import collections
import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import Any, final

from pytest_devmem.card.cupy.cufft import CALLBACKS
from pytest_devmem.card.cupy.nvmath import SCALING_CODE
from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.card.simulated import StandIn, Symbol
from pytest_devmem.compute.libraries.c_calls import deferring
from pytest_devmem.compute.libraries.fft.callbacks import Callback, is_store, keep_source
from pytest_devmem.compute.libraries.fft.layouts import Layout, Side, store
from pytest_devmem.compute.libraries.operands import (
    BadOperand,
    real_dtype,
    vector,
)
from pytest_devmem.compute.libraries.runner import Runner
from pytest_devmem.compute.libraries.wrappers import guarded
from pytest_devmem.measure.imports import when_imported

# The input's and the output's cudaDataType, by cufftType.
_KINDS = {0x2A: (0, 4), 0x2C: (4, 0), 0x29: (4, 4), 0x6A: (1, 5), 0x6C: (5, 1), 0x69: (5, 5)}
_BOOKKEEPING = """
    cufftCreate cufftGetVersion cufftSetAutoAllocation cufftSetStream cufftSetWorkArea
    create get_version set_auto_allocation set_stream set_work_area""".split()


@dataclasses.dataclass
class _Plan:
    """Its callbacks are set before its layout is."""

    layout: Layout | None = None
    load: Callback | None = None
    store: Callback | None = None
    scale: int = 0  # the address of a factor for each output


def _integers(address: int, count: int, dtype: str) -> list[int] | None:
    return vector(address, count, dtype).tolist() if address else None


def _sides(kind: int) -> tuple[int, int]:
    if kind not in _KINDS:
        raise BadOperand(f"{kind} is not the type of an FFT")
    return _KINDS[kind]


def _layout_1d(points: int, kind: int, batch: int, work_size: int) -> Layout:
    return Layout([points], batch, *map(Side, _sides(kind)))


def _layout_many(rank: int, shape: int, *rest: int) -> Layout:
    inembed, istride, idist, onembed, ostride, odist, kind, batch, _ = rest
    source = Side(_sides(kind)[0], _integers(inembed, rank, "i4"), istride, idist)
    target = Side(_sides(kind)[1], _integers(onembed, rank, "i4"), ostride, odist)
    return Layout(vector(shape, rank, "i4").tolist(), batch, source, target)


def _layout_xt(rank: int, shape: int, *rest: int) -> Layout:
    inembed, istride, idist, itype, onembed, ostride, odist, otype, batch, _, _ = rest
    source = Side(itype, _integers(inembed, rank, "i8"), istride, idist)
    target = Side(otype, _integers(onembed, rank, "i8"), ostride, odist)
    return Layout(vector(shape, rank, "i8").tolist(), batch, source, target)


def _layout_nvmath(rank: int, shape: Sequence[int], *rest: Any) -> Layout:
    inembed, istride, idist, itype, onembed, ostride, odist, otype, batch, _ = rest
    source = Side(itype, inembed or None, istride, idist)
    return Layout(shape, batch, source, Side(otype, onembed or None, ostride, odist))


_LAYOUTS: dict[str, StandIn] = {
    "cufftMakePlan1d": _layout_1d,
    "cufftMakePlanMany": _layout_many,
    "cufftXtMakePlanMany": _layout_xt,
}


@final
class Cufft:
    """The plans of one process, by their handles."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._plans: dict[int, _Plan] = collections.defaultdict(_Plan)

    def symbol(self, name: str, dry: Symbol | None) -> Symbol | None:
        """The stand-in for a C function and the codes of its arguments, given the dry run's."""
        if dry is None or name in _BOOKKEEPING:
            return dry
        if name.startswith("cufftExec") or name == "cufftXtExec":
            return deferring(guarded(name, self._execute)), "ippi"
        if name == "cufftDestroy":
            return self._destroy, "i"
        if name in _LAYOUTS:
            return deferring(functools.partial(self._make, _LAYOUTS[name], dry[0])), dry[1]
        return None

    def function(self, name: str, dry: StandIn | None) -> StandIn | None:
        """The stand-in for a function of `nvmath.bindings.cufft`, given the dry run's."""
        if dry is None or name in _BOOKKEEPING:
            return dry
        served: dict[str, StandIn] = {
            "xt_make_plan_many": functools.partial(self._make, _layout_nvmath, dry),
            "xt_exec": guarded("cufft.xt_exec", self._execute),
            "xt_set_jit_callback": self._set_scale,
            "destroy": self._destroy,
        }
        return served.get(name)

    def serve_callbacks(self, cufft: Any) -> None:
        """Serves callbacks that are given as source, which CuPy has from version 14."""

        def keep_sources() -> None:
            vars(sys.modules[CALLBACKS])["_compile_with_cache_cuda"] = keep_source

        if hasattr(cufft, "setJITCallback"):
            cufft.setJITCallback = self._set_callback
            when_imported(CALLBACKS, keep_sources)

    def _make(self, layout: StandIn, dry: StandIn, plan: int, *arguments: object) -> object:
        self._plans[plan].layout = layout(*arguments)
        return dry(plan, *arguments)

    def _set_callback(self, plan: int, name: str, code: bytes, kind: int, data: int) -> None:
        callback = Callback.compile(name, code, kind, data)
        setattr(self._plans[plan], "store" if is_store(kind) else "load", callback)

    def _set_scale(
        self, plan: int, name: object, code: object, size: int, kind: int, data: Sequence[int]
    ) -> None:
        if code != SCALING_CODE or not is_store(kind):
            raise not_simulated("an FFT callback that is given as LTO IR")
        self._plans[plan].scale = data[0]

    def _destroy(self, plan: int) -> None:
        self._plans.pop(plan, None)

    def _execute(self, handle: int, source: int, target: int, direction: int) -> None:
        plan = self._plans.get(handle, _Plan())
        if (layout := plan.layout) is None:
            raise BadOperand("the plan was destroyed, or was never made")
        values = layout.view(layout.source, source, source == target)
        out = layout.view(layout.target, target, source == target)
        factors = [vector(plan.scale, 1, real_dtype(out.dtype))] if plan.scale else []

        def work() -> None:
            result = layout.transform(plan.load.load(values) if plan.load else values, direction)
            for factor in factors:
                result *= factor
            (plan.store.store if plan.store else store)(out, result)

        kept = [out] if plan.store else []  # A callback need not write every item of the output.
        self._runner.run(work, reads=[values, *factors, *kept], writes=[out])
