"""The descriptors of cuSPARSE's generic API, which say where its operands lie."""

import functools
from typing import Any, Literal, NamedTuple, final

import numpy

from pytest_devmem.card.workspaces import operands
from pytest_devmem.compute.libraries.cusparse.matrices import SparseMatrix, check_base
from pytest_devmem.compute.libraries.operands import (
    CUDA_TYPES,
    Array,
    BadOperand,
    DType,
    cuda_dtype,
    matrix,
)
from pytest_devmem.compute.libraries.runner import Runner
from pytest_devmem.compute.libraries.wrappers import Handles, Routines

_INDEX_TYPES = {1: "u2", 2: "i4", 3: "i8"}  # by cusparseIndexType_t
_FORMATS = {"csr": 1, "csc": 2, "coo": 3}
_COLUMN_MAJOR, _FILL_MODE, _BASE_ZERO = 1, 0, 0


class Dense(NamedTuple):
    """A dense matrix, or a vector as its one column."""

    rows: int
    columns: int
    leading: int
    address: int
    dtype: DType
    order: int

    def view(self) -> Array:
        """Indexed by row and column, whatever the order in memory."""
        if self.order == _COLUMN_MAJOR:
            return matrix(self.address, self.rows, self.columns, self.leading, self.dtype)
        return matrix(self.address, self.columns, self.rows, self.leading, self.dtype).T


def _index_dtype(code: int) -> DType:
    if code not in _INDEX_TYPES:
        raise BadOperand(f"{code} is not a type of index")
    return numpy.dtype(_INDEX_TYPES[code])


def _code(dtype: DType, names: dict[int, str]) -> int:
    return next(code for code, name in names.items() if numpy.dtype(name) == dtype)


def _attributes(record: str, *fields: int) -> Any:
    """One of the records in which CuPy's wrapper gives a descriptor's contents."""
    from cupy_backends.cuda.libs import cusparse

    return getattr(cusparse, record)(*fields)


@final
class Descriptors(Routines):
    """The descriptors of one process. A sparse vector is kept as a COO matrix of one column."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self.sparse: Handles[SparseMatrix] = Handles()
        self.dense: Handles[Dense] = Handles()

    def _create(self, form: Literal["csr", "csc", "coo"], *arguments: int) -> int:
        rows, columns, nnz, major, minor, values, major_type, minor_type, base, kind = arguments
        check_base(base)
        types = _index_dtype(major_type), _index_dtype(minor_type), cuda_dtype(kind)
        matrix = SparseMatrix(form, (rows, columns), nnz, major, minor, values, *types)
        return operands.describe(self.sparse.add(matrix), (major, minor, values))

    createCsr = functools.partialmethod(_create, "csr")
    createCsc = functools.partialmethod(_create, "csc")

    def createCoo(self, *arguments: int) -> int:
        *head, index_type, base, kind = arguments
        return self._create("coo", *head, index_type, index_type, base, kind)

    def createSpVec(self, size: int, nnz: int, indices: int, values: int, *types: int) -> int:
        return self.createCoo(size, 1, nnz, indices, 0, values, *types)

    def createDnMat(
        self, rows: int, columns: int, ld: int, values: int, kind: int, order: int
    ) -> int:
        matrix = Dense(rows, columns, ld, values, cuda_dtype(kind), order)
        return operands.describe(self.dense.add(matrix), [values])

    def createDnVec(self, size: int, values: int, kind: int) -> int:
        return self.createDnMat(size, 1, size, values, kind, _COLUMN_MAJOR)

    def destroySpMat(self, descriptor: int) -> None:
        self.sparse.pop(descriptor, None)

    def destroyDnMat(self, descriptor: int) -> None:
        self.dense.pop(descriptor, None)

    destroySpVec, destroyDnVec = destroySpMat, destroyDnMat

    # Changing a descriptor

    def spMatSetValues(self, descriptor: int, values: int) -> None:
        self.sparse[descriptor].values_address = values

    def dnMatSetValues(self, descriptor: int, values: int) -> None:
        self.dense[descriptor] = self.dense[descriptor]._replace(address=values)

    spVecSetValues, dnVecSetValues = spMatSetValues, dnMatSetValues

    def csrSetPointers(self, descriptor: int, offsets: int, columns: int, values: int) -> None:
        a = self.sparse[descriptor]
        a.major_address, a.minor_address, a.values_address = offsets, columns, values

    def spMatSetAttribute(self, descriptor: int, attribute: int, value: int) -> None:
        name = "upper" if attribute == _FILL_MODE else "unit_diagonal"
        setattr(self.sparse[descriptor], name, bool(value))

    # Reading a descriptor

    def spMatGetSize(self, descriptor: int, *results: int) -> None:
        a = self.sparse[descriptor]
        for address, value in zip(results, (*a.shape, a.nnz), strict=True):
            self._runner.on_host(address, 1, numpy.int64).fill(value)

    def spMatGetFormat(self, descriptor: int) -> int:
        return _FORMATS[self.sparse[descriptor].format]

    def spMatGetIndexBase(self, descriptor: int) -> int:
        return _BASE_ZERO

    def spMatGetValues(self, descriptor: int) -> int:
        return self.sparse[descriptor].values_address

    def dnMatGetValues(self, descriptor: int) -> int:
        return self.dense[descriptor].address

    spVecGetIndexBase, spVecGetValues = spMatGetIndexBase, spMatGetValues
    dnVecGetValues = dnMatGetValues

    def csrGet(self, descriptor: int) -> Any:
        a = self.sparse[descriptor]
        offset_type = _code(a.major_type, _INDEX_TYPES)
        return _attributes("CsrAttributes", *a.shape, *_arrays(a), offset_type, *_types(a))

    def cooGet(self, descriptor: int) -> Any:
        a = self.sparse[descriptor]
        return _attributes("CooAttributes", *a.shape, *_arrays(a), *_types(a))

    def spVecGet(self, descriptor: int) -> Any:
        a = self.sparse[descriptor]
        arrays = a.nnz, a.major_address, a.values_address
        return _attributes("SpVecAttributes", a.shape[0], *arrays, *_types(a))

    def dnMatGet(self, descriptor: int) -> Any:
        a = self.dense[descriptor]
        place = a.rows, a.columns, a.leading, a.address
        return _attributes("DnMatAttributes", *place, _code(a.dtype, CUDA_TYPES), a.order)

    def dnVecGet(self, descriptor: int) -> Any:
        a = self.dense[descriptor]
        return _attributes("DnVecAttributes", a.rows, a.address, _code(a.dtype, CUDA_TYPES))


def _arrays(a: SparseMatrix) -> tuple[int, ...]:
    return a.nnz, a.major_address, a.minor_address, a.values_address


def _types(a: SparseMatrix) -> tuple[int, ...]:
    return _code(a.minor_type, _INDEX_TYPES), _BASE_ZERO, _code(a.dtype, CUDA_TYPES)
