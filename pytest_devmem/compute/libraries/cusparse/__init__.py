"""cuSPARSE, at the level of CuPy's wrapper: its generic API, and what remains of the legacy one."""

from pytest_devmem.compute.libraries.cusparse.banded import BandedSolves
from pytest_devmem.compute.libraries.cusparse.descriptors import Descriptors
from pytest_devmem.compute.libraries.cusparse.incomplete import IncompleteFactors
from pytest_devmem.compute.libraries.cusparse.legacy import Legacy
from pytest_devmem.compute.libraries.cusparse.products import SparseProducts
from pytest_devmem.compute.libraries.cusparse.with_dense import SparseWithDense
from pytest_devmem.compute.libraries.runner import Runner
from pytest_devmem.compute.libraries.wrappers import Routines


def cusparse_routines(runner: Runner) -> list[Routines]:
    """Every group of stand-ins for cuSPARSE."""
    descriptors = Descriptors(runner)
    generic = SparseWithDense(runner, descriptors), SparseProducts(runner, descriptors)
    return [descriptors, *generic, Legacy(runner), IncompleteFactors(runner), BandedSolves(runner)]
