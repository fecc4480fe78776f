"""The driver API and the compiler, for kernels that really run."""

import contextlib
import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, final

from pytest_devmem import _native
from pytest_devmem.card.cupy.kernels import Attribute, Driver, Request, driver_error
from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.card.simulated import SimulatedCard
from pytest_devmem.compute.builder import Builder, Source
from pytest_devmem.compute.kernels import module as kernels
from pytest_devmem.compute.launches import Launch, Launcher
from pytest_devmem.compute.memory import MappedMemory
from pytest_devmem.compute.modules import CardModule
from pytest_devmem.compute.nvrtc import NvrtcError
from pytest_devmem.compute.ptx.interface import KernelInfo
from pytest_devmem.compute.ptx.syntax import PtxSyntaxError, UnsupportedPtx
from pytest_devmem.measure import scope

_WORD = 8


@final
class EmulatedDriver(Driver):
    """Compiles each module for the CPU, and does each launch before it returns.

    A test that runs as a plain dry run does not wait for the compiler. CuPy keeps its modules
    for later tests, so each keeps its source and is compiled when one of those needs it.
    """

    def __init__(self, card: SimulatedCard, memory: MappedMemory, builder: Builder) -> None:
        super().__init__(card)
        self._builder, self._launcher = builder, Launcher(card.values, memory)
        self._modules: dict[int, CardModule | Source] = {}
        self._kernels: dict[int, KernelInfo] = {}  # by function, once its module is compiled
        self._plain: dict[int, _native.PlainLaunch | None] = {}  # by function, once it has run

    def build(
        self, module: Any, source: str, names: list[str], options: dict[str, Any]
    ) -> dict[str, str]:
        __tracebackhide__ = True
        compiler = "jitify" if options.get("jitify") else options.get("backend", "nvrtc")
        flags = self._builder.frontend.own_options(options.get("options", ()))
        program = Source(source, flags, names, compiler)
        if not scope.current().computes:
            symbols = super().build(module, source, names, options)
            self._modules[module.ptr] = program
            return symbols
        built = self._build_or_explain(program, options.get("log_stream"))
        module.load(built.code)
        self._modules[module.ptr] = built
        return built.symbols

    def _build(self, program: Source, log_stream: IO[str] | None = None) -> CardModule:
        from pytest_devmem.backends.cupy.programs import note_compilation

        compilations = self._builder.compilations
        ptx = self._builder.compile(program)
        if self._builder.compilations != compilations:
            note_compilation()
        if log_stream is not None:
            log_stream.write(ptx.log)
        translation = self._builder.translate(ptx.text)
        return CardModule(translation, self.card.memory, program, ptx.lowered_names)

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

    def load(self, image: object) -> int:
        """Machine code gets a handle with no module. `build` adds one if the code is its own."""
        __tracebackhide__ = True
        handle = _native.new_handle()
        text = image.rstrip(b"\0") if isinstance(image, bytes) else b""
        if text and b"\0" not in text:
            try:
                translation = self._builder.translate(text.decode(errors="replace"))
            except PtxSyntaxError as error:
                raise driver_error("INVALID_PTX", error) from None
            except UnsupportedPtx as error:
                raise not_simulated(str(error)) from None
            self._modules[handle] = CardModule(translation, self.card.memory)
        return handle

    def load_file(self, filename: str) -> int:
        __tracebackhide__ = True
        try:
            image = Path(filename).read_bytes()
        except OSError as error:
            raise driver_error("FILE_NOT_FOUND", error) from None
        return self.load(image)

    def unload(self, module: int) -> None:
        super().unload(module)
        self._modules.pop(module, None)
        for function in [each for each in self._plain if self.functions[each][0] == module]:
            del self._plain[function]  # Its code goes with the module.

    def _module(self, handle: int) -> CardModule:
        __tracebackhide__ = True
        module = self._modules.get(handle)
        if module is None:
            raise not_simulated("a module of a card's machine code")
        if isinstance(module, Source):
            module = self._modules[handle] = self._build_or_explain(module)
        return module

    def variable(self, module: int, name: str) -> int:
        __tracebackhide__ = True
        loaded = self._module(module)
        if name not in loaded.info.variables:
            raise driver_error("NOT_FOUND", f"named symbol not found: {name}")
        return loaded.variable(name)

    def function(self, module: int, name: str) -> int:
        __tracebackhide__ = True
        if not (isinstance(self._modules.get(module), CardModule) or scope.current().computes):
            return super().function(module, name)
        handle = _native.new_handle()
        self.functions[handle] = module, name
        self._kernel(handle)
        return handle

    def _kernel(self, function: int) -> KernelInfo:
        __tracebackhide__ = True
        if function not in self._kernels:
            handle, name = self.functions[function]
            module = self._module(handle)
            if (kernel := module.info.kernels.get(module.symbols.get(name, name))) is None:
                raise driver_error("NOT_FOUND", f"named symbol not found: {name}")
            self._kernels[function] = kernel
        return self._kernels[function]

    def _is_dry(self, function: int) -> bool:
        """Whether a kernel is neither compiled nor to be computed."""
        if function not in self.signatures or scope.current().computes:
            return False
        handle = self.functions[function][0]
        source = self._modules.get(handle)
        if self.signatures[function].anywhere and isinstance(source, Source):
            # Its code tells where it writes, which spares the values of other tests' fixtures.
            with contextlib.suppress(NvrtcError, PtxSyntaxError, UnsupportedPtx):
                self._modules[handle] = self._build(source)
        return not isinstance(self._modules.get(handle), CardModule)

    def count_parameters(self, function: int) -> int:
        __tracebackhide__ = True
        if self._is_dry(function):
            return super().count_parameters(function)
        return len(self._kernel(function).param_sizes)

    def demands(self, function: int) -> tuple[int, int]:
        __tracebackhide__ = True
        if self._is_dry(function):
            return super().demands(function)
        kernel = self._kernel(function)
        return kernel.shared_size, kernel.max_threads

    def attribute(self, function: int, attribute: int) -> int | None:
        __tracebackhide__ = True
        kernel, source = self._kernel(function), self._module(self.functions[function][0]).source
        if attribute == Attribute.num_regs and source:
            return self._builder.registers(source, self.card.model.capability).get(kernel.name)
        return {
            Attribute.max_threads_per_block.value: kernel.max_threads,
            Attribute.shared_size_bytes.value: kernel.shared_size,
            Attribute.const_size_bytes.value: kernel.const_size,
            Attribute.local_size_bytes.value: kernel.local_size,
        }.get(attribute)

    def _launch(self, cooperative: bool, f: int, *arguments: int) -> None:
        """Most launches are small, with known values, and one native call checks and runs those."""
        __tracebackhide__ = True
        plain = self._plain.get(f)
        if plain and not cooperative and self.card.values.is_unrestricted():
            try:
                with kernels.running:
                    outcome = plain.launch(*kernels.DEFAULT_LIMITS, *arguments[:9])
                if outcome is None:
                    return
                if outcome is not False:
                    raise kernels.kernel_error(self._kernels[f].name, outcome)
            except BaseException:
                self._launcher.spoil(self._read(f, Request.of(cooperative, arguments)))
                raise
        super()._launch(cooperative, f, *arguments)

    def work(self, function: int, request: Request) -> Callable[[], None]:
        __tracebackhide__ = True
        if self._is_dry(function):
            return super().work(function, request)
        launch = self._read(function, request)

        def run() -> None:
            __tracebackhide__ = True
            is_loaded = self._modules.get(self.functions[function][0]) is launch.module
            if self._launcher.run(launch) and is_loaded and function not in self._plain:
                self._plain[function] = self._launcher.plain(launch, function)

        return run

    def _read(self, function: int, request: Request) -> Launch:
        __tracebackhide__ = True
        module, kernel = self._module(self.functions[function][0]), self._kernel(function)
        # Only what `build` made has had its arguments counted, so another table may be short.
        read = ctypes.string_at if module.source else _read_unchecked_argument
        sizes = kernel.param_sizes
        places = memoryview(read(request.table, _WORD * len(sizes))).cast("Q") if sizes else ()
        return Launch(module, kernel, request, list(map(read, places, sizes)))


def _read_unchecked_argument(address: int, size: int) -> bytes:
    """Reads through Linux, which refuses a bad address where the CPU would end the process."""
    __tracebackhide__ = True
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        try:
            return os.pread(memory.fileno(), size, address).ljust(size, b"\0")
        except (OSError, OverflowError):
            raise driver_error("INVALID_VALUE", "the kernel got too few arguments") from None
