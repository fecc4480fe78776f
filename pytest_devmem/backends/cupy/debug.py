"""Debug adaptors for device memory: guards around blocks, and NaN in fresh and freed ones."""

import ctypes
import sys
import weakref
from collections.abc import Callable
from typing import Any, final

from cupy import cuda

from pytest_devmem.backends.cupy import state
from pytest_devmem.errors import Unmeasured
from pytest_devmem.measure import own_calls
from pytest_devmem.measure.backend import Overwrite
from pytest_devmem.measure.sites import here

_PAD = 512  # keeps CuPy's alignment
_PATTERN = b"\xa5" * _PAD
_SOURCE = ctypes.create_string_buffer(_PATTERN)
_NAN_BYTE = 0xFF  # all ones is NaN in every float type


@final
class _Findings:
    def __init__(self) -> None:
        self.overwrites: list[Overwrite] = []
        self.postponed: list[_Block] = []  # They were freed during a capture, and are unchecked.
        self.failure = ""  # the CUDA error that kept a guard from being written or checked


@final
class DebugAdaptor:
    """Lies between the ledger and the allocator, so the ledger sees the sizes that were asked.

    A fault of the card is reported for the test in which it happens. For the tests after that
    one, the adaptor does nothing.
    """

    def __init__(self) -> None:
        self._guard = self._nan = self._faulted_before = False
        self._unguarded = False  # whether a block has been served as it is since the last check
        self._live: weakref.WeakSet[_Block] = weakref.WeakSet()
        self._findings = _Findings()

    def configure(self, *, guard: bool, nan: bool) -> None:
        if (guard or nan) and not (self._guard or self._nan):
            self._faulted_before, self._findings.failure = state.has_faulted(), ""
        self._guard, self._nan = guard, nan

    def __call__(self, obtain: Callable[[int], Any], size: int) -> Any:
        # During a capture, our writes would become part of the graph.
        if self._faulted_before or state.under_way():
            self._unguarded = True
            return obtain(size)
        pad = _PAD if self._guard else 0
        block = _Block(obtain(size + 2 * pad) + pad, size, self._guard, self._nan, self._findings)
        self._live.add(block)
        data = block.data
        return cuda.MemoryPointer(cuda.UnownedMemory(data.ptr, size, block, data.device_id), 0)

    def take_overwrites(self) -> list[Overwrite]:
        """Raises Unmeasured if it found none, but could not check every guard."""
        findings = self._findings
        for block in [*self._live, *findings.postponed]:
            block.check()
        if not state.under_way():
            findings.postponed.clear()
        elif self._unguarded:  # An earlier test may have left it open, and so turned guards off.
            findings.failure = "a graph is still being captured"
        self._unguarded = False
        found, findings.overwrites = findings.overwrites, []
        failure, findings.failure = findings.failure, ""
        if failure and not found and self._guard and not self._faulted_before:
            raise Unmeasured(f"the guards of device memory could not be checked: {failure}")
        return found


@final
class _Block:
    def __init__(self, data: Any, size: int, guard: bool, nan: bool, findings: _Findings) -> None:
        self.data, self._size, self._nan, self._findings = data, size, nan, findings
        self._guards = (data - _PAD, data + size) if guard else ()
        self._location = here()
        self._stream = cuda.get_current_stream()
        self._attempt(self._prepare)

    def _attempt(self, work: Callable[[], None]) -> None:
        """After a CUDA error the guards are given up, so that it is reported only once."""
        with own_calls.Ignored() as failure:
            work()
        if failure.message:
            self._guards, self._findings.failure = (), failure.message

    def _prepare(self) -> None:
        self._fill()
        self._write_guards()

    def _fill(self) -> None:
        if self._nan:
            self.data.memset_async(_NAN_BYTE, self._size, self._stream)

    def _write_guards(self) -> None:
        with own_calls.copying():
            for guard in self._guards:
                guard.copy_from_host_async(ctypes.addressof(_SOURCE), _PAD, self._stream)

    def check(self) -> None:
        """Does nothing during a capture, which waiting for the device would invalidate."""
        if self._guards and not state.under_way():
            self._attempt(self._compare_guards)

    def _compare_guards(self) -> None:
        state.wait_for(self.data.device_id)  # The kernel at fault may be on any stream.
        with self.data.device, own_calls.copying():
            # The emulator copies nothing from a block that is too large to be mapped.
            seen = [ctypes.create_string_buffer(_PATTERN, _PAD) for _ in self._guards]
            for guard, buffer in zip(self._guards, seen, strict=True):
                guard.copy_to_host(ctypes.addressof(buffer), _PAD)
            before, after = (buffer.raw != _PATTERN for buffer in seen)
            if before or after:
                damage = Overwrite(self._location, self._size, before, after)
                self._findings.overwrites.append(damage)
                self._write_guards()

    def __del__(self) -> None:
        if sys.is_finalizing():
            return
        if not state.under_way():
            self.check()
            with own_calls.Ignored(), self.data.device:
                self._fill()
        elif self._guards:
            self._findings.postponed.append(self)  # This keeps its memory from being reused.
