"""Where a CUDA tensor's items lie, and a CPU tensor on that same memory."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, final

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


def _tensor_at(address: int, size: int, dtype: Any) -> Any:
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage)


@functools.cache
def _all_memory(dtype: Any) -> Any:
    """The emulator's device memory is mapped host memory, so one storage can cover all of it."""
    return _tensor_at(_FIRST_ADDRESS, _ALL_BYTES, dtype)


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


class Compound(NamedTuple):
    """A sparse or nested CUDA tensor. `join` makes it on the CPU, from the tensors of its parts."""

    parts: list[Operand]
    join: Callable[..., Any]


def dense_parts(tensor: Any) -> list[Any]:
    """The plain tensors that a sparse or nested one is made of."""
    return [getattr(tensor, part)() for part in _PARTS.get(tensor.layout, ("values",))]


def is_plain(tensor: Any) -> bool:
    """False for a sparse, nested or quantised tensor."""
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def compound_of(tensor: Any) -> Compound:
    """For a CUDA tensor that is not plain."""
    if tensor.is_quantized:
        storage = tensor.untyped_storage()
        whole = _operand(storage.data_ptr(), (storage.nbytes(),), (1,), torch.uint8, False, False)
        return Compound([whole], _quantised)
    if tensor.is_nested:
        sizes, strides = tensor._nested_tensor_size(), tensor._nested_tensor_strides()
        join = functools.partial(_nested, sizes, strides, tensor._nested_tensor_storage_offsets())
    elif tensor.is_sparse:
        coalesced = tensor.is_coalesced()
        join = functools.partial(torch.sparse_coo_tensor, size=tensor.shape, is_coalesced=coalesced)
    else:
        layout = tensor.layout
        join = functools.partial(torch.sparse_compressed_tensor, size=tensor.shape, layout=layout)
    return Compound(list(map(operand_of, dense_parts(tensor))), join)


def _nested(sizes: Any, strides: Any, offsets: Any, buffer: Any) -> Any:
    if buffer.storage_offset():  # The offsets count from the start of the storage.
        buffer = _tensor_at(buffer.data_ptr(), buffer.nbytes, buffer.dtype)
    return torch._nested_view_from_buffer(buffer, sizes, strides, offsets)


def _quantised(part: Any) -> NoReturn:
    raise NotImplementedError("it takes a quantised tensor")


def operands_in(value: Any) -> Iterator[Operand]:
    """All the device memory of a tensor of any kind, or of a list of them."""
    if isinstance(value, (list, tuple)):
        for each in value:
            yield from operands_in(each)
    elif isinstance(value, torch.Tensor) and value.is_cuda:
        yield from [operand_of(value)] if is_plain(value) else compound_of(value).parts
