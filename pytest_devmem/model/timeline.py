"""A window's live bytes over time. Time is counted in events: a device's allocations and frees."""

from typing import NamedTuple

from pytest_devmem.model.locations import Location


class Point(NamedTuple):
    """The fullest moment of one stretch of events."""

    event: int  # how many events had happened, this one included
    bytes: int
    by_line: tuple[int, ...]  # the bytes of each of `Timeline.lines`; other lines hold the rest
    location: Location  # the line that allocated this event's block
    op: str  # the op that allocated it
    freed: bool  # The event freed the block.


class Timeline(NamedTuple):
    """At most 96 points, of which one is the window's first peak."""

    lines: tuple[Location, ...] = ()  # the few that held the most, largest first
    points: tuple[Point, ...] = ()
    events: int = 0


class Span(NamedTuple):
    """Where a window lies on the timeline of the one around it: `begin < event <= end`."""

    device: str
    begin: int
    end: int
