"""Registers a function of ours in front of each of PyTorch's CUDA kernels.

It lies below autograd, autocast and every mode, so an op takes the route that it would on a card.
"""

import ctypes
import functools
import re
import warnings
from collections.abc import Callable
from typing import Any, final

import torch

_KEYS = ("CUDA", "SparseCUDA", "SparseCsrCUDA", "NestedTensorCUDA", "QuantizedCUDA")
# These have one kernel for all devices, which launches by itself or calls ops that the CPU lacks.
_ALSO = (
    "aten::copy_",
    "aten::_convolution",
    "aten::ldexp.Tensor",
    "aten::ldexp.out",
    "aten::ldexp_",
)
# Their kernels in Python launch by themselves, so the op as a whole tells what is written.
_LAUNCH_FROM_PYTHON = ("aten::", "bitsandbytes::")
# These launch nothing: queries, and ops on a tensor's memory rather than its values.
_LEFT_ALONE = re.compile(
    r"aten::(_?empty\w*|_?resize\w*|set_|_local_scalar_dense|record_stream|is_\w+|_fused_sdp_choice"
    r"|_nnz|(sparse|dense)_dim|_dim[IV]|_nested_tensor_(size|strides|storage_offsets))\b"
)
# The schema of a view, or of an op that takes an object such as a process group.
_VIEW_OR_OBJECT = re.compile(r"\) -> .*\([a-z]\)|__torch__")


def _is_shared(name: str) -> bool:
    """A release may instead take the op apart above autograd, which a kernel of ours would end."""
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeExplicitAutograd"))


@final
class Overrides:
    """`call` is given the op's name, its real kernel, the dispatch keys and the op's arguments.

    An extension's ops are wrapped when Python first looks one of them up.
    """

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call
        self._seen: set[tuple[str, str]] = set()
        self._wrap_namespace("aten")
        look_up = torch._ops._OpNamespace.__getattr__

        @functools.wraps(look_up)
        def wrapping(namespace: Any, name: str) -> Any:
            packet = look_up(namespace, name)
            if namespace.name != "aten" and self._is_new(packet._qualified_op_name):
                self._wrap_namespace(namespace.name)
            return packet

        torch._ops._OpNamespace.__getattr__ = wrapping

    def _is_new(self, name: str) -> bool:
        if (name, "CUDA") in self._seen or not torch._C._dispatch_has_kernel(name):
            return False
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"))

    def _wrap_namespace(self, namespace: str) -> None:
        library = torch._C._dispatch_library("IMPL", namespace, "", __file__, 0)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # Its end would undo the overrides.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch warns of the first override.
            for key in _KEYS:
                names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
                for name in (*names, *filter(_is_shared, _ALSO if key == "CUDA" else ())):
                    if name.startswith(f"{namespace}::") and self._needs_wrapping(name, key):
                        kernel = torch.library.get_kernel(name, key).call_boxed
                        library.impl(name, key, functools.partial(self._call, name, kernel), True)

    def _needs_wrapping(self, name: str, key: str) -> bool:
        if (name, key) in self._seen or _LEFT_ALONE.match(name):
            return False
        self._seen.add((name, key))
        # An extension's kernel in Python only calls other ops, and may be unregistered again.
        in_python = f"{name.replace('::', '/')}/{key}" in torch.library._impls
        if in_python and not name.startswith(_LAUNCH_FROM_PYTHON):
            return False
        qualified, _, overload = name.partition(".")
        return not _VIEW_OR_OBJECT.search(str(torch._C._get_schema(qualified, overload)))
