"""The calls of cuSPARSE's generic API that take one sparse operand, and dense ones."""

from typing import final

import numpy

from pytest_devmem.compute.libraries.cusparse.descriptors import Descriptors
from pytest_devmem.compute.libraries.cusparse.matrices import (
    Sparse,
    check_indices,
    check_shape,
    compress,
)
from pytest_devmem.compute.libraries.operands import (
    CONJUGATE_TRANSPOSE,
    Array,
    cuda_dtype,
    operate,
    stored_shape,
    vector,
    wide_dtype,
)
from pytest_devmem.compute.libraries.runner import Runner
from pytest_devmem.compute.libraries.wrappers import Routines


def _operate(operation: int, values: Sparse) -> Sparse:
    if operation == CONJUGATE_TRANSPOSE:
        values = values.conj()
    return values.T if operation else values


def _substitute(system: Sparse, upper: bool, unit_diagonal: bool, x: Array) -> None:
    """Solves with one triangle of the system, in place."""
    import scipy.sparse.linalg

    strict = (scipy.sparse.triu(system, 1) if upper else scipy.sparse.tril(system, -1)).tocsr()
    diagonal = numpy.ones(len(x), x.dtype) if unit_diagonal else system.diagonal()
    if x.size and diagonal.all() and numpy.isfinite(diagonal).all():
        whole = scipy.sparse.csr_matrix(strict + scipy.sparse.diags(diagonal))
        x[...] = scipy.sparse.linalg.spsolve_triangular(whole, x, lower=not upper)
        return
    # SciPy refuses a zero pivot. A card divides by it, which spoils only the rows that follow.
    offsets = strict.indptr.tolist()
    for row in reversed(range(len(x))) if upper else range(len(x)):
        entries = slice(offsets[row], offsets[row + 1])
        x[row] = (x[row] - strict.data[entries] @ x[strict.indices[entries]]) / diagonal[row]


@final
class SparseWithDense(Routines):
    """Products, triangular solves and conversions. The workspaces are not used."""

    def __init__(self, runner: Runner, descriptors: Descriptors) -> None:
        super().__init__(runner)
        self._sparse, self._dense = descriptors.sparse, descriptors.dense

    def gather(self, handle: int, dense: int, sparse: int) -> None:
        source, target = self._dense[dense].view()[:, 0], self._sparse[sparse]
        indices, out = target.major, target.values

        def work() -> None:
            check_indices(indices, source.size)
            out[...] = source[indices]

        self._runner.run(work, reads=[source, indices], writes=[out])

    def spVV(self, handle: int, op_x: int, sparse: int, dense: int, *rest: int) -> None:
        result, compute_type, _ = rest
        x, y = self._sparse[sparse], self._dense[dense].view()[:, 0]
        indices, values, out = x.major, x.values, vector(result, 1, cuda_dtype(compute_type))

        def work() -> None:
            check_indices(indices, y.size)
            left = values.astype(wide_dtype(out.dtype))
            out[...] = (left.conj() if op_x == CONJUGATE_TRANSPOSE else left) @ y[indices]

        self._runner.run(work, reads=[indices, values, y], writes=[out])

    def spMV(self, handle: int, op_a: int, *rest: int) -> None:
        self.spMM(handle, op_a, 0, *rest)

    def spMM(self, handle: int, op_a: int, op_b: int, alpha: int, *rest: int) -> None:
        mat_a, mat_b, beta, mat_c, compute_type, _, _ = rest
        a, b, out = self._sparse[mat_a], self._dense[mat_b].view(), self._dense[mat_c].view()
        rows, inner = stored_shape(op_a, *a.shape)
        check_shape(b.shape, stored_shape(op_b, inner, out.shape[1]))
        check_shape(out.shape, (rows, out.shape[1]))
        dtype = cuda_dtype(compute_type)
        wide = wide_dtype(dtype)

        def product() -> Array:
            result = _operate(op_a, a.load(wide)) @ operate(op_b, b).astype(wide, copy=False)
            return numpy.reshape(result, out.shape)  # some versions of SciPy drop an axis of 1

        factors = self._runner.scalar(alpha, dtype), self._runner.scalar(beta, dtype)
        self._runner.accumulate(out, factors[0], product, factors[1], b, *a.operands())

    def spSM_analysis(self, *arguments: int) -> None:
        """It only plans the solve, and leaves its findings in the opaque workspace."""

    def spSM_solve(self, handle: int, op_a: int, op_b: int, alpha: int, *rest: int) -> None:
        mat_a, mat_b, mat_c, compute_type, *_ = rest
        a, b, out = self._sparse[mat_a], self._dense[mat_b].view(), self._dense[mat_c].view()
        check_shape(a.shape, (len(out), len(out)))
        check_shape(b.shape, stored_shape(op_b, *out.shape))
        factor = self._runner.scalar(alpha, cuda_dtype(compute_type))

        def work() -> None:
            x = numpy.multiply(factor, operate(op_b, b), order="C")
            _substitute(_operate(op_a, a.load()), a.upper != bool(op_a), a.unit_diagonal, x)
            out[...] = x

        self._runner.run(work, reads=[factor, b, *a.operands()], writes=[out])

    def sparseToDense(self, handle: int, sparse: int, dense: int, *rest: int) -> None:
        a, out = self._sparse[sparse], self._dense[dense].view()
        check_shape(out.shape, a.shape)

        def work() -> None:
            rows, columns = a.coordinates()
            out.fill(0)
            out[rows, columns] = a.values[: rows.size]

        self._runner.run(work, reads=a.operands(), writes=[out])

    def denseToSparse_analysis(self, handle: int, dense: int, sparse: int, *rest: int) -> None:
        source, target = self._dense[dense].view(), self._sparse[sparse]
        check_shape(target.shape, source.shape)
        offsets = [] if target.format == "coo" else [target.major]

        def work() -> int:
            major, _ = (source.T if target.format == "csc" else source).nonzero()
            for out in offsets:
                compress(major, out)
            return major.size

        target.nnz = self._runner.fetch(work, reads=[source], writes=offsets) or 0

    def denseToSparse_convert(self, handle: int, dense: int, sparse: int, *rest: int) -> None:
        source, target = self._dense[dense].view(), self._sparse[sparse]
        check_shape(target.shape, source.shape)

        def work() -> None:
            rows, columns = source.T.nonzero()[::-1] if target.format == "csc" else source.nonzero()
            target.store(rows, columns, source[rows, columns])

        self._runner.run(work, reads=[source], writes=target.operands())
