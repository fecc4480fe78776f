"""Which build of PyTorch is installed. This never imports it."""

import functools
import re

from pytest_devmem.measure.imports import version_source

_OLDEST, _NEWEST = "2.11", "2.14"
_CUDA_MAJORS = (12, 13)

fakes_used = False  # whether this process has made a fake CUDA tensor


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
    """Why this build gets fake tensors, or None if it runs on the simulated card."""
    version = _field("__version__") or "of an unknown version"
    supported = _release(_OLDEST) <= _release(version) <= _release(_NEWEST)
    if not cuda_release():
        return f"PyTorch {version} is no CUDA build"
    if not supported or cuda_release()[0] not in _CUDA_MAJORS:
        return (
            f"PyTorch {version} is not supported ({_OLDEST} to {_NEWEST} are, for CUDA 12 and 13)"
        )
    return None


def advice() -> str:
    """What to tell a user whose run had fake tensors."""
    return (
        f"{why_not_traced()}, so its CUDA tensors are fakes, and their figures rough. For exact "
        f"ones, install a CUDA build, which needs no GPU: pip install 'torch=={_NEWEST}.*'"
    )
