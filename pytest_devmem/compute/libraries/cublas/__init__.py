"""cuBLAS, at the level of CuPy's wrapper. Its matrices are column-major."""

from pytest_devmem.compute.libraries.cublas.products import Products
from pytest_devmem.compute.libraries.cublas.solves import Solves
from pytest_devmem.compute.libraries.cublas.vectors import Vectors
from pytest_devmem.compute.libraries.runner import Runner
from pytest_devmem.compute.libraries.wrappers import Routines


def cublas_routines(runner: Runner) -> list[Routines]:
    """Every group of stand-ins for cuBLAS."""
    return [Vectors(runner), Products(runner), Solves(runner)]
