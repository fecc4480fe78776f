"""Where a CUDA tensor's items lie, and a CPU tensor on that same memory."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, final

import torch

from pytest_devmem.backends.torch.private import data_address
from pytest_devmem.card.memory import ByteRange

_FIRST_ADDRESS, _ALL_BYTES = 1 << 12, 1 << 56
_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys(
        (torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")
    ),
    **dict.fromkeys(
        (torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")
    ),
}


@functools.cache
def _all_memory(dtype: Any) -> Any:
    """The emulator's device memory is mapped host memory, so one storage can cover all of it."""
    storage = torch._C._construct_storage_from_data_pointer(
        _FIRST_ADDRESS, torch.device("cpu"), _ALL_BYTES
    )
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage)


@final
class Operand:
    """It keeps no memory alive, so a graph can hold on to it.

    Attributes:
        span: The bytes from its first item to its last.
        size: The bytes that work on it goes through, which broadcasting can make more.
        is_dense: Whether its items leave no gaps in the span.
    """

    def __init__(
        self,
        address: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: Any,
        conjugate: bool,
        negative: bool,
    ) -> None:
        self.shape, self.dtype, self.items = shape, dtype, math.prod(shape)
        self._strides, self._conjugate, self._negative = strides, conjugate, negative
        last = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        self.span = ByteRange(address, (last + 1) * dtype.itemsize if self.items else 0)
        self.size = max(self.span.size, self.items * dtype.itemsize)
        self.is_dense = self.items == last + 1

    @functools.cached_property
    def on_cpu(self) -> Any:
        """Touch it only where the card's `values` say that there is memory."""
        if not self.items:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        offset, rest = divmod(self.span.address - _FIRST_ADDRESS, self.dtype.itemsize)
        if rest:
            raise NotImplementedError("its items are not aligned")
        alias = _all_memory(self.dtype).as_strided(self.shape, self._strides, offset)
        torch._C._set_conj(alias, self._conjugate)
        torch._C._set_neg(alias, self._negative)
        return alias


# PyTorch's allocator hands out the same addresses again and again, so loops mostly hit.
_operand = functools.lru_cache(maxsize=4096)(Operand)


def operand_of(tensor: Any) -> Operand:
    """For a plain CUDA tensor."""
    return _operand(
        data_address(tensor),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.is_conj(),
        tensor.is_neg(),
    )


class Sparse(NamedTuple):
    """A sparse CUDA tensor, as the operands of its indices and values."""

    parts: list[Operand]
    shape: tuple[int, ...]
    layout: Any
    is_coalesced: bool

    @staticmethod
    def of(tensor: Any) -> "Sparse | None":
        """None if the tensor is not sparse."""
        if tensor.layout not in _PARTS:
            return None
        parts = [operand_of(getattr(tensor, part)()) for part in _PARTS[tensor.layout]]
        return Sparse(
            parts, tensor.shape, tensor.layout, tensor.is_sparse and tensor.is_coalesced()
        )

    def with_parts(self, *parts: Any) -> Any:
        """The same tensor, made of these CPU tensors."""
        if self.layout is torch.sparse_coo:
            return torch.sparse_coo_tensor(*parts, self.shape, is_coalesced=self.is_coalesced)
        return torch.sparse_compressed_tensor(*parts, self.shape, layout=self.layout)


def is_plain(tensor: Any) -> bool:
    """False for a sparse, nested or quantised tensor."""
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def operands_in(value: Any) -> Iterator[Operand]:
    """All the device memory of a tensor of any kind, or of a list of them."""
    if isinstance(value, (list, tuple)):
        for each in value:
            yield from operands_in(each)
    elif isinstance(value, torch.Tensor) and value.is_cuda:
        if is_plain(value):
            yield operand_of(value)
        elif sparse := Sparse.of(value):
            yield from sparse.parts
        else:
            storage = value.untyped_storage()
            yield _operand(storage.data_ptr(), (storage.nbytes(),), (1,), torch.uint8, False, False)
