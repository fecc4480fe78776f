"""BLAS level 3 and cuBLAS's extensions of it: products and sums of matrices."""

from typing import NamedTuple, final

import numpy

from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.compute.libraries.lapack import LOWER
from pytest_devmem.compute.libraries.operands import (
    Array,
    DType,
    cuda_dtype,
    matrices,
    matrix,
    operate,
    stored_shape,
    update,
    vector,
    wide_dtype,
)
from pytest_devmem.compute.libraries.runner import is_host_zero
from pytest_devmem.compute.libraries.wrappers import Routines

# cublasComputeType_t. The fast modes, such as TF32, allow a lower precision but do not demand it.
_COMPUTE_TYPES = {
    **dict.fromkeys([64, 65], "f2"),
    **dict.fromkeys([68, 69, 74, 75, 77, 78], "f4"),
    **dict.fromkeys([70, 71, 79], "f8"),
    **dict.fromkeys([72, 73], "i4"),
}
_FIRST_COMPUTE_TYPE = 64  # smaller numbers are of cudaDataType, which older calls pass instead
_LEFT = 0  # cublasSideMode_t
_ITEMS_AT_A_TIME = 1 << 20  # bounds the host's scratch for a stack of products


class _Stack(NamedTuple):
    """Where one operand of a product lies."""

    address: int
    dtype: DType
    leading: int
    step: int = 0

    def view(self, count: int, rows: int, columns: int) -> Array:
        return matrices(self.address, count, self.step, rows, columns, self.leading, self.dtype)


def _factor_type(compute_type: int, result: DType) -> DType:
    """The type of alpha and beta."""
    if compute_type < _FIRST_COMPUTE_TYPE:
        return cuda_dtype(compute_type)
    if compute_type not in _COMPUTE_TYPES:
        raise not_simulated(f"a product with cublasComputeType_t {compute_type}")
    real = numpy.dtype(_COMPUTE_TYPES[compute_type])
    return numpy.promote_types(real, "c8") if result.kind == "c" else real


def _product(transa: int, left: Array, transb: int, right: Array, factor: DType) -> Array:
    """Of two matrices or two stacks, in the precision that goes with the factors' type."""
    first = operate(transa, left).astype(wide_dtype(factor), copy=False)
    second = operate(transb, right).astype(wide_dtype(factor), copy=False)
    # The transposes' product comes out column-major, as the result is.
    product: Array = (second.swapaxes(-1, -2) @ first.swapaxes(-1, -2)).swapaxes(-1, -2)
    return product.astype(numpy.int64) if factor.kind == "i" else product


