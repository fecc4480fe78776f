"""Elementwise ops whose input dies there and could take the result."""

import ast
from typing import NamedTuple

from pytest_devmem.analysis.advice.finding import Proposal
from pytest_devmem.analysis.advice.free_earlier import last_statement
from pytest_devmem.analysis.advice.program import Program
from pytest_devmem.analysis.advice.source import Source, operands, target_name
from pytest_devmem.analysis.trace import READ, RESULT, Buffer, Change

_SYMBOLS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.Mod: "%"}
_NO_OUT = ("where", "interp", "round", "clip", "conj")


class _Link(NamedTuple):
    node: ast.expr
    operand: ast.expr  # the one that takes the result


class _Chain(NamedTuple):
    links: list[_Link]  # from the statement's value inwards
    buffers: list[Buffer]  # that become one


def is_ufunc(program: Program, index: int) -> bool:
    step = program.trace.steps[index]
    node = program.node(step.location)
    if step.composite or step.category != "elementwise" or step.name in _NO_OUT:
        return False
    if isinstance(node, ast.Call):  # a function of the module, not a method or a builtin
        owner = getattr(node.func, "value", None)
        alias = program.source(step.location.file).alias(program.module)
        return bool(operands(node)) and getattr(owner, "id", "") == alias
    return bool(operands(node))


def _chain(program: Program, source: Source, index: int) -> _Chain | None:
    """Follows the root step's inputs for as long as each could have been overwritten."""
    steps = program.trace.steps
    root = program.result(index)
    if root is None:
        return None
    chain = _Chain([], [root])
    while index >= 0 and is_ufunc(program, index):
        node = program.node(steps[index].location)
        inputs = [
            b for b, flags in program.used_by[index] if flags & READ and b.array == root.array
        ]
        found = None
        for operand in operands(node):
            found = next(
                filter(None, (_feeds(program, source, operand, b, index) for b in inputs)), None
            )
            # Whatever is computed first must stay first, or its temporaries would move.
            if found or not isinstance(operand, (ast.Name, ast.Constant)):
                break
        if not found or node is None:
            break
        chain.links.append(_Link(node, operand))
        if all(found[0] is not known for known in chain.buffers):
            chain.buffers.append(found[0])
        index = found[1]
    return chain if len(chain.buffers) > 1 else None


def _feeds(
    program: Program, source: Source, operand: ast.expr, buffer: Buffer, index: int
) -> tuple[Buffer, int] | None:
    """The buffer and the step that made it (-1 for a variable), if `operand` is it and dies."""
    if isinstance(operand, ast.Name):
        owner = program.owner(buffer)
        statement = source.statement(operand)
        if not owner or owner.name != operand.id or last_statement(owner) is not statement:
            return None
        here = [m for m in owner.mentions if m.lineno >= statement.lineno]
        whole = all(source.parent[mention] is source.parent[operand] for mention in here)
        return (buffer, -1) if whole else None
    makers = [use.step for use in buffer.uses if use.flags & RESULT and 0 <= use.step < index]
    maker = max([buffer.step, *makers])
    made_here = maker >= 0 and program.node(program.trace.steps[maker].location) is operand
    # Anything else might return an array that it also keeps.
    fresh = made_here and (maker == buffer.step or is_ufunc(program, maker))
    return (buffer, maker) if fresh and program.result(maker) is buffer else None


def _rewrite(program: Program, source: Source, link: _Link, name: str, op: str) -> str | None:
    node = link.node
    arguments = [name if item is link.operand else ast.unparse(item) for item in operands(node)]
    if isinstance(node, ast.BinOp) and (symbol := _SYMBOLS.get(type(node.op))):
        if node.left is link.operand:
            return f"{name} {symbol}= {arguments[1]}"
        if symbol in "+*":
            return f"{name} {symbol}= {arguments[0]}"
    alias = source.alias(program.module)
    function = ast.unparse(node.func) if isinstance(node, ast.Call) else alias and f"{alias}.{op}"
    return function and f"{function}({', '.join(arguments)}, out={name})"


def in_place(program: Program, buffer: Buffer) -> Proposal | None:
    steps = program.trace.steps
    source, node = program.source(buffer.location.file), program.node(buffer.location)
    statement = source.statement(node) if node else None
    function = source.function(node) if node else None
    if not statement or not function or not source.stands_alone(statement):
        return None
    target, value = target_name(statement), getattr(statement, "value", None)
    if not (target or isinstance(statement, ast.Return)) or value is None:
        return None
    on_line = (i for i, step in enumerate(steps) if step.location.end_line == value.end_lineno)
    roots = [i for i in on_line if program.node(steps[i].location) is value]
    first = _chain(program, source, roots[0]) if roots else None
    chains = [_chain(program, source, index) for index in roots] if first else []
    if not first or any(not chain or chain.links != first.links for chain in chains):
        return None  # an edit must suit every time that the statement ran

    changes: list[Change] = []
    for chain in filter(None, chains):
        size = chain.buffers[0].size
        changes += [c for b in chain.buffers for c in ((b.start, -size), (b.end, size))]
        start, end = min(b.start for b in chain.buffers), max(b.end for b in chain.buffers)
        changes += [(start, size), (end, -size)]

    bottom = first.links[-1].operand
    once = target and len(source.stores(source.mentions(function, target) or [])) == 1
    unused = not any(getattr(n, "id", None) == target for n in ast.walk(value))
    if isinstance(bottom, ast.Name):
        name, lines = bottom.id, []
    else:
        direct = once and unused and not source.loop(statement)
        name = target if target and direct else source.fresh_name(function, "result")
        lines = [f"{name} = {ast.unparse(bottom)}"]
    ops = {program.node(step.location): step.name for step in steps[: roots[0] + 1]}
    rewritten = [_rewrite(program, source, link, name, ops[link.node]) for link in first.links]
    if not all(rewritten):
        return None
    lines += filter(None, reversed(rewritten))
    if name != target:
        lines.append(f"{target} = {name}" if target else f"return {name}")
        lines += [f"del {name}"] if target and not isinstance(bottom, ast.Name) else []
    text = f"`{ast.unparse(bottom)}` dies here and can take the result: `{'; '.join(lines)}`"
    edits = (source.replace(statement, lines),)
    return Proposal("in_place", source.file, statement.lineno, text, edits, changes)
