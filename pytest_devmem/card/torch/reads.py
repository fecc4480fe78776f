"""What PyTorch's reads of a tensor yield. Most are unknown, since its kernels compute nothing.

Some have an answer that is known, is given by the test, or steers no allocation.
"""

import re
import struct
import sys
import threading
from typing import final

from pytest_devmem import _native
from pytest_devmem.card.memory import ByteRange
from pytest_devmem.card.reads import reading_frame, take_assumed, variables_of
from pytest_devmem.card.values import Values
from pytest_devmem.measure import scope
from pytest_devmem.measure.scope import Scope
from pytest_devmem.measure.sites import array_type, here, location, users_line
from pytest_devmem.model.caveats import Doubt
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
_CONSECUTIVE = re.compile(r"\w+ = torch\.arange\([^,]+, device=[\w.]+\)( \+ \w+|\.unsqueeze\(0\))?")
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
# How often one line may branch on a zero. Text generation waits for a tensor to become true, and
# each round of its loop is a model's forward pass.
_MOST_BRANCHES = 200


@final
class TensorReader:
    """The `Reader` of PyTorch's copies. It tells a read's purpose from its C++ callers."""

    def __init__(self, values: Values) -> None:
        self._values = values

    def answer(self, read: ByteRange) -> bytes:
        """A known or an assumed answer, or else zeros."""
        __tracebackhide__ = True
        callers = _native.native_callers()
        if (known := _known_answer(callers, *read)) is not None:
            return known
        _stop_backward(scope.current())
        patience = _MOST_BRANCHES if "is_nonzero" in callers else None
        self._values.read_unknown(read.address, patience=patience)
        return _ZEROS

    def received(self, written: ByteRange) -> None:
        """No engine computes a tensor's values, so there is nothing to keep in step."""


def _stop_backward(current: Scope) -> None:
    """Autograd's thread runs none of the user's lines, so the one that waits for it is named."""
    __tracebackhide__ = True
    in_backward = sys.modules["torch._C"]._current_graph_task_id() != -1
    if not in_backward or threading.get_ident() == current.thread:
        return
    waiting = sys._current_frames().get(current.thread)
    if waiting and waiting.f_code.co_name == "_engine_run_backward":
        place = users_line() or users_line(waiting) or (here(), 0)
        current.meet(Doubt("device values were read by backward", *place))


def _known_answer(callers: str, source: int, size: int) -> bytes | None:
    """The bytes for the read that is under way, or None if they are unknown.

    `callers` names the C++ functions that the read comes from.
    """
    __tracebackhide__ = True
    of_zeros = any(name in callers for name in _CHECKS_OF_ZEROS)
    if of_zeros or (size == 1 and any(name in callers for name in _CHECKS_OF_TRUTH)):
        scope.current().guessed_valid = here()
        return _ZEROS if of_zeros else _TRUE
    if any(name in callers for name in _PASSED_ON):
        return _ZEROS
    if size == 1 and _asks_about_consecutive_positions():
        return _TRUE
    return _assumed(callers, source, size) if scope.current().assumed else None


def _asks_about_consecutive_positions() -> bool:
    """With no cache, as under checkpointing, transformers asks if each row is a single sequence.

    It is, if the model has numbered the positions itself and nothing has changed them since.
    """
    frame = reading_frame()
    if not frame or frame.f_code.co_name != "find_packed_sequence_indices":
        return False
    reading = here().text
    positions = variables_of(frame).get("position_ids")
    if positions is None or "[:, -1] == 0).all()" not in reading:
        return False
    made = location(_native.gpu_site_at(positions.data_ptr()))
    unchanged = positions.is_inference() or not positions._version
    by_the_model = "/transformers/models/" in made.file
    return bool(by_the_model and unchanged and _CONSECUTIVE.fullmatch(made.text.strip()))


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

    def encode(value: object) -> bytes | None:
        try:
            return struct.pack(layout, value)[-size:]
        except (struct.error, OverflowError):
            return None

    return take_assumed(array.dtype, encode)
