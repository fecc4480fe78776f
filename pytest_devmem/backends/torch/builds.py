"""Which build of PyTorch is installed. This never imports it."""

import functools
import re

from pytest_devmem.measure.imports import version_source

_OLDEST, _NEWEST = "2.11", "2.14"
CUDA_MAJORS = (12, 13)


@functools.cache
def _field(name: str) -> str | None:
    found = re.search(rf"^{name}\b.* = ['\"](.+?)['\"]", version_source("torch"), re.MULTILINE)
    return found[1] if found else None


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def cuda_release() -> tuple[int, ...]:
    """The major and minor version of the CUDA that it was built for, or () if there is none."""
    return _release(_field("cuda") or "")


def why_not_traced() -> str | None:
    """Why this build's CUDA tensors cannot be measured or simulated, or None if they can."""
    version = _field("__version__") or "of an unknown version"
    supported = _release(_OLDEST) <= _release(version) <= _release(_NEWEST)
    if not cuda_release():
        return f"PyTorch {version} is no CUDA build"
    if not supported or cuda_release()[0] not in CUDA_MAJORS:
        return (
            f"PyTorch {version} is not supported ({_OLDEST} to {_NEWEST} are, for CUDA 12 and 13)"
        )
    return None


def advice() -> str:
    """What to tell a user who needs CUDA from a build that cannot be simulated."""
    return (
        f"{why_not_traced()}. Install a supported CUDA build, which needs no GPU: "
        f"pip install 'torch=={_NEWEST}.*'"
    )
