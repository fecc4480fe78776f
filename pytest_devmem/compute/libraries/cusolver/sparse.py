"""cuSOLVER's direct solves of sparse systems."""

from collections.abc import Callable
from typing import Any, final

import numpy

from pytest_devmem.compute.libraries.cusparse.matrices import legacy_csr
from pytest_devmem.compute.libraries.operands import DType, vector
from pytest_devmem.compute.libraries.wrappers import Routines

_REGULAR = -1


def _superlu(system: Any, **settings: object) -> Any:
    """Raises RuntimeError for a singular system."""
    import scipy.sparse.csgraph
    import scipy.sparse.linalg

    # SuperLU can crash on a matrix whose pattern alone makes it singular.
    if scipy.sparse.csgraph.structural_rank(system.tocsr()) < system.shape[0]:
        raise RuntimeError("the matrix is singular")
    return scipy.sparse.linalg.splu(system.tocsc(), **settings)


def _factor_general(system: Any) -> tuple[Any, Any]:
    factors = _superlu(system)
    return factors, abs(factors.U.diagonal())


def _factor_positive(system: Any) -> tuple[Any, Any]:
    """Only the lower triangle counts. With no pivoting, U's diagonal shows if it is positive."""
    import scipy.sparse

    whole = scipy.sparse.tril(system) + scipy.sparse.tril(system, -1).conj().T
    factors = _superlu(
        whole, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}
    )
    pivoted = (factors.perm_r != factors.perm_c).any()  # it does so only past a zero
    return factors, numpy.sqrt(numpy.maximum(factors.U.diagonal().real, 0)) * (not pivoted)


@final
class SparseSolves(Routines):
    """Both are served by SuperLU. `singularity`, on the host, gets the first small pivot or -1."""

    def csrlsvqr(self, dtype: DType, *arguments: Any) -> None:
        self._solve(_factor_general, dtype, *arguments)

    def csrlsvchol(self, dtype: DType, *arguments: Any) -> None:
        self._solve(_factor_positive, dtype, *arguments)

    def _solve(
        self, factor: Callable[[Any], tuple[Any, Any]], dtype: DType, handle: int, *rest: Any
    ) -> None:
        m, nnz, _, values, offsets, columns, b, tolerance, _, x, singularity = rest
        system = legacy_csr(m, m, nnz, offsets, columns, values, dtype)
        side, out = vector(b, m, dtype), vector(x, m, dtype)
        report = self._runner.on_host(singularity, 1, numpy.int32)

        def work() -> int:
            loaded = system.load()
            try:
                factors, pivots = factor(loaded)
            except RuntimeError:  # exactly singular, at a pivot that SuperLU does not name
                out.fill(numpy.nan)
                return 0
            out[...] = factors.solve(side)
            small = numpy.flatnonzero(pivots <= tolerance)
            return int(small[0]) if small.size else _REGULAR

        found = self._runner.fetch(work, reads=[side, *system.operands()], writes=[out])
        report.fill(_REGULAR if found is None else found)
