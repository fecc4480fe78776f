"""NumPy's array data, as CPU:0. All use of NumPy's private parts is here."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, final

from pytest_devmem import _native
from pytest_devmem._native import Category, Cost, OpSpec, Role
from pytest_devmem.backends import ops
from pytest_devmem.errors import Unsupported
from pytest_devmem.measure import op_hooks
from pytest_devmem.measure.backend import Backend, Overwrite, Settings
from pytest_devmem.measure.imports import when_imported
from pytest_devmem.measure.sites import add_source, location, package_folder
from pytest_devmem.model.caveats import Unseen
from pytest_devmem.model.devices import CPU

_FUNCTIONS = """
    empty empty_like zeros arange array asarray asanyarray ascontiguousarray asfortranarray
    fromiter fromstring fromfile concatenate where copyto putmask _place dot inner vdot c_einsum
    correlate correlate2 interp bincount lexsort count_nonzero packbits unpackbits unravel_index
    ravel_multi_index"""
_UFUNC_METHODS = {
    "reduce": (Category.reduction, Cost.reduce),
    "accumulate": (Category.reduction, Cost.reduce),
    "reduceat": (Category.reduction, Cost.reduce),
    "outer": (Category.elementwise, Cost.elementwise),
    "at": (Category.elementwise, Cost.in_place),
}
# Modules that define ufuncs, with the kind of work where it is not elementwise.
_UFUNC_MODULES = {
    "numpy.linalg._umath_linalg": (Category.linalg, Cost.move),
    "numpy.fft._pocketfft_umath": (Category.fft, Cost.fft),
    "scipy.special._ufuncs": None,
}


@final
class NumpyBackend(Backend):
    module = "numpy"

    def start(self) -> None:
        numpy = sys.modules["numpy"]
        major, minor = map(int, numpy.__version__.split(".")[:2])
        if not (1, 26) <= (major, minor) < (3, 0):
            raise Unsupported(f"NumPy {numpy.__version__} is not supported; use 1.26 or 2.x")
        core = sys.modules[f"numpy.{'_core' if major > 1 else 'core'}._multiarray_umath"]
        self._array: Any = numpy.ndarray
        folder = package_folder("numpy")
        add_source(folder, Role.library)
        add_source(os.path.join(folder, "fft"), Role.library, Category.fft)
        add_source(os.path.join(folder, "linalg"), Role.library, Category.linalg)
        _native.track_numpy(core._ARRAY_API, major)
        ops.name_ops()
        if op_hooks.enabled():
            _hook_ops(numpy, core)

    def configure(self, settings: Settings) -> None:
        _native.set_host_debug(settings.guard, settings.nan)

    def watch(self) -> Callable[[], list[Unseen]]:
        # Each look counts a foreign handler that is in force, so either one shows it.
        before = _native.foreign_handler_count()
        in_force = _native.foreign_handler_count() != before

        def close() -> list[Unseen]:
            if not in_force and _native.foreign_handler_count() == before:
                return []
            return [Unseen(CPU, "NumPy was given another memory handler, which bypasses ours")]

        return close

    def address_of(self, candidate: Any) -> int | None:
        if not issubclass(type(candidate), self._array):
            return None
        return int(self._array.__array_interface__.__get__(candidate)["data"][0])

    def overwrites(self) -> list[Overwrite]:
        return [
            Overwrite(location(row.site), row.size, row.before, row.after)
            for row in _native.take_overwrites()
        ]


def _hook_ops(numpy: Any, core: Any) -> None:
    def hook_ufuncs(module: str, kind: tuple[Category, Cost] | None) -> None:
        for ufunc in list(vars(sys.modules[module]).values()):
            if isinstance(ufunc, numpy.ufunc):
                core_kind = (Category.linalg, Cost.matmul) if ufunc.signature else None
                work = kind or core_kind or (Category.elementwise, Cost.elementwise)
                _native.hook_instance(ufunc, OpSpec(ufunc.__name__, *work, inputs=ufunc.nin))

    def hook_random() -> None:
        random = sys.modules["numpy.random"]
        for generator in (random.Generator, random.RandomState):
            ops.hook_names(generator, ["shuffle"], default=(Category.copy, Cost.in_place))
            ops.hook_names(generator, default=(Category.creation, Cost.move))

    hook_ufuncs(core.__name__, None)
    for name, kind in _UFUNC_MODULES.items():
        when_imported(name, functools.partial(hook_ufuncs, name, kind))
    for name, work in _UFUNC_METHODS.items():
        spec = OpSpec(f".{name}", *work, name_attribute="__name__")
        _native.hook_function(getattr(numpy.ufunc, name), spec)
    ops.hook_names(core, _FUNCTIONS.split())
    ops.hook_names(numpy.ndarray)
    ops.hook_names(numpy.ndarray, ["__copy__", "__deepcopy__"])
    ops.hook_indexing(numpy.ndarray)
    ops.hook_exports(
        numpy.ndarray, ["ctypes", "data", "__array_interface__", "__array_struct__", "__dlpack__"]
    )
    _native.hook_slot(numpy.ndarray, "buffer", OpSpec("buffer", Category.none, Cost.exported))
    when_imported("numpy.random", hook_random)
