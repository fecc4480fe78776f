"""Compiles CuPy's CUDA C++ to PTX, quickly.

Nearly all of NVRTC's time goes to parsing headers. Those that begin every source of CuPy's are
precompiled once a process, and the slowest others have short versions in the folder `headers`.
"""

import atexit
import contextlib
import functools
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import final

from pytest_devmem.compute.cache import key_of
from pytest_devmem.compute.nvrtc import Nvrtc, NvrtcError, Ptx

_ARCHITECTURE = "-arch=compute_80"  # for every card, so that one set of instructions is enough
_CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")
_SHORT_HEADERS = Path(__file__).with_name("headers")
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n]+)', re.MULTILINE)
_USUAL_START = re.compile(r"(#include <cupy/(complex|carray|atomics|math_constants)\.\w+>\n){4}")
_INCLUDE_OPTIONS = ("-I", "--include-path", "-include", "--pre-include")
_MOST_PRECOMPILED = 8  # each takes about 14 MB in a temporary folder


@final
class Frontend:
    """NVRTC, with the headers and options that CuPy would give it. Not for two threads at once."""

    def __init__(self, nvrtc: Nvrtc, cupy_folder: str, cupy_version: str) -> None:
        self._nvrtc, self._cupy_version = nvrtc, cupy_version
        self._cupy_headers = os.path.join(cupy_folder, "_core", "include")
        cccl = os.path.join(self._cupy_headers, "cupy", "_cccl")
        self._cccl = [f"-I{os.path.join(cccl, name)}" for name in ("cub", "thrust", "libcudacxx")]
        self._precompiled: dict[tuple[str, ...], str | None] = {}  # a folder, by the options

    def own_options(self, options: Sequence[str]) -> list[str]:
        """The options without the folders of CuPy's and CUDA's headers, which `compile` adds."""
        from cupy import cuda

        toolkit = os.path.join(cuda.get_cuda_path() or os.devnull, "include")
        known = (f"-I{self._cupy_headers}", f"-I{os.devnull}")
        return [o for o in options if not o.startswith(known) and o != f"-I{toolkit}"]

    def key(self, source: str, options: Sequence[str], names: Sequence[str]) -> str | None:
        """Identifies the PTX. None if it depends on headers of the user's, which may change."""
        if any(option.startswith(_INCLUDE_OPTIONS) for option in options):
            return None
        if any(map(os.path.exists, _INCLUDE.findall(source))):
            return None
        return key_of(self._versions, source, options, names)

    @functools.cached_property
    def _versions(self) -> str:
        ours = [Path(__file__), *_short_headers().values()]
        return key_of(self._nvrtc.version, self._cupy_version, [path.read_text() for path in ours])

    def compile(self, source: str, options: Sequence[str], names: Sequence[str]) -> Ptx:
        """Raises NvrtcError, with the log that the real headers and the real source give."""
        complete = [_ARCHITECTURE, *self._complete(options)]
        with contextlib.suppress(NvrtcError):
            return self._compile_quickly(source, complete, names)
        return self._nvrtc.compile(source, complete, names)

    def registers(
        self, source: str, options: Sequence[str], names: Sequence[str], capability: str
    ) -> dict[str, int]:
        """The registers that each kernel takes on a card. Empty if NVRTC cannot tell."""
        for_card = [f"-arch=sm_{capability}", "--ptxas-options=-v", *self._complete(options)]
        try:
            log = self._nvrtc.compile(source, for_card, names).log
        except NvrtcError:
            return {}
        found = re.findall(r"entry function '(\w+)'.*?Used (\d+) registers", log, re.DOTALL)
        return {name: int(count) for name, count in found}

    def _complete(self, options: Sequence[str]) -> list[str]:
        folders = [f"-I{folder}" for folder in (self._cupy_headers, *self._nvrtc.include_folders)]
        return [*self._cccl, *options, *folders, *_CUPY_OPTIONS]

    def _compile_quickly(self, source: str, options: list[str], names: Sequence[str]) -> Ptx:
        # Other headers of CCCL's would meet the short ones in place of those that they expect.
        included = set(_INCLUDE.findall(source)) - set(_short_headers())
        if all(re.fullmatch(r"cupy/[\w.]+", name) for name in included):
            options = [f"-I{_SHORT_HEADERS}", *options]
        start = _USUAL_START.match(source)
        if start:
            # This leaves out the declarations of textures and of the device's runtime API.
            options = [*options, "--minimal"]
        if start and (folder := self._precompiled_folder((start[0], *options))):
            source = f"{start[0]}#pragma nv_hdrstop\n#line 5\n{source[start.end() :]}"
            options = [*options, "--pch", f"--pch-dir={folder}", "--pch-messages=false"]
        return self._nvrtc.compile(source, options, names)

    def _precompiled_folder(self, variant: tuple[str, ...]) -> str | None:
        """A precompiled header is only valid in the process, and with the options, that made it."""
        made = sum(map(bool, self._precompiled.values()))
        if variant not in self._precompiled:
            self._precompiled[variant] = None  # making one only pays if the options come again
        elif self._precompiled[variant] is None and made < _MOST_PRECOMPILED:
            folder = self._precompiled[variant] = tempfile.mkdtemp(prefix="devmem-pch-")
            atexit.register(_remove_folder, folder, os.getpid())
        return self._precompiled[variant]


def _remove_folder(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # the child of a fork runs its parent's exit handlers too
        shutil.rmtree(folder, ignore_errors=True)


@functools.cache
def _short_headers() -> dict[str, Path]:
    """By the name that a source includes."""
    paths = sorted(path for path in _SHORT_HEADERS.rglob("*") if path.is_file())
    return {path.relative_to(_SHORT_HEADERS).as_posix(): path for path in paths}
