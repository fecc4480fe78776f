"""Builds the checkout with no network, into a folder of its own. No environment is changed."""

import hashlib
import importlib
import os
import shutil
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from gpu.steps import ROOT, Refused, run_python

# The modules that the build, the plugin and the tests import, and their packages' names.
_NEEDED = {
    "scikit_build_core": "scikit-build-core",
    "nanobind": "nanobind",
    "numpy": "numpy",
    "jinja2": "jinja2",
    "msgspec": "msgspec",
    "pytest": "pytest",
    "hypothesis": "hypothesis",
}
_INSTALL = "-m pip install --no-index --no-deps --no-build-isolation --no-cache-dir --upgrade"


def build(work: Path, wheels: list[Path], deadline: float) -> None:
    """Puts the result on the import path, of this process and its children.

    It is built again only if a source or a wheel has changed.
    """
    site, stamp = work / "site", work / "built-from"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.getenv("PYTHONPATH")]))
    sys.path.insert(0, str(site))
    digest = _digest(wheels)
    if site.is_dir() and stamp.is_file() and stamp.read_text() == digest:
        print("build: up to date")
        return
    stamp.unlink(missing_ok=True)
    shutil.rmtree(site, ignore_errors=True)
    if wheels:
        _install(site, wheels, deadline)
    if missing := [name for module, name in _NEEDED.items() if not PathFinder.find_spec(module)]:
        raise Refused(
            f"this Python lacks {', '.join(missing)}. Where there is a network and the same Python, "
            f"run `pip download -d wheels {' '.join(missing)}`. Bring that folder, and add "
            "`--wheels wheels`"
        )
    print("build: compiling")
    _install(site, [f"--config-settings=build-dir={work / 'objects'}", ROOT], deadline)
    stamp.write_text(digest)


def _install(site: Path, arguments: Sequence[str | Path], deadline: float) -> None:
    status, output = run_python([*_INSTALL.split(), "--target", site, *arguments], deadline)
    if status != 0:
        why = "ran out of time" if status is None else "failed"
        raise Refused(f"the build {why}:\n{output[-6000:]}")
    importlib.invalidate_caches()


def _digest(wheels: list[Path]) -> str:
    sources = [path for path in (ROOT / "pytest_devmem").rglob("*") if path.suffix != ".pyc"]
    digest = hashlib.sha256(sys.version.encode())
    for path in sorted([ROOT / "pyproject.toml", ROOT / "CMakeLists.txt", *sources, *wheels]):
        if path.is_file():
            digest.update(os.fsencode(path) + path.read_bytes())
    return digest.hexdigest()
