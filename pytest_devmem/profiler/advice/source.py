"""Questions about the syntax of one file."""

import ast
import copy
from collections.abc import Callable, Iterator
from typing import final

from pytest_devmem.model.locations import Location
from pytest_devmem.profiler.advice.finding import Edit

Function = ast.FunctionDef
Loop = ast.For | ast.While
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
# These evaluate all of their parts, from left to right.
_STRICT = (ast.BinOp, ast.UnaryOp, ast.Call, ast.Attribute, ast.Subscript, ast.Tuple, ast.List)
_QUOTED = 48


def last_line(node: ast.stmt | ast.expr) -> int:
    return node.end_lineno or node.lineno


def quoted(node: ast.AST) -> str:
    """The node's source in backticks, cut short if it is long."""
    text = ast.unparse(node).partition("\n")[0]
    return f"`{text if len(text) <= _QUOTED else text[: _QUOTED - 3] + '...'}`"


def dotted(node: ast.AST) -> list[str]:
    """The parts of `a.b.c`, or nothing if the node is anything else."""
    if isinstance(node, ast.Attribute):
        return (start := dotted(node.value)) and [*start, node.attr]
    return [node.id] if isinstance(node, ast.Name) else []


def is_plain(node: ast.AST) -> bool:
    """True for a variable or a literal, which can be evaluated at any time and more than once."""
    inner = node.operand if isinstance(node, ast.UnaryOp) else None
    return isinstance(node, (ast.Name, ast.Constant)) or isinstance(inner, ast.Constant)


def sliced(node: ast.AST) -> ast.Name | None:
    """The `a` of `a[1:, :n]`. Slicing an array reads none of its data, and allocates nothing."""
    if not isinstance(node, ast.Subscript) or not isinstance(node.value, ast.Name):
        return None
    parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    ranges = [part for part in parts if isinstance(part, ast.Slice)]
    bounds = [bound for each in ranges for bound in ast.iter_child_nodes(each)]
    literals = all(isinstance(part, (ast.Slice, ast.Constant)) for part in parts)
    return node.value if ranges and literals and all(map(is_plain, bounds)) else None


def may_jump(statements: list[ast.stmt]) -> bool:
    """True if the statement after these may not be reached, though nothing fails."""
    jumps = (ast.Break, ast.Continue, ast.Return)
    return any(isinstance(node, jumps) for each in statements for node in ast.walk(each))


def with_name(statement: ast.stmt, node: ast.expr, name: str) -> str:
    """The text of `statement`, with the variable `name` in place of `node`."""
    return ast.unparse(copy.deepcopy(statement, {id(node): ast.Name(name, ast.Load())}))


def operands(node: ast.AST | None) -> list[ast.expr]:
    """Of an operator, or of a call with plain positional arguments."""
    if isinstance(node, ast.BinOp):
        return [node.left, node.right]
    if isinstance(node, ast.UnaryOp):
        return [node.operand]
    if isinstance(node, ast.Call) and not node.keywords:
        return [] if any(isinstance(arg, ast.Starred) for arg in node.args) else node.args
    return []


def target_name(statement: ast.AST) -> str | None:
    """The x of `x = ...`."""
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    targets = [statement.target] if isinstance(statement, ast.AnnAssign) else targets
    return targets[0].id if len(targets) == 1 and isinstance(targets[0], ast.Name) else None


