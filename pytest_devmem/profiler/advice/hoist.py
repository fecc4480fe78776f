"""The same constant, built or uploaded again in each round of a loop.

One copy can serve if the arguments cannot change during the loop, and if every use of the array is
known only to read it.
"""

import ast
import itertools
from collections.abc import Iterator

from pytest_devmem.profiler.advice.finding import Edit, Obstacle, Proposal, living
from pytest_devmem.profiler.advice.flow import Flow, Flows
from pytest_devmem.profiler.advice.names import Names
from pytest_devmem.profiler.advice.program import TracedRun, require_all_uses_seen
from pytest_devmem.profiler.advice.source import Loop, may_jump, quoted, target_name, with_name
from pytest_devmem.profiler.advice.values import Form, Hazard
from pytest_devmem.profiler.advice.vocabulary import CONSTRUCTORS, DEVICE_SWITCHES, METADATA
from pytest_devmem.profiler.trace import WRITE, Buffer, Change, Moment

_BUILDERS = (CONSTRUCTORS - {"empty"}) | {"array", "asarray"}
_CHANGES = (Hazard.ESCAPED, Hazard.LENT, Hazard.WRITTEN)
_SIMPLE = (ast.Constant, ast.Tuple, ast.List, ast.BinOp, ast.UnaryOp, ast.Subscript)


def hoist(flows: Flows, buffer: Buffer, moment: Moment) -> Iterator[Proposal]:
    """Proposes to build `buffer` once, if a loop builds it in each round."""
    program = flows.program
    source, call = program.source(buffer.location.file), program.node(buffer.location)
    if not isinstance(call, ast.Call) or program.array_function(source, call.func) not in _BUILDERS:
        return
    function, loop, statement = source.function(call), source.loop(call), source.statement(call)
    if not function or not loop or statement not in loop.body:
        return
    if not (source.is_evaluated_first(call) and all(map(source.stands_alone, (statement, loop)))):
        return
    flow = flows.of(source, function)
    if call not in flow.values:
        return
    names = program.names(source)
    for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
        if not _is_invariant(program, flow, loop, argument):
            return
    if any(getattr(node, "attr", None) in DEVICE_SWITCHES for node in ast.walk(loop)):
        raise Obstacle("one copy cannot serve every round: the loop may change the device")
    if why := flow.heap.hazard([call], *_CHANGES):
        raise Obstacle(f"one copy cannot serve every round: {why}")
    if flow.gives_to_caller({call}):
        raise Obstacle("one copy cannot serve every round: the caller gets it")
    groups = program.buffers_from(function, {call})
    copies = [b for group in groups for b in group if b.size == buffer.size]
    for copy in copies:
        require_all_uses_seen(copy)
        if any(use.flags & WRITE and use.step != copy.step for use in copy.uses):
            raise Obstacle("one copy cannot serve every round: it is written")
    if len(copies) < 2 or len(copies) != len(program.steps_under(source, call)):
        return

    target = target_name(statement) if getattr(statement, "value", None) is call else None
    is_own = target not in flow.captured | flow.live.before[loop]
    keeps_name = target and is_own and len(names.bound_in(function)[target]) == 1
    name = target if target and keeps_name else source.fresh_name(function, "constant")
    build = f"{name} = {ast.unparse(call)}"
    rest = [] if keeps_name else [with_name(statement, call, name)]
    # Arguments that are only valid when the loop runs must not be evaluated when it does not.
    is_early = _reaches(names, loop, statement) and not source.loop(loop)
    edits: tuple[Edit, ...]
    if is_early:
        how = f"`{build}` before line {loop.lineno}"
        if not rest and len(loop.body) == 1:
            rest = ["pass"]
        edits = source.insert(loop.lineno, loop, build), source.replace(statement, rest)
    else:
        how = f"`{name} = None` before line {loop.lineno}, and `if {name} is None: {build}` here"
        lines = [f"if {name} is None:", f"    {build}", *rest]
        edits = source.insert(loop.lineno, loop, f"{name} = None"), source.replace(statement, lines)
    text = f"{quoted(call)} is built {len(copies):,} times: building it once, with {how},"
    changes = _changes(program, flow, loop, copies, is_early=is_early)
    yield Proposal("hoist", source.file, call.lineno, text, edits, changes, frozenset([call]))


