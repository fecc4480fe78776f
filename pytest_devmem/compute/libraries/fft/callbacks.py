"""cuFFT's callbacks: the user's device functions that load each input or store each output.

cuFFT links them into its own kernels. Here each gets a small kernel that calls it for every item,
between the device's array and a buffer on the host, which the test is not charged for.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, final

import numpy

from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.compute.libraries.operands import Array
from pytest_devmem.compute.libraries.runner import LeftOut

# By cufftXtCallbackType, in which the four kinds of store follow the four kinds of load.
_ITEM_TYPES = {
    "C": "cufftComplex",
    "Z": "cufftDoubleComplex",
    "R": "cufftReal",
    "D": "cufftDoubleReal",
}
_SOURCE_MARK = b"CUDA C++ "
_THREADS = 256

# cuFFT's headers are not among the emulator's wheels. A callback needs only these names of theirs.
_CUFFT_HEADER = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"]cufft(Xt)?\.h[>"]', re.MULTILINE)
_DECLARATIONS = """
#include <cuComplex.h>
using cufftReal = float;
using cufftDoubleReal = double;
using cufftComplex = cuComplex;
using cufftDoubleComplex = cuDoubleComplex;
""" + "".join(
    f"using cufftJITCallbackLoad{letter} = {item} (*)(void*, unsigned long long, void*, void*);\n"
    f"using cufftJITCallbackStore{letter} =\n"
    f"    void (*)(void*, unsigned long long, {item}, void*, void*);\n"
    for letter, item in _ITEM_TYPES.items()
)
_LOAD = "items[i] = ::{name}(array, offsets[i], caller_info, nullptr)"
_STORE = "::{name}(array, offsets[i], items[i], caller_info, nullptr)"
_KERNEL = """
extern "C" __global__ void cufft_callback(
    void* array, void* caller_info, const unsigned long long* offsets, {item}* items, bool* ran,
    unsigned long long count) {{
  const unsigned long long i = 1ull * blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) {call};
  *ran = true;
}}
"""


def keep_source(source: str, options: Sequence[str], *args: object, **kwargs: object) -> bytes:
    """Stands in for compiling a callback to LTO IR, which only NVIDIA's linker can read."""
    return _SOURCE_MARK + json.dumps([source, options]).encode()


def is_store(kind: int) -> bool:
    """Whether a `cufftXtCallbackType` is for the output."""
    return kind >= len(_ITEM_TYPES)


@final
class Callback(NamedTuple):
    """One callback of a plan."""

    kernel: Any
    caller_info: int

    @classmethod
    def compile(cls, name: str, code: bytes, kind: int, caller_info: int) -> "Callback":
        """`code` must come from `keep_source`. Raises CuPy's CompileException if it is wrong."""
        from cupy import RawKernel

        if not code.startswith(_SOURCE_MARK):
            raise not_simulated("an FFT callback that is given as LTO IR")
        source, options = json.loads(code.removeprefix(_SOURCE_MARK))
        item = list(_ITEM_TYPES.values())[kind % len(_ITEM_TYPES)]
        call = (_STORE if is_store(kind) else _LOAD).format(name=name)
        parts = _DECLARATIONS, "#line 1\n", _CUFFT_HEADER.sub("", source)
        whole = "".join(parts) + _KERNEL.format(item=item, call=call)
        kernel = RawKernel(whole, "cufft_callback", tuple(options))
        kernel.compile()
        return cls(kernel, caller_info)

    def load(self, array: Array) -> Array:
        """What the callback gives for each item of a view of the input."""
        items = numpy.empty(array.shape, array.dtype)
        self._launch(array, items)
        return items

    def store(self, array: Array, result: Array) -> None:
        """Hands the callback each item of the result, with its place in a view of the output."""
        self._launch(array, numpy.ascontiguousarray(result, array.dtype))

    def _launch(self, array: Array, items: Array) -> None:
        places = numpy.indices(array.shape, numpy.int64, sparse=True)
        steps = [stride // array.itemsize for stride in array.strides]
        offsets = numpy.ascontiguousarray(sum(map(numpy.multiply, places, steps)))
        ran = numpy.zeros(1, bool)
        buffers = [buffer.ctypes.data for buffer in (offsets, items, ran)]
        arguments = map(numpy.uint64, [array.ctypes.data, self.caller_info, *buffers, items.size])
        self.kernel((-(-items.size // _THREADS),), (_THREADS,), tuple(arguments))
        if not ran[0]:  # what `caller_info` leads to is unknown, or over the limit
            raise LeftOut
