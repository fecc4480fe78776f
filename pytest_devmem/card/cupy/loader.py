"""Imports CuPy's wrappers of NVIDIA's libraries without those libraries, on first use."""

import ctypes
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from types import ModuleType, SimpleNamespace
from typing import Any, final

from pytest_devmem import _native
from pytest_devmem.card.cupy.elf import unlink

_OF_CUPY = ("cupy", "cupyx", "cupy_backends", "nvmath")
Patch = Callable[[Any], None]


@final
class _Loader(ExtensionFileLoader):
    def __init__(self, name: str, path: str, resolve: Callable[[str], int], patch: Patch) -> None:
        super().__init__(name, path)
        self._resolve, self._patch = resolve, patch

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        with open(self.path, "rb") as file:
            image = bytearray(file.read())
        unlink(image, self._resolve)
        # Never closed: the dynamic loader knows a library by its path.
        descriptor = _native.memory_file(spec.name)
        with open(descriptor, "wb", closefd=False) as file:
            file.write(image)
        spec.origin = f"/proc/self/fd/{descriptor}"
        try:
            module = super().create_module(spec)
        finally:
            spec.origin = self.path
        module.__file__ = self.path
        return module

    def exec_module(self, module: ModuleType) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "CuPy failed to load")
            super().exec_module(module)
        self._patch(module)


@final
class _Finder:
    def __init__(self, resolve: Callable[[str], int], patches: dict[str, Patch]) -> None:
        self._resolve, self._patches = resolve, patches

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self._patches else None
        if spec and isinstance(spec.loader, ExtensionFileLoader):
            spec.loader = _Loader(name, spec.loader.path, self._resolve, self._patches[name])
        return spec


def install(resolve: Callable[[str], int], patches: dict[str, Patch]) -> None:
    """`resolve` gives the address of a C function, and each patch gets its module once loaded."""
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder(resolve, patches))
    try:
        from cuda import pathfinder
    except ImportError:
        return  # CuPy 13 does without it
    loaded = SimpleNamespace(_handle_uint=ctypes.CDLL(None)._handle, abs_path=None, found_via="")
    really_load, really_find = (
        pathfinder.load_nvidia_dynamic_lib,
        pathfinder.find_nvidia_header_directory,
    )

    def load(name: str) -> object:
        if any(module.endswith(f".{name}") for module in patches):
            return loaded
        if not _is_for_cupy():  # Numba, for one, finds its libraries as it is imported.
            return really_load(name)
        raise pathfinder.DynamicLibNotFoundError(f"{name} is not part of a dry run")

    pathfinder.load_nvidia_dynamic_lib = load
    pathfinder.find_nvidia_header_directory = lambda name: (
        os.devnull if _is_for_cupy() else really_find(name)
    )


def _is_for_cupy() -> bool:
    """Whether the innermost package that is running, or being imported, is CuPy or its nvmath."""
    names = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    packages = (name.partition(".")[0] for name in names)
    others = (each for each in packages if each not in ("pytest_devmem", *sys.stdlib_module_names))
    return next(others, "") in _OF_CUPY
