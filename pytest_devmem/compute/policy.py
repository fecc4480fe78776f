"""Decides which work is computed, and keeps the record of what the rest leaves unknown."""

import ctypes
from collections.abc import Callable, Iterable
from typing import final

from pytest_devmem.card import doubts
from pytest_devmem.compute.device import Span
from pytest_devmem.compute.memory import MappedMemory
from pytest_devmem.compute.values import Values
from pytest_devmem.measure import scope


@final
class Policy:
    """Kernels, copies and library calls all ask here before they touch memory."""

    # Whether the host's numbers may be made up just now. They reach kernels as scalar arguments:
    # the edges of a histogram of unknown values come from a guess at their range.
    guessing: Callable[[], bool] = staticmethod(lambda: False)

    def __init__(self, memory: MappedMemory, limit: int) -> None:
        self.memory, self.limit = memory, limit
        self.values = Values(memory)

    def readable(self, span: Span) -> bool:
        """Whether the span is within the limit, and holds its real values."""
        return span.size <= self.limit and self.values.known(span)

    def allows(self, reads: Iterable[Span], writes: Iterable[Span]) -> bool:
        """Whether work that touches these spans is computed."""
        values, limit = self.values, self.limit
        return (
            scope.current().computes
            and not self.guessing()
            and all(map(self.readable, reads))
            and all(span.size <= limit and values.usable(span) for span in writes)
        )

    def leave_out(self, writes: Iterable[Span]) -> None:
        """Records that the work which would have written these spans was not computed."""
        __tracebackhide__ = True
        doubts.note_left_out()
        spans = list(writes)
        for span in spans:
            self.values.forget(span)
        if not all(self.memory.on_device(span.address) for span in spans):
            doubts.meet("a kernel wrote to host memory")

    def peek(self, span: Span) -> bytes | None:
        """The span's bytes, or None if they are unknown or too many."""
        return ctypes.string_at(span.address, span.size) if self.readable(span) else None

    def note_written(self, spans: Iterable[Span]) -> None:
        """The host can read some memory with no call, so what is computed there counts as read."""
        for span in spans:
            if span.address not in self.memory.arena:
                doubts.note_computed_read()
