"""The same constant, built or uploaded again in a loop."""

import ast
import itertools

from pytest_devmem.analysis.advice.finding import Proposal
from pytest_devmem.analysis.advice.program import Program
from pytest_devmem.analysis.advice.source import Loop, Source, target_name
from pytest_devmem.analysis.trace import WRITE, Buffer, Change

_FROM_SCALARS = ("zeros", "ones", "full", "arange", "linspace", "eye", "identity", "tri", "hanning")
_FROM_DATA = ("array", "asarray")


def _is_invariant(source: Source, call: ast.Call, loop: Loop, takes_data: bool) -> bool:
    modules = {source.alias("numpy"), source.alias("cupy")}
    inside = set(ast.walk(call))
    for node in inside - {call, call.func}:
        if isinstance(node, ast.Attribute):
            if getattr(node.value, "id", None) not in modules and node.attr not in (
                "shape",
                "size",
            ):
                return False
        elif isinstance(node, (ast.Call, ast.NamedExpr, ast.Await, ast.Starred)):
            return False
    names = {node.id for node in inside if isinstance(node, ast.Name)} - modules
    elsewhere = [n for n in ast.walk(loop) if isinstance(n, ast.Name) and n not in inside]
    if not takes_data:
        return not any(n.id in names and not isinstance(n.ctx, ast.Load) for n in elsewhere)
    # Data can be changed through any mention, and by any of the user's own functions.
    calls = (n.func for n in ast.walk(loop) if isinstance(n, ast.Call))
    foreign = any(getattr(f, "id", "range") not in ("range", "len", "float", "int") for f in calls)
    return not foreign and not any(node.id in names for node in elsewhere)


def hoist(program: Program, buffer: Buffer) -> Proposal | None:
    source, call = program.source(buffer.location.file), program.node(buffer.location)
    if buffer.op not in _FROM_SCALARS + _FROM_DATA or not isinstance(call, ast.Call):
        return None
    function, loop, statement = source.function(call), source.loop(call), source.statement(call)
    if not function or not loop or statement not in loop.body or not source.stands_alone(statement):
        return None
    if not _is_invariant(source, call, loop, buffer.op in _FROM_DATA):
        return None
    copies = [b for b in program.by_location[buffer.location] if program.result(b.step) is b]
    written = any(u.flags & WRITE and u.step != b.step for b in copies for u in b.uses)
    if len(copies) < 2 or written or not all(map(program.all_uses_seen, copies)):
        return None

    name = target_name(statement) if getattr(statement, "value", None) is call else None
    mentions = source.mentions(function, name) if name else []
    if name and (not mentions or len(source.stores(mentions)) > 1):
        return None
    if any(isinstance(mention.ctx, ast.Del) for mention in mentions or ()):
        return None

    steps, changes = program.trace.steps, list[Change]()
    lines = [program.line_in(step, source, function) for step in steps]
    made = {copy.step: copy for copy in copies}
    for running, indices in itertools.groupby(range(len(steps)), lambda i: lines[i] is not None):
        call_steps = list(indices) if running else []
        mine = [made[index] for index in call_steps if index in made]
        if not mine:
            continue
        # One copy now lives from before the loop until the function returns.
        start = next(steps[i].first for i in call_steps if (lines[i] or 0) >= loop.lineno)
        end = max(steps[call_steps[-1]].last + 1, *(copy.end for copy in mine))
        changes += [c for b in mine for c in ((b.start, -b.size), (b.end, b.size))]
        changes += [(start, mine[0].size), (min(end, program.trace.length), -mine[0].size)]

    text = f"`{ast.unparse(call)}` is built {len(copies):,} times: building it once before line"
    kept = name or source.fresh_name(function, "constant")
    lone = ["pass"] * (len(loop.body) == 1)
    edits = (
        source.insert(loop.lineno, loop, f"{kept} = {ast.unparse(call)}"),
        source.replace(statement, lone) if name else source.substitute(call, kept),
    )
    return Proposal("hoist", source.file, call.lineno, f"{text} {loop.lineno}", edits, changes)
