"""NVIDIA's run-time compiler, loaded from its wheel. It needs no driver and no toolkit."""

import ctypes
import importlib.metadata
from collections.abc import Sequence
from typing import NamedTuple, final

from pytest_devmem.compute.wheels import COMPILERS, CURAND, file_in

_PCH_HEAP_BYTES = 1 << 30  # address space only; CUB's headers overflow the default of 256 MiB


class Ptx(NamedTuple):
    """The result of a compilation."""

    text: str
    lowered_names: dict[str, str]  # the symbol for each name expression
    log: str


class NvrtcError(Exception):
    """The source or the options were refused. The message is the compiler's log."""


@final
class Nvrtc:
    """The compiler for one major version of CUDA. Its library is loaded on first use.

    Raises PackageNotFoundError if a wheel is missing.
    """

    def __init__(self, major: int) -> None:
        compiler, runtime = COMPILERS[major]
        self._path = file_in(compiler, f"libnvrtc.so.{major}")
        self._builtins = file_in(compiler, f"libnvrtc-builtins.so.{major}.*")
        self._library: ctypes.CDLL | None = None
        headers = file_in(runtime, "cuda_fp16.h"), file_in(CURAND, "curand_kernel.h")
        self.include_folders = [str(header.parent) for header in headers]
        self.version = " ".join(map(importlib.metadata.version, (compiler, runtime, CURAND)))

    def _load(self) -> ctypes.CDLL:
        if self._library is None:
            ctypes.CDLL(str(self._builtins))  # NVRTC opens it by name, with no search path
            self._library = ctypes.CDLL(str(self._path))
            self._library.nvrtcSetPCHHeapSize(ctypes.c_size_t(_PCH_HEAP_BYTES))
        return self._library

    def _own_options(self) -> list[str]:
        """From 12.9 on, NVRTC looks for a driver and starts it, for a cache of its own."""
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._load().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        return ["--no-cache"] if (major.value, minor.value) >= (12, 9) else []

    def compile(self, source: str, options: Sequence[str], names: Sequence[str] = ()) -> Ptx:
        """Compiles CUDA C++, and instantiates the name expressions. Raises NvrtcError."""
        library, program = self._load(), ctypes.c_void_p()
        if library.nvrtcCreateProgram(
            ctypes.byref(program), source.encode(), b"kern.cu", 0, None, None
        ):
            raise NvrtcError("NVRTC could not create a program")
        try:
            for name in names:
                library.nvrtcAddNameExpression(program, name.encode())
            options = [*options, *self._own_options()]
            table = (ctypes.c_char_p * len(options))(*map(str.encode, options))
            failed = library.nvrtcCompileProgram(program, len(options), table)
            log = self._text(program, "nvrtcGetProgramLog")
            if failed:
                raise NvrtcError(log)
            lowered = {name: self._lowered(program, name) for name in names}
            return Ptx(self._text(program, "nvrtcGetPTX"), lowered, log)
        finally:
            library.nvrtcDestroyProgram(ctypes.byref(program))

    def _text(self, program: ctypes.c_void_p, getter: str) -> str:
        size = ctypes.c_size_t()
        self._load()[f"{getter}Size"](program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        self._load()[getter](program, buffer)
        return buffer.value.decode(errors="replace")

    def _lowered(self, program: ctypes.c_void_p, name: str) -> str:
        lowered = ctypes.c_char_p()
        if self._load().nvrtcGetLoweredName(program, name.encode(), ctypes.byref(lowered)):
            raise NvrtcError(f"NVRTC found no symbol for the name expression {name!r}")
        return (lowered.value or b"").decode()