def _is_invariant(program: TracedRun, flow: Flow, loop: Loop, node: ast.expr) -> bool:
    """True if `node` has the same value in every round."""
    if isinstance(node, _SIMPLE):
        parts = (part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr))
        return all(_is_invariant(program, flow, loop, part) for part in parts)
    if program.array_function(flow.source, node) or program.names(flow.source).builtin(node):
        return True  # such as `np.float32` or `float`
    variable = node.value if isinstance(node, ast.Attribute) and node.attr in METADATA else node
    if not isinstance(variable, ast.Name) or variable.id in flow.captured:
        return False
    bindings = program.names(flow.source).bound_in(flow.function).get(variable.id, [])
    if any(flow.source.is_within(binding, loop) for binding in bindings):
        return False
    value = flow.values[variable]
    if value.form is Form.NUMBER:
        return True
    hazards = _CHANGES if variable is node else (Hazard.ESCAPED, Hazard.LENT)
    if flow.heap.hazard(flow.heap.reach(value.origins), *hazards):
        return False
    return value.form is Form.NEW or _changes_only_its_own(program, flow, loop)


def _changes_only_its_own(program: TracedRun, flow: Flow, loop: Loop) -> bool:
    """True if the loop cannot change an argument or a global, under whatever name."""
    bindings = program.names(flow.source).bound_in(flow.function)
    for node in ast.walk(loop):
        if node in flow.heap.impure:
            return False
        written: ast.expr | None = None
        if isinstance(node, (ast.Subscript, ast.Attribute)):
            written = None if isinstance(node.ctx, ast.Load) else node.value
        elif isinstance(node, ast.keyword) and node.arg == "out":
            written = node.value
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            starts = [flow.source.parent[binding] for binding in bindings[node.target.id]]
            values = [getattr(s, "value", s) for s in starts if not isinstance(s, ast.AugAssign)]
            is_total = values and all(isinstance(value, ast.Constant) for value in values)
            written = None if is_total else node.target
        if written in flow.values and flow.values[written].form not in (Form.NEW, Form.NUMBER):
            return False
    return True


def _reaches(names: Names, loop: Loop, statement: ast.stmt) -> bool:
    """True if the loop has a first round, which comes to `statement`."""
    rounds = getattr(loop, "iter", None)
    if not isinstance(rounds, ast.Call) or names.builtin(rounds.func) != "range":
        return False
    count = getattr(rounds.args[0], "value", None) if len(rounds.args) == 1 else None
    has_rounds = isinstance(count, int) and count > 0
    return has_rounds and not may_jump(loop.body[: loop.body.index(statement)])


def _changes(
    program: TracedRun, flow: Flow, loop: Loop, copies: list[Buffer], *, is_early: bool
) -> list[Change]:
    """Each run of the loop has one copy, which lives until the next run or the function's end."""
    inside = set(ast.walk(loop))
    positions = enumerate(program.positions(flow.function))
    groups = itertools.groupby(positions, lambda pair: pair[1] in inside)
    runs = [[index for index, _ in group] for is_inside, group in groups if is_inside]
    starts = [*(program.tick_of(run[0]) for run in runs), program.trace.length]
    made = {copy.step: copy for copy in copies}
    changes = [change for b in copies for change in living(-b.size, b.start, b.end)]
    for number, run in enumerate(runs):
        if mine := [made[index] for index in run if index in made]:
            kept = min(program.return_after(flow.function, mine[0].start), starts[number + 1])
            end = max(kept, *(copy.end for copy in mine))
            changes += living(mine[0].size, starts[number] if is_early else mine[0].start, end)
    return changes
