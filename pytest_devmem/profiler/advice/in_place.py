"""Elementwise ops that could write their result over an operand which dies there.

The operand must be an array that the function made and that nothing else can read. The result
must have its dtype, shape and layout in every call. Where the source does not show that, the change
is put under a test of them.
"""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from pytest_devmem.profiler.advice import dtypes
from pytest_devmem.profiler.advice.calls import relation
from pytest_devmem.profiler.advice.dtypes import Other
from pytest_devmem.profiler.advice.finding import Obstacle, Proposal, living
from pytest_devmem.profiler.advice.flow import Flow, Flows
from pytest_devmem.profiler.advice.liveness import reads, replaced
from pytest_devmem.profiler.advice.program import TracedRun, require_all_uses_seen
from pytest_devmem.profiler.advice.source import operands, quoted, sliced, target_name, with_name
from pytest_devmem.profiler.advice.values import Form, Hazard
from pytest_devmem.profiler.trace import READ, RESULT, Buffer, Change, Moment

_SYMBOLS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.Mod: "%"}
_FLOATS = frozenset("f")
_MOST_CHAINS = 16


class _Link(NamedTuple):
    """An op, and the operand that is to take its result."""

    node: ast.expr
    ufunc: str
    operand: ast.expr

    @property
    def other(self) -> ast.expr | None:
        return next((each for each in operands(self.node) if each is not self.operand), None)


class _Run(NamedTuple):
    """One time that a link ran."""

    step: int
    operand: Buffer
    result: Buffer


_Chain = list[_Link]  # in the order in which they run; each takes the result of the one before


def in_place(flows: Flows, buffer: Buffer, moment: Moment) -> Iterator[Proposal]:
    """Proposes the chains of ops that include the buffer's, the simplest changes first."""
    program = flows.program
    node = program.node(buffer.location)
    source = program.source(buffer.location.file)
    function = source.function(node) if node else None
    if not isinstance(node, ast.expr) or not function or not program.ufunc_at(source, node):
        return
    flow = flows.of(source, function)
    if node not in flow.values:
        return
    roots = [node]
    while isinstance(up := source.parent[roots[-1]], ast.expr) and program.ufunc_at(source, up):
        roots.append(up)
    chains = [chain for root in roots for chain in _chains(program, flow, root)]
    chains = [chain for chain in chains if any(link.node is node for link in chain)]
    obstacles = []
    found: dict[bool, list[Proposal]] = {False: [], True: []}
    for chain in sorted(chains, key=len)[:_MOST_CHAINS]:
        try:
            proposal, is_guarded = _proposal(program, flow, chain)
            found[is_guarded].append(proposal)
        except Obstacle as why:
            obstacles.append(f"{quoted(chain[0].operand)} cannot take the result, as {why}")
    if obstacles and not any(found.values()):
        raise Obstacle(obstacles[0])
    yield from found[False] + found[True]


def _chains(program: TracedRun, flow: Flow, node: ast.expr) -> Iterator[_Chain]:
    """Every chain that ends in `node`, and would leave the operands evaluated in their order."""
    ufunc = program.ufunc_at(flow.source, node)
    for operand in operands(node) if ufunc else ():
        link = _Link(node, ufunc or "", operand)
        if flow.values[operand].form is not Form.NUMBER:
            yield [link]
            yield from ([*chain, link] for chain in _chains(program, flow, operand))
        if not flow.is_inert(operand):
            break


