"""Which modules may hold made-up values, because a dry run read the device as they were imported.

A read on import gets zeros, since stopping there would leave the tests uncollected. Every module
that was being imported at that moment may keep such a zero in a global. From then on, importing
one of those modules counts as making the same read.
"""

import builtins
import importlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Any, final

from pytest_devmem.measure import scope
from pytest_devmem.model.caveats import Doubt


def _namespace(module: object) -> Mapping[str, Any]:
    """Reading an attribute instead could wake a lazy module."""
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def _file(module: object) -> str:
    return str(_namespace(module).get("__file__", ""))


def _with_parents(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]


@final
class ImportReads:
    """Give `note` every doubt. Modules go by their file, since all conftests share one name."""

    def __init__(self) -> None:
        self.by_file: dict[str, Doubt] = {}
        # Packages that load a listed module on first use. Once it is loaded they hand it out
        # with no import, so taking hold of such a package has to count too.
        self._lazy_parents: dict[str, Doubt] = {}
        self._originals: tuple[Any, Any] | None = None

    def doubt_of(self, module: object) -> Doubt | None:
        """The read that a module, or a package above it, was imported through."""
        parents = _with_parents(str(_namespace(module).get("__name__", "")).rpartition(".")[0])
        files = (_file(module), *(_file(sys.modules.get(name)) for name in parents))
        return next((self.by_file[file] for file in files if file in self.by_file), None)

    def note(self, doubt: Doubt) -> bool:
        """Marks the modules that are being imported now. Gives False if there is none."""
        fresh, found = set(), False
        frame: FrameType | None = sys._getframe(1)
        while frame:
            name, file = frame.f_globals.get("__name__"), frame.f_globals.get("__file__")
            importing = frame.f_code.co_name == "<module>" and name not in (None, "__main__")
            found = found or bool(importing and file)
            if importing and file and file not in self.by_file:
                self.by_file[file] = doubt
                self._note_lazy_parents(str(name), doubt)
                fresh.add(id(sys.modules.get(str(name), self)))
            frame = frame.f_back
        if fresh:
            self._note_circular_importers(fresh, doubt)
            self._watch_imports()
        return found

    def _note_lazy_parents(self, name: str, doubt: Doubt) -> None:
        for parent in _with_parents(name.rpartition(".")[0]):
            if "__getattr__" not in _namespace(sys.modules.get(parent)):
                break
            self._lazy_parents.setdefault(_file(sys.modules[parent]), doubt)

    def _note_circular_importers(self, fresh: set[int], doubt: Doubt) -> None:
        """A module can have imported one of these already, while that one was half run."""
        for name, module in list(sys.modules.items()):
            held = not fresh.isdisjoint(map(id, list(_namespace(module).values())))
            if held and name != "__main__" and _file(module):
                self.by_file.setdefault(_file(module), doubt)

    def _imported(self, module: object, bound: Sequence[object]) -> None:
        __tracebackhide__ = True
        doubts = [self.doubt_of(module)]
        for value in bound:
            # A name from a lazy package is a module, or a function that one of them defines.
            home = sys.modules.get(value.__module__) if type(value) is FunctionType else value
            doubts += [self.doubt_of(home), self._lazy_parents.get(_file(value))]
        if doubt := next(filter(None, doubts), None):
            scope.current().meet(doubt)

    def _watch_imports(self) -> None:
        """No hook fires for a module that is loaded already, so both ways in are wrapped."""
        if self._originals:
            return
        bootstrap: Any = importlib._bootstrap
        statement, function = self._originals = builtins.__import__, bootstrap._gcd_import

        def import_statement(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> ModuleType:
            __tracebackhide__ = True
            module = statement(name, globals, locals, fromlist, level)
            if fromlist:
                self._imported(module, [_namespace(module).get(item) for item in fromlist])
            else:  # `import a.b` gives `a`.
                self._imported(sys.modules.get(name), [module, sys.modules.get(name)])
            return module

        def import_function(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            module = function(*args, **kwargs)
            self._imported(module, [module])
            return module

        builtins.__import__, bootstrap._gcd_import = import_statement, import_function

    def stop_watching(self) -> None:
        """Puts Python's own import functions back."""
        if self._originals:
            builtins.__import__, importlib._bootstrap._gcd_import = self._originals  # type: ignore[attr-defined]
            self._originals = None
