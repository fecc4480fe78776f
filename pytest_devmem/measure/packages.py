"""Finds a package's source without importing it, since an import would change the run."""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder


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