def _require_sole_owner(program: TracedRun, flow: Flow, chain: _Chain) -> None:
    """Raises Obstacle unless nothing would see that the chain's first operand was overwritten."""
    first, statement = chain[0].operand, flow.source.statement(chain[0].node)
    value = flow.values[first]
    origins = set(value.origins)
    if flow.heap.reach(origins).intersection(flow.parameters):
        raise Obstacle("it may be the caller's array, or a view of it")
    if why := flow.heap.hazard(origins, Hazard.ESCAPED, Hazard.LENT, Hazard.FOREIGN):
        raise Obstacle(why)
    if value.form is not Form.NEW:
        raise Obstacle("it may be a view, or an array that others hold")
    if why := flow.held_out_of_sight(origins, statement, as_run=False):
        raise Obstacle(why)
    if origins == {first}:  # It is made on the spot, unlike `a`, or `a if test else b`.
        return

    live = flow.live.after[statement] - replaced(statement) | flow.live.on_error[statement]
    # The first op reads its other operand before it writes, unless that is a view of the array.
    other = chain[0].other
    is_apart = other and not origins & flow.heap.reach(flow.values[other].origins)
    is_same = isinstance(other, ast.Name) and other.id == getattr(first, "id", None)
    read_first = {*ast.walk(first), *(ast.walk(other) if other and (is_apart or is_same) else ())}
    for node in ast.walk(statement):
        if node not in read_first and isinstance(node, ast.Name):
            live |= reads(node)
    if isinstance(statement, ast.AugAssign) and isinstance(statement.target, ast.Name):
        live |= {statement.target.id}
    for name in flow.holders(flow.before[statement], origins, as_run=False):
        if name in live:
            raise Obstacle(f"`{name}` is still needed")


def _runs(program: TracedRun, flow: Flow, link: _Link) -> list[_Run]:
    """Raises Obstacle unless the operand matched the result each time that the op ran."""
    origins, runs = flow.values[link.operand].origins, []
    for index in program.steps_under(flow.source, link.node):
        step = program.trace.steps[index]
        if not step.inputs:
            continue
        result = program.result(index)
        read = {id(b): b for b, flags in program.used_by[index] if flags & READ}.values()
        places = ((buffer, program.origins(buffer).get(flow.function)) for buffer in read)
        found = [buffer for buffer, origin in places if origin and origin.nodes & origins]
        if result is None or len(found) != 1:
            raise Obstacle("the trace does not show which block it is")
        position = 0 if operands(link.node)[0] is link.operand else -1
        if step.inputs[position] != step.output or found[0].size != result.size:
            raise Obstacle(f"it is {step.inputs[position]}, and the result is {step.output}")
        if result.step != index and result is not found[0]:
            raise Obstacle("NumPy already reuses the other operand")
        require_all_uses_seen(found[0])
        runs.append(_Run(index, found[0], result))
    return runs


def _tests(program: TracedRun, flow: Flow, chain: _Chain, name: str) -> list[str]:
    """What must be true of the variable `name` for each result to be just like it."""
    array = flow.values[chain[0].operand]
    kinds, tests = array.kinds, []
    # CuPy's results are in C order. NumPy's follow their operands, or C order where those differ.
    keeps_layout = program.trace.on_host or array.c_order
    for link in chain:
        ops, second = program.ops_at(flow.source, link.node), Other.ABSENT
        if link.other:
            other = flow.values[link.other]
            second = relation(array, other, link.other)
            keeps_layout &= other.leaves_layout_of(array)
            unknown = ["dtype"] if second is Other.UNKNOWN else []
            if not other.broadcasts_to(array):
                unknown.append("shape")
            # The test must hold in this run, or the gain would not be had.
            matched = all(op.inputs == (op.output, op.output) for op in ops)
            whole = sliced(link.other) or link.other
            if unknown and matched and flow.is_inert(link.other) and isinstance(whole, ast.Name):
                if other.form is not Form.NEW:
                    tests.append(f"type({whole.id}) is type({name})")
                tests += [f"{ast.unparse(link.other)}.{each} == {name}.{each}" for each in unknown]
                second, unknown = Other.SAME_DTYPE, []
            if unknown:
                raise Obstacle(
                    f"{quoted(link.other)} could change its {unknown[0]} in another call"
                )
        kept = dtypes.kept(link.ufunc, second)
        if not kinds <= kept:
            dtype = ops[0].output.dtype if ops[0].output else ""
            if not all(op.output and op.output.dtype.startswith("float") for op in ops):
                raise Obstacle(f"{link.ufunc} keeps {dtype}, but would not keep every dtype")
            kinds = _FLOATS
            tests.insert(0, f"{name}.dtype.kind == 'f'")
    if not keeps_layout:
        tests.append(f"{name}.flags.c_contiguous")
    return list(dict.fromkeys(tests))