@final
class Products(Routines):
    """Each `gemm` starts with `handle, transa, transb, m, n, k, alpha`."""

    def gemm(self, dtype: DType, *arguments: int) -> None:
        *head, a, lda, b, ldb, beta, c, ldc = arguments
        stacks = _Stack(a, dtype, lda), _Stack(b, dtype, ldb), _Stack(c, dtype, ldc)
        self._multiply(head, *stacks, beta, dtype, 1)

    def gemmStridedBatched(self, dtype: DType, *arguments: int) -> None:
        *head, a, lda, step_a, b, ldb, step_b, beta, c, ldc, step_c, count = arguments
        left, right = _Stack(a, dtype, lda, step_a), _Stack(b, dtype, ldb, step_b)
        self._multiply(head, left, right, _Stack(c, dtype, ldc, step_c), beta, dtype, count)

    def sgemmEx(self, *arguments: int) -> None:
        single_precision, default_algorithm = 0, -1
        self.gemmEx(*arguments, single_precision, default_algorithm)

    def gemmEx(self, *arguments: int) -> None:
        *head, a, type_a, lda, b, type_b, ldb, beta, c, type_c, ldc, compute_type, _ = arguments
        left, right = _Stack(a, cuda_dtype(type_a), lda), _Stack(b, cuda_dtype(type_b), ldb)
        out = _Stack(c, cuda_dtype(type_c), ldc)
        self._multiply(head, left, right, out, beta, _factor_type(compute_type, out.dtype), 1)

    def gemmStridedBatchedEx(self, *arguments: int) -> None:
        *head, beta, c, type_c, ldc, step_c, count, compute_type, _ = arguments
        *head, a, type_a, lda, step_a, b, type_b, ldb, step_b = head
        left = _Stack(a, cuda_dtype(type_a), lda, step_a)
        right = _Stack(b, cuda_dtype(type_b), ldb, step_b)
        out = _Stack(c, cuda_dtype(type_c), ldc, step_c)
        self._multiply(head, left, right, out, beta, _factor_type(compute_type, out.dtype), count)

    def _multiply(
        self, head: list[int], a: _Stack, b: _Stack, c: _Stack, beta: int, factor: DType, count: int
    ) -> None:
        _, transa, transb, m, n, k, alpha = head
        left = a.view(count, *stored_shape(transa, m, k))
        right = b.view(count, *stored_shape(transb, k, n))
        out = c.view(count, m, n)
        factors = self._runner.scalar(alpha, factor), self._runner.scalar(beta, factor)
        at_a_time = _ITEMS_AT_A_TIME // max(m * k, k * n, m * n, 1) + 1

        def work() -> None:
            for start in range(0, count, at_a_time):
                part = slice(start, start + at_a_time)
                product = _product(transa, left[part], transb, right[part], factor)
                update(out[part], factors[0], product, factors[1])

        earlier = [] if is_host_zero(factors[1]) else [out]
        self._runner.run(work, reads=[*factors, left, right, *earlier], writes=[out])

    def gemmBatched(self, dtype: DType, *arguments: int) -> None:
        *head, a, lda, b, ldb, beta, c, ldc, count = arguments
        tables = _Stack(a, dtype, lda), _Stack(b, dtype, ldb), _Stack(c, dtype, ldc)
        self._multiply_through_tables(head, *tables, beta, dtype, count)

    def gemmBatchedEx(self, *arguments: int) -> None:
        *head, beta, c, type_c, ldc, count, compute_type, _ = arguments
        *head, a, type_a, lda, b, type_b, ldb = head
        left, right = _Stack(a, cuda_dtype(type_a), lda), _Stack(b, cuda_dtype(type_b), ldb)
        out = _Stack(c, cuda_dtype(type_c), ldc)
        factor = _factor_type(compute_type, out.dtype)
        self._multiply_through_tables(head, left, right, out, beta, factor, count)

    def _multiply_through_tables(
        self, head: list[int], a: _Stack, b: _Stack, c: _Stack, beta: int, factor: DType, count: int
    ) -> None:
        """Here each operand's address is that of a table, with a pointer to each matrix."""
        _, transa, transb, m, n, k, alpha = head
        shapes = stored_shape(transa, m, k), stored_shape(transb, k, n), (m, n)
        lefts, rights, results = (
            self._runner.batch(table.address, count, *shape, table.leading, table.dtype)
            for table, shape in zip((a, b, c), shapes, strict=True)
        )
        factors = self._runner.scalar(alpha, factor), self._runner.scalar(beta, factor)

        def work() -> None:
            for left, right, out in zip(lefts, rights, results, strict=True):
                update(out, factors[0], _product(transa, left, transb, right, factor), factors[1])

        reads = [*factors, *lefts.memory, *rights.memory]
        self._runner.run(work, reads=reads, updates=self._runner.changed(results))

    def geam(self, dtype: DType, handle: int, transa: int, transb: int, *rest: int) -> None:
        m, n, alpha, a, lda, beta, b, ldb, c, ldc = rest
        out = matrix(c, m, n, ldc, dtype)
        terms = []
        for pointer, operation, address, leading in (alpha, transa, a, lda), (beta, transb, b, ldb):
            factor = self._runner.scalar(pointer, dtype)
            if not is_host_zero(factor):  # with a factor of 0, the pointer may be anything
                values = matrix(address, *stored_shape(operation, m, n), leading, dtype)
                terms.append((factor, operation, values))

        def work() -> None:
            # A factor of 1 is left out: with it, a complex infinity would gain a NaN.
            parts = [
                operate(operation, values) if factor == 1 else factor * operate(operation, values)
                for factor, operation, values in terms
                if factor != 0
            ]
            out[...] = sum(parts[1:], parts[0]) if parts else 0

        reads = [operand for factor, _, values in terms for operand in (factor, values)]
        self._runner.run(work, reads=reads, writes=[out])

    def dgmm(self, dtype: DType, handle: int, side: int, m: int, n: int, *rest: int) -> None:
        a, lda, x, incx, c, ldc = rest
        values, out = matrix(a, m, n, lda, dtype), matrix(c, m, n, ldc, dtype)
        diagonal = vector(x, m if side == _LEFT else n, dtype, incx)
        factors = diagonal[:, None] if side == _LEFT else diagonal
        self._runner.run(
            lambda: numpy.multiply(values, factors, out=out), reads=[values, diagonal], writes=[out]
        )

    def syrk(self, dtype: DType, handle: int, uplo: int, trans: int, *rest: int) -> None:
        n, k, alpha, a, lda, beta, c, ldc = rest
        values, out = matrix(a, *stored_shape(trans, n, k), lda, dtype), matrix(c, n, n, ldc, dtype)
        factors = self._runner.scalar(alpha, dtype), self._runner.scalar(beta, dtype)

        def work() -> None:
            full = out.copy()
            update(full, factors[0], values.T @ values if trans else values @ values.T, factors[1])
            lower = numpy.tri(n, dtype=bool)
            numpy.copyto(out, full, where=lower if uplo == LOWER else lower.T)

        self._runner.run(work, reads=[values, *factors], updates=[out])

    def tpttr(self, dtype: DType, handle: int, uplo: int, n: int, ap: int, *full: int) -> None:
        packed, out = vector(ap, n * (n + 1) // 2, dtype), matrix(full[0], n, n, full[1], dtype)

        def work() -> None:
            out.T[_packed_items(uplo, n)] = packed

        self._runner.run(work, reads=[packed], updates=[out])

    def trttp(self, dtype: DType, handle: int, uplo: int, n: int, *rest: int) -> None:
        a, lda, ap = rest
        values, packed = matrix(a, n, n, lda, dtype), vector(ap, n * (n + 1) // 2, dtype)
        self._runner.run(
            lambda: numpy.copyto(packed, values.T[_packed_items(uplo, n)]),
            reads=[values],
            writes=[packed],
        )


def _packed_items(uplo: int, n: int) -> Array:
    """A mask on a matrix's transpose, which picks one triangle column by column."""
    lower = numpy.tri(n, dtype=bool)
    return lower.T if uplo == LOWER else lower
