"""What a call or an operator gives, and what it may do to its arguments."""

import ast
import functools
from collections.abc import Callable
from typing import NamedTuple, final

from pytest_devmem.profiler.advice import dtypes, vocabulary
from pytest_devmem.profiler.advice.dtypes import Other
from pytest_devmem.profiler.advice.finding import Obstacle
from pytest_devmem.profiler.advice.program import TracedRun
from pytest_devmem.profiler.advice.source import Function, Source, dotted, operands, quoted
from pytest_devmem.profiler.advice.values import SCALAR, Form, Hazard, Heap, Value, either

_Node = ast.expr | ast.stmt


class Callee(NamedTuple):
    """What following a function's body has shown of its result and of its parameters."""

    function: Function
    parameters: list[ast.arg]
    returned: list[Value]
    heap: Heap
    located: Callable[[str], str]


Follow = Callable[[Source, Function], Callee]  # It raises Obstacle if it cannot.


def relation(array: Value, other: Value, other_node: ast.expr) -> Other:
    """What the second operand of an elementwise op is to the first."""
    same = array.dtype is not None and array.dtype == other.dtype
    return Other.SAME_DTYPE if same else dtypes.literal(other_node)


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _is_unpacked(call: ast.Call) -> bool:
    starred = any(isinstance(argument, ast.Starred) for argument in call.args)
    return starred or any(keyword.arg is None for keyword in call.keywords)


