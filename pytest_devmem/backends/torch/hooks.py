"""Where PyTorch's ops can be seen."""

import functools
from typing import Any

import torch

from pytest_devmem import _native
from pytest_devmem._native import Category, Cost, OpSpec, Purpose
from pytest_devmem.backends import ops
from pytest_devmem.backends.torch.private import data_address, never_compiled
from pytest_devmem.measure import callbacks

_METADATA = """
    size dim ndimension stride numel nelement element_size data_ptr const_data_ptr
    storage_offset untyped_storage get_device has_names requires_grad_ type result_type""".split()
_OPERATORS = """
    add radd iadd sub isub mul rmul imul truediv div idiv matmul floordiv ifloordiv mod imod
    and rand iand or ror ior xor rxor ixor invert lshift ilshift rshift irshift
    eq ne lt le gt ge bool int float index""".split()
# The starts of the private functions that do real work for PyTorch's own Python code.
_PRIVATE = tuple(
    """
    _foreach_ _fused_ _amp_ _scaled_ _grouped_ _int_mm _weight_ _native_ _transformer_ _cudnn_
    _ctc_loss _unique _standard_gamma _sample_dirichlet _pack_padded _pad_packed""".split()
)
_PLAIN = (torch.Tensor, torch.nn.Parameter)

tensors_seen = 0  # how many operands and results of ops have been described so far


@functools.cache
def _kind(dtype: Any) -> str:
    if dtype.is_floating_point:
        return "E" if dtype is torch.bfloat16 else "f"
    if dtype.is_complex:
        return "c"
    return "b" if dtype is torch.bool else "i" if dtype.is_signed else "u"


@never_compiled
def _describe(tensor: Any) -> tuple[int, int, str, int, tuple[int, ...]] | None:
    global tensors_seen
    tensors_seen += 1
    with torch._C.DisableTorchFunction():
        if type(tensor) not in _PLAIN or tensor.is_meta:
            return None
        address, device = data_address(tensor), tensor.get_device() + 1
        if type(tensor) is torch.nn.Parameter:  # It may belong to no module.
            _native.set_purpose(address, Purpose.parameters)
        elif not tensor.is_leaf:
            _native.set_purpose(address, Purpose.in_graph)
        dtype = tensor.dtype
        return address, device, _kind(dtype), dtype.itemsize, tensor.shape


def _is_op(name: str) -> bool:
    public = not name.startswith(("_", "is_", "sym_"))
    return name not in _METADATA and (public or name.startswith(_PRIVATE))


def install() -> None:
    core = torch._C
    for function in callbacks.ALL:
        never_compiled(function)
    _native.add_array_type(torch.Tensor, _describe)
    for owner in (core._VariableFunctionsClass, core.TensorBase, core._nn, core._special):
        names = list(filter(_is_op, vars(owner)))
        # A shape is read from the result, and the default cost of these looks at none.
        for name in (name for name in names if "empty" in name):
            spec = OpSpec(name, Category.creation, Cost.move)
            _native.hook_function(getattr(vars(owner)[name], "__func__", vars(owner)[name]), spec)
        ops.hook_names(owner, names, default=(Category.kernel, Cost.move))
    ops.hook_names(core.TensorBase, [f"__{name}__" for name in _OPERATORS])
    ops.hook_names(core._linalg, default=(Category.linalg, Cost.move))
    ops.hook_names(core._fft, default=(Category.fft, Cost.move))
    for kind in _PLAIN:
        ops.hook_indexing(kind)
    backward = OpSpec("backward", Category.kernel, Cost.opaque)
    _native.hook_function(core._ImperativeEngine.run_backward, backward)
    raw = OpSpec("caching_allocator_alloc", Category.creation, Cost.none)
    _native.hook_function(getattr(core, "_cuda_cudaCachingAllocator_raw_alloc", None), raw)
