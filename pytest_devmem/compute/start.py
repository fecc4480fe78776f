"""Puts the emulated card under CuPy. It lasts for the life of the process."""

import functools
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from pytest_devmem.card.captures import Captures
from pytest_devmem.card.cards import Card
from pytest_devmem.card.cupy.attach import Parts, Wrap
from pytest_devmem.card.start import simulate
from pytest_devmem.compute.nvrtc import WHEELS, Nvrtc
from pytest_devmem.errors import Unsupported
from pytest_devmem.measure.imports import installed_version, is_importable

DEFAULT_LIMIT = 64 << 20
_OLDEST_NVRTC = (12, 8)  # the first that precompiles headers


def can_emulate() -> bool:
    """Whether CuPy and the extra `emulate` are installed."""
    return sys.platform == "linux" and not _missing()


def start_emulation(
    card: Card | None = None,
    capacity: int | None = None,
    gpus: int = 1,
    limit: int | None = None,
    *,
    progress: Callable[[str], object] | None = None,
    wrap: Wrap | None = None,
) -> None:
    """Starts a dry run in which CuPy's kernels and libraries compute their values on the CPU.

    `card`, `capacity` and `gpus` are as for `start_dry_run`. Work on a block of more than `limit`
    bytes is left out, and its results are unknown. `progress` is given a line of text now and
    then while a cold run compiles. `wrap` adds rules to the runtime's and the driver's calls, such
    as `StickyErrors.wrap`. Raises Unsupported, with what to install if anything is missing.
    """
    if sys.platform != "linux":
        raise Unsupported(f"the emulator needs Linux, and this is {sys.platform}")
    if missing := _missing():
        extras = "emulate" if is_importable("cupy") else "cuda12,emulate"
        raise Unsupported(
            f"the emulator needs {', '.join(missing)}: `pip install 'pytest-devmem[{extras}]'`"
        )
    most = DEFAULT_LIMIT if limit is None else limit
    simulate(card, capacity, gpus, functools.partial(_emulated_parts, most, progress, wrap), most)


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
        compiler, runtime = WHEELS[major]
        if _version(compiler) >= _OLDEST_NVRTC and _version(runtime):
            return major
    return None


def _missing() -> list[str]:
    missing = [name for name in ("cupy", "llvmlite", "scipy") if not is_importable(name)]
    return missing if _nvrtc_major() else [*missing, "NVRTC 12.8 or later"]


def _emulated_parts(
    limit: int,
    progress: Callable[[str], object] | None,
    wrap: Wrap | None,
    card: Card,
    capacity: int | None,
    gpus: int,
) -> Parts:
    # These import llvmlite, which is only now known to be there.
    from pytest_devmem.compute.builder import Builder
    from pytest_devmem.compute.cache import DiskCache, default_folder
    from pytest_devmem.compute.calls import LibraryCalls
    from pytest_devmem.compute.copies import RealCopies
    from pytest_devmem.compute.driver import EmulatedDriver
    from pytest_devmem.compute.frontend import Frontend
    from pytest_devmem.compute.libraries import Libraries
    from pytest_devmem.compute.memory import MappedMemory
    from pytest_devmem.compute.policy import Policy

    policy = Policy(MappedMemory(gpus, capacity), limit)
    copies, captures = RealCopies(policy), Captures(policy.memory.shared)
    nvrtc = Nvrtc(_nvrtc_major() or 0)
    cupy: Any = importlib.util.find_spec("cupy")  # It must not be imported yet.
    frontend = Frontend(nvrtc, os.path.dirname(cupy.origin), installed_version("cupy") or "")
    builder = Builder(frontend, DiskCache(default_folder()), progress)
    driver = EmulatedDriver(card, captures, policy, builder)
    libraries = Libraries(LibraryCalls(policy, copies, captures))
    return Parts(copies, captures, driver, libraries, wrap)
