"""What array libraries call their ops, and what kind of work each is."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from pytest_devmem import _native
from pytest_devmem._native import Category, Cost, OpSpec, Role
from pytest_devmem.measure.sites import role_of

_KINDS = {
    (Category.creation, Cost.none): "empty empty_like empty_strided new_empty",
    (Category.creation, Cost.move): """
        zeros zeros_like ones ones_like full full_like arange linspace eye identity array asarray
        asanyarray fromiter fromstring fromfile frombuffer tensor rand randn randint randperm""",
    (Category.copy, Cost.gather): "take compress diagonal index_select embedding gather",
    (Category.copy, Cost.in_place): "fill put putmask copyto _place resize byteswap setfield",
    (Category.elementwise, Cost.elementwise): """
        where clip round conj conjugate interp add sub mul div pow neg exp log sqrt tanh relu gelu
        sigmoid silu dropout""",
    (Category.reduction, Cost.reduce): """
        sum prod min max argmin argmax mean var std all any ptp cumsum cumprod trace count_nonzero
        bincount nonzero softmax log_softmax layer_norm""",
    (Category.linalg, Cost.matmul): "dot inner vdot matmul mm bmm linear tensordot_core",
    (Category.linalg, Cost.move): "c_einsum einsum correlate correlate2",
    (Category.sort, Cost.in_place): "sort partition",
    (Category.sort, Cost.move): "argsort argpartition lexsort searchsorted",
    (Category.transfer, Cost.move): "get",
    (Category.transfer, Cost.in_place): "set",
}
KINDS = {name: kind for kind, names in _KINDS.items() for name in names.split()}

_ALIASES = {
    "add.reduce": "sum",
    "multiply.reduce": "prod",
    "maximum.reduce": "max",
    "minimum.reduce": "min",
    "amax": "max",
    "amin": "min",
    "true_divide": "divide",
    "c_einsum": "einsum",
    "concatenate_method": "concatenate",
}
_DECORATORS = ("inner", "wrapper", "wrapped", "ret", "<lambda>")
_UNNAMED = ("backward", "other")  # No function has these names.
_ARRAYS_AND_GENERATORS = ("ndarray", "_ndarray_base", "TensorBase", "Generator", "RandomState")


def name_ops() -> None:
    for name, (category, _) in KINDS.items():
        _native.alias_name(name, name, category)
    for name, to in _ALIASES.items():
        _native.alias_name(name, to, KINDS.get(to, (Category.none,))[0])
    for name in _DECORATORS:
        _native.alias_name(name, "", Category.none)


def names_of(name: str) -> set[str]:
    """The ops that the loaded functions and array methods called `name` would count as.

    It is empty for a misspelling, and may hold another name: NumPy's `abs` is the op "absolute".
    """
    function_name, dot, method = name.partition(".")
    found = {name} & set(_UNNAMED)
    for namespace in _namespaces():
        member = namespace.get(function_name, namespace.get(f"__{name}__"))
        if _can_be_an_op(member) and (not dot or hasattr(member, method)):
            own = f"{getattr(member, '__name__', function_name).strip('_')}{dot}{method}"
            found.add(_ALIASES.get(own, own))
    return found


def _namespaces() -> Iterator[Mapping[str, Any]]:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in sys.stdlib_module_names and issubclass(
            type(module), ModuleType
        ):
            yield (members := object.__getattribute__(module, "__dict__"))  # wakes no lazy module
            classes = map(members.get, _ARRAYS_AND_GENERATORS)
            yield from (vars(kind) for kind in classes if isinstance(kind, type))


def _can_be_an_op(member: object) -> bool:
    """Python code names an op only if it is an array library's own."""
    if type(member) is FunctionType:
        return role_of(member.__code__.co_filename) is Role.library
    return callable(member) and not isinstance(member, type)


def hook_names(
    owner: object,
    names: Iterable[str] | None = None,
    *,
    default: tuple[Category, Cost] = (Category.copy, Cost.move),
    on_gpu: bool = False,
) -> None:
    """Hooks the native functions of a module or class: these, or all public ones."""
    members = vars(owner)
    for name in names or [name for name in members if not name.startswith("_")]:
        if callable(members.get(name)) or isinstance(members.get(name), staticmethod):
            function = getattr(members[name], "__func__", members[name])
            plain = name.strip("_")
            spec = OpSpec(plain, *KINDS.get(name, KINDS.get(plain, default)), on_gpu=on_gpu)
            _native.hook_function(function, spec)


def hook_indexing(array: type, *, on_gpu: bool = False) -> None:
    _native.hook_slot(
        array, "getitem", OpSpec("getitem", Category.copy, Cost.gather, on_gpu=on_gpu)
    )
    _native.hook_slot(
        array, "setitem", OpSpec("setitem", Category.copy, Cost.in_place, on_gpu=on_gpu)
    )


def hook_exports(array: type, names: Iterable[str], cost: Cost = Cost.exported) -> None:
    """Attributes and methods that hand out an array's address."""
    for name in names:
        _native.hook_function(getattr(array, name, None), OpSpec(name, Category.none, cost))
