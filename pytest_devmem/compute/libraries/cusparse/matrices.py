"""Sparse matrices in device memory, and their conversion to and from SciPy's."""

import dataclasses
from typing import Any, Literal, TypeAlias

import numpy

from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.compute.libraries.operands import (
    Array,
    BadOperand,
    DType,
    vector,
)

Sparse: TypeAlias = Any  # one of SciPy's sparse arrays
INDEX = numpy.dtype(numpy.int32)  # the only index type of the legacy API


def check_base(base: int) -> None:
    """Refuses a `cusparseIndexBase_t` other than 0, which CuPy never uses."""
    if base:
        raise not_simulated("a sparse matrix whose indices start at 1")


def check_shape(shape: tuple[int, ...], needed: tuple[int, ...]) -> None:
    """NumPy would broadcast some of the operands that cuSPARSE rejects."""
    if shape != needed:
        raise BadOperand(f"an operand has the shape {shape}, where {needed} is needed")


def check_indices(indices: Array, end: int) -> None:
    """SciPy's compiled code trusts its indices, and would crash the process on a bad one."""
    if indices.size and (indices.min() < 0 or indices.max() >= end):
        raise BadOperand(f"a sparse matrix has an index outside 0 to {end - 1}")


def expand(offsets: Array, nnz: int) -> Array:
    """The row of each entry, from the offsets at which the rows start."""
    lengths = numpy.diff(offsets)
    if offsets[0] or offsets[-1] > nnz or (lengths < 0).any():
        raise BadOperand(f"the offsets of a sparse matrix do not rise from 0 to its {nnz} entries")
    return numpy.repeat(numpy.arange(lengths.size, dtype=offsets.dtype), lengths)


def compress(rows: Array, offsets: Array) -> None:
    """Fills in the offsets at which the rows start, from the row of each entry."""
    check_indices(rows, offsets.size - 1)
    offsets[0] = 0
    offsets[1:] = numpy.bincount(rows, minlength=offsets.size - 1).cumsum()


@dataclasses.dataclass
class SparseMatrix:
    """Where the three arrays of a sparse matrix lie. An address of 0 is an array yet to come."""

    format: Literal["csr", "csc", "coo"]
    shape: tuple[int, int]
    nnz: int
    major_address: int  # the offsets, or for COO the rows
    minor_address: int  # the columns, or for CSC the rows
    values_address: int
    major_type: DType
    minor_type: DType
    dtype: DType
    upper: bool = False  # which triangle a solve uses
    unit_diagonal: bool = False

    @property
    def major(self) -> Array:
        """The offsets, or for COO the rows."""
        length = self.nnz if self.format == "coo" else self.shape[self.format == "csc"] + 1
        return vector(self.major_address, length, self.major_type)

    @property
    def minor(self) -> Array:
        """The columns, or for CSC the rows."""
        return vector(self.minor_address, self.nnz, self.minor_type)

    @property
    def values(self) -> Array:
        """The stored entries."""
        return vector(self.values_address, self.nnz, self.dtype)

    def structure(self) -> list[Array]:
        """Both index arrays."""
        return [self.major, self.minor]

    def operands(self) -> list[Array]:
        """All three arrays."""
        return [*self.structure(), self.values]

    def coordinates(self) -> tuple[Array, Array]:
        """The row and the column of each entry, checked against the shape."""
        major = self.major if self.format == "coo" else expand(self.major, self.nnz)
        minor = self.minor[: major.size]
        rows, columns = (minor, major) if self.format == "csc" else (major, minor)
        check_indices(rows, self.shape[0])
        check_indices(columns, self.shape[1])
        return rows, columns

    def load(self, dtype: DType | None = None) -> Sparse:
        """A copy as SciPy's COO array, which takes no memory for empty rows or columns."""
        import scipy.sparse

        rows, columns = self.coordinates()
        values = self.values[: rows.size].astype(dtype or self.dtype)
        return scipy.sparse.coo_array((values, (rows, columns)), shape=self.shape)

    def pattern(self) -> Sparse:
        """As `load`, with True for every stored entry, zeros included."""
        import scipy.sparse

        rows, columns = self.coordinates()
        present = numpy.ones(rows.size, bool)
        return scipy.sparse.coo_array((present, (rows, columns)), shape=self.shape)

    def store(self, rows: Array, columns: Array, values: Array) -> None:
        """Writes all three arrays, from entries that are in this format's order."""
        if values.size != self.nnz:
            raise BadOperand(f"a sparse result has {values.size} entries, and room for {self.nnz}")
        major, minor = (columns, rows) if self.format == "csc" else (rows, columns)
        if self.format == "coo":
            self.major[...] = major
        else:
            compress(major, self.major)
        self.minor[...], self.values[...] = minor, values


def legacy_csr(
    rows: int, columns: int, nnz: int, offsets: int, indices: int, values: int, dtype: DType
) -> SparseMatrix:
    """A CSR matrix from the separate arguments that the legacy API takes."""
    return SparseMatrix("csr", (rows, columns), nnz, offsets, indices, values, INDEX, INDEX, dtype)


def fill_pattern(pattern: Sparse, result: Sparse) -> tuple[Array, Array, Array]:
    """The rows, columns and values of `result` at every entry of `pattern`, row by row.

    cuSPARSE keeps an entry whose terms cancel, and SciPy drops it.
    """
    pattern, result = pattern.tocsr(), result.tocsr()
    pattern.sum_duplicates()
    result.sum_duplicates()
    rows = expand(pattern.indptr, pattern.nnz)
    if result.nnz == pattern.nnz:
        return rows, pattern.indices, result.data
    return rows, pattern.indices, numpy.asarray(result[rows, pattern.indices]).ravel()
