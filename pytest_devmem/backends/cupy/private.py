"""Cython's tables of C functions, through which CuPy's modules call each other."""

import ctypes
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from pytest_devmem import _native
from pytest_devmem.errors import Unsupported
from pytest_devmem.measure.sites import package_folder

RUNTIME = "cupy_backends.cuda.api.runtime"
DRIVER = "cupy_backends.cuda.api.driver"

_CODES = {"int": "i", "unsigned int": "u", "intptr_t": "p", "size_t": "z", "uintmax_t": "z"}
# A signature does not show the types of optional arguments, so they are dropped, except for these.
_WITH_OPTIONAL_INT = ("streamBeginCapture",)
# Nor does it show which result stands for an exception. These need a trampoline that gives -2.
_RESULT_CODES = {"funcGetAttribute": "j"}


def check_version(version: str) -> None:
    major, minor = (int(part) for part in re.findall(r"\d+", version + ".0.0")[:2])
    if not (13, 6) <= (major, minor) < (15, 0):
        raise Unsupported(f"CuPy {version} is not supported; use 13.6 or 14.x")


def entry(module: str, name: str) -> int:
    return _native.read_capsule(sys.modules[module].__pyx_capi__[name])[0]


def _code(c_type: str) -> str | None:
    if c_type == "PyObject *" or c_type.startswith("struct __pyx_obj_"):
        return "O"
    if c_type.endswith(("Kind", "Device", "device")):  # enums and typedefs of int
        return "i"
    return _CODES.get(c_type)


def _passing_optional_int(target: Callable[..., object]) -> Callable[..., object]:
    """Cython passes a dispatch flag, then null or a struct: the number given, and their values."""

    def call(*arguments: int) -> object:
        __tracebackhide__ = True
        *declared, _, optional = arguments
        count, value = (ctypes.c_int * 2).from_address(optional)[:] if optional else (0, 0)
        return target(*declared, *[value][:count])

    return call


def aim(module: Any, name: str, target: Callable[..., object]) -> int | None:
    """Sends later importers' C calls of `module.name` to `target`. Gives the new address."""
    capsule = getattr(module, "__pyx_capi__", {}).get(name)
    if capsule is None:
        return None
    result, _, rest = _native.read_capsule(capsule)[1].partition("(")
    # What follows the declared arguments is Cython's own: a dispatch flag and optional ones.
    declared = rest.removesuffix(")").partition("int __pyx_skip_dispatch")[0].split(",")
    arguments = [_code(item.strip()) for item in declared if item.strip() not in ("", "void")]
    returns = "f" if result.strip() == "float" else _code(result.strip())
    returns = _RESULT_CODES.get(name, returns)
    if returns is None or None in arguments:
        return None
    if name in _WITH_OPTIONAL_INT and "__pyx_opt_args" in rest:
        target, arguments = _passing_optional_int(target), [*arguments, "i", "p"]
    address = _native.make_trampoline(
        target, "".join(map(str, arguments)), returns.replace("u", "p")
    )
    _native.aim_capsule(capsule, address)
    return address


def intercept(module: str, name: str, target: Callable[..., object]) -> int | None:
    """As `aim`, and also for the modules of CuPy that have copied the pointer already.

    Gives the number of those copies, or None if the function could not be aimed.
    """
    old = entry(module, name)
    new = aim(sys.modules[module], name, target)
    return None if new is None else replace_copies(old, new)


def replace_copies(old: int, new: int) -> int:
    """Changes a C function's address wherever CuPy's loaded modules hold it. Gives the count."""
    # With no slash at its end, this prefix covers cupyx and cupy_backends too.
    return _native.rebind(os.fsencode(package_folder("cupy")), old, new)
