"""CuPy's wrapper of the driver, and its compiler. A launch only notes what it may write."""

import ctypes
import enum
import functools
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from pytest_devmem import _native
from pytest_devmem.card.cupy.standins import ignore
from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.card.simulated import SimulatedCard, StandIn
from pytest_devmem.model.text import counted

_COMMENTS = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_TEMPLATE_ARGUMENTS = re.compile(r"<[^<>]*>")
_WIDE = re.compile(r"\b(long long|size_t|u?int64_t|u?intptr_t|ptrdiff_t)\b")
_POINTER_CAST = re.compile(r"reinterpret_cast|\*\s*\)\s*[\w(]")


class Signature(NamedTuple):
    """A kernel's parameters, as far as they matter to a run that does not compute."""

    written: tuple[int, ...]  # the parameters that lead to memory it may write
    anywhere: bool  # it takes bare pointers, or its parameters could not be read
    parameters: int = 0  # how many it has, or 0 if they could not be read


def read_signature(source: str, name: str) -> Signature:
    """Where the source is unclear, the kernel is taken to write anywhere."""
    found = re.findall(
        rf"__global__[^;{{]*?\b{re.escape(name)}\s*\(([^()]*)\)", _COMMENTS.sub("", source)
    )
    if len(found) != 1:
        return Signature((), True)
    text = found[0]
    while "<" in text and (shorter := _TEMPLATE_ARGUMENTS.sub("", text)) != text:
        text = shorter
    if "#" in text or "<" in text or "..." in text:
        return Signature((), True)
    written, generated = [], "CIndexer" in text
    for index, parameter in enumerate(text.split(",")):
        # CuPy's generated loop only reads `_raw_` inputs. Others are open to the user's code.
        read_only = "const" in parameter.split() and ("_raw_" in parameter or "*" in parameter)
        if not read_only and ("CArray" in parameter or "*" in parameter):
            written.append(index)
    # A pointer can also be made from a number, in the kernel or in any function that it calls.
    anywhere = not generated or bool(_POINTER_CAST.search(source) and _WIDE.search(source))
    count = 0 if text.strip() in ("", "void") else text.count(",") + 1
    return Signature(tuple(written), anywhere, count)


# The runtime gives those from 700 on, which kernels and captures cause, the same numbers.
ERRORS = {
    "INVALID_VALUE": 1,
    "INVALID_PTX": 218,
    "FILE_NOT_FOUND": 301,
    "NOT_FOUND": 500,
    "ILLEGAL_ADDRESS": 700,
    "ASSERT": 710,
    "LAUNCH_FAILED": 719,
    "STREAM_CAPTURE_INVALIDATED": 901,
    "STREAM_CAPTURE_IMPLICIT": 906,
}
_IGNORED = "ctxSetCurrent ctxDestroy devicePrimaryCtxRelease linkDestroy".split()
_COMPILE_PARAMETERS = ("options", "arch", "cache_dir", "extra_source", "backend")
_LARGEST_VARIABLE = 1 << 30


def driver_error(name: str, detail: object) -> Exception:
    """CuPy's CUDADriverError. Its own constructor would ask the real driver for the text."""
    from cupy_backends.cuda.api.driver import CUDADriverError

    error: Exception = CUDADriverError.__new__(CUDADriverError)
    error.args = (f"CUDA_ERROR_{name}: {detail}",)
    error.status = ERRORS[name]  # type: ignore[attr-defined]
    return error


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


class Request(NamedTuple):
    """What CuPy asks of a launch. `table` is the address of the pointers to its arguments."""

    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    table: int
    cooperative: bool

    @classmethod
    def of(cls, cooperative: bool, arguments: tuple[int, ...]) -> "Request":
        """From what cuLaunchKernel is given after the kernel."""
        grid_x, grid_y, grid_z, x, y, z, shared_bytes, _, table = arguments[:9]
        return cls((grid_x, grid_y, grid_z), (x, y, z), shared_bytes, table, cooperative)


