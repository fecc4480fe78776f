"""How much work the emulator does. What is too large is left out, and its results are unknown."""

from typing import final

from pytest_devmem import _native
from pytest_devmem.card.memory import ByteRange, Memory
from pytest_devmem.measure import scope
from pytest_devmem.model.sizes import format_size

_LARGEST_ARRAY = 64 << 20
# A limit on each tensor would not suit models: a huge one is made of matrices of modest size, and
# a small one has a large embedding. So what a test holds in all decides.
SMALL_TENSOR, _SMALL_JOB = 4 << 20, 1 << 30
# A test that trusts estimates needs no values, so it does not wait for more than this.
_MOST_TRUSTED_WORK = 32 << 30


@final
class Limits:
    """`chosen` is the user's limit on each array and tensor, if there is one."""

    def __init__(self, memory: Memory, chosen: int | None) -> None:
        self._memory, self._chosen = memory, chosen
        self.array = _LARGEST_ARRAY if chosen is None else chosen
        self.always = SMALL_TENSOR if chosen is None else chosen  # No work is too large up to here.

    def _goes_by_job(self, address: int) -> bool:
        return self._chosen is None and self._memory.is_torchs(address)

    def may_hold(self, span: ByteRange) -> bool:
        """Whether a span is small enough that it may ever have values."""
        return span.size <= (_SMALL_JOB if self._goes_by_job(span.address) else self.array)

    def may_compute(self, address: int, size: int) -> bool:
        """Whether work on that many bytes at an address is done now."""
        if size <= self.always:
            return True
        if not self._goes_by_job(address):
            return size <= self.array
        # Only the test's own blocks and its fixtures' count, so that other tests have no say. One
        # that is too large by itself, such as a filler that takes up the card, has none either.
        current = scope.current()
        held = _native.gpu_bytes_among([*current.own_blocks()], _SMALL_JOB)
        if max(size, held) > _SMALL_JOB:
            return False
        current.large_work += size
        return not current.trusted or current.large_work <= _MOST_TRUSTED_WORK

    def describe(self, address: int) -> str:
        """The limit that applies at an address, in words."""
        if not self._goes_by_job(address):
            return f"--devmem-emulate-limit is {format_size(self.array)}"
        small, job = format_size(SMALL_TENSOR), format_size(_SMALL_JOB)
        return f"tensors over {small} are only sized once a test holds {job}"
