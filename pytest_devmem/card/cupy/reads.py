"""What CuPy knows of its reads of device values: their type, and sometimes their answer."""

import ctypes
import math
import sys
import threading
from typing import Any, final

from pytest_devmem import _native
from pytest_devmem.card import doubts
from pytest_devmem.card.cupy.known_answers import known_answer
from pytest_devmem.card.memory import ByteRange
from pytest_devmem.card.reads import take_assumed
from pytest_devmem.card.values import Values
from pytest_devmem.measure import scope, sites

# The sizes of their results have no worst case that is worth judging.
_SIZED_BY_VALUES = ("bincount", "repeat", "trim_zeros")


@final
class ArrayReader:
    """The `Reader` of CuPy's copies."""

    def __init__(self, values: Values) -> None:
        self._values, self._thread = values, threading.local()

    def _scalar_type(self, size: int) -> Any:
        """The dtype of the download that is under way, or None if it is not of one item."""
        dtype = getattr(self._thread, "dtype", None)
        return dtype if dtype is not None and dtype.itemsize == size else None

    def answer(self, read: ByteRange) -> bytes:
        """Only a single item can have an answer: a known one, or else one that the test gives."""
        __tracebackhide__ = True
        dtype = self._scalar_type(read.size)

        def encode(value: Any) -> bytes | None:
            item = dtype.type(value)
            return None if dtype.kind in "biu" and item != value else bytes(item.tobytes())

        if dtype is not None:
            value = getattr(self._thread, "answer", None) or known_answer()
            if value is not None:
                self._values.note_guess()
                return bytes(dtype.type(value).tobytes())
            if scope.current().assumed:
                return take_assumed(str(dtype), encode)
        op = sites.op_name(_native.current_op())
        if op in _SIZED_BY_VALUES:
            doubts.withdraw_trust("they decide a size")
        self._values.read_unknown(read.address)
        if dtype is None or dtype.kind not in "iu" or op in doubts.PLAIN_READS:
            return b""
        return _count_of_everything(read).to_bytes(read.size, "little")

    def received(self, written: ByteRange) -> None:
        """Keeps the answers of `assume_values` in step with the reads that they were meant for.

        A computed value needs no answer, but a dry run might have spent one on it. If the next
        answer differs from the value, there is no telling which reads the rest belong to.
        """
        answers = scope.current().assumed
        if answers and (dtype := self._scalar_type(written.size)) is not None:
            value = sys.modules["numpy"].frombuffer(ctypes.string_at(*written), dtype).item()
            del answers[: 1 if value == answers[0] else None]

    def watch_arrays(self, array: Any) -> None:
        """A copy knows no dtype and no purpose, so the array's methods pass them down."""
        get, setitem, thread = array.get, array.__setitem__, self._thread

        def typed_get(self: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            thread.dtype = self.dtype
            try:
                return get(self, *args, **kwargs)
            finally:
                thread.dtype = None

        def masked_setitem(self: Any, key: Any, value: Any) -> None:
            __tracebackhide__ = True
            # `x[mask] = 1` counts the mask only to broadcast the value, which costs nothing.
            keys = key if isinstance(key, tuple) else (key,)
            arrays = [k for k in keys if hasattr(k, "dtype") or isinstance(k, list)]
            masked = len(arrays) == 1 and getattr(arrays[0], "dtype", None) == "bool"
            scalar = isinstance(value, (int, float, complex)) or getattr(value, "size", 0) == 1
            thread.answer = 1 if masked and scalar else None
            try:
                setitem(self, key, value)
            finally:
                thread.answer = None

        typed_get.__name__, typed_get.__doc__ = "get", get.__doc__
        array.get, array.__setitem__ = typed_get, masked_setitem


def _count_of_everything(read: ByteRange) -> int:
    """CuPy counts a mask by reading the end of its running sum. At worst it selects every item."""
    block, array = _native.gpu_block_at(read.address), _native.gpu_array_at(read.address)
    items = math.prod(array.dims) if array and array.dims else 0
    return items if block and block.address + items * read.size == read.end else 0