def _rewritten(program: TracedRun, flow: Flow, link: _Link, name: str) -> str:
    """The op, writing to `name`. Its operands keep their order, which matters for objects."""
    node, source = link.node, flow.source
    arguments = [name if each is link.operand else ast.unparse(each) for each in operands(node)]
    if isinstance(node, ast.BinOp) and node.left is link.operand:
        return f"{name} {_SYMBOLS[type(node.op)]}= {arguments[1]}"
    if isinstance(node, ast.Call) and program.array_function(source, node.func):
        function = ast.unparse(node.func)
    else:
        module = program.module_at(source, flow.function, source.statement(node))
        function = f"{module}.{link.ufunc}"
    return f"{function}({', '.join(arguments)}, out={name})"


def _proposal(program: TracedRun, flow: Flow, chain: _Chain) -> tuple[Proposal, bool]:
    """Also says whether the change is under a test."""
    source, first, root = flow.source, chain[0].operand, chain[-1].node
    statement = source.statement(root)
    if not source.is_evaluated_first(root, flow.is_inert) or not source.stands_alone(statement):
        raise Obstacle(f"line {statement.lineno} cannot be split without changing its order")
    _require_sole_owner(program, flow, chain)
    runs = [_runs(program, flow, link) for link in chain]

    is_whole = getattr(statement, "value", None) is root
    target = target_name(statement) if is_whole else None
    unavailable = flow.captured | flow.live.on_error[statement] | set(flow.before[statement])
    if isinstance(first, ast.Name):
        name, start = first.id, []
    else:
        is_free = target and target not in unavailable
        name = target if target and is_free else source.fresh_name(flow.function, "result")
        start = [f"{name} = {ast.unparse(first)}"]
    is_temporary = bool(start) and name != target
    tests = _tests(program, flow, chain, name)

    change = [_rewritten(program, flow, link, name) for link in chain]
    change += [] if name == target else [with_name(statement, root, name)]
    end = [f"del {name}"] if is_temporary and not isinstance(statement, ast.Return) else []
    lines = [*start, *change, *end]
    shown = ["; ".join(lines)]
    if tests:
        test, as_before = f"if {' and '.join(tests)}:", with_name(statement, first, name)
        branches = [test, *(f"    {line}" for line in change), "else:", f"    {as_before}"]
        lines = [*start, *branches, *end]
        shown = [*start, f"{test} {'; '.join(change)}", f"else: {as_before}", *end]
    text = f"{quoted(first)} can take the result: `{'`, `'.join(shown)}`"
    changes = _merged(runs, _statement_ends(program, flow, root, runs[-1]))
    edits = (source.replace(statement, lines),)
    subject = frozenset([statement])
    proposal = Proposal("in_place", source.file, statement.lineno, text, edits, changes, subject)
    return proposal, bool(tests)


def _statement_ends(
    program: TracedRun, flow: Flow, root: ast.expr, runs: list[_Run]
) -> dict[int, int]:
    """For each result, by its id, the tick up to which the new variable keeps it."""
    positions = program.positions(flow.function)
    rest = set(ast.walk(flow.source.statement(root))) - set(ast.walk(root))
    ends = {}
    for step, _, result in runs:
        index = step + 1
        while index < len(positions) and positions[index] in rest:
            if any(b is result and flags & RESULT for b, flags in program.used_by[index]):
                raise Obstacle(
                    "NumPy reuses the result for the next op, but not once it has a name"
                )
            index += 1
        ends[id(result)] = program.tick_of(index)
    return ends


def _merged(runs: list[list[_Run]], kept_until: dict[int, int]) -> list[Change]:
    """Each operand and the results that are written over it become one block."""
    groups: dict[int, dict[int, Buffer]] = {}
    for _, operand, result in sorted((run for link in runs for run in link), key=lambda r: r.step):
        group = groups[id(result)] = groups.setdefault(id(operand), {id(operand): operand})
        group[id(result)] = result
    changes: list[Change] = []
    for group in {id(group): group for group in groups.values()}.values():
        buffers = list(group.values())
        end = max(max(buffer.end, kept_until.get(id(buffer), 0)) for buffer in buffers)
        changes += living(buffers[0].size, buffers[0].start, end)
        for buffer in buffers:
            changes += living(-buffer.size, buffer.start, buffer.end)
    return changes
