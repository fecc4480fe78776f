"""The driver API and the compiler. Nothing is compiled; a launch only notes what it may write."""

import ctypes
import enum
from collections.abc import Iterable
from typing import Any, NamedTuple, final

from pytest_devmem import _native
from pytest_devmem.card import doubts
from pytest_devmem.card.captures import Captures, Status
from pytest_devmem.card.cards import Card
from pytest_devmem.card.cupy.arguments import checking_module_type
from pytest_devmem.card.cupy.driver_errors import driver_error
from pytest_devmem.card.cupy.reads import Copies
from pytest_devmem.card.cupy.runtime import handles
from pytest_devmem.card.cupy.signatures import Signature, read_signature
from pytest_devmem.card.doubts import not_simulated

IGNORED = "ctxSetCurrent ctxDestroy devicePrimaryCtxRelease linkDestroy".split()


class Attribute(enum.IntEnum):
    """The attributes of a kernel, as the driver numbers them."""

    max_threads_per_block = 0
    shared_size_bytes = 1
    const_size_bytes = 2
    local_size_bytes = 3
    num_regs = 4
    ptx_version = 5
    binary_version = 6
    cache_mode_ca = 7
    max_dynamic_shared_size_bytes = 8
    preferred_shared_memory_carveout = 9


class Driver:
    """The part of the driver API that is the same whether or not kernels run.

    Each method in camel case stands in for CuPy's function of that name.
    """

    def __init__(self, card: Card, captures: Captures) -> None:
        self._card, self._captures = card, captures
        self._shared_bytes_per_block = card.attributes()["MaxSharedMemoryPerBlock"]
        self._set_attributes: dict[tuple[int, int], int] = {}  # by kernel and attribute

    def compile(self, source: str, *args: Any, **kwargs: Any) -> Any:
        """Stands in for CuPy's `_compile_module_with_cache`, and gives one of CuPy's modules."""
        raise NotImplementedError

    def _attribute(self, function: int, attribute: int) -> int | None:
        """An attribute that depends on the kernel's code. None if it is not known."""
        raise NotImplementedError

    def _admit(self, stream: int) -> None:
        """Raises the driver's error for a launch that CUDA's rules on capture forbid."""
        __tracebackhide__ = True
        if status := self._captures.admit(stream):
            name = f"STREAM_CAPTURE_{Status(status).name.upper()}"
            raise driver_error(name, "a capture does not allow a launch on this stream")

    def ctxGetCurrent(self, stream: int = 0) -> int:
        return 0x100 + _native.simulated_device()

    streamGetCtx = ctxGetCurrent

    def ctxGetDevice(self) -> int:
        return _native.simulated_device()

    def funcGetAttribute(self, attribute: int, f: int) -> int:
        __tracebackhide__ = True
        if (f, attribute) in self._set_attributes:
            return self._set_attributes[f, attribute]
        if attribute in (Attribute.ptx_version, Attribute.binary_version):
            return 10 * self._card.capability[0] + self._card.capability[1]
        if attribute == Attribute.cache_mode_ca:
            return 0
        if attribute == Attribute.preferred_shared_memory_carveout:
            return -1
        value = self._attribute(f, attribute)
        if value is None:
            name = {int(known): known.name for known in Attribute}.get(attribute, attribute)
            raise not_simulated(f"this kernel's attribute {name}")
        return value

    def funcSetAttribute(self, f: int, attribute: int, value: int) -> None:
        self._set_attributes[f, attribute] = value

    def occupancyMaxActiveBlocksPerMultiprocessor(self, func: int, blockSize: int, _: int) -> int:
        most = self._card.threads_per_multiprocessor // max(blockSize, 1)
        return min(most, self._card.blocks_per_multiprocessor)

    def occupancyMaxPotentialBlockSize(self, func: int, _: int, limit: int) -> tuple[int, int]:
        most = self.funcGetAttribute(Attribute.max_threads_per_block, func)
        threads = min(most, limit or most)
        blocks = self.occupancyMaxActiveBlocksPerMultiprocessor(func, threads, 0)
        return blocks * self._card.multiprocessors, threads


class _Kernel(NamedTuple):
    source: str  # empty if the module came as a file
    signature: Signature


@final
class DryDriver(Driver):
    """Knows of each kernel only what its source says."""

    def __init__(self, card: Card, captures: Captures, copies: Copies) -> None:
        super().__init__(card, captures)
        self._copies = copies
        self._sources: dict[int, str] = {}
        self._kernels: dict[int, _Kernel] = {}

    def compile(
        self,
        source: str,
        *args: object,
        name_expressions: Iterable[str] | None = None,
        to_ltoir: bool = False,
        **kwargs: object,
    ) -> Any:
        if to_ltoir:
            raise not_simulated("compiling to LTO IR")
        module = checking_module_type()(lambda f: self._kernels[f].signature.parameters)
        module.load(b"")
        self._sources[module.ptr] = source
        if name_expressions:
            module._set_mapping({name: name for name in name_expressions})
        return module

    def _attribute(self, function: int, attribute: int) -> int | None:
        """These are the defaults. Only a compiler can tell what a source makes of them."""
        source = self._kernels[function].source
        of_threads = attribute == Attribute.max_threads_per_block
        if not source or ("__launch_bounds__" if of_threads else "__shared__") in source:
            return None
        return {
            Attribute.max_threads_per_block.value: self._card.attributes()["MaxThreadsPerBlock"],
            Attribute.shared_size_bytes.value: 0,
            Attribute.max_dynamic_shared_size_bytes.value: self._shared_bytes_per_block,
        }.get(attribute)

    def moduleLoadData(self, image: object) -> int:
        return next(handles)

    moduleLoad = moduleLoadData

    def moduleUnload(self, module: int) -> None:
        self._sources.pop(module, None)

    def moduleGetFunction(self, module: int, funcname: str) -> int:
        function, source = next(handles), self._sources.get(module, "")
        self._kernels[function] = _Kernel(source, read_signature(source, funcname))
        return function

    def moduleGetGlobal(self, module: int, varname: str) -> int:
        # Its size is unknown, and it is not the pool's: any address past the card's will do.
        return (1 << 63) - (1 << 55) + (next(handles) % 2**30 << 24)

    def launchKernel(self, f: int, *arguments: int) -> None:
        self._admit(arguments[7])
        kernel, table, contents = self._kernels[f].signature, arguments[8], self._copies.contents
        if kernel.anywhere and contents:
            contents.forget_all()
        for index in kernel.written:
            # An array parameter starts with its data pointer.
            slot = ctypes.c_void_p.from_address(table + 8 * index).value or 0
            address = ctypes.c_void_p.from_address(slot).value or 0
            if self._copies.memory.on_device(address):
                if contents:
                    contents.forget(address)
            elif address:
                doubts.meet("a kernel wrote to host memory")

    launchCooperativeKernel = launchKernel
