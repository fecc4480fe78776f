"""Follows a function's values along all of its paths, whether or not they ran."""

import ast
import functools
from typing import final

from pytest_devmem.profiler.advice.calls import Callee
from pytest_devmem.profiler.advice.expressions import Evaluator, Variables
from pytest_devmem.profiler.advice.finding import Obstacle
from pytest_devmem.profiler.advice.liveness import Liveness
from pytest_devmem.profiler.advice.names import own_nodes
from pytest_devmem.profiler.advice.program import TracedRun
from pytest_devmem.profiler.advice.source import Function, Loop, Source, dotted, is_plain, sliced
from pytest_devmem.profiler.advice.values import Form, Hazard, Heap, Value, either
from pytest_devmem.profiler.advice.vocabulary import SEE_ALL_VARIABLES, TRANSPARENT_MANAGERS

_UNFOLLOWED = {"Yield": "yield", "YieldFrom": "yield", "Match": "match", "TryStar": "except*"}
_DEEPEST_CALL = 8


def _merge(where: ast.AST, *paths: Variables | None) -> Variables | None:
    """The variables where several paths meet. None stands for a path that does not get there."""
    arriving = [path for path in paths if path is not None]
    if len(arriving) < 2:
        return dict(arriving[0]) if arriving else None
    merged = {}
    for name in dict.fromkeys(name for path in arriving for name in path):
        values = [path[name] for path in arriving if name in path]
        value = functools.reduce(either, values)
        if len(values) < len(arriving):
            # It may date from an earlier round of a loop, when its labels meant something else.
            value = value.unlabelled()._replace(bound=False)
        merged[name] = value.labelled((where, name))
    return merged


@final
class Flows:
    """The flow of each function of a program, worked out when it is first needed."""

    def __init__(self, program: TracedRun) -> None:
        self.program = program
        self._known: dict[Function, Flow | str] = {}
        self._depth = 0

    def of(self, source: Source, function: Function) -> "Flow":
        """Raises Obstacle if the function cannot be followed."""
        if function not in self._known:
            if self._depth > _DEEPEST_CALL:
                raise Obstacle(f"`{function.name}` is too many calls away")
            self._known[function] = f"`{function.name}` calls itself"
            self._depth += 1
            try:
                self._known[function] = Flow(self, source, function)
            except Obstacle as obstacle:
                self._known[function] = str(obstacle)
            except RecursionError:
                self._known[function] = f"`{function.name}` has an expression that nests too deeply"
            finally:
                self._depth -= 1
        found = self._known[function]
        if isinstance(found, str):
            raise Obstacle(found)
        return found

    def callee(self, source: Source, function: Function) -> Callee:
        flow = self.of(source, function)
        return Callee(function, flow.parameters, flow.returned, flow.heap, flow.located)


