"""CuPy's copies between simulated and real memory."""

import ctypes
import threading
import weakref
from typing import Any

from pytest_devmem import _native
from pytest_devmem.card.cupy.known_answers import known_answer
from pytest_devmem.card.memory import Memory
from pytest_devmem.card.reads import Reads, zero
from pytest_devmem.measure import scope
from pytest_devmem.measure.sites import here
from pytest_devmem.model.caveats import Assumption


class Copies(Reads):
    """Copies and memsets. Of what goes to the device, only small uploads are remembered."""

    def __init__(self, memory: Memory) -> None:
        super().__init__(memory)
        self._thread = threading.local()
        self._guess: tuple[weakref.ref[scope.Scope], int] | None = None  # the latest, and its site

    def copy(self, target: int, source: int, size: int) -> None:
        """The addresses decide the direction: CuPy often passes "default" as the kind."""
        if not size:
            return
        from_device = self.memory.on_device(source)
        if not self.memory.on_device(target):
            if from_device:
                self._download(target, source, size)
            else:
                ctypes.memmove(target, source, size)
        elif from_device or self._host_may_be_made_up():
            self.contents.forget(target, size)
        else:
            self.contents.upload(target, source, size)

    def _host_may_be_made_up(self) -> bool:
        """Whether the host's bytes may stem from a read that was answered with a guess."""
        return bool(scope.current().doubt) or self.guessed_here()

    def guessed_here(self) -> bool:
        """Whether a read by the user's running expression was answered from `known_answers`."""
        if self._guess is None:
            return False
        guessing_scope, site = self._guess
        return guessing_scope() is scope.current() and site == _native.current_site()

    def fill(self, target: int, byte: int, size: int) -> None:
        """A memset."""
        self.contents.forget(target, size)

    def copy_2d(
        self, target: int, target_pitch: int, source: int, source_pitch: int, width: int, rows: int
    ) -> None:
        if self.memory.on_device(target):
            self.contents.forget(target, target_pitch * rows)
        elif self.memory.on_device(source):
            self.unknown(source)
            for row in range(rows):
                ctypes.memset(target + row * target_pitch, 0, width)
        else:
            for row in range(rows):
                ctypes.memmove(target + row * target_pitch, source + row * source_pitch, width)

    def _download(self, target: int, source: int, size: int) -> None:
        data = self.contents.read(source, size) or self._answer(size)
        if data:
            ctypes.memmove(target, data, size)
            return
        self.unknown(source)
        zero(target, size)

    def _scalar_type(self, size: int) -> Any:
        """The dtype of the download that is under way, or None if it is not of one item."""
        dtype = getattr(self._thread, "dtype", None)
        return dtype if dtype is not None and dtype.itemsize == size else None

    def _answer(self, size: int) -> bytes | None:
        dtype = self._scalar_type(size)
        if dtype is None:
            return None
        value = getattr(self._thread, "answer", None)
        if value is None:
            value = known_answer()
        if value is not None:
            self._guess = weakref.ref(scope.current()), _native.current_site()
        elif scope.current().assumed:
            value = scope.current().assumed.pop(0)
            if dtype.kind in "biu" and dtype.type(value) != value:
                raise ValueError(f"assume_values: {value!r} does not fit this read of {dtype}")
            scope.current().assumptions.append(Assumption(repr(value), here()))
        return None if value is None else bytes(dtype.type(value).tobytes())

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
