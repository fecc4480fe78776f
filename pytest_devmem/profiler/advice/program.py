"""A trace beside its source: what ran at each expression, and what its names turned out to be."""

import ast
import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple, final

from pytest_devmem.model.locations import Location
from pytest_devmem.profiler.advice import vocabulary
from pytest_devmem.profiler.advice.finding import Obstacle
from pytest_devmem.profiler.advice.names import Names, names_in
from pytest_devmem.profiler.advice.source import Function, Source, dotted, operands
from pytest_devmem.profiler.trace import EXPORTED, GRAPH, POINTERS, RESULT, Buffer, Step, Trace

_MOST_REEXPORTS = 5
# No array has a method of these names, so only a module can be their owner.
_ELEMENTWISE = vocabulary.UFUNCS | vocabulary.PREDICATES
_TELLING = _ELEMENTWISE | vocabulary.CONSTRUCTORS | vocabulary.LIKE


class Frame(NamedTuple):
    """A running function, and the node that it has come to."""

    source: Source
    function: Function
    node: ast.expr | ast.stmt


class Origin(NamedTuple):
    """The expressions of one function that had a buffer as their value, or in it."""

    source: Source
    nodes: set[ast.AST]


def require_all_uses_seen(buffer: Buffer) -> None:
    """Raises Obstacle if the buffer may be in use at a time that the trace does not show."""
    flags = buffer.flags
    if flags & (EXPORTED | POINTERS):
        raise Obstacle("its address was handed out, or it is a tensor, so some uses are unseen")
    if flags & GRAPH or buffer.crosses_streams:
        raise Obstacle("a graph or a second stream uses it")


