"""Puts the emulated card under CuPy and PyTorch. It lasts for the life of the process."""

import importlib.metadata
import importlib.util
import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pytest_devmem.card.start import simulate
from pytest_devmem.compute.engine import Emulator, Wrap
from pytest_devmem.compute.wheels import COMPILERS, CURAND
from pytest_devmem.errors import Unsupported
from pytest_devmem.measure.imports import installed_version, is_importable
from pytest_devmem.model.cards import Card

if TYPE_CHECKING:
    from pytest_devmem.compute.builder import Builder

_OLDEST_NVRTC = (12, 8)  # the first that precompiles headers


def can_emulate() -> bool:
    """Whether CuPy and the extra `emulate` are installed."""
    return not _missing()


def start_emulation(
    card: Card | None = None,
    capacity: int | None = None,
    gpus: int = 1,
    world_size: int | None = None,
    limit: int | None = None,
    *,
    progress: Callable[[str], object] | None = None,
    wrap: Wrap | None = None,
) -> None:
    """Starts a dry run in which kernels and libraries compute their values on the CPU.

    The first four arguments are as for `start_dry_run`. Work on a block of more than `limit`
    bytes is left out, and its results are unknown. `progress` is given a line of text now and
    then while a cold run compiles. `wrap` adds rules to the runtime's and the driver's calls, such
    as errors that stick. Raises Unsupported, with what to install if anything is missing.
    """
    has_only_torch = is_importable("torch") and not is_importable("cupy")
    builder = None if has_only_torch else _builder(progress)
    simulate(card, capacity, gpus, world_size, Emulator(limit, builder, wrap))


def _builder(progress: Callable[[str], object] | None) -> "Builder":
    if missing := _missing():
        extras = "emulate" if is_importable("cupy") else "cuda12,emulate"
        raise Unsupported(
            f"the emulator needs {', '.join(missing)}: `pip install 'pytest-devmem[{extras}]'`"
        )
    # Only now is llvmlite known to be there.
    from pytest_devmem.compute.builder import Builder
    from pytest_devmem.compute.cache import DiskCache, default_folder
    from pytest_devmem.compute.frontend import Frontend
    from pytest_devmem.compute.nvrtc import Nvrtc

    cupy: Any = importlib.util.find_spec("cupy")  # It must not be imported yet.
    folder, version = os.path.dirname(cupy.origin), installed_version("cupy") or ""
    frontend = Frontend(Nvrtc(_nvrtc_major() or 0), folder, version)
    return Builder(frontend, DiskCache(default_folder()), progress)


def _version(distribution: str) -> tuple[int, ...]:
    """Empty if it is not installed."""
    try:
        return tuple(map(int, re.findall(r"\d+", importlib.metadata.version(distribution))))
    except importlib.metadata.PackageNotFoundError:
        return ()


def _nvrtc_major() -> int | None:
    """The CUDA version of the compiler to use. None if no suitable one is installed.

    The extra installs CUDA 12's, which compiles the kernels of every supported CuPy. CuPy's wheel
    for CUDA 13 gets that version's instead, where it is there.
    """
    for major in (13, 12) if _version("cupy-cuda13x") else (12,):
        compiler, runtime = COMPILERS[major]
        if _version(compiler) >= _OLDEST_NVRTC and _version(runtime):
            return major
    return None


def _missing() -> list[str]:
    missing = [name for name in ("cupy", "llvmlite", "scipy") if not is_importable(name)]
    if not _version(CURAND):
        missing.append(CURAND)
    return missing if _nvrtc_major() else [*missing, "NVRTC 12.8 or later"]
