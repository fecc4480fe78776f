"""Regions: named stretches of one thread, whose ops become their children."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, final

from pytest_devmem import _native
from pytest_devmem.model.locations import Location

_MAX_VISITS = 100_000


class Region(NamedTuple):
    parent: int
    name: str


class Visit(NamedTuple):
    region: int
    thread: int
    start: int
    end: int


@dataclass
class RegionTotals:
    location: Location
    occurrences: int = 0
    time: int = 0
    min_time: int = 2**63
    peak: int = 0


@final
class RegionLog:
    """The regions that ended during one session."""

    def __init__(self) -> None:
        self.totals: dict[int, RegionTotals] = {}
        self.visits: list[Visit] = []

    def add(self, visit: Visit, location: Location, peak: int) -> None:
        totals = self.totals.setdefault(visit.region, RegionTotals(location))
        totals.occurrences += 1
        totals.time += visit.end - visit.start
        totals.min_time = min(totals.min_time, visit.end - visit.start)
        totals.peak = max(totals.peak, peak)
        if len(self.visits) < _MAX_VISITS:
            self.visits.append(visit)


regions = [Region(0, "")]  # by id; 0 is outside any
logs: list[RegionLog] = []
_ids: dict[Region, int] = {}
_lock = threading.Lock()


@contextlib.contextmanager
def region(name: str, location: Location) -> Iterator[None]:
    if not isinstance(name, str) or not name:
        raise TypeError(f"a region needs a name, not {name!r}")
    parent = _native.exchange_region(0)
    with _lock:
        number = _ids.setdefault(Region(parent, name), len(regions))
        if number == len(regions):
            regions.append(Region(parent, name))
    _native.exchange_region(number)
    window = _native.Window(False) if logs else None
    start = _native.now_ns()
    try:
        yield
    finally:
        visit = Visit(number, _native.thread_number(), start, _native.now_ns())
        _native.exchange_region(parent)
        if window:
            peak = max((usage.peak.bytes for usage in window.close()), default=0)
            with _lock:
                for log in logs:
                    log.add(visit, location, peak)
