"""cuSPARSE's product of two sparse matrices."""

from collections.abc import Iterator
from typing import final

import numpy

from pytest_devmem.card.cupy.libraries import sparse_query
from pytest_devmem.card.cupy.standins import expect
from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.card.workspaces import models
from pytest_devmem.compute.libraries.cusparse.descriptors import Descriptors
from pytest_devmem.compute.libraries.cusparse.matrices import (
    Sparse,
    SparseMatrix,
    check_shape,
    fill_pattern,
)
from pytest_devmem.compute.libraries.operands import (
    Array,
    BadOperand,
    cuda_dtype,
    wide_dtype,
)
from pytest_devmem.compute.libraries.runner import LeftOut, Runner
from pytest_devmem.compute.libraries.wrappers import Routines

# A term is the product of two entries. Small factors can have any number of terms, so the limit
# on their sizes does not bound the time. This many take some seconds.
_MOST_TERMS = 1 << 30
_TERMS_AT_A_TIME = 1 << 22  # bounds the host's scratch while a product's entries are counted


def _narrowed(right: Sparse) -> tuple[Sparse, Array]:
    """Without its empty columns, and the others' numbers. SciPy takes scratch for each column."""
    kept, columns = numpy.unique(right.col, return_inverse=True)
    shape = right.shape[0], max(kept.size, 1)
    return type(right)((right.data, (right.row, columns)), shape=shape).tocsr(), kept


def _terms_before_each_row(left: Sparse, right: Sparse) -> Array:
    """Has one more item, the total. Raises LeftOut if that is too many to compute."""
    per_entry = numpy.diff(right.indptr)[left.indices]
    terms: Array = numpy.concatenate([[0], per_entry.cumsum()])[left.indptr]
    if terms[-1] > _MOST_TERMS:
        raise LeftOut
    return terms


def _row_groups(left: Sparse, right: Sparse) -> Iterator[Sparse]:
    """Splits the left factor into runs of rows whose products each have a bounded size."""
    groups = _terms_before_each_row(left, right)[:-1] // _TERMS_AT_A_TIME
    starts = numpy.flatnonzero(numpy.diff(groups, prepend=-1))
    for start, end in zip(starts, [*starts[1:], left.shape[0]], strict=False):
        yield left[start:end]


@final
class SparseProducts(Routines):
    """One call counts the result's entries. The caller makes room, and the next fills it."""

    def __init__(self, runner: Runner, descriptors: Descriptors) -> None:
        super().__init__(runner)
        self._sparse = descriptors.sparse

    def spGEMM_workEstimation(self, *arguments: int) -> int:
        """The whole of the model is left to `spGEMM_compute`."""
        *_, size, workspace = arguments
        return size if workspace else sparse_query()

    def spGEMM_compute(self, handle: int, op_a: int, op_b: int, alpha: int, *rest: int) -> int:
        """The values wait for `spGEMM_copy`, when it is known whether they fit within the limit."""
        mat_a, mat_b, _, mat_c, compute_type, *_, size, workspace = rest
        a, b, c = self._operands(op_a, op_b, mat_a, mat_b, mat_c)
        reads = [*a.structure(), *b.structure()]

        def count_terms() -> int:
            return int(_terms_before_each_row(a.pattern().tocsr(), b.pattern().tocsr())[-1])

        def count_entries() -> int:
            left, (right, _) = a.pattern().tocsr(), _narrowed(b.pattern())
            return sum((rows @ right).nnz for rows in _row_groups(left, right))

        if workspace:
            c.nnz = self._runner.fetch(count_entries, reads=reads) or 0
            return size
        terms = self._runner.fetch(count_terms, reads=reads) or 0
        model = models.sparse_product(terms, cuda_dtype(compute_type).itemsize)
        expect(model)
        return model.estimate

    def spGEMM_copy(self, handle: int, op_a: int, op_b: int, alpha: int, *rest: int) -> None:
        mat_a, mat_b, beta, mat_c, compute_type, *_ = rest
        a, b, c = self._operands(op_a, op_b, mat_a, mat_b, mat_c)
        dtype = cuda_dtype(compute_type)
        factors = self._runner.scalar(alpha, dtype), self._runner.scalar(beta, dtype)

        def work() -> None:
            if factors[1] != 0:
                raise not_simulated("cusparse.spGEMM with a beta other than 0")
            left, (right, kept) = a.pattern().tocsr(), _narrowed(b.pattern())
            _terms_before_each_row(left, right)
            wide = wide_dtype(dtype)
            product = a.load(wide).tocsr() @ _narrowed(b.load(wide))[0]
            # Unless SciPy dropped an entry whose terms cancel, the product is its own pattern.
            pattern = product if product.nnz == c.nnz else left @ right
            rows, columns, values = fill_pattern(pattern, product)
            c.store(rows, kept[columns], values if factors[0] == 1 else factors[0] * values)

        self._runner.run(work, reads=[*factors, *a.operands(), *b.operands()], writes=c.operands())

    def _operands(self, op_a: int, op_b: int, *descriptors: int) -> list[SparseMatrix]:
        if op_a or op_b:
            raise BadOperand("cuSPARSE does not transpose the factors of a sparse product")
        a, b, c = (self._sparse[descriptor] for descriptor in descriptors)
        check_shape(b.shape, (a.shape[1], b.shape[1]))
        check_shape(c.shape, (a.shape[0], b.shape[1]))
        return [a, b, c]
