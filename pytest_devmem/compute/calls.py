"""Runs the arithmetic of library calls, on the terms that `device.Device` sets out."""

from collections.abc import Callable, Iterable
from typing import TypeVar, final

import numpy

from pytest_devmem import _native
from pytest_devmem.card import doubts
from pytest_devmem.card.captures import Captures
from pytest_devmem.card.cupy.reads import Copies
from pytest_devmem.card.reads import zero
from pytest_devmem.compute.device import LeftOut, Span
from pytest_devmem.compute.policy import Policy

T = TypeVar("T")


@final
class LibraryCalls:
    """The `Device` that the libraries' stand-ins are given."""

    def __init__(self, policy: Policy, copies: Copies, captures: Captures) -> None:
        self._policy, self._copies, self._captures = policy, copies, captures
        self._values = policy.values

    def run(
        self, work: Callable[[], object], *, reads: Iterable[Span], writes: Iterable[Span]
    ) -> None:
        __tracebackhide__ = True
        from cupy.cuda import get_current_stream

        read, written = _present(reads), _present(writes)
        self._captures.queue(get_current_stream().ptr, lambda: self._do(work, read, written))

    def fetch(
        self, work: Callable[[], T], *, reads: Iterable[Span], writes: Iterable[Span] = ()
    ) -> T | None:
        __tracebackhide__ = True
        results: list[T] = []
        if self._do(lambda: results.append(work()), _present(reads), _present(writes)):
            doubts.note_computed_read()
            return results[0]
        self._copies.unknown()
        return None

    def _do(self, work: Callable[[], object], reads: list[Span], writes: list[Span]) -> bool:
        """False if the work was left out."""
        __tracebackhide__ = True
        try:
            done = self._policy.allows(reads, writes) and _attempt(work)
        except BaseException:
            self._forget_device_spans(writes)
            raise
        if done:
            for span in writes:
                self._values.learn(span)
            self._policy.note_written(writes)
            return True
        self._forget_device_spans(writes)
        for span in writes:
            if not self.on_device(span.address):
                self._copies.unknown()
                zero(span.address, span.size)
        return False

    def _forget_device_spans(self, spans: list[Span]) -> None:
        for span in spans:
            if self.on_device(span.address):
                self._values.forget(span)

    def on_device(self, address: int) -> bool:
        return self._policy.memory.on_device(address)

    def rest_of_block(self, address: int) -> Span:
        return Span(address, self._values.block(address).end - address)

    def peek(self, span: Span) -> bytes | None:
        return self._policy.peek(span)

    def forget_everything(self) -> None:
        self._values.forget_everything()


def _attempt(work: Callable[[], object]) -> bool:
    __tracebackhide__ = True
    try:
        # A card neither warns nor raises on an overflow, a NaN or a division by zero.
        with _native.Untracked(), numpy.errstate(all="ignore"):
            work()
    except LeftOut:
        return False
    return True


def _present(spans: Iterable[Span]) -> list[Span]:
    return [span for span in spans if span.address and span.size]
