"""Describes the line at which a test's figures end, so that a baseline can find it again."""

import sys
import traceback
import zlib
from collections.abc import Iterable
from types import FrameType

from pytest_devmem._native import Role
from pytest_devmem.measure import sites
from pytest_devmem.model.caveats import Doubt
from pytest_devmem.model.locations import Location
from pytest_devmem.model.results import Stop, StopPlace
from pytest_devmem.model.summaries import SOURCE_LENGTH
from pytest_devmem.model.text import printable

_Line = tuple[Location, int]  # with its number within its function


def _users_lines(frames: Iterable[tuple[FrameType, int]]) -> list[_Line]:
    """`frames` and the result both have the innermost first. The search ends at the runner."""
    lines: list[_Line] = []
    for frame, number in frames:
        code = frame.f_code
        role = sites.role_of(code.co_filename)
        if role is Role.runner and lines:
            break
        if role is Role.user and not sites.is_standard_library(code.co_filename):
            place = sites.line_at(code.co_filename, number or 0, code.co_name)
            lines.append((place, max(0, place.line - code.co_firstlineno)))
    return lines


def _place(cause: str, line: _Line, callers: list[_Line]) -> StopPlace:
    where, line_in_function = line
    # Another plugin's wrapper, such as a worker's main loop, is no part of the test.
    texts = [place.text.strip() for place, _ in callers if not sites.is_installed(place.file)]
    return StopPlace(
        printable(cause),
        printable(where.path or where.file),
        printable(where.function),
        printable(where.text.strip()[:SOURCE_LENGTH]),
        line_in_function,
        f"{zlib.crc32(repr(texts).encode(errors='replace')):08x}" if texts else "",
    )


def at_doubt(doubt: Doubt) -> Stop:
    """Call it as the doubt arises, since it looks at the running frames."""
    running = _users_lines(traceback.walk_stack(sys._getframe())) if sites.users_line() else []
    place = _place(doubt.cause, (doubt.where, doubt.line_in_function), running[1:])
    return Stop("late" if doubt.late else "read", doubt.where.line, place)


def at_exception(error: BaseException, test: Location) -> Stop:
    """`test` stands in where the traceback has no line of the user's."""
    lines = _users_lines(reversed(list(traceback.walk_tb(error.__traceback__)))) or [(test, 0)]
    cause = f"the test raised {type(error).__name__}"
    return Stop("exit", lines[0][0].line, _place(cause, lines[0], lines[1:]))
