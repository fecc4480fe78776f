"""Variables that hold an array at the peak, though nothing reads them again.

Letting go of them is safe if no path reads them, and if no code that cannot be read has seen the
array, since such code might keep its bare address.
"""

import ast
import bisect
import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from pytest_devmem.profiler.advice.expressions import Variables
from pytest_devmem.profiler.advice.finding import LEAST_GAIN, Obstacle, Proposal, living
from pytest_devmem.profiler.advice.flow import Flow, Flows
from pytest_devmem.profiler.advice.liveness import Names, replaced
from pytest_devmem.profiler.advice.names import own_nodes
from pytest_devmem.profiler.advice.program import TracedRun, require_all_uses_seen
from pytest_devmem.profiler.advice.source import last_line, may_jump
from pytest_devmem.profiler.advice.values import Hazard
from pytest_devmem.profiler.trace import Buffer, Change, Moment

_MOST_DROPPED = 16


class _Gap(NamedTuple):
    """A place for a new line, just before or after `statement`."""

    statement: ast.stmt
    is_after: bool
    variables: Variables
    live: Names


def free_earlier(flows: Flows, buffer: Buffer, moment: Moment) -> Iterator[Proposal]:
    """Proposes a line at each place where the variables that hold `buffer` could let go of it."""
    require_all_uses_seen(buffer)
    flow, at_peak, nodes = _holder(flows, buffer, moment)
    names = flow.holders(flow.before.get(at_peak, {}), nodes, as_run=True)
    if not names and any(flow.source.is_within(node, at_peak) for node in nodes):
        raise Obstacle(f"line {at_peak.lineno} is still working on it")
    if why := _held_elsewhere(flows, flow, buffer, at_peak):
        raise Obstacle(why)
    if not names:
        raise Obstacle(f"no variable of `{flow.function.name}` is known to hold it")
    if needed := [name for name in names if name in flow.live.before[at_peak]]:
        raise Obstacle(f"`{needed[0]}` is still needed{_next_read(flow, needed[0], at_peak)}")

    obstacle = Obstacle(f"there is no place before the peak to let go of `{names[0]}`")
    proposed = False
    for gap in _gaps(flow, frozenset(names), at_peak):
        held = flow.holders(gap.variables, nodes, as_run=True)
        if held and not gap.live.intersection(held):
            try:
                alone = _proposal(flows, flow, gap, held)
            except Obstacle as found:
                obstacle = found
                continue
            proposed = True
            yield alone
            yield from _with_other_dead_variables(flows, flow, gap, held, moment)
    if not proposed:
        raise obstacle


def _holder(flows: Flows, buffer: Buffer, moment: Moment) -> tuple[Flow, ast.stmt, set[ast.AST]]:
    """The innermost running call with a variable for `buffer`, or else the one that made it.

    Its current statement, and its expressions that gave the buffer, come with it.
    """
    program, found = flows.program, None
    running = program.frames(moment.step)
    for function, (source, nodes) in program.origins(buffer).items():
        if function not in running or program.return_after(function, buffer.start) <= moment.tick:
            continue
        flow, statement = flows.of(source, function), source.statement(running[function].node)
        if flow.holders(flow.before.get(statement, {}), nodes, as_run=True):
            return flow, statement, nodes
        found = found or (flow, statement, nodes)
    if found is None:
        raise Obstacle("no variable of a function that is running at the peak is known to hold it")
    return found


def _with_other_dead_variables(
    flows: Flows, flow: Flow, gap: _Gap, held: list[str], moment: Moment
) -> Iterator[Proposal]:
    """One line can let go of all that is dead at the gap, and is still live at the peak."""
    names = set(held)
    large = (
        b for b in moment.live[:_MOST_DROPPED] if b.size >= LEAST_GAIN * flows.program.trace.peak
    )
    for buffer in large:
        origin = flows.program.origins(buffer).get(flow.function)
        more = flow.holders(gap.variables, origin.nodes, as_run=True) if origin else []
        if not names.issuperset(more) and not gap.live.intersection(more):
            with contextlib.suppress(Obstacle):
                changes = _proposal(flows, flow, gap, more).changes
                if sum(size for tick, size in changes if tick <= moment.tick) < 0:
                    names.update(more)
    if len(names) > len(held):
        with contextlib.suppress(Obstacle):
            yield _proposal(flows, flow, gap, [name for name in gap.variables if name in names])


def _next_read(flow: Flow, name: str, start: ast.stmt) -> str:
    nodes = (node for node in own_nodes(flow.function) if isinstance(node, ast.Name))
    lines = [n.lineno for n in nodes if n.id == name and isinstance(n.ctx, ast.Load)]
    later = [line for line in lines if line >= start.lineno]
    return f" at line {min(later or lines)}" if lines else ""


def _held_elsewhere(flows: Flows, flow: Flow, buffer: Buffer, statement: ast.stmt) -> str | None:
    """Says why the buffer might outlive the variables of `flow` that hold it."""
    program = flows.program
    for function, (source, nodes) in program.origins(buffer).items():
        where = statement if function is flow.function else function
        if why := flows.of(source, function).held_out_of_sight(nodes, where, as_run=True):
            is_near = source.function(program.node(buffer.location) or function) is function
            return why if is_near else flows.of(source, function).located(why)
        if function is flow.function:
            break
    if buffer.end > program.return_after(flow.function, buffer.start):
        return f"it is still held after `{flow.function.name}` returns"
    if buffer.end == program.trace.length:  # so nothing shows that a library has let go of it
        return flow.heap.hazard(nodes, Hazard.LENT, as_run=True)
    return None


