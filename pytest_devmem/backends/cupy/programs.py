"""CuPy's compiled kernels and FFT plans."""

import functools
import gc
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

import cupy
from cupy.cuda import compiler, driver

from pytest_devmem import _native
from pytest_devmem._native import Category, Cost, OpSpec
from pytest_devmem.backends.cupy import private
from pytest_devmem.backends.cupy.caches import work_areas
from pytest_devmem.measure import op_hooks, scope
from pytest_devmem.measure.backend import Program
from pytest_devmem.measure.imports import when_imported
from pytest_devmem.measure.registry import registry
from pytest_devmem.measure.sites import op_name

_KERNEL = re.compile(r"__global__\s+(?:__launch_bounds__\([^)]*\)\s*)?void\s+(\w+)")
_MEMOS = ("_kernel_memo", "_elementwise_kernel_memo", "_memo", "_cache")
_CUFFT, _NVMATH = "cupy.cuda.cufft", "cupy.fft._fft_nvmath"  # the second from CuPy 14.3
_build = threading.local()


def watch() -> None:
    compile_module, load = compiler._compile_module_with_cache, driver.moduleLoadData

    @functools.wraps(compile_module)
    def compile_and_tell(source: str, *args: Any, **kwargs: Any) -> Any:
        if timer := registry.device_timer:
            timer.pause()
        _build.size, _build.compiled, start = None, False, _native.now_ns()
        try:
            module = compile_module(source, *args, **kwargs)
        finally:
            if timer:
                timer.restart()
        if registry.program_listeners:
            name = ", ".join(dict.fromkeys(_KERNEL.findall(source))) or "module"
            _tell("kernel", name, _build.size, _native.now_ns() - start, not _build.compiled)
        return module

    def load_and_measure(image: bytes) -> Any:
        _build.size = len(image)
        return load(image)

    compiler._compile_module_with_cache = compile_and_tell
    private.intercept(private.DRIVER, "moduleLoadData", load_and_measure)
    for name in ("compile_using_nvrtc", "_compile_using_nvrtc_no_warning", "compile_using_nvcc"):
        if hasattr(compiler, name):
            setattr(compiler, name, _noting_a_compile(getattr(compiler, name)))
    if op_hooks.enabled():
        when_imported(_CUFFT, _hook_plans)
        when_imported(_NVMATH, _hook_nvmath_plans)


def note_compilation() -> None:
    """The module that this thread is building did not come from a cache."""
    _build.compiled = True


def _noting_a_compile(compile_source: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compile_source)
    def compile_and_note(*args: Any, **kwargs: Any) -> Any:
        note_compilation()
        return compile_source(*args, **kwargs)

    return compile_and_note


def _tell(kind: str, name: str, size: int | None, nanoseconds: int, cached: bool) -> None:
    op = op_name(_native.current_op())
    program = Program(kind, name, op, size, 1000 * nanoseconds, cached)
    if not scope.current().computes:
        program = program._replace(size=None, compile_time_ps=None, cached=None)
    for listener in registry.program_listeners:
        listener(program)


def _hook_plans() -> None:
    def built(plan: Any, nanoseconds: int) -> None:
        if registry.device_timer:
            registry.device_timer.restart()  # The whole call went into building the plan.
        shape = getattr(plan, "shape", None) or (getattr(plan, "batch", 1), getattr(plan, "nx", 0))
        size = sum(area.mem.size for area in work_areas(plan))
        _tell("fft_plan", f"{type(plan).__name__}{list(shape)}", size, nanoseconds, False)

    cufft = sys.modules[_CUFFT]
    for plan in (cufft.Plan1d, cufft.PlanNd, cufft.XtPlanNd):
        spec = OpSpec("fft_plan", Category.fft, Cost.none, on_gpu=True, listener=built)
        _native.hook_slot(plan, "init", spec)
        _native.hook_function(getattr(plan, "_create", None), spec)
        cost = Cost.fft if plan is cufft.Plan1d else Cost.move  # its axes are the plan's secret
        _native.hook_function(plan.fft, OpSpec("fft", Category.fft, cost, inputs=1, on_gpu=True))


def _hook_nvmath_plans() -> None:
    module = sys.modules[_NVMATH]
    make_plan = module.CachedFFT.plan

    def plan_and_tell(self: Any, **options: Any) -> None:
        start = _native.now_ns()
        make_plan(self, **options)
        name = f"nvmath.FFT{list(self.operand.shape)}"
        _tell("fft_plan", name, self.workspace.size, _native.now_ns() - start, False)

    module.CachedFFT.plan = plan_and_tell
    spec = OpSpec("fft", Category.fft, Cost.none, on_gpu=True)  # it is given only addresses
    _native.hook_function(module.nvmath_cufft.xt_exec, spec)


def unload_kernels() -> None:
    cupy.clear_memo()
    owners = (cupy.ufunc, cupy.ElementwiseKernel, cupy._core.fusion.Fusion)
    for item in gc.get_objects():
        if issubclass(type(item), owners):
            for name in _MEMOS:
                getattr(item, name, {}).clear()
        elif type(item) is cupy.RawKernel:
            # Its list of kernels, one per device, is not an attribute.
            for held in gc.get_referents(item):
                if type(held) is list and any(isinstance(k, cupy.cuda.Function) for k in held):
                    held[:] = [None] * len(held)