class Driver:
    """Compiles nothing, and knows of each kernel only what its source says.

    An engine's subclass overrides the public methods. The rules of a launch stay here.
    """

    def __init__(self, card: SimulatedCard) -> None:
        self.card = card
        self.sources: dict[int, str] = {}  # by module, unless it came as a file
        self.functions: dict[int, tuple[int, str]] = {}  # the module and the name of each
        self.signatures: dict[int, Signature] = {}  # of the functions that were not compiled
        self._set_attributes: dict[tuple[int, int], int] = {}  # by function and attribute

    def stand_ins(self) -> dict[str, StandIn]:
        """By the names of CuPy's functions, and "compile" for `_compile_module_with_cache`."""
        blocks = self.card.model.resident_blocks
        return dict.fromkeys(_IGNORED, ignore) | {
            "compile": self._compile,
            "ctxGetCurrent": _context,
            "streamGetCtx": _context,
            "ctxGetDevice": _native.simulated_device,
            "moduleLoad": self.load_file,
            "moduleLoadData": self.load,
            "moduleUnload": self.unload,
            "moduleGetGlobal": self.variable,
            "moduleGetFunction": self.function,
            "funcGetAttribute": self._get_attribute,
            "funcSetAttribute": self._set_attribute,
            "occupancyMaxActiveBlocksPerMultiprocessor": lambda _, *block: blocks(*block),
            "occupancyMaxPotentialBlockSize": self._best_block,
            "launchKernel": functools.partial(self._launch, False),
            "launchCooperativeKernel": functools.partial(self._launch, True),
        }

    # Modules

    def _compile(
        self,
        source: str,
        *args: Any,
        name_expressions: Iterable[str] | None = None,
        to_ltoir: bool = False,
        **kwargs: Any,
    ) -> Any:
        __tracebackhide__ = True
        if to_ltoir:
            raise not_simulated("compiling to LTO IR")
        options = dict(zip(_COMPILE_PARAMETERS, args, strict=False)) | kwargs
        module = _checking_module_type()(self.count_parameters)
        names = sorted(set(name_expressions or ()))
        symbols = self.build(module, source, names, options)
        self.sources[module.ptr] = source
        if names:
            module._set_mapping(symbols)
        return module

    def build(
        self, module: Any, source: str, names: list[str], options: dict[str, Any]
    ) -> dict[str, str]:
        """Loads code into a new module of CuPy's, and gives each name expression's symbol."""
        module.load(b"")
        return {name: name for name in names}

    def load(self, image: object) -> int:
        """The handle of a module that is given as bytes."""
        return _native.new_handle()

    def load_file(self, filename: str) -> int:
        """The handle of a module that is given as a file."""
        return _native.new_handle()

    def unload(self, module: int) -> None:
        """Forgets a module."""
        self.sources.pop(module, None)

    def variable(self, module: int, name: str) -> int:
        """The address of a module's variable. Its size is unknown, so it gets ample room."""
        return self.card.memory.allocate_variables(_LARGEST_VARIABLE)

    def function(self, module: int, name: str) -> int:
        """The handle of one of a module's kernels."""
        handle = _native.new_handle()
        self.functions[handle] = module, name
        self.signatures[handle] = read_signature(self.sources.get(module, ""), name)
        return handle

    # Attributes

    def count_parameters(self, function: int) -> int:
        """How many arguments a kernel takes, or 0 if that is not known."""
        return self.signatures[function].parameters

    def demands(self, function: int) -> tuple[int, int]:
        """A kernel's static shared memory and most threads, or else the least strict figures."""
        return 0, self.card.attributes["MaxThreadsPerBlock"]

    def attribute(self, function: int, attribute: int) -> int | None:
        """An attribute that depends on a kernel's code. None if only a compiler could tell."""
        source = self.sources.get(self.functions[function][0])
        if source and attribute == Attribute.max_threads_per_block:
            return None if "__launch_bounds__" in source else self.demands(function)[1]
        if source and attribute == Attribute.shared_size_bytes:
            return None if "__shared__" in source else 0
        return None

    def _get_attribute(self, attribute: int, f: int) -> int:
        __tracebackhide__ = True
        if (f, attribute) in self._set_attributes:
            return self._set_attributes[f, attribute]
        if attribute in (Attribute.ptx_version, Attribute.binary_version):
            major, minor = self.card.model.capability
            return 10 * major + minor
        if attribute == Attribute.cache_mode_ca:
            return 0
        if attribute == Attribute.preferred_shared_memory_carveout:
            return -1
        if attribute == Attribute.max_dynamic_shared_size_bytes:
            static = self._get_attribute(Attribute.shared_size_bytes, f)
            return self.card.shared.most_dynamic_shared(f, static)
        if (value := self.attribute(f, attribute)) is None:
            name = {int(known): known.name for known in Attribute}.get(attribute, attribute)
            raise not_simulated(f"this kernel's attribute {name}")
        return value

    def _set_attribute(self, f: int, attribute: int, value: int) -> None:
        __tracebackhide__ = True
        of_shared = attribute == Attribute.max_dynamic_shared_size_bytes
        if of_shared and not self.card.shared.request_shared(f, value, self.demands(f)[0]):
            raise driver_error("INVALID_VALUE", f"a block cannot have {value} B of shared memory")
        self._set_attributes[f, attribute] = value

    def _best_block(self, f: int, shared_bytes: int, limit: int) -> tuple[int, int]:
        most = self._get_attribute(Attribute.max_threads_per_block, f)
        threads, model = min(most, limit or most), self.card.model
        return model.resident_blocks(threads, shared_bytes) * model.multiprocessors, threads

    # Launches

    def _launch(self, cooperative: bool, f: int, *arguments: int) -> None:
        __tracebackhide__ = True
        request = Request.of(cooperative, arguments)
        if why := self.card.shared.launch_problem(f, *request[:3], *self.demands(f)):
            name = self.functions[f][1]
            raise driver_error("INVALID_VALUE", f"the kernel {name} cannot be launched: {why}")
        if status := self.card.queue(arguments[7], self.work(f, request)):
            name = next(name for name, number in ERRORS.items() if number == status)
            raise driver_error(name, "a capture does not allow a launch on this stream")

    def work(self, function: int, request: Request) -> Callable[[], None]:
        """What a launch does when its turn comes. The arguments are read now."""
        signature, values = self.signatures[function], self.card.values
        word = ctypes.c_size_t.from_address
        # An array parameter starts with its data pointer.
        slots = [word(request.table + 8 * index).value for index in signature.written]
        addresses = [address for slot in slots if (address := word(slot).value)]

        def leave_out() -> None:
            __tracebackhide__ = True
            if signature.anywhere:
                values.forget_everything()
            values.leave_out_at(addresses)

        return leave_out


