"""Where CuPy's ops can be seen."""

import os
import sys

import cupy
from cupy import _core
from cupy._core import _gufuncs, _reduction, fusion, new_fusion

from pytest_devmem import _native
from pytest_devmem._native import Category, Cost, OpSpec, Role
from pytest_devmem.backends import ops
from pytest_devmem.measure import op_hooks
from pytest_devmem.measure.imports import when_imported
from pytest_devmem.measure.sites import add_source, package_folder

_FOLDERS = {
    "fft": Category.fft,
    "linalg": Category.linalg,
    "random": Category.creation,
    "_creation": Category.creation,
    "_sorting/sort.py": Category.sort,
}
_GENERATOR = "cupy.random._generator_api"
_FUNCTIONS = "array ascontiguousarray asfortranarray dot matmul tensordot_core concatenate_method"


def install() -> None:
    folder = package_folder("cupy")
    add_source(folder, Role.library)
    for path, category in _FOLDERS.items():
        add_source(os.path.join(folder, path), Role.library, category)
    for package in ("cupyx", "cupy_backends", "nvmath"):
        add_source(os.path.join(os.path.dirname(folder), package, ""), Role.library)
    if op_hooks.enabled():
        _hook_ops()


def _hook_ops() -> None:
    def calls(
        kind: type, category: Category, cost: Cost, *, name: str = "name", inputs: int = -1
    ) -> None:
        eager = kind not in (fusion.Fusion, new_fusion.Fusion)
        spec = OpSpec(
            "", category, cost, inputs=inputs, name_attribute=name, eager=eager, on_gpu=True
        )
        _native.hook_slot(kind, "call", spec)

    calls(cupy.ufunc, Category.elementwise, Cost.elementwise)
    calls(_reduction._SimpleReductionKernel, Category.reduction, Cost.reduce, inputs=1)
    calls(_gufuncs._GUFunc, Category.linalg, Cost.matmul, name="__name__", inputs=2)
    # These may write to any argument that they take raw.
    for kernel in (cupy.ElementwiseKernel, cupy.ReductionKernel, cupy.RawKernel):
        calls(kernel, Category.kernel, Cost.opaque)
    for kernel in (fusion.Fusion, new_fusion.Fusion, cupy.cuda.Function):
        calls(kernel, Category.kernel, Cost.opaque)

    base = cupy.ndarray.__base__
    ops.hook_exports(base, ["data", "cstruct"], Cost.address)
    ops.hook_exports(base, ["__cuda_array_interface__", "__dlpack__", "toDlpack"])
    ops.hook_names(base, on_gpu=True)
    ops.hook_names(_core, _FUNCTIONS.split(), on_gpu=True)
    ops.hook_indexing(cupy.ndarray, on_gpu=True)
    # Depending on the Cython that built it, `@` is a method or a bare slot.
    matmul = OpSpec("matmul", Category.linalg, Cost.matmul, on_gpu=True)
    if not _native.hook_function(base.__matmul__, matmul):
        _native.hook_slot(cupy.ndarray, "matmul", matmul)
    when_imported(_GENERATOR, _hook_generator)


def _hook_generator() -> None:
    generator = sys.modules[_GENERATOR].Generator
    ops.hook_names(generator, default=(Category.creation, Cost.move), on_gpu=True)
