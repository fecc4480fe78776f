"""What the names in a file refer to, as far as its imports and definitions say."""

import ast
import functools
import linecache
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import final

from pytest_devmem.profiler.advice.source import SCOPES, Function, Source, dotted

_FILES_KEPT = 64


def own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a module or function, less the insides of what it defines."""
    for child in ast.iter_child_nodes(scope):
        yield child
        if not isinstance(child, SCOPES):
            yield from own_nodes(child)


@final
class Names:
    def __init__(self, source: Source) -> None:
        self.source = source
        self._captured: dict[Function, set[str]] = {}
        self._bindings: dict[ast.AST, dict[str, list[ast.AST]]] = {}
        declared = (node for node in source.parent if isinstance(node, (ast.Global, ast.Nonlocal)))
        self.shared = {name for node in declared for name in node.names}
        self._package: list[str] = []
        self.root = Path(source.file).parent  # the folder that holds the file's top package
        while self.root.name and (self.root / "__init__.py").is_file():
            self._package.insert(0, self.root.name)
            self.root = self.root.parent

    def bound_in(self, scope: ast.AST) -> dict[str, list[ast.AST]]:
        """The nodes that bind each name of a module or function."""
        if scope not in self._bindings:
            found: dict[str, list[ast.AST]] = defaultdict(list)
            for node in own_nodes(scope):
                if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                    found[node.id].append(node)
                elif isinstance(node, ast.alias):
                    found[node.asname or node.name.partition(".")[0]].append(node)
                elif name := getattr(node, "arg" if isinstance(node, ast.arg) else "name", None):
                    found[name].append(node)
            self._bindings[scope] = dict(found)
        return self._bindings[scope]

    def scope_of(self, name: str, where: ast.AST) -> ast.AST:
        """The function or module whose variable `name` is, when it is used at `where`."""
        functions = (
            up
            for up in self.source.ancestors(where)
            if isinstance(up, SCOPES) and not isinstance(up, ast.ClassDef)
        )
        return next((up for up in functions if name in self.bound_in(up)), self.source.tree)

    def bindings(self, name: str, where: ast.AST) -> list[ast.AST]:
        return self.bound_in(self.scope_of(name, where)).get(name, [])

    def builtin(self, node: ast.expr) -> str | None:
        """The node's name, if nothing in the file hides Python's own of that name."""
        if not isinstance(node, ast.Name) or node.id in self.shared:
            return None
        return None if self.bindings(node.id, node) or self.bindings("*", node) else node.id

    def imported(self, parts: list[str], where: ast.AST) -> list[str]:
        """The full path of a dotted name that comes from an import, or else nothing."""
        bindings = self.bindings(parts[0], where) if parts and parts[0] not in self.shared else []
        paths = {self._path(node) for node in bindings}
        path = paths.pop() if len(paths) == 1 else ()
        return [*path, *parts[1:]] if path else []

    def _path(self, binding: ast.AST) -> tuple[str, ...]:
        if not isinstance(binding, ast.alias):
            return ()
        statement, parts = self.source.parent[binding], binding.name.split(".")
        if not isinstance(statement, ast.ImportFrom):
            return tuple(parts if binding.asname else parts[:1])
        start = self._package[: len(self._package) + 1 - statement.level] if statement.level else []
        return (*start, *(statement.module.split(".") if statement.module else ()), *parts)

    def definition(self, name: str, where: ast.AST) -> Function | None:
        """The function that `name` always means. A decorator could put anything in its place."""
        bindings = self.bindings(name, where) if name not in self.shared else []
        only = bindings[0] if len(bindings) == 1 else None
        return only if isinstance(only, Function) and not only.decorator_list else None

    def comes_from(self, getters: frozenset[str], name: str, where: ast.AST) -> bool:
        """True if `name` is assigned only the result of one of `getters`, or its first item.

        It may be a parameter too, as in `xp = getter(x) if xp is None else xp`.
        """
        bindings = self.bindings(name, where) if name not in self.shared else []
        assigned = [binding for binding in bindings if not isinstance(binding, ast.arg)]
        for target in assigned:
            above = self.source.parent[target]
            if isinstance(above, ast.Tuple) and above.elts[0] is target:
                above = self.source.parent[above]
            if not isinstance(above, ast.Assign):
                return False
            value = above.value
            for option in (value.body, value.orelse) if isinstance(value, ast.IfExp) else (value,):
                called = dotted(option.func)[-1:] if isinstance(option, ast.Call) else []
                if not getters.intersection(called) and dotted(option) != [name]:
                    return False
        return bool(assigned)

    def captured(self, function: Function) -> set[str]:
        """The variables that code may read at a time that the function's own text does not show."""
        if function in self._captured:
            return self._captured[function]
        found = set(self.shared)
        for node in own_nodes(function):
            lazy = isinstance(node, ast.GeneratorExp) and not self._is_consumed(node)
            if lazy or isinstance(node, SCOPES):
                own = self.bound_in(node) if isinstance(node, (Function, ast.Lambda)) else {}
                inside = {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}
                outside = getattr(node, "args", None), *getattr(node, "decorator_list", ())
                found |= inside - set(own)
                found |= {dotted(n)[0] for o in outside if o for n in ast.walk(o) if dotted(n)}
        self._captured[function] = found
        return found

    def _is_consumed(self, generator: ast.GeneratorExp) -> bool:
        call = self.source.parent[generator]
        eager = ("sum", "tuple", "list", "min", "max", "any", "all", "sorted")
        return isinstance(call, ast.Call) and self.builtin(call.func) in eager


def names_in(file: str) -> Names:
    """Tests share what depends only on a file's text, since most of them run the same files."""
    lines = tuple(linecache.getlines(file))
    return _parsed(file, lines) if lines else Names(Source(file, lines))


@functools.lru_cache(_FILES_KEPT)
def _parsed(file: str, lines: tuple[str, ...]) -> Names:
    return Names(Source(file, lines))
