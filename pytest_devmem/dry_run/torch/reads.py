"""PyTorch's copies. Its kernels compute nothing, so any copy from the device is a read."""

import ctypes
import functools
import sys
import threading
from collections import Counter
from typing import final
from weakref import WeakKeyDictionary

from pytest_devmem import _native
from pytest_devmem.core.errors import EndlessRead
from pytest_devmem.dry_run.captures import Captures
from pytest_devmem.dry_run.reads import Reads, zero
from pytest_devmem.dry_run.torch import known_answers
from pytest_devmem.dry_run.torch.calls import Int
from pytest_devmem.model.caveats import Doubt
from pytest_devmem.model.locations import Location
from pytest_devmem.tracking import scope
from pytest_devmem.tracking.scope import Scope
from pytest_devmem.tracking.sites import here, users_line

# How often one line may branch on a zero. Each round of its loop may be a model's forward pass.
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
        doubt = Doubt("device values were read by backward", *place)
        current.add_doubt(doubt)
        if current.stop_at_read and not current.trusted:
            raise current.stop_at_read(doubt)


@final
class TensorCopies:
    """Each public method stands in for the C function of that name."""

    def __init__(self, reads: Reads, captures: Captures) -> None:
        self._reads, self._captures = reads, captures
        self._branches: WeakKeyDictionary[Scope, Counter[Location]] = WeakKeyDictionary()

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
        current, callers = scope.current(), _native.native_callers()
        known = known_answers.answer(callers, source, size)
        if known is None:
            _stop_backward(current)
            self._reads.unknown(source)
            if "is_nonzero" in callers:
                self._limit_branches(current)
        zero(target, size)
        if known:
            ctypes.memmove(target, known, len(known))

    def _limit_branches(self, current: Scope) -> None:
        """Stops a loop that waits for a tensor to become true, as text generation does."""
        __tracebackhide__ = True
        counts, line = self._branches.setdefault(current, Counter()), here()
        counts[line] += 1
        if counts[line] > _MOST_BRANCHES:
            raise EndlessRead(f"stopped a loop at {line}: it waits on values, and reads only zeros")