def _context(stream: int = 0) -> int:
    return 0x100 + _native.simulated_device()


@functools.cache
def _checking_module_type() -> Any:
    """CuPy's class of modules, changed so that its kernels refuse too few arguments.

    The driver gets a bare table of arguments, without its length, and reads an entry for each
    of the kernel's parameters. Only the call can tell whether the table is long enough. An
    instance is made with a function from a kernel's handle to its number of parameters.
    """
    from cupy.cuda import function

    class Function(function.Function):  # type: ignore[misc]
        def __call__(self, grid: Any, block: Any, args: Any, *rest: Any, **options: Any) -> None:
            __tracebackhide__ = True
            args, needed = tuple(args), self.module.count_parameters(self.ptr)
            if len(args) < needed:
                takes = counted(needed, "argument")
                raise TypeError(f"the kernel {self.kernel_name} takes {takes}, not {len(args)}")
            super().__call__(grid, block, args, *rest, **options)

    class Module(function.Module):  # type: ignore[misc]
        def __init__(self, count_parameters: Callable[[int], int]) -> None:
            super().__init__()
            self.count_parameters = count_parameters

        def get_function(self, name: str | bytes) -> Function:
            name = name.decode() if isinstance(name, bytes) else name
            kernel = Function(self, name)
            kernel.kernel_name = name
            return kernel

    return Module
