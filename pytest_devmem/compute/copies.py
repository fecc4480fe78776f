"""Copies and memsets that move real bytes, as long as those are known and within the limit."""

import ctypes
from typing import final

from pytest_devmem.card import doubts
from pytest_devmem.card.contents import LARGEST_UPLOAD
from pytest_devmem.card.cupy.reads import Copies
from pytest_devmem.card.frames import explaining_a_failure
from pytest_devmem.card.memory import TORCH_ADDRESSES
from pytest_devmem.compute.device import Span, view
from pytest_devmem.compute.policy import Policy
from pytest_devmem.measure import own_copies, scope
from pytest_devmem.model.sizes import format_size

_INVALID_VALUE = 1


@final
class RealCopies(Copies):
    """A download of unknown bytes is a read as in a dry run."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy.memory)
        self._policy, self._values = policy, policy.values
        policy.guessing = self.guessed_here

    def copy(self, target: int, source: int, size: int) -> None:
        __tracebackhide__ = True
        if not size:
            return
        written, read = self._checked(target, size), self._checked(source, size)
        if own_copies.active():
            if self._values.usable(written) and self._values.usable(read):
                ctypes.memmove(target, source, size)
        elif self._can_copy(written, read):
            ctypes.memmove(target, source, size)
            self._note_copy(written, read)
        elif self.memory.on_device(target):
            self._values.forget(written)
        else:
            self._download(target, source, size)

    def copy_2d(
        self, target: int, target_pitch: int, source: int, source_pitch: int, width: int, rows: int
    ) -> None:
        __tracebackhide__ = True
        if not width or not rows:
            return
        written = self._checked(target, target_pitch * (rows - 1) + width)
        read = self._checked(source, source_pitch * (rows - 1) + width)
        if self._can_copy(written, read):
            for row in range(rows):
                self.copy(target + row * target_pitch, source + row * source_pitch, width)
        elif self.memory.on_device(target):
            self._values.forget(written)
        else:
            super().copy_2d(target, target_pitch, source, source_pitch, width, rows)

    def fill(self, target: int, byte: int, size: int) -> None:
        __tracebackhide__ = True
        if not size:
            return
        written = self._checked(target, size)
        if self._policy.allows((), [written]) or not self.memory.on_device(target):
            ctypes.memset(target, byte, size)
            self._values.learn(written)
        else:
            self._values.forget(written)

    def _checked(self, address: int, size: int) -> Span:
        """Raises CUDA's error for a range that leaves its allocation."""
        __tracebackhide__ = True
        if self.memory.on_device(address) or not address:
            entry = self.memory.find(address)
            if entry is None or address + size > entry.start + entry.size:
                from cupy.cuda.runtime import CUDARuntimeError

                raise CUDARuntimeError(_INVALID_VALUE)
        return Span(address, size)

    def _can_copy(self, written: Span, read: Span) -> bool:
        from_device = self.memory.on_device(read.address)
        if not self.memory.on_device(written.address):
            return not from_device or self._policy.readable(read)
        if not from_device and self._host_may_be_made_up():
            return False
        if not from_device and not scope.current().computes:
            return read.size <= LARGEST_UPLOAD and self._values.usable(written)  # as a dry run does
        return self._policy.allows([read], [written])

    def _note_copy(self, written: Span, read: Span) -> None:
        if self.memory.on_device(written.address):
            self._values.learn(written)
        seen_by_host = written.address not in self._policy.memory.arena
        if seen_by_host and self.memory.on_device(read.address) and scope.current().computes:
            if not (scope.current().computed.read or explaining_a_failure()):
                doubts.note_computed_read()
            self._pass_over_assumption(written)

    def _pass_over_assumption(self, received: Span) -> None:
        """Keeps the answers of `assume_values` in step with the reads that they were meant for.

        A computed value needs no answer, but a dry run might have spent one on it. If the next
        answer differs from the value, there is no telling which reads the rest belong to.
        """
        answers = scope.current().assumed
        if answers and (dtype := self._scalar_type(received.size)) is not None:
            value = view(received.address, [1], dtype).item()
            del answers[: 1 if value == answers[0] else None]

    def lend(self, address: int) -> None:
        self._values.lend(address)

    def _cause_of_doubt(self, source: int) -> str | None:
        if not scope.current().computes:
            return None
        if source in TORCH_ADDRESSES or self._values.is_lent(source):
            return "values from PyTorch's kernels, which are not emulated, were read"
        limit = format_size(self._policy.limit)
        torch = ", and PyTorch's kernels are not emulated" * bool(self.memory.shared.placed())
        return f"values that were not computed were read (--devmem-emulate-limit is {limit}{torch})"
