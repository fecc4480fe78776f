"""A set of addresses, as ranges that neither overlap nor touch."""

import bisect
from typing import final

from pytest_devmem.card.memory import ByteRange


@final
class Ranges:
    """Each call searches by halves, so a loop over an array's rows stays linear."""

    def __init__(self, *spans: ByteRange) -> None:
        self._edges: list[int] = []  # the start and the end of each range, in order
        for span in spans:
            self.add(span)

    def __bool__(self) -> bool:
        return bool(self._edges)

    @property
    def extent(self) -> ByteRange:
        """From the first address to the last. The set must not be empty."""
        return ByteRange(self._edges[0], self._edges[-1] - self._edges[0])

    def meets(self, span: ByteRange) -> bool:
        """True if some address of the span is in the set."""
        first = bisect.bisect_right(self._edges, span.address)
        return bool(first % 2) or first < bisect.bisect_left(self._edges, span.end)

    def lies_within(self, span: ByteRange) -> bool:
        """True if the span holds the whole set."""
        return not self._edges or (span.address <= self._edges[0] and self._edges[-1] <= span.end)

    def add(self, span: ByteRange) -> None:
        """Joins the ranges that the span touches."""
        self._replace(span, is_inside=True)

    def remove(self, span: ByteRange) -> None:
        """Cuts the span out."""
        self._replace(span, is_inside=False)

    def _replace(self, span: ByteRange, *, is_inside: bool) -> None:
        """An odd place among the edges lies inside a range. An edge stays where that changes."""
        if span.size:
            first = bisect.bisect_left(self._edges, span.address)
            last = bisect.bisect_right(self._edges, span.end)
            ends = ((first, span.address), (last, span.end))
            self._edges[first:last] = [edge for place, edge in ends if place % 2 != is_inside]