@final
class Source:
    """A file's tree, and edits to its text. A file that cannot be parsed has an empty tree."""

    def __init__(self, file: str, lines: tuple[str, ...]) -> None:
        self.file, self.lines = file, lines
        try:
            self.tree = ast.parse("".join(self.lines))
        except (SyntaxError, ValueError, RecursionError):
            self.tree = ast.Module([], [])
        self.parent = {c: n for n in ast.walk(self.tree) for c in ast.iter_child_nodes(n)}
        self._by_end: dict[tuple[int | None, int | None], list[ast.expr | ast.stmt]] = {}
        for node in reversed(self.parent):  # so that an expression comes before its statement
            if isinstance(node, (ast.expr, ast.stmt)):
                self._by_end.setdefault((node.end_lineno, node.end_col_offset), []).append(node)

    def node_at(self, place: Location) -> ast.expr | ast.stmt | None:
        nodes = self._by_end.get((place.end_line, place.end_column), [])
        exact = [n for n in nodes if (n.lineno, n.col_offset) == (place.line, place.column)]
        # A method call that spans lines is placed at its name.
        calls = [n for n in nodes if isinstance(n, ast.Call) and n.lineno < place.line]
        return next(iter(exact or calls), None)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parent:
            node = self.parent[node]
            yield node

    def is_within(self, node: ast.AST, outer: ast.AST) -> bool:
        return node is outer or outer in self.ancestors(node)

    def statement(self, node: ast.AST) -> ast.stmt:
        while not isinstance(node, ast.stmt):
            node = self.parent[node]
        return node

    def function(self, node: ast.AST) -> Function | None:
        scope = next((up for up in self.ancestors(node) if isinstance(up, SCOPES)), None)
        return scope if isinstance(scope, Function) else None

    def loop(self, node: ast.AST) -> Loop | None:
        found = next((up for up in self.ancestors(node) if isinstance(up, (Loop, *SCOPES))), None)
        return found if isinstance(found, Loop) else None

    def siblings(self, statement: ast.stmt) -> list[ast.stmt]:
        fields = (value for _, value in ast.iter_fields(self.parent[statement]))
        return next(field for field in fields if isinstance(field, list) and statement in field)

    def is_evaluated_first(
        self, node: ast.expr, is_inert: Callable[[ast.AST], bool] = is_plain
    ) -> bool:
        """True if its statement always evaluates `node`, and before it only what is inert."""
        above = self.parent[node]
        if isinstance(above, (ast.Assign, ast.AnnAssign, ast.Return, ast.Expr)):
            return above.value is node
        if isinstance(above, ast.AugAssign):
            return above.value is node and isinstance(above.target, ast.Name)
        if not isinstance(above, _STRICT):
            return False
        parts = list(ast.iter_child_nodes(above))
        earlier = [part for part in parts[: parts.index(node)] if isinstance(part, ast.expr)]
        callee = getattr(above, "func", None)
        inert = all(is_inert(part) or (part is callee and dotted(part)) for part in earlier)
        return inert and self.is_evaluated_first(above, is_inert)

    def fresh_name(self, function: Function, wish: str) -> str:
        fields = ("id", "arg", "name", "asname")
        taken = {getattr(node, field, None) for node in ast.walk(function) for field in fields}
        while wish in taken:
            wish += "_"
        return wish

    def stands_alone(self, statement: ast.stmt) -> bool:
        """No other statement shares its lines, so they can be edited whole."""
        before = self.lines[statement.lineno - 1].encode()[: statement.col_offset]
        after = self.lines[last_line(statement) - 1].encode()[statement.end_col_offset :].strip()
        first_line = self.lines[statement.lineno - 1].lstrip()
        is_elif = isinstance(statement, ast.If) and first_line.startswith("elif")
        return not before.strip() and after[:1] in (b"", b"#") and not is_elif

    def _indented(self, like: ast.stmt, lines: list[str]) -> str:
        indent = self.lines[like.lineno - 1][: like.col_offset]
        return "".join(f"{indent}{line}\n" for line in lines)

    def replace(self, statement: ast.stmt, lines: list[str]) -> Edit:
        return Edit(statement.lineno, last_line(statement) + 1, self._indented(statement, lines))

    def insert(self, at: int, like: ast.stmt, line: str) -> Edit:
        return Edit(at, at, self._indented(like, [line]))

    def substitute(self, node: ast.expr, text: str) -> Edit:
        before = self.lines[node.lineno - 1].encode()[: node.col_offset].decode()
        after = self.lines[last_line(node) - 1].encode()[node.end_col_offset :].decode()
        return Edit(node.lineno, last_line(node) + 1, before + text + after)
