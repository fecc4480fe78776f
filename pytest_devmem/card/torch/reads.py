"""What PyTorch's reads of unknown values yield.

Some have an answer that is known, is given by the test, or steers no allocation.
"""

import ctypes
import struct
import threading
from collections.abc import Callable
from types import FrameType
from typing import final

from pytest_devmem import _native
from pytest_devmem.card import doubts
from pytest_devmem.card.memory import ByteRange
from pytest_devmem.card.reads import reading_frame, take_assumed
from pytest_devmem.card.values import Values
from pytest_devmem.measure import scope
from pytest_devmem.measure.sites import array_type, here
from pytest_devmem.model.locations import ArrayType

_ZEROS, _TRUE = b"", b"\1"  # An answer is padded with zeros to the size of the read.

# C++ functions are given by a part of their mangled names. These read only to raise or to warn.
_CHECKS_OF_ZEROS = ["_linalg_check_errors", "_check_gesvdj_convergence", "at6native5istftE"]
_CHECKS_OF_TRUTH = """
    at6native14linalg_eig_outE at6native18linalg_eigvals_outE LinalgEigBackward0
    LinalgEighBackward0 LinalgSvdBackward0""".split()
# These only pass the values on to cuDNN: the seed of a recurrent layer's dropout, and labels.
_PASSED_ON = """
    at6native4lstmE at6native3gruE at6native8rnn_tanhE at6native8rnn_reluE
    at6native8ctc_lossERKNS_6TensorES3_N3c108ArrayRef""".split()
# DDP sends its list of parameters and its order of buckets around, and reads each back at once.
_ECHOES = ("verify_params_across_processes", "sync_bucket_indices", "rebuild_buckets")
_LARGEST_ECHO = 1 << 20
# What these read is the size of their result, so a zero would make it too small.
_SIZED_BY_VALUES = "nonzero_cuda unique repeat_interleave bincount one_hot".split()
_FORMATS = {
    "bool": "?",
    "uint8": "B",
    "int8": "b",
    "int16": "h",
    "int32": "i",
    "int64": "q",
    "float16": "e",
    "bfloat16": "f",  # It is the upper half of a float32.
    "float32": "f",
    "float64": "d",
}
# How often one line may branch on a zero. A loop that waits for a tensor to become true may run a
# model's forward pass in each round.
_MOST_BRANCHES = 200


class _Latest(threading.local):
    upload = b""


_latest = _Latest()


def note_upload(source: int, size: int) -> None:
    """Remembers this thread's latest small copy to a GPU. Ranks that agree get it back."""
    _latest.upload = ctypes.string_at(source, size) if size <= _LARGEST_ECHO else b""


@final
class TensorReader:
    """The `Reader` of PyTorch's copies. It tells a read's purpose from its C++ callers.

    `of_op` is the emulator's. It may answer a read by an op that is still under way.
    """

    def __init__(
        self, values: Values, of_op: Callable[[ByteRange], bytes | None] = lambda read: None
    ) -> None:
        self._values, self._of_op = values, of_op

    def answer(self, read: ByteRange) -> bytes:
        """A known or an assumed answer, or else a made-up one."""
        __tracebackhide__ = True
        callers, current = _native.native_callers(), scope.current()
        if (known := _known_answer(callers, *read)) is not None:
            return known
        if (known := self._of_op(read)) is not None:
            return known
        if len(_latest.upload) == read.size and any(name in callers for name in _ECHOES):
            return _latest.upload
        made_up = self._values.holds_placeholders(read)
        if any(name in callers for name in _SIZED_BY_VALUES):
            doubts.withdraw_trust("they decide a size")
        elif current.trusted and not made_up and _generates_text():
            doubts.withdraw_trust("they decide when generate() ends")
        waits = "is_nonzero" in callers and not made_up
        self._values.read_unknown(read.address, patience=_MOST_BRANCHES if waits else None)
        return ctypes.string_at(*read) if made_up else _ZEROS

    def received(self, written: ByteRange) -> None:
        """A computed value needs no answer, so one that `assume_values` has for it is spent.

        If that differs from the value, there is no telling which reads the rest belong to.
        """
        if answers := scope.current().assumed:
            callers, data = _native.native_callers(), ctypes.string_at(*written)
            if "_local_scalar_dense" in callers or "nonzero" in callers:
                spellings = (
                    _encode(layout, answers[0], written.size) for layout in _FORMATS.values()
                )
                del answers[: 1 if data in spellings else None]


def _generates_text() -> bool:
    """Whether the read is one by which transformers' `generate` steers its loop."""
    frame = reading_frame()
    return frame is not None and _module_of(frame).startswith("transformers.generation.")


def _looks_for_an_overflow() -> bool:
    """`GradScaler` leaves a step out if a gradient has overflowed, which only ever saves memory."""
    frame = reading_frame()
    place = (_module_of(frame), frame.f_code.co_name) if frame else None
    return place == ("torch.amp.grad_scaler", "<genexpr>")


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _known_answer(callers: str, source: int, size: int) -> bytes | None:
    """The bytes for the read that is under way, or None if they are unknown.

    `callers` names the C++ functions that the read comes from.
    """
    __tracebackhide__ = True
    of_zeros = any(name in callers for name in _CHECKS_OF_ZEROS) or _looks_for_an_overflow()
    if of_zeros or (size == 1 and any(name in callers for name in _CHECKS_OF_TRUTH)):
        scope.current().guessed_valid = here()
        return _ZEROS if of_zeros else _TRUE
    if any(name in callers for name in _PASSED_ON):
        return _ZEROS
    return _assumed(callers, source, size) if scope.current().assumed else None


def _assumed(callers: str, source: int, size: int) -> bytes | None:
    """The next answer of `assume_values`, if this is a read of one item of a known dtype."""
    __tracebackhide__ = True
    if "_local_scalar_dense" in callers:
        array = array_type(_native.gpu_array_at(source))
    else:  # The one other scalar that has a meaning is the number of items that a mask selects.
        array = ArrayType(f"int{8 * size}", (), size) if "nonzero" in callers else None
    if array is None or array.itemsize != size or array.dtype not in _FORMATS:
        return None
    layout = _FORMATS[array.dtype]
    return take_assumed(array.dtype, lambda value: _encode(layout, value, size))


def _encode(layout: str, value: object, size: int) -> bytes | None:
    try:
        return struct.pack(layout, value)[-size:]
    except (struct.error, OverflowError):
        return None
