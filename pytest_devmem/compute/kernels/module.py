"""Loads a compiled module into this process, and launches its kernels."""

import copy
import ctypes
import functools
import itertools
import math
import mmap
import os
import threading
from collections.abc import Sequence
from typing import TypeAlias, final

from llvmlite import binding as llvm

from pytest_devmem import _native
from pytest_devmem.compute.kernels.compiler import Compiled, llvm_lock, target_machine
from pytest_devmem.compute.ptx import abi
from pytest_devmem.compute.ptx.interface import KernelInfo, ModuleInfo

Dim3: TypeAlias = tuple[int, int, int]

TIME_LIMIT_VARIABLE = "PYTEST_DEVMEM_KERNEL_SECONDS"
# An endless loop shows within one block, so a block gets far less CPU time than a whole launch.
_BLOCK_SECONDS, _BLOCKS_IN_LAUNCH_LIMIT = 20.0, 30
DEFAULT_LIMITS = _BLOCK_SECONDS, _BLOCK_SECONDS * _BLOCKS_IN_LAUNCH_LIMIT

_library_numbers = itertools.count()
# Atomics are plain loads and stores, so only one kernel may run at a time.
running = threading.RLock()


class KernelError(RuntimeError):
    """A kernel used a bad address, failed an assertion or did not end. It may have partly run."""


def _forget_other_threads() -> None:
    """The child of a fork has only one thread, so no other one's kernel is running in it."""
    global running
    running = threading.RLock()


os.register_at_fork(after_in_child=_forget_other_threads)


@functools.cache
def _linker() -> llvm.LLJIT:
    target_machine()  # initializes LLVM
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


@final
class Module:
    """A loaded module. Its code is unloaded when it and its kernels are no longer in use.

    Args:
        compiled: What `compile_ptx` returned, in this process or in an earlier one.
        data_address: Zeroed memory for the module's variables, of `compiled.info.data_size` bytes.
            Without it, the module maps its own.
    """

    def __init__(self, compiled: Compiled, data_address: int | None = None) -> None:
        self.info = compiled.info
        if data_address is None and self.info.data_size:
            self._own_data = mmap.mmap(-1, self.info.data_size, mmap.MAP_PRIVATE)
            data_address = ctypes.addressof(ctypes.c_char.from_buffer(self._own_data))
        self.data_address = data_address or 0
        _initialize_variables(self.info, self.data_address)
        self._library = _link(compiled)

    def with_code(self, compiled: Compiled) -> "Module":
        """Return a module that runs another translation of the same PTX on these variables."""
        twin = copy.copy(self)
        twin._library = _link(compiled)
        return twin

    def kernel(self, name: str) -> "Kernel":
        """Return the kernel of that name. Raises KeyError if there is none."""
        info = self.info.kernels[name]
        index = list(self.info.kernels).index(name)
        code, shape = (self._library[each(index)] for each in (abi.entry_symbol, abi.shape_symbol))
        return Kernel(self, info, code, shape)

    def variable(self, name: str) -> tuple[int, int]:
        """Return the address and the size of a variable. Raises KeyError if there is none."""
        variable = self.info.variables[name]
        return self.data_address + variable.offset, variable.size


def _link(compiled: Compiled) -> llvm.ResourceTracker:
    # The process has C's mathematical functions, which LLVM also calls where a CPU lacks one.
    builder = llvm.JITLibraryBuilder().add_object_img(compiled.code).add_current_process()
    for name, address in _native.kernel_services():
        builder.import_symbol(name, address)
    for index in range(len(compiled.info.kernels)):
        builder.export_symbol(abi.entry_symbol(index)).export_symbol(abi.shape_symbol(index))
    with llvm_lock:
        return builder.link(_linker(), f"module_{next(_library_numbers)}")


def _initialize_variables(info: ModuleInfo, data_address: int) -> None:
    for variable in info.variables.values():
        start, initial = data_address + variable.offset, bytes.fromhex(variable.initial)
        ctypes.memmove(start, initial, len(initial))
        for offset in variable.pointers:
            ctypes.c_uint64.from_address(start + offset).value += data_address


@final
class Kernel:
    """One kernel of a module, which it keeps loaded."""

    def __init__(self, module: Module, info: KernelInfo, code: int, shape: int) -> None:
        self.info = info
        self._module, self._code, self._shape = module, code, shape

    @property
    def addresses(self) -> tuple[int, int, int]:
        """Those of its code, of the description of its parameters, and of its module's data."""
        return self._code, self._shape, self._module.data_address

    def launch(
        self, grid: Dim3, block: Dim3, shared_bytes: int, arguments: Sequence[bytes]
    ) -> None:
        """Run the kernel to its end. A signal's handler can stop it by raising, as Ctrl-C's does.

        The caller has checked the launch against the card's limits.

        Args:
            grid: The number of blocks along each axis.
            block: The number of threads along each axis of a block.
            shared_bytes: The size of a block's dynamic shared memory.
            arguments: The bytes of each parameter.

        Raises:
            ValueError: The arguments do not fit the parameters.
            KernelError: The kernel failed, or did not end within the time limit.
        """
        __tracebackhide__ = True
        seconds = _block_seconds()
        with running:
            failure = _native.launch_kernel(
                *self.addresses,
                grid,
                block,
                shared_bytes,
                list(arguments),
                seconds,
                seconds * _BLOCKS_IN_LAUNCH_LIMIT,
            )
        if failure is not None:
            raise kernel_error(self.info.name, failure)


def kernel_error(name: str, failure: str) -> KernelError:
    """From the native launcher's account of what went wrong."""
    hint = f". {TIME_LIMIT_VARIABLE} sets the limit" if "time limit" in failure else ""
    return KernelError(f"the kernel {name} failed {failure}{hint}")


def _block_seconds() -> float:
    text = os.environ.get(TIME_LIMIT_VARIABLE)
    try:
        seconds = float(text) if text else _BLOCK_SECONDS
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"{TIME_LIMIT_VARIABLE} must be a positive number, and is {text!r}")
    return seconds
