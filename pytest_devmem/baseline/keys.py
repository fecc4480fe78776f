"""The name of a test in a baseline. It is the node id, less what depends on how pytest was run."""

import functools
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import final

from pytest_devmem.model.results import StopPlace
from pytest_devmem.model.summaries import SOURCE_LENGTH
from pytest_devmem.model.text import printable

_PROJECT_FILES = "pytest.toml pytest.ini .pytest.ini pyproject.toml tox.ini setup.cfg setup.py .git"


def without_group(nodeid: str) -> str:
    """xdist's `--dist loadgroup` appends "@" and the group's name to a node id."""
    file, separator, name = nodeid.partition("::")
    at = name.find("@", name.rfind("]") + 1)
    return nodeid if at < 0 else f"{file}{separator}{name[:at]}"


def file_of(key: str) -> str:
    return key.partition("::")[0]


def _project_of(baseline: Path, root: Path) -> Path:
    """The project that holds the baseline. It stays the same when pytest finds another root."""
    for folder in Path(os.path.abspath(baseline)).parents:
        related = folder.is_relative_to(root) or root.is_relative_to(folder)
        marked = any((folder / name).exists() for name in _PROJECT_FILES.split())
        if folder == root or (related and marked):
            return folder
    return root


@final
class Keys:
    """The keys of the tests under pytest's `root` folder, in the file `baseline`."""

    def __init__(self, baseline: Path, root: Path) -> None:
        self._root, self._project = root, _project_of(baseline, root)
        self.of_path = functools.cache(self._of_path)
        self._lines = functools.cache(self._read_lines)

    def _of_path(self, path: Path) -> str:
        """A file that is no part of the project goes by its package, as with `--pyargs`."""
        inside = path.is_relative_to(self._project) or path.is_relative_to(self._root)
        base = self._project
        if not inside or {"site-packages", "dist-packages"} & set(path.parts):
            top = path
            while (top.parent / "__init__.py").is_file():
                top = top.parent
            base = base if top == path else top.parent
        return Path(os.path.relpath(path, base)).as_posix()

    def of_test(self, path: Path, nodeid: str) -> str:
        _, separator, name = without_group(nodeid).partition("::")
        return f"{self.of_path(path)}{separator}{name}"

    def node_id(self, path: Path, nodeid: str) -> str | None:
        """The test's node id as a key, unless in the project that would name another file."""
        named = self._project / file_of(nodeid)
        return None if named.is_file() and named != path else without_group(nodeid)

    def lies_outside(self, key: str, folders: Iterable[Path]) -> bool:
        """True if the key's file is still in the project, and in none of the folders."""
        path = self._project / file_of(key)
        return path.exists() and not any(map(path.is_relative_to, folders))

    def _read_lines(self, file: str) -> frozenset[str]:
        """`file` is a path as reports show it: relative to the root, or to an import path."""
        for base in (self._root, *map(Path, sys.path)):
            if (base / file).is_file():
                lines = (base / file).read_text(errors="replace").splitlines()
                return frozenset(printable(line.strip()[:SOURCE_LENGTH]) for line in lines)
        return frozenset()

    def still_in_source(self, place: StopPlace) -> bool:
        return place.source in self._lines(place.file)
