"""cuBLAS, cuSOLVER, cuSPARSE and cuRAND, at the level of CuPy's thin wrappers."""

import ctypes
import functools
import re
import sys
from collections.abc import Callable
from typing import Any, final

from pytest_devmem import _native
from pytest_devmem.card.cupy.standins import expect, ignore, replace_all
from pytest_devmem.card.simulated import SimulatedCard, StandIn, Symbol
from pytest_devmem.card.workspaces import models, operands
from pytest_devmem.card.workspaces.cusolver_queries import RESULTS, Query, queries
from pytest_devmem.measure.imports import when_imported

_SOLVER_QUERIES = {f"{query.name}_bufferSize".lower(): query for query in queries()}
# What ships with CUDA 12 and 13. CuPy picks its code paths by these.
_VERSIONS = {
    "cublas": (120900, 130000),
    "cusolver": (11705, 12003),
    "cusparse": (12510, 12602),
    "curand": (10310, 10400),
}
# From CuPy 14.3, its few calls from C go through nvmath's tables, and not straight to a library.
_NVMATH_TABLES = {
    "cusolver": "nvmath.bindings.cycusolverDn",
    "cusparse": "nvmath.bindings.cycusparse",
}
# The name and the description of each cusparseStatus_t.
_SPARSE_STATUSES = [
    ("SUCCESS", "success"),
    ("NOT_INITIALIZED", "initialization error"),
    ("ALLOC_FAILED", "out of memory"),
    ("INVALID_VALUE", "invalid value"),
    ("ARCH_MISMATCH", "architecture mismatch"),
    ("MAPPING_ERROR", "texture memory mapping error"),
    ("EXECUTION_FAILED", "kernel launch failure"),
    ("INTERNAL_ERROR", "internal error"),
    ("MATRIX_TYPE_NOT_SUPPORTED", "matrix type not supported"),
    ("ZERO_PIVOT", "zero pivot"),
    ("NOT_SUPPORTED", "operation not supported"),
    ("INSUFFICIENT_RESOURCES", "insufficient resources"),
]
_CREATES = re.compile(r"create\w*|spCreate|sp\w+_createDescr")
_CONFIGURES = re.compile(r"destroy\w*|spDestroy|sp\w+_destroyDescr|set\w+|\w+Set[A-Z]\w+|\w+Boost")
# Calls that bring a computed number to the host.
_BLAS_SCALARS = re.compile(r"i[sdcz]am(ax|in)|[sdcz]{1,2}(asum|nrm2)|[sdcz]dot[uc]?")
_READS = re.compile(
    r"x\w+Get(Residual|Sweeps)|[sdcz][a-z]ge(sv|ls)|[sdcz]csr(lsv\w+|eigvsi)"
    r"|[sdcz]nnz(_compress)?|\w+Nnz|\w+_nnz|\w+_zeroPivot|spMatGetSize"
)
_SOLVER_LOOPS = re.compile(r"cusolverDn[SDCZ](gesvd|geqrf|orgqr|ungqr)")
_GETTERS = re.compile(r"\w*[gG]et([A-Z]\w*)?")


