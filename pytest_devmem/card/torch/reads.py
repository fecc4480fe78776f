"""PyTorch's copies. Its kernels compute nothing, so any copy from the device is a read."""

import ctypes
import functools
import sys
import threading
from typing import final

from pytest_devmem import _native
from pytest_devmem.card.captures import Captures
from pytest_devmem.card.reads import Reads, zero
from pytest_devmem.card.torch import known_answers
from pytest_devmem.card.torch.calls import Int
from pytest_devmem.measure import scope
from pytest_devmem.measure.scope import Scope
from pytest_devmem.measure.sites import here, users_line
from pytest_devmem.model.caveats import Doubt

# How often one line may branch on a zero. Text generation waits for a tensor to become true, and
# each round of its loop is a model's forward pass.
_MOST_BRANCHES = 200


def _stop_backward(current: Scope) -> None:
    """Autograd's thread passes an exception on to the waiting test, so it is safe to stop."""
    __tracebackhide__ = True
    in_backward = sys.modules["torch._C"]._current_graph_task_id() != -1
    if not in_backward or threading.get_ident() == current.thread:
        return
    waiting = sys._current_frames().get(current.thread)
    if waiting and waiting.f_code.co_name == "_engine_run_backward":
        place = users_line() or users_line(waiting) or (here(), 0)
        current.meet(Doubt("device values were read by backward", *place), awaited=True)


@final
class TensorCopies:
    """Each public method stands in for the C function of that name."""

    def __init__(self, reads: Reads, captures: Captures) -> None:
        self._reads, self._captures = reads, captures

    def cudaMemcpy(self, target: int, source: int, size: int) -> None:
        __tracebackhide__ = True
        on_device = self._reads.memory.on_device
        # What goes to the device is unknown there, in PyTorch's memory and in what it shares.
        if not size or on_device(target):
            return
        if on_device(source):
            self._download(target, source, size)
        else:
            ctypes.memmove(target, source, size)

    def cudaMemcpyAsync(self, target: int, source: int, size: int, kind: Int, stream: int) -> None:
        __tracebackhide__ = True
        self._captures.queue(stream, functools.partial(self.cudaMemcpy, target, source, size))

    def _download(self, target: int, source: int, size: int) -> None:
        __tracebackhide__ = True
        callers = _native.native_callers()
        known = known_answers.answer(callers, source, size)
        if known is None:
            _stop_backward(scope.current())
            patience = _MOST_BRANCHES if "is_nonzero" in callers else None
            self._reads.unknown(source, patience=patience)
        zero(target, size)
        if known:
            ctypes.memmove(target, known, len(known))
