"""What an expression or a simple statement gives, and what it may do to the objects in it."""

import ast
import functools
from typing import final

from pytest_devmem.profiler.advice import vocabulary
from pytest_devmem.profiler.advice.calls import Calls, Follow
from pytest_devmem.profiler.advice.names import own_nodes
from pytest_devmem.profiler.advice.program import TracedRun
from pytest_devmem.profiler.advice.source import SCOPES, Function, Source, operands, quoted
from pytest_devmem.profiler.advice.values import Form, Hazard, Heap, Value, either

Variables = dict[str, Value]
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_NUMBER = Value(form=Form.NUMBER)


def _paired(target: ast.expr, value: ast.expr) -> list[tuple[ast.expr, ast.expr]]:
    """Takes `a, b = x, y` apart, so that `a` is not thought to hold `y`."""
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        unpacks = any(isinstance(part, ast.Starred) for part in (*target.elts, *value.elts))
        if not unpacks and len(target.elts) == len(value.elts):
            return list(zip(target.elts, value.elts, strict=True))
    return [(target, value)]


@final
class Evaluator:
    def __init__(
        self, program: TracedRun, follow: Follow, source: Source, function: Function, heap: Heap
    ) -> None:
        self._program, self._source, self._heap = program, source, heap
        self.values: dict[ast.AST, Value] = {}
        self._calls = Calls(program, follow, source, heap, self.values)
        names = self._program.names(source)
        # These can change in the middle of a statement, so nothing is known of their values.
        walruses = (node for node in own_nodes(function) if isinstance(node, ast.NamedExpr))
        self._unfollowed = names.shared | {node.target.id for node in walruses}
        self.captured = names.captured(function) | self._unfollowed

    def bind(self, variables: Variables, name: str, value: Value, where: ast.AST) -> None:
        if name in self.captured:
            why = f"`{name}` is shared with an inner function or another scope"
            self._heap.mark(Hazard.ESCAPED, [value], why)
        if name not in self._unfollowed:
            variables[name] = value.labelled(where)._replace(bound=True)

    def run(self, statement: ast.stmt, variables: Variables) -> None:
        """Applies a statement that has no branches to `variables`."""
        if isinstance(statement, (ast.Assign, ast.AnnAssign)):
            if statement.value:
                self.value(statement.value, variables)
                for target in getattr(statement, "targets", None) or [statement.target]:  # type: ignore[union-attr]
                    for part, item in _paired(target, statement.value):
                        self.assign(part, self.values[item], variables)
        elif isinstance(statement, ast.AugAssign):
            self._update(statement, variables)
        elif isinstance(statement, ast.Delete):
            for target in statement.targets:
                self.assign(target, _NUMBER, variables)
                for node in ast.walk(target):
                    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Del):
                        variables.pop(node.id, None)
        elif isinstance(statement, (ast.Import, ast.ImportFrom)):
            for alias in statement.names:
                self.bind(variables, alias.asname or alias.name.partition(".")[0], Value(), alias)
        elif isinstance(statement, SCOPES):
            self.bind(variables, statement.name, Value(), statement)
        else:
            values = self._children(statement, variables)
            if isinstance(statement, (ast.Raise, ast.Assert)):
                raised = values[1:] if isinstance(statement, ast.Assert) else values
                self._heap.mark(Hazard.ESCAPED, raised, f"it is raised at line {statement.lineno}")

    def assign(self, target: ast.expr, value: Value, variables: Variables) -> None:
        if isinstance(target, ast.Name):
            self.bind(variables, target.id, value, target)
        elif isinstance(target, (ast.Tuple, ast.List, ast.Starred)):
            for part in [target.value] if isinstance(target, ast.Starred) else target.elts:
                self.assign(part, Value(value.origins), variables)
        elif isinstance(target, (ast.Subscript, ast.Attribute)):
            self._store(target, value, variables)

    def _store(
        self, target: ast.Subscript | ast.Attribute, value: Value, variables: Variables
    ) -> None:
        owner, *index = self._children(target, variables)
        stored = f"it is stored in {quoted(target)} at line {target.lineno}"
        if isinstance(target, ast.Attribute):
            why = f"{quoted(target)} is set at line {target.lineno}"
            self._heap.mark(Hazard.ESCAPED, [owner], why)
            self._heap.mark(Hazard.ESCAPED, [value], stored)
            if target.attr in ("shape", "dtype"):  # under any of the array's names
                for name, old in variables.items():
                    variables[name] = Value(old.origins, bound=old.bound)
            return
        self._heap.mark(Hazard.WRITTEN, [owner], f"it is written at line {target.lineno}")
        numeric = self._indexed_numbers(target)
        if owner.form is Form.CONTAINER:
            self._heap.refer(owner.origins, [value, *index])
        elif not numeric and not (owner.is_array and "x" not in owner.kinds and owner.c_order):
            # An array of numbers copies what it is given. An array of objects keeps it.
            hazard = Hazard.LENT if owner.is_array else Hazard.ESCAPED
            self._heap.mark(hazard, [value, *index], stored)
            self._heap.refer(owner.origins, [value])

    def _update(self, statement: ast.AugAssign, variables: Variables) -> None:
        target = statement.target
        old, operand = self.value(target, variables), self.value(statement.value, variables)
        self._heap.mark(Hazard.WRITTEN, [old], f"it is written at line {statement.lineno}")
        if old.form is Form.CONTAINER:
            self._heap.refer(old.origins, [operand])
            new = old
        else:
            # An array is changed in place, but a number is replaced.
            result = self._calls.operator(statement, "", [old, operand])
            if old.form is Form.UNKNOWN and result.form is Form.UNKNOWN:
                self._heap.refer(old.origins, [operand])  # it may be a list of the caller's
            new = old if old.form is Form.NEW else either(old, result)
        self.assign(target, new, variables)

    def item(self, iterable: ast.expr, variables: Variables) -> Value:
        """What a loop over `iterable` gets in each round."""
        value = self.value(iterable, variables)
        self._heap.mark(Hazard.LENT, [value], f"the loop at line {iterable.lineno} runs over it")
        callee = getattr(iterable, "func", iterable)
        counts = self._program.names(self._source).builtin(callee) == "range"
        return _NUMBER if counts else Value(value.origins)

    def value(self, node: ast.expr, variables: Variables) -> Value:
        self.values[node] = value = self._value(node, variables)
        return value

    def _children(self, node: ast.AST, variables: Variables) -> list[Value]:
        children = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr))
        return [self.value(child, variables) for child in children]

    def _value(self, node: ast.expr, variables: Variables) -> Value:
        if isinstance(node, ast.Name):
            return variables.get(node.id, Value())
        if isinstance(node, ast.Lambda):
            return Value()  # the variables that it uses count as captured
        if isinstance(node, _Comprehension):
            return self._comprehension(node, dict(variables))
        if isinstance(node, ast.NamedExpr):
            value = self.value(node.value, variables)
            self.bind(variables, node.target.id, value, node)
            return value
        if isinstance(node, ast.Call):
            self._children(node, variables)
            for keyword in node.keywords:
                self.value(keyword.value, variables)
            return self._calls.call(node)

        parts = self._children(node, variables)
        if isinstance(node, ast.Constant) and type(node.value) in (int, float):
            return _NUMBER._replace(kinds=frozenset(type(node.value).__name__[0]))
        if isinstance(node, (ast.Constant, ast.JoinedStr, ast.FormattedValue)):
            return _NUMBER
        if isinstance(node, ast.Attribute):
            return self._attribute(node, parts[0])
        if isinstance(node, ast.Subscript):
            return self._subscript(node, *parts)
        if isinstance(node, (ast.BoolOp, ast.IfExp)):
            return functools.reduce(either, parts[isinstance(node, ast.IfExp) :])
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Is, ast.IsNot)):
            if not all(isinstance(other, ast.Constant) for other in node.comparators):
                self._heap.mark(Hazard.LENT, parts, f"line {node.lineno} tests its identity")
            return _NUMBER
        if isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Compare)):
            name = vocabulary.OPERATORS.get(type(getattr(node, "op", node)), "")
            return self._calls.operator(node, name if operands(node) else "", parts)
        self._heap.refer([node], parts)
        return Value(frozenset([node]), Form.CONTAINER)  # a tuple, list, dict, slice or `*items`

    def _comprehension(self, node: _Comprehension, variables: Variables) -> Value:
        for clause in node.generators:
            self.assign(clause.target, self.item(clause.iter, variables), variables)
            for condition in clause.ifs:
                self.value(condition, variables)
        self._heap.refer([node], self._children(node, variables))
        return Value(frozenset([node]), Form.CONTAINER)

    def _attribute(self, node: ast.Attribute, owner: Value) -> Value:
        if node.attr in vocabulary.METADATA:
            return Value() if node.attr in ("dtype", "device") else _NUMBER
        if node.attr in vocabulary.VIEW_ATTRIBUTES:
            return Value(owner.origins, Form.ARRAY if owner.is_array else Form.UNKNOWN)
        above = self._source.parent[node]
        is_called = isinstance(above, ast.Call) and above.func is node
        reads_flag = node.attr == "flags" and isinstance(above, ast.Attribute)
        if not is_called and not (reads_flag and isinstance(getattr(above, "ctx", 0), ast.Load)):
            why = f"{quoted(node)} at line {node.lineno} gives another way to it"
            self._heap.mark(Hazard.ESCAPED, [owner], why)
        return Value(owner.origins if is_called else frozenset())

    def _indexed_numbers(self, node: ast.Subscript) -> bool:
        """True if the subscript was seen to run, and never on an array of objects."""
        ops = self._program.ops_at(self._source, node)
        return bool(ops) and all(op.inputs and op.inputs[0].dtype != "object" for op in ops)

    def _subscript(self, node: ast.Subscript, owner: Value, index: Value) -> Value:
        if owner.form is Form.NUMBER:
            return _NUMBER  # such as an item of a shape
        numeric = self._indexed_numbers(node)
        if not numeric and not owner.is_array:
            self._heap.mark(Hazard.LENT, [index], f"it is a key at line {node.lineno}")
            return Value(owner.origins)
        view = self._calls.maybe_view(node, [owner])
        return view._replace(form=Form.ARRAY, kinds=owner.kinds) if numeric else view