@final
class Flow:
    """`before` and `after` hold the variables at each statement, and `values` each expression's."""

    def __init__(self, flows: Flows, source: Source, function: Function) -> None:
        self.source, self.function = source, function
        self._refuse_what_cannot_be_followed()
        self.heap = Heap()
        self.before: dict[ast.stmt, Variables] = {}
        self.after: dict[ast.stmt, Variables] = {}
        self.returned: list[Value] = []
        self._evaluator = Evaluator(flows.program, flows.callee, source, function, self.heap)
        self.values, self.captured = self._evaluator.values, self._evaluator.captured
        self._jumps: list[tuple[ast.stmt, Variables]] = []
        self._visited: list[Variables] = []

        variables: Variables = {}
        self.parameters = [n for n in ast.iter_child_nodes(function.args) if isinstance(n, ast.arg)]
        for parameter in self.parameters:
            self._evaluator.bind(variables, parameter.arg, Value(frozenset([parameter])), parameter)
        if self._block(function.body, variables) is not None:
            self.returned.append(Value(form=Form.NUMBER))

    @functools.cached_property
    def live(self) -> Liveness:
        return Liveness(self.function)

    def located(self, why: str) -> str:
        """Names this function in a reason that is shown for a line outside it."""
        return why if why.startswith("in `") else f"in `{self.function.name}`, {why}"

    def is_inert(self, node: ast.AST) -> bool:
        """True for a variable, a literal or an array's slice, which may be evaluated twice."""
        return is_plain(node) or (bool(sliced(node)) and self.values[node].is_array)

    def holders(self, variables: Variables, origins: set[ast.AST], *, as_run: bool) -> list[str]:
        """The variables through which any of these objects may be reached."""
        reach = functools.partial(self.heap.reach, as_run=as_run)
        return [name for name, value in variables.items() if origins & reach(value.origins)]

    def gives_to_caller(self, origins: set[ast.AST]) -> bool:
        """True if one of these objects may be returned, or put into an argument."""
        returned = [origin for value in self.returned for origin in value.origins]
        return bool(origins & self.heap.reach([*returned, *self.parameters]))

    def held_out_of_sight(
        self, origins: set[ast.AST], statement: ast.stmt, *, as_run: bool
    ) -> str | None:
        """Says what, other than a variable, may hold one of these objects at `statement`."""
        if why := self.heap.hazard(origins, Hazard.ESCAPED, as_run=as_run):
            return why
        if origins & self.heap.reach(self.parameters, as_run=as_run):
            return f"the caller of `{self.function.name}` may hold it"
        for loop in self.source.ancestors(statement):
            value = self.values.get(loop.iter) if isinstance(loop, ast.For) else None
            if value and origins & self.heap.reach(value.origins, as_run=as_run):
                return f"the loop at line {getattr(loop, 'lineno', 0)} runs over it"
        return None

    def _refuse_what_cannot_be_followed(self) -> None:
        for node in own_nodes(self.function):
            what = _UNFOLLOWED.get(type(node).__name__)
            if isinstance(node, ast.Call):
                called = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
                what = f"{called}()" if called in SEE_ALL_VARIABLES else None
            if isinstance(node, ast.Try):
                last = [inner for statement in node.finalbody for inner in ast.walk(statement)]
                assigns = any(isinstance(n, ast.Name) and type(n.ctx) is not ast.Load for n in last)
                what = "finally" if assigns else None
            if what:
                raise Obstacle(f"`{self.function.name}` uses `{what}`, which is not followed")

    def _block(self, block: list[ast.stmt], variables: Variables | None) -> Variables | None:
        for statement in block:
            if variables is None:
                break
            self.before[statement] = variables
            self._visited.append(variables)
            variables = self._statement(statement, dict(variables))
            if variables is not None:
                self.after[statement] = variables
                self._visited.append(variables)
        return variables

    def _statement(self, node: ast.stmt, variables: Variables) -> Variables | None:
        evaluator = self._evaluator
        if isinstance(node, ast.If):
            evaluator.value(node.test, variables)
            branches = self._block(node.body, variables), self._block(node.orelse, variables)
            return _merge(node, *branches)
        if isinstance(node, Loop):
            return self._loop(node, variables)
        if isinstance(node, (ast.Try, ast.With)):
            return self._guarded(node, variables)
        if isinstance(node, (ast.Break, ast.Continue)):
            self._jumps.append((node, variables))
            return None
        if isinstance(node, ast.Return):
            value = evaluator.value(node.value, variables) if node.value else Value()
            self.returned.append(value)
            return None
        evaluator.run(node, variables)
        return None if isinstance(node, ast.Raise) else variables

    def _loop(self, loop: Loop, head: Variables) -> Variables | None:
        item = self._evaluator.item(loop.iter, head) if isinstance(loop, ast.For) else Value()
        outer_jumps = self._jumps
        while True:
            self._jumps, variables = [], dict(head)
            if isinstance(loop, ast.For):
                self._evaluator.assign(loop.target, item, variables)
            else:
                self._evaluator.value(loop.test, variables)
            end = self._block(loop.body, variables)
            again = [path for jump, path in self._jumps if isinstance(jump, ast.Continue)]
            merged = _merge(loop, head, end, *again) or {}
            if merged == head:
                break
            head = merged
        breaks = [path for jump, path in self._jumps if isinstance(jump, ast.Break)]
        self._jumps = outer_jumps
        return _merge(loop.body[-1], self._block(loop.orelse, head), *breaks)

    def _guarded(self, node: ast.Try | ast.With, variables: Variables) -> Variables | None:
        """After an exception, the variables are as at any point of the body."""
        for item in node.items if isinstance(node, ast.With) else ():
            manager = self._evaluator.value(item.context_expr, variables)
            self.heap.mark(Hazard.ESCAPED, [manager], f"it is used by `with` at line {node.lineno}")
            if item.optional_vars:
                self._evaluator.assign(item.optional_vars, Value(), variables)
        start = len(self._visited)
        end = self._block(node.body, variables)
        interrupted = _merge(node, *self._visited[start:]) or {}
        if isinstance(node, ast.With):
            managers = (getattr(item.context_expr, "func", node) for item in node.items)
            names = {name for manager in managers for name in dotted(manager)[-1:] or [""]}
            return end if names <= TRANSPARENT_MANAGERS else interrupted
        ends = [self._block(node.orelse, end)]
        for handler in node.handlers:
            caught = {handler.name: Value(bound=False)} if handler.name else {}
            ends.append(self._block(handler.body, interrupted | caught))
        self._block(node.finalbody, _merge(node, *self._visited[start:]))
        return _merge(node, *ends)
