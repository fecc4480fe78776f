"""What native code allocates on the host outside any array, in blocks of 64 KiB or more."""

import os
import sys
from typing import Any, final

from pytest_devmem import _native
from pytest_devmem._native import Author
from pytest_devmem.measure.backend import Backend
from pytest_devmem.measure.sites import add_author, package_folder

# These keep buffers for each thread or for the whole process, which depend on the machine and on
# what ran first: BLAS, OpenMP, NVIDIA's libraries and the compilers.
_LEFT_OUT = """
    *openblas* libblis* libmkl* libflexiblas* libgomp* libomp* libiomp* libtbb* libcuda.so*
    libcudart* libcublas* libcudnn* libcudss* libcufft* libcufile* libcupti* libcurand* libcusolver*
    libcusparse* libcutensor* libnv* libnccl* libllvmlite* libLLVM* libtriton*""".split()
# A library reaches these through `new`, and has booked the block by the time that they return.
_RUNTIMES = "libstdc++* libc++* libc.so* ld-* lib?san.so* lib*malloc*".split()
# PyTorch's own calls of malloc are for tensors, which count already, or for MKL's buffers.
_ONLY_OPERATORS = ["libtorch*", "libc10*"]


@final
class NativeBackend(Backend):
    """It has no library to wait for, so it starts at once."""

    module = "builtins"

    def start(self) -> None:
        """Wraps malloc and its kin in every library, now and as more are loaded."""
        ours = os.path.join(package_folder("pytest_devmem"), "")
        authors = {
            os.path.join(os.path.dirname(os.__file__), ""): Author.python,
            "<frozen ": Author.python,
            "<frozen importlib": Author.tooling,
            ours: Author.tooling,
            # It calls the user's function, which may be native code with no frame of its own.
            os.path.join(ours, "api", "growth.py"): Author.anyone,
        }
        for prefix, author in authors.items():
            add_author(prefix, author)
        _native.count_native_memory([*_LEFT_OUT, *_RUNTIMES], _ONLY_OPERATORS)

    def watch(self) -> None:
        """Native code may have loaded a library by itself since the last window."""
        _native.patch_new_libraries()

    def address_of(self, candidate: Any) -> int | None:
        """These objects hold their data in their own block."""
        is_large = (
            type(candidate) in (bytes, str)
            and sys.getsizeof(candidate) >= _native.LEAST_NATIVE_BYTES
        )
        return id(candidate) if is_large else None
