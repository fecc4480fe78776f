"""What the code that loads a module and launches its kernels needs to know about it."""

from dataclasses import asdict, dataclass
from typing import Any

from pytest_devmem.compute.ptx.analysis import Analysis
from pytest_devmem.compute.ptx.layout import Layout, Region
from pytest_devmem.compute.ptx.pointers import ANYWHERE, Origin
from pytest_devmem.compute.ptx.syntax import Function, UnsupportedPtx, Variable

MAX_THREADS_PER_BLOCK = 1024


@dataclass(frozen=True)
class KernelInfo:
    """One kernel. Sizes are in bytes.

    Attributes:
        shared_size: Its static shared memory.
        stores_through: The pointers through which it may write, each as the index of a parameter
            and the offset of 8 bytes in it. The list may include words that are not pointers.
        loads_through: The same for reading.
        stores_anywhere: It may also write through a pointer that could not be traced to a
            parameter, such as one that it read from memory.
        loads_anywhere: The same for reading.
    """

    name: str
    param_sizes: tuple[int, ...]
    max_threads: int
    shared_size: int
    local_size: int
    const_size: int
    stores_through: tuple[tuple[int, int], ...]
    loads_through: tuple[tuple[int, int], ...]
    stores_anywhere: bool
    loads_anywhere: bool


@dataclass(frozen=True)
class VariableInfo:
    """A global or constant variable, at `offset` in the module's data.

    Attributes:
        initial: Its first bytes, in hexadecimal. The rest start as zeros.
        pointers: The offsets in it of 8-byte words to which the data's address must be added.
    """

    space: str
    offset: int
    size: int
    initial: str
    pointers: tuple[int, ...]


@dataclass(frozen=True)
class ModuleInfo:
    """A module's kernels and variables, by name.

    Attributes:
        data_size: The bytes that all the variables take together.
        writes_variables: Some kernel may write to one of the variables.
    """

    kernels: dict[str, KernelInfo]
    variables: dict[str, VariableInfo]
    data_size: int
    writes_variables: bool

    def to_json(self) -> dict[str, Any]:
        """Return a form that `json.dumps` accepts."""
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "ModuleInfo":
        """Rebuild what `to_json` returned."""
        return cls(
            {name: KernelInfo(**_with_tuples(each)) for name, each in data["kernels"].items()},
            {name: VariableInfo(**_with_tuples(each)) for name, each in data["variables"].items()},
            data["data_size"],
            data["writes_variables"],
        )


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def describe(ptx: str) -> ModuleInfo:
    """Describe a module without translating it. Its instructions need not be served.

    Raises:
        PtxSyntaxError: The text is not PTX.
        UnsupportedPtx: It has a kind of declaration that the emulator does not serve.
    """
    return summarize(Analysis(ptx))


def summarize(analysis: Analysis) -> ModuleInfo:
    """Describe a module that is already parsed."""
    layout = analysis.layout
    variables: dict[str, VariableInfo] = {}
    for variable, offset in layout.data.offsets.items():
        # Variables that are declared inside different functions may have the same name.
        name = f"{variable.name}@{offset}" if variable.name in variables else variable.name
        variables[name] = _variable(layout, variable)
    written = {
        origin.kind
        for accesses in analysis.accesses.values()
        for access in accesses
        if access.stores
        for origin in access.origins
    }
    return ModuleInfo(
        kernels={kernel.name: _kernel(analysis, kernel) for kernel in analysis.kernels},
        variables=variables,
        data_size=layout.data.size,
        writes_variables=bool(variables and written & {"global", "anywhere"}),
    )


def _variable(layout: Layout, variable: Variable) -> VariableInfo:
    initial, relative = bytearray(variable.initial), []
    for offset, pointer in variable.pointers.items():
        if isinstance(pointer.target, Function):
            value = layout.function_address(pointer.target)
        elif pointer.target in layout.data.offsets:
            value = layout.data.offsets[pointer.target]
            relative.append(offset)
        else:
            raise UnsupportedPtx(f"a PTX variable that points to {pointer.target.name}")
        initial[offset : offset + 8] = ((value + pointer.offset) % 2**64).to_bytes(8, "little")
    start = layout.data.offsets[variable]
    return VariableInfo(variable.space, start, variable.size, initial.hex(), tuple(relative))


def _kernel(analysis: Analysis, kernel: Function) -> KernelInfo:
    accesses = analysis.accesses[kernel]
    stored = {origin for access in accesses if access.stores for origin in access.origins}
    loaded = {origin for access in accesses if access.loads for origin in access.origins}
    return KernelInfo(
        name=kernel.name,
        param_sizes=tuple(parameter.size for parameter in kernel.parameters),
        max_threads=min(kernel.max_threads or MAX_THREADS_PER_BLOCK, MAX_THREADS_PER_BLOCK),
        shared_size=Region(analysis.layout.static_shared(kernel)).size,
        local_size=Region(analysis.calls.variables(kernel, "local")).size,
        const_size=Region(v for v in analysis.layout.data.offsets if v.space == "const").size,
        stores_through=_words(kernel, stored),
        loads_through=_words(kernel, loaded),
        stores_anywhere=ANYWHERE in stored,
        loads_anywhere=ANYWHERE in loaded,
    )


def _words(kernel: Function, origins: set[Origin]) -> tuple[tuple[int, int], ...]:
    words = (
        (index, origin.offset)
        for index, parameter in enumerate(kernel.parameters)
        for origin in origins
        if origin.variable is parameter and 0 <= origin.offset <= parameter.size - 8
    )
    return tuple(sorted(words))
