"""Which variables a function may still read, at each of its statements."""

import ast
from typing import NamedTuple, final

from pytest_devmem.profiler.advice.source import Function, Loop

Names = frozenset[str]


class _Exits(NamedTuple):
    """What is read after each way of leaving a block early."""

    on_break: Names = frozenset()
    on_continue: Names = frozenset()
    on_error: Names = frozenset()


def reads(*nodes: ast.AST) -> Names:
    """The variables that are read anywhere in `nodes`. `x += 1` reads `x`."""
    inside = [inner for node in nodes for inner in ast.walk(node)]
    updated = {node.target for node in inside if isinstance(node, ast.AugAssign)}
    names = (node for node in inside if isinstance(node, ast.Name))
    return frozenset(n.id for n in names if isinstance(n.ctx, ast.Load) or n in updated)


def _names(target: ast.expr) -> Names:
    if isinstance(target, (ast.Tuple, ast.List)):
        return frozenset().union(*map(_names, target.elts))
    return frozenset([target.id] if isinstance(target, ast.Name) else [])


def replaced(statement: ast.stmt) -> Names:
    """The variables that lose their value whenever a simple statement completes."""
    if isinstance(statement, (ast.Assign, ast.Delete)):
        return frozenset().union(*map(_names, statement.targets))
    if isinstance(statement, ast.AnnAssign) and statement.value:
        return _names(statement.target)
    return frozenset()


@final
class Liveness:
    """For each statement, the variables whose values may be read on some path.

    `before` and `after` count from the statement's start and end, and `on_error` from an
    exception inside it.
    """

    def __init__(self, function: Function) -> None:
        self.before: dict[ast.stmt, Names] = {}
        self.after: dict[ast.stmt, Names] = {}
        self.on_error: dict[ast.stmt, Names] = {}
        self._block(function.body, frozenset(), _Exits())

    def _block(self, block: list[ast.stmt], live: Names, exits: _Exits) -> Names:
        for statement in reversed(block):
            self.after[statement] = live | exits.on_error
            self.on_error[statement] = exits.on_error
            live = self.before[statement] = self._statement(statement, live, exits) | exits.on_error
        return live

    def _statement(self, node: ast.stmt, live: Names, exits: _Exits) -> Names:
        if isinstance(node, ast.If):
            branches = self._block(node.body, live, exits) | self._block(node.orelse, live, exits)
            return branches | reads(node.test)
        if isinstance(node, Loop):
            return self._loop(node, live, exits)
        if isinstance(node, (ast.Try, ast.With)):
            # A handler, or a context manager that swallows the error, can take over anywhere.
            handlers = node.handlers if isinstance(node, ast.Try) else []
            last = node.finalbody if isinstance(node, ast.Try) else []
            always = live.union(*exits, reads(*handlers, *last))
            rest = [handler.body for handler in handlers] + [getattr(node, "orelse", []), last]
            for block in rest:
                always |= self._block(block, always, exits._replace(on_error=always))
            entry = self._block(node.body, always, exits._replace(on_error=always))
            return entry | reads(*getattr(node, "items", ()))
        if isinstance(node, (ast.Break, ast.Continue)):
            return exits.on_break if isinstance(node, ast.Break) else exits.on_continue
        if isinstance(node, (ast.Return, ast.Raise)):
            return reads(node)
        return live - replaced(node) | reads(node)

    def _loop(self, loop: Loop, live: Names, exits: _Exits) -> Names:
        head = self._block(loop.orelse, live, exits)
        head |= reads(loop.target if isinstance(loop, ast.For) else loop.test)
        assigned = _names(loop.target) if isinstance(loop, ast.For) else frozenset()
        while True:
            body = self._block(loop.body, head, _Exits(live, head, exits.on_error)) - assigned
            if body <= head:
                return head | reads(loop.iter) if isinstance(loop, ast.For) else head
            head |= body