@final
class Calls:
    """`values` already holds the values of a node's parts when the node is asked about."""

    def __init__(
        self,
        program: TracedRun,
        follow: Follow,
        source: Source,
        heap: Heap,
        values: dict[ast.AST, Value],
    ) -> None:
        self._program, self._follow, self._source = program, follow, source
        self._heap, self._values = heap, values

    def operator(self, node: _Node, name: str, parts: list[Value]) -> Value:
        if all(part.form is Form.NUMBER for part in parts):
            return Value(form=Form.NUMBER)
        ops = self._program.ops_at(self._source, node)
        on_numbers = bool(ops) and all(
            op.inputs and not op.composite and op.category in ("elementwise", "linalg")
            for op in ops
        )
        if on_numbers or all(part.is_array or part.form is Form.NUMBER for part in parts):
            return self._elementwise(node, name, parts)
        # It may join lists, or call a method of an object that is not an array.
        why = f"{quoted(node)} at line {node.lineno} may not be an op on arrays"
        if self._program.ran_python(self._source, node):
            self._heap.mark(Hazard.ESCAPED, parts, why)
        elif sum(part.form is not Form.NUMBER for part in parts) > 1:
            self._heap.mark(Hazard.LENT, parts, why)
        joined = isinstance(getattr(node, "op", None), (ast.Add, ast.Mult, ast.BitOr))
        self._heap.refer([node], parts if joined else [])
        return Value(frozenset([node]))

    def _new(self, node: _Node, *, from_new: bool = False) -> Value:
        """New memory. It must have dimensions, or else NumPy gives a scalar."""
        ops = self._program.ops_at(self._source, node)
        outputs = [op.output for op in ops]
        seen = bool(ops) and all(out and out.shape and out.dtype != "object" for out in outputs)
        # The sum or maximum of an array of objects may be one of those objects.
        seen &= all(array.dtype != "object" for op in ops for array in op.inputs)
        # CuPy's constructors are Python functions, whose results are not recorded.
        seen |= bool(ops) and all(op.category == "creation" and not op.output for op in ops)
        form = Form.NEW if seen or (from_new and not ops) else Form.ARRAY
        return Value(frozenset([node]), form).labelled(node)

    def _elementwise(self, node: _Node, name: str, parts: list[Value]) -> Value:
        is_product = isinstance(getattr(node, "op", None), ast.MatMult)
        new = self._new(node, from_new=not is_product and any(p.form is Form.NEW for p in parts))
        new = new._replace(c_order=not self._program.trace.on_host)  # CuPy's results always are
        nodes = operands(node)
        if not name or len(nodes) != len(parts):
            return new
        first = 1 if parts[0].form is Form.NUMBER and len(parts) > 1 else 0
        array, other = parts[first], parts[first - 1]
        second = relation(array, other, nodes[first - 1]) if len(parts) > 1 else Other.ABSENT
        kinds = dtypes.result(name, array.kinds, second)
        if second is Other.UNKNOWN:
            kinds &= dtypes.result(name, other.kinds, second)
        keeps = array.dtype and array.kinds <= dtypes.kept(name, second)
        widest = array if other is array or other.broadcasts_to(array) else other
        known = bool(widest.shape) and all(p is widest or p.broadcasts_to(widest) for p in parts)
        follows = known and all(p is widest or p.leaves_layout_of(widest) for p in parts)
        return new._replace(
            layout=widest.layout if follows else new.layout,
            c_order=new.c_order or (known and widest.c_order),
            kinds=kinds,
            dtype=array.dtype if keeps else new.dtype,
            shape=widest.shape if known else new.shape,
            fits=widest.fits if known else None,
        )

    def maybe_view(self, node: _Node, arguments: list[Value]) -> Value:
        """A result that may be one of the arguments, or refer to them."""
        self._heap.refer([node], arguments)
        if self._program.gave_new_memory(self._source, node):
            self._heap.copies.add(node)
        return Value(frozenset([node]))

    def call(self, node: ast.Call) -> Value:
        program, callee = self._program, node.func
        arguments = [self._values[argument] for argument in _arguments(node)]
        if name := program.array_function(self._source, callee):
            return self._array_call(node, name, node.args)
        builtin = program.names(self._source).builtin(callee)
        if builtin == "abs" and self._program.ufunc_at(self._source, node):
            return self._elementwise(node, "absolute", arguments)
        makes_class = builtin == "type" and len(arguments) > 1
        if builtin in vocabulary.CONSUMERS and not makes_class:
            return Value(form=Form.NUMBER) if builtin in ("len", "int", "float") else Value()
        if builtin in vocabulary.COLLECTORS and all(k.arg != "key" for k in node.keywords):
            if builtin in ("sum", "abs") and program.gave_new_memory(self._source, node):
                self._heap.copies.add(node)
            self._heap.refer([node], arguments)
            return Value(frozenset([node]), Form.CONTAINER if builtin == "list" else Form.UNKNOWN)
        if isinstance(callee, ast.Attribute) and (method := self._method(node, callee, arguments)):
            return method
        arguments.append(self._values[callee])
        self._heap.impure.add(node)
        if self._is_library(node):
            return self._library_call(node, arguments)
        try:
            return self._python_call(node, arguments)
        except Obstacle:
            return self._unknown_call(node, arguments)

    def _method(
        self, node: ast.Call, callee: ast.Attribute, arguments: list[Value]
    ) -> Value | None:
        owner, name = self._values[callee.value], callee.attr
        if owner.form is Form.CONTAINER and name in ("append", "extend", "insert"):
            self._heap.refer(owner.origins, arguments)
            return Value()
        if name not in vocabulary.METHODS or self._program.ran_python(self._source, node):
            return None
        ops = self._program.ops_at(self._source, node)
        if owner.is_array or (ops and all(op.name == name and op.inputs for op in ops)):
            result = self._array_call(node, name, [callee.value, *node.args])
            is_plain_copy = name == "copy" and not _arguments(node)
            return result._replace(c_order=True) if is_plain_copy else result
        if not owner.origins or ops:
            return None
        # An owner that is not an array or a container can only hold what has already escaped.
        self._heap.mark(Hazard.ESCAPED, arguments, _passed(node))
        return self._library_call(node, [owner])

    def _is_library(self, node: ast.Call) -> bool:
        parts = dotted(node.func)
        path = self._program.names(self._source).imported(parts, node)
        if path and path[0] in vocabulary.LIBRARIES:
            return True
        # A kernel that the user made is launched by CuPy. Of a C extension, no inputs are seen.
        ops = self._program.ops_at(self._source, node)
        launched = not self._program.trace.on_host and all(op.category == "kernel" for op in ops)
        named = all(
            op.name in parts[-1:] and (op.composite or op.category == "creation") for op in ops
        )
        return bool(ops) and (named or (launched and all(op.inputs for op in ops)))

    def _library_call(self, node: ast.Call, arguments: list[Value]) -> Value:
        names = self._program.names(self._source)
        calls_back = any(
            isinstance(argument, ast.Lambda)
            or (isinstance(argument, ast.Name) and names.definition(argument.id, node))
            for argument in _arguments(node)
        )
        ran_python = self._program.ran_python(self._source, node)
        if calls_back or (ran_python and not self._is_library(node)):
            return self._unknown_call(node, arguments)
        self._heap.mark(Hazard.LENT, arguments, _passed(node))
        self._heap.impure.add(node)
        result = self.maybe_view(node, arguments)
        if any(name[:1].isupper() for name in dotted(node.func)[-1:]):
            self._heap.copies.discard(node)  # an instance of a class may hold its arguments too
        why = f"it comes from {quoted(node.func)}, which may return an array that others hold"
        self._heap.mark(Hazard.LENT, [result], why)
        return result

    def _unknown_call(self, node: ast.Call, arguments: list[Value]) -> Value:
        self._heap.mark(Hazard.ESCAPED, arguments, _passed(node))
        self._heap.impure.add(node)
        result = Value(frozenset([node]))
        why = f"it comes from {quoted(node.func)}, whose effects cannot be read"
        self._heap.mark(Hazard.FOREIGN, [result], why)
        return result

    def _array_call(self, node: ast.Call, name: str, positional: list[ast.expr]) -> Value:
        """A function of NumPy or CuPy, or a method, whose owner is first in `positional`."""
        keywords = {keyword.arg: keyword.value for keyword in node.keywords}
        out = keywords.pop("out", None)
        parts = [self._values[argument] for argument in positional]
        read = parts + [self._values[argument] for argument in keywords.values()]
        plain = not _is_unpacked(node) and set(keywords) <= vocabulary.HARMLESS_KEYWORDS
        # Over no axes at all, an FFT returns its argument.
        plain &= not (name.startswith("fft.") and "axes" in keywords)
        if not self._worked_on_numbers(node):
            # An array of objects keeps the items of a list. Any other array copies them.
            holders = [value for value in read if not value.is_array]
            self._heap.mark(Hazard.LENT, holders, _passed(node))
        if plain and len(parts) <= vocabulary.NEW_ARRAY.get(name, -1):
            if out is None and name in vocabulary.UFUNCS and not keywords:
                return self._elementwise(node, name, parts)
            if out is None:
                return self._described(self._new(node), name, positional, keywords)
            target = self._values[out]
            self._heap.mark(Hazard.WRITTEN, [target], f"it is written at line {node.lineno}")
            return target if target.is_array else Value(target.origins | {node})
        if name in vocabulary.MAYBE_VIEW and out is None and not _is_unpacked(node):
            return self.maybe_view(node, read)._replace(form=Form.ARRAY)
        return self._library_call(node, read + ([self._values[out]] if out else []))

    def _worked_on_numbers(self, node: ast.Call) -> bool:
        """True if the call was seen to run, and with no array of objects."""
        ops = self._program.ops_at(self._source, node)
        arrays = [array for op in ops for array in (*op.inputs, op.output) if array]
        on_gpu = bool(ops) and not self._program.trace.on_host and not arrays
        return on_gpu or (bool(arrays) and all(array.dtype != "object" for array in arrays))

    def _described(
        self,
        new: Value,
        name: str,
        positional: list[ast.expr],
        keywords: dict[str | None, ast.expr],
    ) -> Value:
        """Adds what is known of the dtype and shape of a function's new array."""
        first = self._values[positional[0]] if positional else Value()
        dtype = keywords.get("dtype")
        if name in ("astype", "zeros", "ones", "empty", "zeros_like", "ones_like", "empty_like"):
            dtype = dtype or next(iter(positional[1:]), None)
        if name in vocabulary.CONSTRUCTORS:
            new = new._replace(c_order=name != "linspace")  # whose `axis` transposes its result
            if name in ("zeros", "ones", "empty") and not dtype:
                new = new._replace(kinds=frozenset("f"), dtype="float64")
        if name in vocabulary.LIKE or name in ("copy", "astype"):
            new = new._replace(kinds=first.kinds, dtype=first.dtype or new.dtype)
            new = new if "shape" in keywords else new._replace(shape=first.shape or new.shape)
        if name in vocabulary.REDUCTIONS:
            keeps = name in ("max", "min", "amax", "amin")
            if keeps or (name in ("sum", "mean") and first.kinds <= dtypes.INEXACT_KINDS):
                new = new._replace(kinds=first.kinds, dtype=first.dtype or new.dtype)
            if getattr(keywords.get("keepdims"), "value", None) is True:
                new = new._replace(fits=first.shape, layout=first.layout)
            elif len(positional) == 1 and not keywords:
                new = new._replace(fits=SCALAR)
        if isinstance(dtype, ast.Attribute) and dtype.attr == "dtype":
            like = self._values[dtype.value]
            return new._replace(kinds=like.kinds, dtype=like.dtype or dtype)
        if dtype:
            kinds = dtypes.named(self._spelling(dtype))
            return new._replace(
                kinds=kinds, dtype=dtype if kinds == dtypes.ANY else self._spelling(dtype)
            )
        return new

    def _spelling(self, dtype: ast.expr) -> str:
        if isinstance(dtype, ast.Constant):
            return str(dtype.value)
        name = self._program.array_function(self._source, dtype)
        return name or self._program.names(self._source).builtin(dtype) or ""

    def _python_call(self, node: ast.Call, arguments: list[Value]) -> Value:
        """Raises Obstacle unless the function that is called can be read."""
        if definition := self._program.definition(self._source, node.func):
            return self._apply(node, self._follow(*definition), arguments, exactly=True)
        entered = self._program.functions_run_by(self._source, node)
        if not entered:
            raise Obstacle
        # A method or a decorated function may be another one in the next call, or be cached.
        flows = [self._follow(*each) for each in entered]
        results = [self._apply(node, flow, arguments, exactly=False) for flow in flows]
        self._heap.mark(Hazard.LENT, arguments, _passed(node))
        why = f"it comes from {quoted(node.func)}, which may return an array that others hold"
        self._heap.mark(Hazard.LENT, results, why)
        return Value(frozenset([node]))

    def _apply(
        self, node: ast.Call, flow: Callee, arguments: list[Value], *, exactly: bool
    ) -> Value:
        """Does to the arguments what the function does to its parameters."""
        returned = functools.reduce(either, flow.returned or [Value()])
        reached = flow.heap.reach(returned.origins)
        signature = flow.function.args
        passed: dict[ast.arg, list[Value]] = dict.fromkeys(flow.parameters, arguments)
        if exactly and not (_is_unpacked(node) or signature.vararg or signature.kwarg):
            names = [parameter.arg for parameter in signature.posonlyargs + signature.args]
            given = dict(zip(names, node.args, strict=False))
            given |= {keyword.arg: keyword.value for keyword in node.keywords if keyword.arg}
            passed = {p: [self._values[given[p.arg]]] if p.arg in given else [] for p in passed}
        for parameter, values in passed.items():
            others = [other for other in passed if other is not parameter]
            if parameter in flow.heap.reach(others):
                self._heap.mark(Hazard.ESCAPED, values, _passed(node))
            for hazard in (Hazard.ESCAPED, Hazard.LENT, Hazard.WRITTEN):
                if flow.heap.hazard([parameter], hazard):
                    self._heap.mark(hazard, values, _passed(node))
            self._heap.refer([node], values if parameter in reached else [])

        result = Value(frozenset([node]))
        kept = flow.heap.reach(returned.origins, as_run=True)
        if not kept & set(passed) or self._program.gave_new_memory(self._source, node):
            self._heap.copies.add(node)
        made = reached - set(passed)
        for hazard in (Hazard.ESCAPED, Hazard.LENT):
            if why := flow.heap.hazard(made, hazard):
                self._heap.mark(hazard, [result], flow.located(why))
        if made & flow.heap.reach(passed):
            self._heap.mark(Hazard.ESCAPED, [result], f"`{flow.function.name}` stores it")
        if why := flow.heap.foreign(returned.origins):
            self._heap.mark(Hazard.FOREIGN, [result], why)
        if not exactly or not returned.is_array:
            return result
        known = result._replace(form=returned.form, kinds=returned.kinds, c_order=returned.c_order)
        return known.labelled(node)


def _passed(call: ast.Call) -> str:
    return f"it is passed to {quoted(call.func)} at line {call.lineno}, which may keep or change it"
