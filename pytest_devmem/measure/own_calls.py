"""Keeps our own calls into CUDA away from the tests: their errors, and their copies.

Once a kernel has faulted, later CUDA calls of the process fail with its error, and any call can
be the first to show it. A call of ours that passed this on would replace the test's own error, or
fail a later test that never uses the card.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import final

# These are known by name, since importing a library just to ask would take seconds.
_TYPES = {"CUDARuntimeError", "CUDADriverError", "CuFFTError", "AcceleratorError", "CudaError"}
# PyTorch raises a plain RuntimeError before 2.8, and for errors of the driver.
_MESSAGES = ("CUDA error", "CUDA driver error")


@final
class Ignored:
    """A `with` block that a CUDA error of CuPy's or PyTorch's ends early. Other errors pass."""

    message = ""  # that error's, if there was one

    def __enter__(self) -> "Ignored":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, RuntimeError):
            return False
        if type(error).__name__ not in _TYPES and not str(error).startswith(_MESSAGES):
            return False
        # The error itself would keep its frames alive, and so their arrays.
        self.message = str(error) or type(error).__name__
        return True


_thread = threading.local()


@contextlib.contextmanager
def copying() -> Iterator[None]:
    """The copies that this thread makes in the block are neither transfers nor reads."""
    outer, _thread.copying = active(), True
    try:
        yield
    finally:
        _thread.copying = outer


def active() -> bool:
    """Whether this thread is inside `copying`."""
    return getattr(_thread, "copying", False)
