"""The driver API and the compiler, for kernels that really run."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, final

from pytest_devmem.card.captures import Captures
from pytest_devmem.card.cards import Card
from pytest_devmem.card.cupy.arguments import checking_module_type
from pytest_devmem.card.cupy.driver_errors import driver_error
from pytest_devmem.card.cupy.kernels import Attribute, Driver
from pytest_devmem.card.cupy.runtime import handles
from pytest_devmem.card.cupy.signatures import Signature, read_signature
from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.compute.builder import Builder, Source
from pytest_devmem.compute.kernels.errors import InvalidLaunch
from pytest_devmem.compute.launches import Launch, Launcher
from pytest_devmem.compute.modules import CardModule
from pytest_devmem.compute.nvrtc import NvrtcError
from pytest_devmem.compute.policy import Policy
from pytest_devmem.compute.ptx.errors import PtxSyntaxError, UnsupportedPtx
from pytest_devmem.compute.ptx.interface import KernelInfo
from pytest_devmem.measure import scope

_WORD = 8


class _Function(NamedTuple):
    module: int  # its handle
    name: str
    signature: Signature | None  # what the source says, if it had not been compiled


@final
class EmulatedDriver(Driver):
    """Compiles each module for the CPU, and does each launch before it returns.

    A test that runs as a plain dry run does not wait for the compiler. CuPy keeps its modules
    for later tests, so each keeps its source and is compiled when one of those needs it.
    """

    def __init__(self, card: Card, captures: Captures, policy: Policy, builder: Builder) -> None:
        super().__init__(card, captures)
        self._policy, self._builder = policy, builder
        self._launcher = Launcher(policy)
        self._modules: dict[int, CardModule | Source] = {}
        self._functions: dict[int, _Function] = {}

    # Compiling

    def compile(
        self,
        source: str,
        options: Sequence[str] = (),
        *args: Any,
        name_expressions: Iterable[str] | None = None,
        to_ltoir: bool = False,
        **kwargs: Any,
    ) -> Any:
        __tracebackhide__ = True
        if to_ltoir:
            raise not_simulated("compiling to LTO IR")
        given = dict(zip(("arch", "cache_dir", "extra_source", "backend"), args, strict=False))
        compiler = "jitify" if kwargs.get("jitify") else (given | kwargs).get("backend", "nvrtc")
        names = sorted(set(name_expressions or ()))
        program = Source(source, self._builder.frontend.own_options(options), names, compiler)
        module = checking_module_type()(self._count_parameters)
        if scope.current().computes:
            built = self._build_or_explain(program, kwargs.get("log_stream"))
            module.load(built.code)
            self._modules[module.ptr], symbols = built, built.symbols
        else:
            module.load(b"")
            self._modules[module.ptr], symbols = program, {name: name for name in names}
        if names:
            module._set_mapping(symbols)
        return module

    def _build(self, program: Source, log_stream: IO[str] | None = None) -> CardModule:
        from pytest_devmem.backends.cupy.programs import note_compilation

        compilations = self._builder.compilations
        ptx = self._builder.compile(program)
        if self._builder.compilations != compilations:
            note_compilation()
        if log_stream is not None:
            log_stream.write(ptx.log)
        translation = self._builder.translate(ptx.text)
        return CardModule(translation, self._policy.memory, program, ptx.lowered_names)

    def _build_or_explain(self, program: Source, log_stream: IO[str] | None = None) -> CardModule:
        """Raises CuPy's own error for a source that is wrong, and NotSimulated for the rest."""
        __tracebackhide__ = True
        from cupy.cuda.compiler import CompileException

        try:
            return self._build(program, log_stream)
        except NvrtcError as error:
            if program.compiler != "nvrtc":  # The others accept more than NVRTC does.
                raise not_simulated(f"compiling with {program.compiler}") from error
            raise CompileException(str(error), program.text, "kern.cu", program.options) from None
        except (PtxSyntaxError, UnsupportedPtx) as error:  # NVRTC's PTX is right, but unfamiliar.
            raise not_simulated(f"this kernel's PTX ({error})") from None

    # Modules

    def moduleLoadData(self, image: object) -> int:
        """Machine code gets a handle with no module. `compile` adds one if the code is its own."""
        __tracebackhide__ = True
        handle = next(handles)
        text = image.rstrip(b"\0") if isinstance(image, bytes) else b""
        if text and b"\0" not in text:
            try:
                translation = self._builder.translate(text.decode(errors="replace"))
            except PtxSyntaxError as error:
                raise driver_error("INVALID_PTX", error) from None
            except UnsupportedPtx as error:
                raise not_simulated(str(error)) from None
            self._modules[handle] = CardModule(translation, self._policy.memory)
        return handle

    def moduleLoad(self, filename: str) -> int:
        __tracebackhide__ = True
        try:
            image = Path(filename).read_bytes()
        except OSError as error:
            raise driver_error("FILE_NOT_FOUND", error) from None
        return self.moduleLoadData(image)

    def moduleUnload(self, module: int) -> None:
        self._modules.pop(module, None)

    def _module(self, handle: int) -> CardModule:
        __tracebackhide__ = True
        module = self._modules.get(handle)
        if module is None:
            raise not_simulated("a module of a card's machine code")
        if isinstance(module, Source):
            module = self._modules[handle] = self._build_or_explain(module)
        return module

    def moduleGetGlobal(self, module: int, varname: str) -> int:
        __tracebackhide__ = True
        loaded = self._module(module)
        if varname not in loaded.info.variables:
            raise driver_error("NOT_FOUND", f"named symbol not found: {varname}")
        return loaded.variable(varname)

    def moduleGetFunction(self, module: int, funcname: str) -> int:
        __tracebackhide__ = True
        handle, source = next(handles), self._modules.get(module)
        if isinstance(source, CardModule) or scope.current().computes:
            self._functions[handle] = _Function(module, funcname, None)
            self._kernel(handle)
        else:
            signature = read_signature(source.text if source else "", funcname)
            self._functions[handle] = _Function(module, funcname, signature)
        return handle

    def _kernel(self, function: int) -> tuple[CardModule, KernelInfo]:
        __tracebackhide__ = True
        handle, name, _ = self._functions[function]
        module = self._module(handle)
        kernel = module.info.kernels.get(module.symbols.get(name, name))
        if kernel is None:
            raise driver_error("NOT_FOUND", f"named symbol not found: {name}")
        return module, kernel

    def _signature_if_dry(self, function: int) -> Signature | None:
        """What the source says of a kernel that is neither compiled nor to be computed."""
        handle, _, signature = self._functions[function]
        if signature is None or scope.current().computes:
            return None
        source = self._modules.get(handle)
        if signature.anywhere and isinstance(source, Source):
            # Its code tells where it writes, which spares the values of other tests' fixtures.
            with contextlib.suppress(NvrtcError, PtxSyntaxError, UnsupportedPtx):
                self._modules[handle] = self._build(source)
        return None if isinstance(self._modules.get(handle), CardModule) else signature

    def _count_parameters(self, function: int) -> int:
        __tracebackhide__ = True
        if signature := self._signature_if_dry(function):
            return signature.parameters
        return len(self._kernel(function)[1].param_sizes)

    def _attribute(self, function: int, attribute: int) -> int | None:
        __tracebackhide__ = True
        module, kernel = self._kernel(function)
        if attribute == Attribute.num_regs and module.source:
            return self._builder.registers(module.source, self._card.capability).get(kernel.name)
        return {
            Attribute.max_threads_per_block.value: kernel.max_threads,
            Attribute.shared_size_bytes.value: kernel.shared_size,
            Attribute.const_size_bytes.value: kernel.const_size,
            Attribute.local_size_bytes.value: kernel.local_size,
            Attribute.max_dynamic_shared_size_bytes.value: (
                self._shared_bytes_per_block - kernel.shared_size
            ),
        }.get(attribute)

    # Launches

    def launchKernel(self, f: int, *arguments: int) -> None:
        __tracebackhide__ = True
        self._launch(f, arguments, cooperative=False)

    def launchCooperativeKernel(self, f: int, *arguments: int) -> None:
        __tracebackhide__ = True
        self._launch(f, arguments, cooperative=True)

    def _launch(self, f: int, arguments: Sequence[int], *, cooperative: bool) -> None:
        __tracebackhide__ = True
        grid_x, grid_y, grid_z, x, y, z, shared_bytes, stream, table = arguments[:9]
        self._admit(stream)
        if signature := self._signature_if_dry(f):
            self._leave_out(signature, table, stream)
            return
        module, kernel = self._kernel(f)
        limit = Attribute.max_dynamic_shared_size_bytes
        if shared_bytes and shared_bytes > self.funcGetAttribute(limit, f):
            detail = f"{shared_bytes} bytes of shared memory exceed {limit.name}"
            raise driver_error("INVALID_VALUE", detail)
        # Only what `compile` made has had its arguments counted, so another table may be short.
        read = ctypes.string_at if module.source else _read_unchecked_argument
        sizes = kernel.param_sizes
        places = memoryview(read(table, _WORD * len(sizes))).cast("Q") if sizes else ()
        values = list(map(read, places, sizes))
        grid, block = (grid_x, grid_y, grid_z), (x, y, z)
        launch = Launch(module, kernel, grid, block, shared_bytes, values, cooperative)
        self._captures.queue(stream, functools.partial(self._run, launch))

    def _run(self, launch: Launch) -> None:
        __tracebackhide__ = True
        try:
            self._launcher.run(launch)
        except InvalidLaunch as error:
            raise driver_error("INVALID_VALUE", error) from None

    def _leave_out(self, signature: Signature, table: int, stream: int) -> None:
        """Marks what a kernel that has not been compiled may write."""
        __tracebackhide__ = True
        values, pointer = self._policy.values, ctypes.c_size_t.from_address
        # An array parameter starts with its data pointer.
        addresses = [pointer(pointer(table + _WORD * i).value).value for i in signature.written]

        def forget() -> None:
            __tracebackhide__ = True
            if signature.anywhere:
                values.forget_everything()
            self._policy.leave_out(values.block(address) for address in addresses if address)

        self._captures.queue(stream, forget)


def _read_unchecked_argument(address: int, size: int) -> bytes:
    """Reads through Linux, which refuses a bad address where the CPU would end the process."""
    __tracebackhide__ = True
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        try:
            return os.pread(memory.fileno(), size, address).ljust(size, b"\0")
        except (OSError, OverflowError):
            raise driver_error("INVALID_VALUE", "the kernel got too few arguments") from None
