"""float32 inputs that gave a float64 result.

This is the one change that alters results, and its text says so. It leaves every other dtype alone.
"""

import ast
from collections.abc import Iterator

from pytest_devmem.model.locations import Location
from pytest_devmem.profiler.advice.finding import Obstacle, Proposal, living
from pytest_devmem.profiler.advice.flow import Flow, Flows
from pytest_devmem.profiler.advice.program import TracedRun, require_all_uses_seen
from pytest_devmem.profiler.advice.source import is_plain, operands, quoted
from pytest_devmem.profiler.advice.values import Hazard
from pytest_devmem.profiler.advice.vocabulary import CONVERSIONS
from pytest_devmem.profiler.trace import READ, Buffer, Moment, Step


def _promotes(step: Step) -> bool:
    widened = step.category == "elementwise" and step.output and step.output.dtype == "float64"
    return bool(widened) and any(array.dtype == "float32" and array.shape for array in step.inputs)


def _is_wide(buffer: Buffer) -> bool:
    return buffer.array is not None and buffer.array.dtype == "float64"


def _follows_its_inputs(program: TracedRun, index: int) -> bool:
    """Is the result's dtype decided by arrays alone? A NumPy scalar would promote again, unseen."""
    step = program.trace.steps[index]
    node = program.node(step.location)
    is_ufunc = node and program.ufunc_at(program.source(step.location.file), node)
    if is_ufunc or (step.name == "matmul" and not step.composite):
        literal = [isinstance(getattr(n, "operand", n), ast.Constant) for n in operands(node)]
        return literal.count(False) == len(step.inputs)
    plain = "dtype" not in ast.unparse(node) if node else False
    return plain and not step.composite and step.name in ("sum", "max", "min", "copy", "cumsum")


def _narrowed(program: TracedRun, place: Location) -> list[Buffer] | None:
    """The buffers that would halve, or None if that cannot be told."""
    narrow: dict[int, Buffer] = {}
    for index, step in enumerate(program.trace.steps):
        if step.name == "other" and step.location == place:
            continue
        made = [buffer for buffer in program.made_by(index) if _is_wide(buffer)]
        if step.location == place and not _promotes(step):
            return None  # the edit would change this call too
        if step.location != place:
            reads = [b for b, flags in program.used_by[index] if flags & READ]
            narrowed = sum(id(buffer) in narrow for buffer in reads)
            if not narrowed or sum(buffer.size for buffer in made) < program.trace.peak // 1000:
                continue
            wide = sum(array.dtype == "float64" for array in step.inputs)
            if narrowed < wide or not _follows_its_inputs(program, index):
                return None
        elif not made:
            return None  # it reused a float64 temporary, which the edit would stop
        narrow |= {id(buffer): buffer for buffer in made}
    return list(narrow.values())


def _test(flow: Flow, node: ast.expr, ops: list[Step], module: str) -> str | None:
    """An expression that is true only for the dtypes that were promoted in this run."""
    parts = operands(node)
    sorts = {tuple(array.dtype == "float32" for array in op.inputs) for op in ops}
    is_single = sorts.pop()
    if sorts or len(parts) != 2:
        return None
    if len(is_single) == 1:  # the other operand is a NumPy scalar, which the trace does not list
        scalars = [part for part in parts if not isinstance(part, ast.Name)]
        is_single = tuple(part not in scalars for part in parts)
    if is_single.count(True) != 1:
        return None
    single, other = parts if is_single[0] else reversed(parts)
    if not isinstance(single, ast.Name):
        return None
    test = f"{single.id}.dtype == 'f4'"
    if flow.values[other].kinds <= set("bif"):
        return test
    both = f"{module}.result_type({single.id}, {ast.unparse(other)})"
    return f"{test} and {both} == 'f8'" if is_plain(other) else None


def promotion(flows: Flows, buffer: Buffer, moment: Moment) -> Iterator[Proposal]:
    """Proposes float32 for the op that made `buffer` wide, or made one of its inputs so."""
    program = flows.program
    index = _promoting_step(program, buffer)
    if index is None:
        return
    place = program.trace.steps[index].location
    source, node = program.source(place.file), program.node(place)
    ufunc = program.ufunc_at(source, node) if node else None
    function = source.function(node) if node else None
    if not isinstance(node, ast.expr) or not ufunc or not function:
        return
    flow = flows.of(source, function)
    buffers = _narrowed(program, place) if node in flow.values else None
    if not buffers:
        return
    module = program.module_at(source, function, source.statement(node))
    test = _test(flow, node, program.ops_at(source, node), module)
    if not test:
        return
    for narrowed in buffers:
        _require_known_readers(flows, narrowed)
    arguments = ", ".join(map(ast.unparse, operands(node)))
    call = f"{module}.{ufunc}({arguments}, dtype='f4' if {test} else None)"
    changes = [change for b in buffers for change in living(-(b.size // 2), b.start, b.end)]
    text = f"float32 input gives a float64 result: if float32 is precise enough, `{call}`"
    edits = (source.substitute(node, call),)
    yield Proposal("promotion", source.file, node.lineno, text, edits, changes, frozenset([node]))


def _require_known_readers(flows: Flows, buffer: Buffer) -> None:
    """Code that cannot be read may depend on getting float64."""
    require_all_uses_seen(buffer)
    hazards = [Hazard.ESCAPED, Hazard.LENT]
    for function, (source, nodes) in flows.program.origins(buffer).items():
        flow = flows.of(source, function)
        if why := flow.heap.hazard(nodes, *hazards):
            raise Obstacle(why)
        for call in flow.values:
            name = getattr(getattr(call, "func", None), "attr", "")
            if name in CONVERSIONS and nodes & flow.heap.reach(flow.values[call].origins):
                raise Obstacle(f"{quoted(call)} may depend on its dtype")
        if not flow.gives_to_caller(nodes):
            break
        hazards = [Hazard.ESCAPED]  # Libraries take a result of either width.


def _promoting_step(program: TracedRun, buffer: Buffer) -> int | None:
    """Follows a float64 buffer back through elementwise ops, to the one that had float32 input."""
    while _is_wide(buffer) and buffer.step >= 0:
        step = program.trace.steps[buffer.step]
        if _promotes(step):
            return buffer.step
        if step.category != "elementwise":
            break
        inputs = [b for b, flags in program.used_by[buffer.step] if flags & READ and _is_wide(b)]
        earlier = [b for b in inputs if b.step < buffer.step]
        if not earlier:
            break
        buffer = max(earlier, key=lambda b: b.size)
    return None
