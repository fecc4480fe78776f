"""From a kernel's source to code for this CPU, by way of the disk cache."""

import contextlib
import functools
import os
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, final

from pytest_devmem import _native
from pytest_devmem.compute.cache import DiskCache, Entry, key_of
from pytest_devmem.compute.frontend import Frontend
from pytest_devmem.compute.kernels.compiler import Compiled, compile_ptx, compiler_key
from pytest_devmem.compute.nvrtc import Ptx
from pytest_devmem.compute.ptx.interface import ModuleInfo, describe
from pytest_devmem.compute.ptx.syntax import UnsupportedPtx

Progress = Callable[[str], object]

_FIRST_REPORT_SECONDS, _SECONDS_BETWEEN_REPORTS = 5.0, 30.0

# A fork waits for this, since its child would inherit the compiler in the middle of its work.
_compiling = threading.RLock()
os.register_at_fork(
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
)


class Source(NamedTuple):
    """What CuPy asked to have compiled."""

    text: str
    options: Sequence[str]
    names: Sequence[str]  # name expressions, such as "kernel<float>"
    compiler: str = "nvrtc"  # the one that CuPy was asked for; NVRTC is tried in its place


class Translation(NamedTuple):
    """A module of PTX, as code for this CPU."""

    info: ModuleInfo
    code: bytes
    unserved: str | None  # what the PTX uses that is not served; there is then no code
    for_aliases: Callable[[], "Translation"]  # gives the slower code for overlapping arguments


@final
class Builder:
    """Compiles and translates, one module at a time, and tells `progress` when that adds up."""

    def __init__(self, frontend: Frontend, cache: DiskCache, progress: Progress | None) -> None:
        self.frontend = frontend
        self.compilations = 0  # how often NVRTC has run
        self._cache, self._progress = cache, progress
        self._seconds, self._next_report = 0.0, _FIRST_REPORT_SECONDS

    def compile(self, source: Source) -> Ptx:
        """Gives the source's PTX. Raises NvrtcError."""
        key = self.frontend.key(source.text, source.options, source.names)
        if key and (entry := self._cache.get(key)):
            return Ptx(zlib.decompress(entry.data).decode(), **entry.facts)
        with self._working():
            ptx = self.frontend.compile(source.text, source.options, source.names)
            self.compilations += 1
        if key:
            facts = {"lowered_names": ptx.lowered_names, "log": ptx.log}
            self._cache.put(key, Entry(facts, zlib.compress(ptx.text.encode(), 1)))
        return ptx

    def translate(self, ptx: str, *, aliased: bool = False) -> Translation:
        """Gives the code for some PTX. Raises PtxSyntaxError, or UnsupportedPtx if unreadable."""
        key = key_of(compiler_key(), ptx, aliased)
        for_aliases = functools.partial(self.translate, ptx, aliased=True)
        if entry := self._cache.get(key):
            return Translation(ModuleInfo.from_json(entry.facts), entry.data, None, for_aliases)
        with self._working():
            try:
                compiled: Compiled = compile_ptx(ptx, aliased=aliased)
            except UnsupportedPtx as error:
                return Translation(describe(ptx), b"", str(error), for_aliases)
        self._cache.put(key, Entry(compiled.info.to_json(), compiled.code))
        return Translation(compiled.info, compiled.code, None, for_aliases)

    def registers(self, source: Source, capability: tuple[int, int]) -> dict[str, int]:
        """The registers that each of the source's kernels would take on a card."""
        given = source.text, source.options, source.names
        key = self.frontend.key(*given)
        key = key and key_of(key, capability)
        if key and (entry := self._cache.get(key)):
            return entry.facts
        with self._working():
            registers = self.frontend.registers(*given, "".join(map(str, capability)))
        if key:
            self._cache.put(key, Entry(registers, b""))
        return registers

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        with _compiling, _native.Untracked():
            start = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - start
            if self._progress and self._seconds >= self._next_report:
                self._next_report = self._seconds + _SECONDS_BETWEEN_REPORTS
                self._progress(
                    f"compiling kernels for the emulator: {self.compilations} so far, in "
                    f"{self._seconds:.0f} s. Later runs take them from {self._cache.folder}"
                )
