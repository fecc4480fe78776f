"""cuSOLVER, at the level of CuPy's wrapper, and the C functions that CuPy's own loops call."""

from pytest_devmem.compute.libraries.cusolver.factorisations import Factorisations
from pytest_devmem.compute.libraries.cusolver.sparse import SparseSolves
from pytest_devmem.compute.libraries.cusolver.spectra import Spectra
from pytest_devmem.compute.libraries.runner import Runner
from pytest_devmem.compute.libraries.wrappers import Routines


def cusolver_routines(runner: Runner) -> list[Routines]:
    """Every group of stand-ins for cuSOLVER."""
    return [Factorisations(runner), Spectra(runner), SparseSolves(runner)]
