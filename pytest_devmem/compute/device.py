"""What the stand-in for a library call needs of the emulated card.

Device memory is mapped host memory, so an address can be viewed as a NumPy array. A call
declares what it reads and writes, and the card decides whether its arithmetic runs.
"""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy
from numpy.typing import DTypeLike, NDArray

T = TypeVar("T")


class Span(NamedTuple):
    """A range of bytes, in device or host memory."""

    address: int
    size: int

    @property
    def end(self) -> int:
        """The first address past the range."""
        return self.address + self.size


class LeftOut(Exception):
    """Raised by work that finds, once it has begun, that it must be left out after all."""


class Device(Protocol):
    """The emulated card, as the libraries see it."""

    def run(
        self, work: Callable[[], object], *, reads: Iterable[Span], writes: Iterable[Span]
    ) -> None:
        """Does `work` on the current stream, or marks `writes` as unknown.

        The work is left out if a span is over the limit, if a read one is unknown, or if it raises
        LeftOut. Otherwise the written spans become known, so a span that is only partly written
        belongs in both lists. Writing to host memory counts as a read by the host. While the
        stream is being captured, all of this happens at each launch of the graph instead.
        """

    def fetch(
        self, work: Callable[[], T], *, reads: Iterable[Span], writes: Iterable[Span] = ()
    ) -> T | None:
        """As `run`, for a call that waits and hands its result to the host.

        Gives None if the work was left out and the test goes on with a made-up value.
        """

    def on_device(self, address: int) -> bool:
        """Whether the address is in device or managed memory."""

    def rest_of_block(self, address: int) -> Span:
        """From the address to the end of its block. Empty if the card gave out no such memory."""

    def peek(self, span: Span) -> bytes | None:
        """The span's bytes, or None if they are unknown. This is no read by the test."""

    def forget_everything(self) -> None:
        """Marks all device memory as unknown, for left-out work whose targets cannot be told."""


def view(
    address: int, shape: Sequence[int], dtype: DTypeLike, strides: Sequence[int] | None = None
) -> NDArray[Any]:
    """A writable NumPy array on the memory at `address`. Strides are in bytes; C order if None.

    Raises ValueError if part of it would lie outside the range of addresses.
    """
    item = numpy.dtype(dtype)
    if 0 in shape:
        return numpy.empty(shape, item)
    if strides is None:
        steps = [item.itemsize]
        for length in reversed(shape[1:]):
            steps.append(steps[-1] * length)
        strides = steps[::-1][: len(shape)]
    low, high = _reach(shape, strides, item.itemsize)
    if address + low < 1 or address + high > len(_ALL_MEMORY):
        raise ValueError(f"no array of the shape {tuple(shape)} fits at {address:#x}")
    buffer = memoryview(_ALL_MEMORY)[address + low - 1 : address + high - 1]
    return numpy.ndarray(shape, item, buffer, -low, strides)


def span_of(array: NDArray[Any]) -> Span:
    """The bytes that a view covers, with the gaps between its items."""
    low, high = _reach(array.shape, array.strides, array.itemsize)
    return Span(array.__array_interface__["data"][0] + low, high - low)


def _reach(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """The offsets, from the first item, of an array's lowest byte and of the one past its last."""
    steps = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(step for step in steps if step < 0), sum(s for s in steps if s > 0) + itemsize


# One buffer over every address but 0. ctypes would keep a new type for each size of view.
_ALL_MEMORY = (ctypes.c_char * ((1 << 63) - 1)).from_address(1)