@final
class Libraries:
    """Stand-ins that give handles, versions and workspace sizes, and compute nothing."""

    def __init__(self, cuda_version: int, card: SimulatedCard) -> None:
        self._cuda_version, self._card = cuda_version, card
        self._values, self._on_device = card.values, card.memory.on_device
        self._modes: dict[tuple[str, int], int] = {}

    def patcher(self, library: str) -> Callable[[Any], None]:
        """A function that puts the stand-ins into CuPy's wrapper of that library."""

        def patch(module: Any) -> None:
            # cupyx's solver loops are Cython, and size their workspaces through the C table.
            replace_all(
                module,
                lambda name: self._card.function(library, name, self._find(library, name)),
                in_c=lambda name: library == "cusolver" and _called_from_c(name),
            )

        if table := _NVMATH_TABLES.get(library):
            when_imported(table, lambda: self._patch_table(sys.modules[table]))
        return patch

    def _patch_table(self, module: Any) -> None:
        for name, capsule in module.__pyx_capi__.items():
            if (dry := self.symbol(name)) and (symbol := self._card.symbol(name, dry)):
                _native.aim_capsule(capsule, _native.make_trampoline(*symbol, "s"))

    def symbol(self, name: str) -> Symbol | None:
        """The stand-in for one of the few functions that CuPy calls from C."""
        if _SOLVER_LOOPS.fullmatch(name):
            return self._values.drop_uploads, ""
        if name in ("cusparseGetErrorName", "cusparseGetErrorString"):
            return lambda status: ctypes.addressof(_status_text(name, status)), "i"
        return None

    def _find(self, library: str, name: str) -> StandIn | None:
        version = _VERSIONS[library][self._cuda_version >= 13000]
        if name == "_get_cuda_build_version":
            return lambda: self._cuda_version
        if name in ("getVersion", "_getVersionNumber"):
            return lambda *handle: version
        if name in ("_getVersion", "getProperty"):
            parts = (version // 1000, version // 100 % 10, version % 100)
            return lambda *index: parts[index[0]] if index else parts
        if name[3:] in ("PointerMode", "MathMode", "Stream"):
            return self._mode(name)
        if _CREATES.fullmatch(name):
            return lambda *args: operands.describe(_native.new_handle(), args)
        if _CONFIGURES.fullmatch(name):
            return ignore
        if name.startswith("spGEMM"):  # Both its workspace and its result are sized by values.
            return None
        if "ufferSize" in name and library == "cusparse":
            return sparse_query
        if "ufferSize" in name:
            query = _SOLVER_QUERIES.get(name.lower())
            return _solver_query(query) if query else None
        if library == "cublas" and _BLAS_SCALARS.fullmatch(name):
            return self._scalar
        if _READS.fullmatch(name):
            return self._read
        if _GETTERS.fullmatch(name):
            return None
        if library == "cublas" and name[1:] == "getrsBatched":
            return self._solve_batch
        if library == "cusparse" or "Batched" in name:  # the operands hide behind descriptors
            return lambda *args: self._values.drop_uploads()
        return self._compute

    def _mode(self, name: str) -> StandIn:
        if name.startswith("get"):
            return lambda handle: self._modes.get((name[3:], handle), 0)
        return lambda handle, mode: self._modes.__setitem__((name[3:], handle), mode)

    def _compute(self, *args: object) -> None:
        for argument in args:
            if isinstance(argument, int) and self._on_device(argument):
                self._values.drop_upload(argument)

    def _solve_batch(self, *args: int) -> None:
        """Its status tells only of bad arguments, and is written to the host."""
        *_, status, _ = args
        self._values.drop_uploads()
        if status and not self._on_device(status):
            ctypes.c_int.from_address(status).value = 0

    def _scalar(self, *args: int) -> None:
        if self._on_device(args[-1]):
            self._values.drop_upload(args[-1])
        else:
            self._values.read_unknown()
            ctypes.memset(args[-1], 0, 4)

    def _read(self, *args: object) -> int:
        self._values.drop_uploads()
        self._values.read_unknown()
        return 0


@functools.cache  # which also keeps the text alive for its C caller
def _status_text(function: str, status: int) -> ctypes.Array[ctypes.c_char]:
    known = 0 <= status < len(_SPARSE_STATUSES)
    name, description = _SPARSE_STATUSES[status] if known else ("UNKNOWN", "unknown error")
    text = f"CUSPARSE_STATUS_{name}" if function.endswith("Name") else description
    return ctypes.create_string_buffer(text.encode())


def _called_from_c(name: str) -> bool:
    return (
        "bufferSize" in name or not re.fullmatch(r"[sdczx][a-z]{4,}\w*", name) or "Stream" in name
    )


def sparse_query(*args: object) -> int:
    """Stands in for a size query of cuSPARSE."""
    workspace = models.cusparse(operands.size(args))
    expect(workspace)
    return workspace.estimate


def _solver_query(query: Query) -> StandIn:
    """CuPy's wrapper takes the C function's arguments, and returns what that would write."""
    names = [name for name in query.arguments.split() if name not in RESULTS]

    def stand_in(handle: int, *args: int) -> int | tuple[int, int]:
        workspace, number = query.answer(dict(zip(names, args, strict=True)))
        expect(workspace)
        return (number, 0) if "host_size" in query.arguments else number

    return stand_in