def _gaps(flow: Flow, names: Names, at_peak: ast.stmt) -> Iterator[_Gap]:
    """After each statement that may be the last to need the variables, and just before the peak."""
    live, source = flow.live, flow.source
    for statement, variables in flow.after.items():
        ends_use = names & (live.before[statement] | replaced(statement)) - live.after[statement]
        if ends_use and source.stands_alone(statement):
            yield _Gap(statement, True, variables, live.after[statement])
    if source.stands_alone(at_peak) and not getattr(at_peak, "decorator_list", None):
        yield _Gap(at_peak, False, flow.before[at_peak], live.before[at_peak])


def _proposal(flows: Flows, flow: Flow, gap: _Gap, names: list[str]) -> Proposal:
    source, statement = flow.source, gap.statement
    roots = {origin for name in names for origin in gap.variables[name].origins}
    dropped = flow.heap.reach(roots, as_run=True)
    if why := flow.heap.foreign(roots) or flow.heap.hazard(dropped, Hazard.ESCAPED, as_run=True):
        raise Obstacle(why)

    if all(_can_delete(flow, gap, name) for name in names):
        code = f"del {', '.join(names)}"
    else:
        code = f"{' = '.join(names)} = None"
    line = last_line(statement) if gap.is_after else statement.lineno
    subject = f"`{'`, `'.join(names)}` {'is' if len(names) == 1 else 'are'}"
    loop = source.loop(statement)
    is_renewed = loop and set(names) <= _assigned_in(loop.body)
    if not gap.is_after:
        earlier = source.siblings(statement)[: source.siblings(statement).index(statement)]
        is_stale = is_renewed and not _assigned_in(earlier).intersection(names)
        state = "kept from the previous round of the loop" if is_stale else "no longer needed"
        text = f"{subject} {state}: `{code}` before this line"
    elif is_renewed:
        text = f"{subject} kept into the next round of the loop: `{code}` after this line"
    else:
        text = f"{subject} not used after this line: `{code}`"
    edit = source.insert(line + gap.is_after, statement, code)
    changes = _changes(flows, flow, gap, set(names), dropped)
    return Proposal("free_earlier", source.file, line, text, (edit,), changes, frozenset(dropped))


def _assigned_in(block: list[ast.stmt]) -> Names:
    return frozenset().union(*map(replaced, block))


def _can_delete(flow: Flow, gap: _Gap, name: str) -> bool:
    """`del` fails on a variable with no value, here, in the next round or at another `del`."""
    source = flow.source
    bindings = (node for node in own_nodes(flow.function) if getattr(node, "id", None) == name)
    if any(isinstance(getattr(node, "ctx", None), ast.Del) for node in bindings):
        return False
    siblings = source.siblings(gap.statement)
    earlier = siblings[: siblings.index(gap.statement) + gap.is_after]
    renewed = not source.loop(gap.statement) or name in _assigned_in(earlier)
    return gap.variables[name].bound and renewed


def _changes(
    flows: Flows, flow: Flow, gap: _Gap, names: set[str], dropped: set[ast.AST]
) -> list[Change]:
    """Frees each buffer that only these variables held, when the run next passed the gap."""
    program, function = flows.program, flow.function
    passes = _passes(program, flow, gap)
    changes: list[Change] = []
    for group in program.buffers_from(function, dropped):
        freeable = False
        for buffer in group:
            _, start, end, _, uses, _, _, _ = buffer
            tick = passes[bisect.bisect_right(passes, uses[-1].tick if uses else start)]
            if tick >= end or end > program.return_after(function, start):
                continue
            if not freeable:  # The first that could go earlier speaks for its group.
                nodes = program.origins(buffer)[function].nodes
                holders = set(flow.holders(gap.variables, nodes, as_run=True))
                if not holders <= names or _held_elsewhere(flows, flow, buffer, gap.statement):
                    break
                freeable = True
            require_all_uses_seen(buffer)
            changes += living(-buffer.size, tick, end)
    return changes


def _passes(program: TracedRun, flow: Flow, gap: _Gap) -> list[int]:
    """The first tick of each step that the run can only have reached through the gap."""
    block = flow.source.siblings(gap.statement)
    cut = block.index(gap.statement) + gap.is_after
    place_of = {node: place for place, each in enumerate(block) for node in ast.walk(each)}
    falls_through = [not may_jump(block[place:cut]) for place in range(cut)]
    places = [place_of.get(node, -1) if node else -1 for node in program.positions(flow.function)]
    ticks = []
    for index, (was, now) in enumerate(itertools.pairwise([*places, -1]), 1):
        if was != now:
            arrived = now >= cut and (was < cut or was > now)
            if arrived or (0 <= was < cut and now < was and falls_through[was]):
                ticks.append(program.tick_of(index))
    return [*ticks, program.trace.length]
