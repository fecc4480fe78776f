"""What native code allocates on the host outside any array, in blocks of 64 KiB or more."""

import functools
import itertools
import os
import sys
from typing import Any, final

from pytest_devmem import _native
from pytest_devmem._native import Author
from pytest_devmem.measure.backend import Backend
from pytest_devmem.measure.imports import when_imported
from pytest_devmem.measure.sites import add_author, package_folder

# These keep buffers for each thread or for the whole process, which depend on the machine and on
# what ran first: BLAS, OpenMP, NVIDIA's libraries and the compilers.
_LEFT_OUT = """
    *openblas* libblis* libmkl* libflexiblas* libgomp* libomp* libiomp* libtbb* libcuda.so*
    libcudart* libcublas* libcudnn* libcudss* libcufft* libcufile* libcupti* libcurand* libcusolver*
    libcusparse* libcutensor* libnv* libnccl* libllvmlite* libLLVM* libtriton*""".split()
# A library reaches these through `new`, and has booked the block by the time that they return.
_RUNTIMES = "libstdc++* libc++* libc.so* ld-* lib?san.so* lib*malloc*".split()
# PyTorch's kernels for the CPU take scratch with `new`. Its calls of malloc are for tensors, which
# count already, or for MKL's buffers. Its other libraries keep only their books on the host.
_ONLY_OPERATORS, _REST_OF_TORCH = (
    ["libtorch_cpu*"],
    ["libc10*", "libtorch.*", "libtorch_[!c]*", "libtorch_cuda*"],
)
_SCIPYS_FFT = ["pypocketfft*", "pyduccfft*"]
# These parts of Python fill its own caches, in whichever test needs an entry first.
_FILL_CACHES = "linecache.py re/_compiler.py re/_parser.py sre_compile.py sre_parse.py".split()
# What these take outside arrays is for making test data, or for compiling something once.
_TOOLS = "hypothesis cupy cupyx triton torch._dynamo torch._inductor".split()
_PLANS_KEPT = 16  # by SciPy, for each kind of transform and each precision


@final
class NativeBackend(Backend):
    """It has no library to wait for, so it starts at once."""

    module = "builtins"

    def start(self) -> None:
        """Wraps malloc and its kin in every library, now and as more are loaded."""
        ours = os.path.join(package_folder("pytest_devmem"), "")
        python = os.path.join(os.path.dirname(os.__file__), "")
        authors = {
            python: Author.python,
            "<frozen ": Author.python,
            "<frozen importlib": Author.tooling,
            **{python + name: Author.tooling for name in _FILL_CACHES},
            ours: Author.tooling,
            # These call the user's function, which may be native code with no frame of its own.
            os.path.join(ours, "api", "growth.py"): Author.anyone,
            os.path.join(ours, "api", "fitting.py"): Author.anyone,
        }
        for prefix, author in authors.items():
            add_author(prefix, author)
        for package in _TOOLS:
            when_imported(package, functools.partial(_leave_out, package))
        _native.count_native_memory(
            [*_LEFT_OUT, *_RUNTIMES, *_REST_OF_TORCH], _ONLY_OPERATORS, _SCIPYS_FFT
        )

    def watch(self) -> None:
        """Native code may have loaded a library by itself since the last window."""
        _native.patch_new_libraries()

    def clear_caches(self) -> None:
        """Each test pays for its FFT plans in SciPy, as it does in CuPy."""
        if _native.take_may_have_planned() and "scipy.fft" in sys.modules:
            with _native.Untracked():
                _crowd_out_plans(sys.modules["scipy.fft"], sys.modules["numpy"])
            _native.take_may_have_planned()

    def cached_blocks(self) -> dict[int, str]:
        """Plans look like any other block, so they are dropped before leaks are counted."""
        self.clear_caches()
        return {}

    def address_of(self, candidate: Any) -> int | None:
        """These objects hold their data in their own block."""
        is_large = (
            type(candidate) in (bytes, str)
            and sys.getsizeof(candidate) >= _native.LEAST_NATIVE_BYTES
        )
        return id(candidate) if is_large else None


def _leave_out(package: str) -> None:
    add_author(os.path.join(package_folder(package), ""), Author.tooling)


def _crowd_out_plans(fft: Any, numpy: Any) -> None:
    """SciPy has no call that empties its caches, but tiny plans push the large ones out."""
    with fft.set_backend("scipy", only=True):
        for dtype, length in itertools.product("fdg", range(2, 2 + _PLANS_KEPT)):
            zeros = numpy.zeros(length, dtype)
            fft.rfft(zeros), fft.fft(zeros + 0j), fft.dst(zeros, 1)
            for kind in (1, 2, 4):
                fft.dct(zeros, kind)
