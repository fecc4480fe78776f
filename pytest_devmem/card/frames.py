"""Looks at the code that is reading device memory, in the frames above our stand-ins."""

import sys
from types import FrameType
from typing import Any


def reading_frame() -> FrameType | None:
    """The innermost running frame that is not one of ours."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("pytest_devmem."):
        frame = frame.f_back
    return frame


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A copy of a running frame's local variables."""
    variables = dict(frame.f_locals)
    if sys.version_info < (3, 13):
        frame.f_locals.clear()  # a snapshot, which would keep the arrays alive
    return variables


def explaining_a_failure() -> bool:
    """A failed assert prints its arrays. That read must not turn the failure into a skip."""
    frame: FrameType | None = sys._getframe()
    for _ in range(30):
        if frame is None:
            break
        if frame.f_globals.get("__name__") in ("_pytest._io.saferepr", "unittest.util"):
            return True
        frame = frame.f_back
    return False
