"""What a library's adapter needs to answer a read of device values by the host."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

from pytest_devmem.card.memory import ByteRange
from pytest_devmem.measure import scope
from pytest_devmem.measure.sites import here
from pytest_devmem.model.caveats import Assumption


class Reader(Protocol):
    """A copy knows no type and no purpose. The library that makes it may know both."""

    def answer(self, read: ByteRange) -> bytes:
        """The first bytes to give for unknown values, of which the rest are zeros.

        If it has no answer that is safe, it reports the read with `Values.read_unknown`.
        """

    def received(self, written: ByteRange) -> None:
        """The host has been given computed values here."""


def take_assumed(dtype: str, encode: Callable[[Any], bytes | None]) -> bytes:
    """Spends the next answer of `assume_values`. `encode` gives None if that does not fit."""
    __tracebackhide__ = True
    current = scope.current()
    value = current.assumed.pop(0)
    if (data := encode(value)) is None:
        raise ValueError(f"assume_values: {value!r} does not fit this read of {dtype}")
    current.assumptions.append(Assumption(repr(value), here()))
    return data


def reading_frame() -> FrameType | None:
    """The innermost running frame that is not one of ours."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("pytest_devmem."):
        frame = frame.f_back
    return frame


def explaining_a_failure() -> bool:
    """A failed assert prints its arrays. That read must not turn the failure into a skip."""
    frame = reading_frame()
    for _ in range(30):
        if frame is None:
            break
        if frame.f_globals.get("__name__") in ("_pytest._io.saferepr", "unittest.util"):
            return True
        frame = frame.f_back
    return False