@final
class TracedRun:
    """Answers questions about one trace and the files that it ran, and remembers the answers."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._files: dict[str, Names] = {}
        self._frames: dict[int, dict[Function, Frame]] = {}
        self._origins: dict[tuple[int, ...], dict[Function, Origin]] = {}
        self._positions: dict[Function, list[ast.AST | None]] = {}
        self._returns: dict[Function, list[int]] = {}
        self._gave_new_memory: dict[ast.AST, bool] = {}
        self._ops: dict[ast.AST, list[Step]] = {}
        self._modules: dict[Source, set[tuple[ast.AST, str]]] = {}
        self._under: dict[Source, dict[ast.AST, list[tuple[int, list[int]]]]] = {}
        # Equal stacks are one object, so a loop's many steps are looked at only once.
        self._by_stack: defaultdict[int, list[int]] = defaultdict(list)
        for index, step in enumerate(trace.steps):
            self._by_stack[id(step.stack)].append(index)

    def source(self, file: str) -> Source:
        if file not in self._files:
            self._files[file] = names_in(file)
        return self._files[file].source

    def names(self, source: Source) -> Names:
        return self._files[source.file]

    def node(self, place: Location) -> ast.expr | ast.stmt | None:
        return self.source(place.file).node_at(place)

    def frames(self, index: int) -> dict[Function, Frame]:
        """The functions that were running at a step, innermost first, less recursive ones."""
        stack = self.trace.steps[index].stack if index >= 0 else ()
        if id(stack) not in self._frames:
            found: dict[Function, Frame] = {}
            for place in stack:
                source, node = self.source(place.file), self.node(place)
                function = source.function(node) if node else None
                calls = sum((p.file, p.function) == (place.file, place.function) for p in stack)
                # Before Python 3.12 a comprehension has a frame of its own, inside its function's.
                if node and function and calls == 1 and place.function == function.name:
                    found[function] = Frame(source, function, node)
            self._frames[id(stack)] = found
        return self._frames[id(stack)]

    def _reached(self, source: Source) -> dict[ast.AST, list[tuple[int, list[int]]]]:
        """For each node, the steps that ran under it, in groups, each with its depth below it."""
        if source not in self._under:
            found: dict[ast.AST, list[tuple[int, list[int]]]] = defaultdict(list)
            for indices in self._by_stack.values():
                for depth, place in enumerate(self.trace.steps[indices[0]].stack):
                    if place.file == source.file and (node := source.node_at(place)):
                        found[node].append((depth, indices))
            self._under[source] = dict(found)
        return self._under[source]

    def steps_under(self, source: Source, node: ast.AST) -> list[int]:
        """The steps that a node ran, itself or in the functions that it called."""
        return sorted(i for _, group in self._reached(source).get(node, ()) for i in group)

    def ops_at(self, source: Source, node: ast.AST) -> list[Step]:
        """One step of each sort that a node ran. It is empty if the node ran the user's code."""
        groups = self._reached(source).get(node, [])
        if any(depth for depth, _ in groups):
            return []
        if node not in self._ops:
            steps = (self.trace.steps[index] for _, group in groups for index in group)
            sorts = {(step.name, id(step.inputs), id(step.output)): step for step in steps}
            # To see whether it can reuse a temporary, NumPy converts a scalar, outside any op.
            is_operator = isinstance(node, ast.BinOp)
            self._ops[node] = [s for s in sorts.values() if s.name != "other" or not is_operator]
        return self._ops[node]

    def ufunc_at(self, source: Source, node: ast.AST) -> str | None:
        """The ufunc that an operator or a plain call ran, if that is all it ever ran."""
        if isinstance(node, ast.Call):
            name = self.array_function(source, node.func)
            name = "absolute" if self.names(source).builtin(node.func) == "abs" else name
        else:
            name = vocabulary.OPERATORS.get(type(getattr(node, "op", node)))
        ops = self.ops_at(source, node)
        native = all(op.category == "elementwise" and op.inputs and not op.composite for op in ops)
        arity = 1 if name in vocabulary.UNARY else 2
        fits = name in vocabulary.UFUNCS and len(operands(node)) == arity
        return name if fits and ops and native else None

    def origins(self, buffer: Buffer) -> dict[Function, Origin]:
        """The expressions that gave a buffer, in each function that was running, innermost first.

        One function has several where NumPy reused a temporary for the next result.
        """
        steps = self.trace.steps
        givers = [buffer.step, *(use.step for use in buffer.uses if use.flags & RESULT)]
        stacks = {id(steps[index].stack): steps[index].stack for index in givers if index >= 0}
        key = tuple(stacks)
        if key not in self._origins:
            self._origins[key] = found = {
                function: Origin(frame.source, set())
                for function, frame in self.frames(buffer.step).items()
            }
            for place in itertools.chain(*stacks.values()):
                node = self.node(place)
                if node and (function := self.source(place.file).function(node)) in found:
                    found[function].nodes.add(node)
        return self._origins[key]

    def positions(self, function: Function) -> list[ast.AST | None]:
        """For each step, the node that `function` had come to, or None if it was not running."""
        if function not in self._positions:
            found: list[ast.AST | None] = [None] * len(self.trace.steps)
            self._positions[function] = found
            for indices in self._by_stack.values():
                if frame := self.frames(indices[0]).get(function):
                    for index in indices:
                        found[index] = frame.node
        return self._positions[function]

    def tick_of(self, index: int) -> int:
        """When a step starts. Past the last step, it is the end of the trace."""
        steps = self.trace.steps
        return steps[index].first if index < len(steps) else self.trace.length

    def return_after(self, function: Function, tick: int) -> int:
        """A tick by which the call of `function` that was running at `tick` had returned."""
        if function not in self._returns:
            pairs = enumerate(itertools.pairwise(self.positions(function)), 1)
            left = [self.tick_of(index) for index, (was, now) in pairs if was and not now]
            self._returns[function] = [*left, self.trace.length]
        return self._returns[function][bisect.bisect_right(self._returns[function], tick)]

    def ran_python(self, source: Source, node: ast.AST) -> bool:
        """True if ops ran in Python code under the node, as for an overloaded operator."""
        return any(depth for depth, _ in self._reached(source).get(node, ()))

    def functions_run_by(self, source: Source, call: ast.Call) -> list[tuple[Source, Function]]:
        """The functions that a call was seen to enter. It is empty unless all can be read."""
        found = {}
        for depth, group in self._reached(source).get(call, ()):
            place = self.trace.steps[group[0]].stack[depth - 1] if depth else None
            node = self.node(place) if place else None
            function = self.source(place.file).function(node) if place and node else None
            if not place or not function or function.name == "__init__":
                return []
            found[function] = self.source(place.file)
        return [(home, function) for function, home in found.items()]

    def definition(self, source: Source, callee: ast.expr) -> tuple[Source, Function] | None:
        """The function that `callee` always means, in this file or another of its project."""
        parts = dotted(callee)
        where: ast.AST = callee
        for _ in range(_MOST_REEXPORTS):
            names = self.names(source)
            if len(parts) == 1 and (function := names.definition(parts[0], where)):
                return source, function
            path = names.imported(parts, where)
            module = names.root.joinpath(*path[:-1])
            files = [file for file in (f"{module}.py", f"{module}/__init__.py") if path[1:]]
            found = next((s for s in map(self.source, files) if s.tree.body), None)
            if found is None:
                break
            source, parts, where = found, path[-1:], found.tree
        return None

    def is_array_module(self, source: Source, parts: list[str], where: ast.AST) -> bool:
        """Is this dotted name NumPy or CuPy? Its imports may say so, or what its functions did."""
        if not parts:
            return False
        names = self.names(source)
        path = names.imported(parts, where)
        if path and path[0] in (*vocabulary.LIBRARIES, "torch"):
            return len(path) == 1 and path[0] in vocabulary.ARRAY_MODULES
        if len(parts) == 1 and names.comes_from(vocabulary.MODULE_GETTERS, parts[0], where):
            return True
        return (names.scope_of(parts[0], where), ".".join(parts)) in self._seen_modules(source)

    def _seen_modules(self, source: Source) -> set[tuple[ast.AST, str]]:
        """The `xp` of each `xp.exp(...)` that ran the library's `exp`, with no code in between."""
        if source not in self._modules:
            self._modules[source] = found = set()
            for node in self._reached(source):
                *owner, name = dotted(getattr(node, "func", node)) or [""]
                name = vocabulary.SYNONYMS.get(name, name)
                ops = self.ops_at(source, node) if owner and name in _TELLING else []
                sorts = {(op.name, op.category) for op in ops}
                if sorts == {(name, "elementwise" if name in _ELEMENTWISE else "creation")}:
                    found.add((self.names(source).scope_of(owner[0], node), ".".join(owner)))
        return self._modules[source]

    def array_function(self, source: Source, callee: ast.expr) -> str | None:
        """The name in NumPy or CuPy of what `callee` means, such as "exp" or "fft.fft"."""
        parts = dotted(callee)
        path = self.names(source).imported(parts, callee)
        if path and path[0] in vocabulary.ARRAY_MODULES:
            name = ".".join(path[1:])
        else:
            cuts = range(1, len(parts))
            cut = next((n for n in cuts if self.is_array_module(source, parts[:n], callee)), None)
            name = ".".join(parts[cut:]) if cut else ""
        return vocabulary.SYNONYMS.get(name, name) or None

    def module_at(self, source: Source, function: Function, statement: ast.stmt) -> str:
        """A name by which `statement` can call the library whose arrays it works on."""
        used = [
            parts
            for node in itertools.chain(ast.walk(statement), ast.walk(function))
            if isinstance(node, ast.Call) and node.lineno <= (statement.end_lineno or 0)
            if self.is_array_module(source, parts := dotted(node.func)[:-1], statement)
        ]
        names = self.names(source)
        wanted = "numpy" if self.trace.on_host else "cupy"
        for parts in used + [[name] for name in names.bound_in(source.tree)]:
            path = names.imported(parts, statement)
            wrong = path and path[0] in vocabulary.ARRAY_MODULES and path != [wanted]
            # A variable of the function must be sure to have its value here.
            bindings = names.bound_in(function).get(parts[0], [])
            bound = all(isinstance(b, ast.arg) for b in bindings) or any(
                source.statement(b) in function.body
                and source.statement(b).lineno < statement.lineno
                for b in bindings
            )
            if bound and not wrong and self.is_array_module(source, parts, statement):
                return ".".join(parts)
        raise Obstacle(f"`{function.name}` has no name for {wanted}")

    @cached_property
    def _by_origin(self) -> list[list[Buffer]]:
        """The buffers, in groups that have the same `origins`."""
        stacks = [id(step.stack) for step in self.trace.steps]
        found: defaultdict[tuple[int, ...], list[Buffer]] = defaultdict(list)
        for buffer in self.trace.buffers:
            if buffer.step >= 0:
                key: tuple[int, ...] = (stacks[buffer.step],)
                for _, step, flags, _ in buffer.uses:
                    if flags & RESULT and step >= 0 and stacks[step] not in key:
                        key += (stacks[step],)
                found[key].append(buffer)
        return list(found.values())

    def buffers_from(self, function: Function, nodes: set[ast.AST]) -> Iterator[list[Buffer]]:
        """The buffers that came from any of these expressions of `function`, by their origins."""
        statements = None
        for group in self._by_origin:
            if frame := self.frames(group[0].step).get(function):
                source = frame.source
                statements = statements or {source.statement(node) for node in nodes}
                is_near = source.statement(frame.node) in statements
                if is_near and self.origins(group[0])[function].nodes & nodes:
                    yield group

    def made_by(self, index: int) -> list[Buffer]:
        """The buffers that a step allocated."""
        buffers, step = self.trace.buffers, self.trace.steps[index]
        start = bisect.bisect_left(buffers, step.first, key=attrgetter("start"))
        stop = bisect.bisect_right(buffers, step.last, start, key=attrgetter("start"))
        return [buffer for buffer in buffers[start:stop] if buffer.step == index]

    @cached_property
    def used_by(self) -> dict[int, list[tuple[Buffer, int]]]:
        """The buffers that each step used, with the flags of each use."""
        found = defaultdict(list)
        for buffer in self.trace.buffers:
            for use in buffer.uses:
                found[use.step].append((buffer, use.flags))
        return found

    def result(self, index: int) -> Buffer | None:
        """The buffer that a native op returned, if it returned just one."""
        results = [buffer for buffer, flags in self.used_by[index] if flags & RESULT]
        return results[0] if len(results) == 1 else None

    def gave_new_memory(self, source: Source, node: ast.AST) -> bool:
        """True if memory that the node allocated outlived it, each time that it ran."""
        if node not in self._gave_new_memory:
            under = self.steps_under(source, node)
            runs = itertools.groupby(enumerate(under), lambda pair: pair[1] - pair[0])
            self._gave_new_memory[node] = bool(under) and all(
                self._left_memory([index for _, index in run]) for _, run in runs
            )
        return self._gave_new_memory[node]

    def _left_memory(self, run: list[int]) -> bool:
        after = min(self.tick_of(run[-1] + 1), self.trace.length - 1)
        return any(buffer.end > after for index in run for buffer in self.made_by(index))
