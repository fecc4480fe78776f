"""A module of kernels, which is loaded only when one of them or of its variables is needed."""

import threading
import weakref
from typing import final

from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.card.memory import ByteRange, Memory
from pytest_devmem.compute.builder import Source, Translation
from pytest_devmem.compute.kernels.compiler import Compiled
from pytest_devmem.compute.kernels.module import Kernel, Module


@final
class CardModule:
    """Its variables lie in device memory for as long as it, or a graph that uses it, lives.

    Attributes:
        source: What it was compiled from. None if it was given as PTX.
        symbols: The kernel's symbol for each name expression.
        variables: Where its variables lie.
    """

    def __init__(
        self,
        translation: Translation,
        memory: Memory,
        source: Source | None = None,
        symbols: dict[str, str] | None = None,
    ) -> None:
        self.info, self.source, self.symbols = translation.info, source, symbols or {}
        self.code, self._unserved = translation.code, translation.unserved
        self._for_aliases = translation.for_aliases
        self._loaded: Module | None = None
        self._kernels: dict[tuple[str, bool], Kernel] = {}
        self._lock = threading.RLock()
        self.variables = ByteRange(0, 0)
        if size := self.info.data_size:
            self.variables = ByteRange(memory.allocate_variables(size), size)
            weakref.finalize(self, memory.free, self.variables.address).atexit = False

    def _load(self) -> Module:
        __tracebackhide__ = True
        if self._unserved is not None:
            raise not_simulated(self._unserved)
        with self._lock:
            if self._loaded is None:
                self._loaded = Module(
                    Compiled(self.code, self.info), self.variables.address or None
                )
            return self._loaded

    def kernel(self, name: str, *, aliased: bool) -> Kernel:
        """Raises NotSimulated if the module uses an instruction that is not served.

        With `aliased`, the kernel is one that may be given the same array as several arguments.
        """
        __tracebackhide__ = True
        if (name, aliased) not in self._kernels:
            module = self._load()
            if aliased:
                other = self._for_aliases()
                if other.unserved is not None:
                    raise not_simulated(other.unserved)
                module = module.with_code(Compiled(other.code, other.info))
            self._kernels[name, aliased] = module.kernel(name)
        return self._kernels[name, aliased]

    def variable(self, name: str) -> int:
        """The address of a variable, which by then has its initial value."""
        __tracebackhide__ = True
        return self._load().variable(name)[0]
