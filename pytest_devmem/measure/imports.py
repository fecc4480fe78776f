"""Learns about a module without importing it: its version, its source, and when it is imported."""

import contextlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, final

from pytest_devmem.measure import callbacks

# Suites for machines with no GPU often put a mock, or NumPy, in the place of these.
_OFTEN_MOCKED = ("cupy", "torch", "jax", "tensorflow", "numba")
_before: dict[str, Callable[[], None]] = {}
_waiting: dict[str, list[Callable[[], None]]] = {}


def is_loaded(name: str) -> bool:
    """True if the module has been imported, and is not a mock that stands in for it."""
    module = sys.modules.get(name)
    if module is None or name.partition(".")[0] not in _OFTEN_MOCKED:
        return module is not None
    spec = vars(module).get("__spec__") if issubclass(type(module), ModuleType) else None
    return isinstance(spec, ModuleSpec) and spec.name == name and spec.origin is not None


def is_importable(package: str) -> bool:
    """True if importing the package would give the real one."""
    return is_loaded(package) if package in sys.modules else _find_spec(package) is not None


def _find_spec(
    name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
) -> ModuleSpec | None:
    """Asks the other finders. `importlib.util.find_spec` would answer from `sys.modules`."""
    finders = (f for f in sys.meta_path if f is not _FINDER and hasattr(f, "find_spec"))
    return next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)


def version_source(package: str) -> str:
    """The text of the modules in which a package gives its version."""
    spec, text = _find_spec(package), ""
    for name in ("version.py", "_version.py"):
        with contextlib.suppress(OSError):
            if spec and spec.origin:
                text += Path(spec.origin).with_name(name).read_text(encoding="utf-8") + "\n"
    return text


def installed_version(package: str) -> str | None:
    """Read from its source, since importing it would change the run."""
    spec = _find_spec(package)
    if spec is None or spec.origin is None:
        return None
    found = re.search(r"^_*version_* = ['\"](.+?)['\"]", version_source(package), re.MULTILINE)
    return found[1] if found else "unknown"


def when_imported(name: str, callback: Callable[[], None], *, first: bool = False) -> None:
    """Calls back now or after the import. With `first`, ahead of those who wait already."""
    if is_loaded(name):
        callback()
    else:
        waiting = _waiting.setdefault(name, [])
        waiting.insert(0 if first else len(waiting), callback)
        keep_watching()


def patch_on_import(name: str, patch: Callable[[Any], object]) -> None:
    """Gives the module to `patch`, now or after its import."""

    def call() -> None:
        patch(sys.modules[name])

    when_imported(name, call)


def before_import(name: str, callback: Callable[[], None]) -> None:
    """Calls back when the module is first looked for. The callback must not import it."""
    _before[name] = callback
    keep_watching()


def keep_watching() -> None:
    """Puts the finder first, also after something has reset `sys.meta_path`."""
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
    sys.meta_path.insert(0, _FINDER)
    for name in [name for name in _waiting if is_loaded(name)]:
        if not getattr(sys.modules[name].__spec__, "_initializing", False):
            _notify(name)


def _notify(name: str) -> None:
    for callback in _waiting.pop(name, ()):
        callback()


@final
class _Loader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._inner: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._inner
        self._inner.exec_module(module)
        _notify(self._spec.name)


@final
class _Finder:
    @callbacks.callback
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if callback := _before.pop(name, None):
            callback()
        spec = _find_spec(name, path, target) if name in _waiting else None
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


_FINDER = _Finder()


def check_name(name: str) -> str:
    """Gives `name` back, or raises ValueError if no module could have it."""
    if not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(f"{name!r} is not a name that can be imported, such as 'sklearn.metrics'")
    return name


def source_paths(name: str) -> list[str]:
    """The folders of a package, or the file of a module. Raises ValueError if there is none."""
    parts = check_name(name).split(".")
    paths = _paths_of(importlib.util.find_spec(parts[0]))
    for depth, part in enumerate(parts[1:], 2):
        inside = [os.path.join(folder, part + suffix) for folder in paths for suffix in ("", ".py")]
        paths = [*filter(os.path.exists, inside)] or _from_finders(".".join(parts[:depth]), paths)
    if not paths:
        raise ValueError(f"found no source of a package or module named {name!r}")
    return paths


def _paths_of(spec: ModuleSpec | None) -> list[str]:
    if spec is None:
        return []
    # An editable install may list made-up folders, and only its `__init__.py` shows the real one.
    paths = [*(spec.submodule_search_locations or ())]
    if spec.origin and spec.has_location:
        is_package = spec.submodule_search_locations is not None
        paths.append(os.path.dirname(spec.origin) if is_package else spec.origin)
    return [path for path in dict.fromkeys(paths) if os.path.exists(path)]


def _from_finders(name: str, folders: list[str]) -> list[str]:
    """An editable install's finder can place a part of a package anywhere."""
    finders = (f for f in sys.meta_path if f is not PathFinder and hasattr(f, "find_spec"))
    return next(filter(None, (_paths_of(f.find_spec(name, folders)) for f in finders)), [])
