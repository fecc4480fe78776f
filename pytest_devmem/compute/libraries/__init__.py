"""NVIDIA's libraries, computed by NumPy and SciPy on the emulated card's memory.

Handles, versions and workspace sizes stay with the dry run's stand-ins, so that a test allocates
the same bytes with and without values. Any other call is either computed here or not simulated.
"""

import functools
import re
import sys
from typing import Any, final

from pytest_devmem.card.simulated import SimulatedCard, StandIn, Symbol
from pytest_devmem.compute.libraries.c_calls import deferring, raise_deferred
from pytest_devmem.compute.libraries.cub import serve_cub
from pytest_devmem.compute.libraries.cublas.products import Products
from pytest_devmem.compute.libraries.cublas.solves import Solves
from pytest_devmem.compute.libraries.cublas.vectors import Vectors
from pytest_devmem.compute.libraries.curand import Curand
from pytest_devmem.compute.libraries.cusolver.factorisations import Factorisations
from pytest_devmem.compute.libraries.cusolver.loops import LOOP_ARGUMENTS, Loop
from pytest_devmem.compute.libraries.cusolver.sparse import SparseSolves
from pytest_devmem.compute.libraries.cusolver.spectra import Spectra
from pytest_devmem.compute.libraries.cusparse.banded import BandedSolves
from pytest_devmem.compute.libraries.cusparse.descriptors import Descriptors
from pytest_devmem.compute.libraries.cusparse.incomplete import IncompleteFactors
from pytest_devmem.compute.libraries.cusparse.legacy import Legacy
from pytest_devmem.compute.libraries.cusparse.products import SparseProducts
from pytest_devmem.compute.libraries.cusparse.with_dense import SparseWithDense
from pytest_devmem.compute.libraries.fft.plans import Cufft
from pytest_devmem.compute.libraries.generators import serve_generators
from pytest_devmem.compute.libraries.runner import Runner
from pytest_devmem.compute.libraries.thrust import serve_thrust
from pytest_devmem.compute.libraries.wrappers import Routines, guarded
from pytest_devmem.measure.imports import when_imported

_TITLES = {"cublas": "cuBLAS", "cusolver": "cuSOLVER", "cusparse": "cuSPARSE", "curand": "cuRAND"}
_GENERATORS, _CUFFT = "cupy.random._generator_api", "cupy.cuda.cufft"
_STATUS_ERRORS = {_CUFFT: "CuFFTError", "cupy_backends.cuda.libs.cusolver": "CUSOLVERError"}
# Calls that change no value: those are left to the dry run.
_BOOKKEEPING = re.compile(
    r"_?getVersion\w*|_get_cuda_build_version|getProperty"
    r"|[gs]et(PointerMode|MathMode|Stream)|spSetStream"
    r"|(create|destroy)(Params|MatDescr|\w+Info)?|spCreate|spDestroy|sp\w+_(create|destroy)Descr"
    r"|setMat(FillMode|DiagType)|x\w+jSet(Tolerance|MaxSweeps|SortEig)"
    r"|\w+_bufferSize(Ext)?"
)
# Served calls that queue no work, and so may be made while a stream is being captured.
_DESCRIBES = re.compile(r"create(?!Identity)\w+|destroy\w+|set\w+|\w+[a-z][GS]et([A-Z]\w+)?")


@final
class Libraries:
    """Gives the stand-in for each function of each library. None leaves it unsimulated."""

    def __init__(self, card: SimulatedCard) -> None:
        self._runner = runner = Runner(card)
        self._cufft = Cufft(runner)
        descriptors = Descriptors(runner)
        generic = SparseWithDense(runner, descriptors), SparseProducts(runner, descriptors)
        legacy = Legacy(runner), IncompleteFactors(runner), BandedSolves(runner)
        self._routines: dict[str, list[Routines]] = {
            "cublas": [Vectors(runner), Products(runner), Solves(runner)],
            "cusolver": [Factorisations(runner), Spectra(runner), SparseSolves(runner)],
            "cusparse": [descriptors, *generic, *legacy],
            "curand": [Curand(runner)],
        }

    def function(self, library: str, name: str, dry: StandIn | None) -> StandIn | None:
        """For a function of one of CuPy's or nvmath's wrappers, given the dry run's stand-in."""
        if library == "nvmath.cufft":
            return self._cufft.function(name, dry)
        served = self._find(library, name)
        if served is None:
            return dry if _BOOKKEEPING.fullmatch(name) else None
        return _as_wrapper(library, name, served)

    def symbol(self, name: str, dry: Symbol | None) -> Symbol | None:
        """For a C function: the stand-in and the codes of its arguments, given the dry run's."""
        if name.startswith("cufft"):
            return self._cufft.symbol(name, dry)
        routine = name.removeprefix("cusolverDn").lower()
        if routine[1:] in LOOP_ARGUMENTS and (served := self._find("cusolver", routine)):
            codes = LOOP_ARGUMENTS[routine[1:]]
            loop = Loop(self._runner, served, codes)
            return deferring(_as_wrapper("cusolver", routine, loop.step)), codes
        return dry if name.startswith("cusparseGetError") else None

    def patch_cupy(self, cupy: Any) -> None:
        """Serves what is linked into CuPy itself, once the dry run has patched it."""
        serve_cub(cupy.cuda.cub, self._runner)
        serve_thrust(cupy.cuda.thrust, self._runner)
        when_imported(_GENERATORS, lambda: self._serve_generators(cupy))
        when_imported(_CUFFT, lambda: self._cufft.serve_callbacks(sys.modules[_CUFFT]))
        # CuPy turns a failing status into one of these errors, on its way out of C.
        for module, error in _STATUS_ERRORS.items():
            when_imported(module, functools.partial(_raise_deferred_from, module, error))

    def _serve_generators(self, cupy: Any) -> None:
        bit_generator = cupy.random._bit_generator._cuRANDGenerator
        serve_generators(sys.modules[_GENERATORS], bit_generator, self._runner)

    def _find(self, library: str, name: str) -> StandIn | None:
        return next(filter(None, (group.find(name) for group in self._routines[library])), None)


def _raise_deferred_from(module: str, error: str) -> None:
    raise_deferred(getattr(sys.modules[module], error), "__init__")


def _as_wrapper(library: str, name: str, served: StandIn) -> StandIn:
    """Adds what CuPy's wrapper does before it calls the library."""

    def unless_capturing(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if sys.modules["cupy"].cuda.get_current_stream().is_capturing():
            raise NotImplementedError(
                f"calling {_TITLES[library]} API during stream capture is currently unsupported"
            )
        return served(*args, **kwargs)

    return guarded(f"{library}.{name}", served if _DESCRIBES.fullmatch(name) else unless_capturing)
