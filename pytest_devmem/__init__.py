"""Memory budgets for CuPy, NumPy and PyTorch tests.

A child process imports this before pytest could rewrite it, which would warn: PYTEST_DONT_REWRITE
"""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_devmem._native import AddressSpace as AddressSpace
    from pytest_devmem._native import BFCAllocator as BFCAllocator
    from pytest_devmem.api.facade import Devmem as Devmem
    from pytest_devmem.api.facade import get_memory_info as get_memory_info
    from pytest_devmem.api.facade import reset_memory_stats as reset_memory_stats
    from pytest_devmem.errors import BudgetExceeded as BudgetExceeded
    from pytest_devmem.errors import DevmemWarning as DevmemWarning
    from pytest_devmem.errors import NotSimulated as NotSimulated
    from pytest_devmem.errors import Undecided as Undecided
    from pytest_devmem.errors import Unmeasured as Unmeasured
    from pytest_devmem.measure.backend import Backend as Backend
    from pytest_devmem.measure.backend import External as External
    from pytest_devmem.measure.backend import ExternalBlock as ExternalBlock
    from pytest_devmem.measure.backend import Overwrite as Overwrite
    from pytest_devmem.measure.backend import Settings as Settings
    from pytest_devmem.measure.backend import track_block as track_block
    from pytest_devmem.model.caveats import Unseen as Unseen
    from pytest_devmem.model.locations import Location as Location
    from pytest_devmem.model.measurement import Measurement as Measurement
    from pytest_devmem.model.measurement import Site as Site
    from pytest_devmem.model.measurement import Usage as Usage
    from pytest_devmem.model.sizes import parse_size as parse_size
    from pytest_devmem.profiler.profile import Profile as Profile
    from pytest_devmem.profiler.session import DeviceProfilerSession as DeviceProfilerSession
    from pytest_devmem.reports.sharing import load_report as load_report

__version__ = "0.1.0"

# pytest imports this package in every run, so each name is loaded on first use.
_HOMES = {
    "AddressSpace": "_native",
    "BFCAllocator": "_native",
    "Backend": "measure.backend",
    "BudgetExceeded": "errors",
    "DeviceProfilerSession": "profiler.session",
    "Devmem": "api.facade",
    "DevmemWarning": "errors",
    "External": "measure.backend",
    "ExternalBlock": "measure.backend",
    "Location": "model.locations",
    "Measurement": "model.measurement",
    "NotSimulated": "errors",
    "Overwrite": "measure.backend",
    "Profile": "profiler.profile",
    "Settings": "measure.backend",
    "Site": "model.measurement",
    "Undecided": "errors",
    "Unmeasured": "errors",
    "Unseen": "model.caveats",
    "Usage": "model.measurement",
    "get_memory_info": "api.facade",
    "load_report": "reports.sharing",
    "parse_size": "model.sizes",
    "reset_memory_stats": "api.facade",
    "track_block": "measure.backend",
}
__all__ = list(_HOMES)


def _prefer_the_built_copy() -> None:
    """In a checkout, `python -m` finds this source folder ahead of the installed package.

    Only the installed one has the compiled module. Every other module is then taken from it too,
    so that the two halves are of one version.
    """
    global __file__
    from importlib.machinery import EXTENSION_SUFFIXES
    from importlib.util import find_spec

    native = find_spec(f"{__name__}._native")
    if native and native.origin:  # An editable install has built it.
        return
    for entry in sys.path:
        folder = os.path.join(os.path.abspath(entry), __name__)
        if any(os.path.isfile(os.path.join(folder, "_native" + end)) for end in EXTENSION_SUFFIXES):
            __path__[:], __file__ = [folder], os.path.join(folder, "__init__.py")
            return


if os.path.isdir(os.path.join(__path__[0], "_native")):  # the C++ sources, which no wheel has
    _prefer_the_built_copy()


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
