"""Translates a module's kernels and device functions to LLVM IR.

A kernel takes one of two forms, and `lockstep` explains which:

- A plain kernel runs a whole block in one call, one thread after another.
- A stepped kernel runs some threads of one warp in a call, each from the same pause to its next
  one. The native scheduler decides which threads go next.
"""

from pytest_devmem.compute.ptx import abi, frames, lockstep
from pytest_devmem.compute.ptx.analysis import Analysis
from pytest_devmem.compute.ptx.body import emit_body
from pytest_devmem.compute.ptx.calls import split_call
from pytest_devmem.compute.ptx.emitter import LOCALS, Emitter
from pytest_devmem.compute.ptx.flow import Block, Loop, control_flow, walk
from pytest_devmem.compute.ptx.instructions.control import function_symbol
from pytest_devmem.compute.ptx.ir import Value, constant
from pytest_devmem.compute.ptx.layout import align_up
from pytest_devmem.compute.ptx.registers import RegisterFile, Stretch
from pytest_devmem.compute.ptx.syntax import Function, Instruction, UnsupportedPtx

_MOST_LOCAL_BYTES = 512 << 10
_MOST_PARAMETER_BYTES = 32 << 10
# Every call takes some of the kernel's stack, so that endless recursion runs out of it.
_SMALLEST_FRAME = 256


def translate(analysis: Analysis) -> str:
    """Return the LLVM IR of a module.

    Raises:
        PtxSyntaxError: An instruction has operands that do not fit it.
        UnsupportedPtx: A kernel, or a function that it calls, uses something that is not served.
    """
    try:
        return _module(analysis)
    except RecursionError:
        raise UnsupportedPtx("a kernel with loops or calls nested hundreds deep") from None


def _module(analysis: Analysis) -> str:
    declarations = dict(frames.DECLARATIONS)
    definitions = []
    callees: list[Function] = []
    for index, kernel in enumerate(analysis.kernels):
        emitter = Emitter(analysis, kernel, declarations)
        definitions += _kernel(emitter, index)
        callees += (new for new in dict.fromkeys(emitter.callees) if new not in callees)
    for function in callees:
        emitter = Emitter(analysis, function, declarations)
        definitions.append(_device_function(emitter))
        callees += (new for new in dict.fromkeys(emitter.callees) if new not in callees)
    return "\n".join([*definitions, *declarations.values(), ""])


def _kernel(e: Emitter, index: int) -> list[str]:
    """Return the definitions of a kernel's code and of its `KernelShape`."""
    flow, pauses = _plan(e.analysis, e.function)
    registers = emit_body(e, flow, pauses)
    local_size = align_up(e.locals.size, e.locals.align)
    if local_size > _MOST_LOCAL_BYTES or e.parameters.size > _MOST_PARAMETER_BYTES:
        raise UnsupportedPtx("a kernel with more local memory or parameters than a card allows")
    e.prologue.append(_alias("%stack", e.launch_field("stack")))
    symbol = abi.entry_symbol(index)
    if pauses:
        code = _stepped_kernel(e, symbol, registers, local_size)
    else:
        code = [_plain_kernel(e, symbol, registers)]
    shape = [
        registers.thread_size if pauses else 0,
        local_size,
        min(align_up(e.shared.size, 1024), 1 << 30),
        int(e.analysis.cpu_flushes),
        len(e.function.parameters),
        *(n for each in e.function.parameters for n in (e.parameters.place(each), each.size)),
    ]
    numbers = ", ".join(f"i32 {number}" for number in shape)
    return [*code, f"@{abi.shape_symbol(index)} = constant [{len(shape)} x i32] [{numbers}]"]


def _alias(name: str, pointer: Value) -> str:
    return f"{name} = getelementptr i8, {pointer}, i64 0"


def _render(e: Emitter, registers: RegisterFile, stretches: list[Stretch]) -> frames.Body:
    slots, code = registers.render(stretches)
    return frames.Body([*slots, *e.prologue], code, sorted(e.access_sizes))


def _plain_kernel(e: Emitter, symbol: str, registers: RegisterFile) -> str:
    setup = e.lines = []
    for axis in "xyz":
        e.set_thread_field(f"tid.{axis}", Value("i32", f"%{axis}"))
    e.set_thread_field("index", Value("i32", "%index"))
    setup.append(_alias(LOCALS.text, e.launch_field("locals")))
    block = [e.launch_field(f"ntid.{axis}").text for axis in "xyz"]
    return frames.plain_kernel(symbol, _render(e, registers, e.stretches), "\n".join(setup), block)


def _stepped_kernel(e: Emitter, symbol: str, registers: RegisterFile, local_size: int) -> list[str]:
    lines = e.lines = []
    distance = e.binary("mul", e.thread_field("index"), local_size)
    lines.append(_alias(LOCALS.text, e.offset(e.launch_field("locals"), distance)))
    setup = "\n".join(lines)
    positions = {label: position for position, label in enumerate(["start", *e.resumptions])}
    definitions, table = [], [""] * len(positions)
    for number, part in enumerate(_parts(e.stretches)):
        name = f"{symbol}_part_{number}"
        entries = {positions[each.label]: each.label for each in part if each.label in positions}
        for position in entries:
            table[position] = name
        body = _render(e, registers, part)
        definitions.append(frames.stepped_part(name, body, setup, registers.thread_size, entries))
    return [*definitions, frames.stepped_kernel(symbol, table)]


def _parts(stretches: list[Stretch]) -> list[list[Stretch]]:
    """Group the stretches that branches connect, so that only pauses lie between the groups.

    Each group becomes a function with its own loop over the lanes. That is much quicker than one
    loop in which every lane must first jump to its place.
    """
    neighbours: dict[str, list[str]] = {each.label: [] for each in stretches}
    for stretch in stretches:
        for label in () if stretch.pauses else stretch.successors:
            neighbours[stretch.label].append(label)
            neighbours[label].append(stretch.label)
    parts: list[list[Stretch]] = []
    part_of: dict[str, list[Stretch]] = {}
    for stretch in stretches:
        if stretch.label not in part_of:
            parts.append([])
            pending = [stretch.label]
            while pending:
                if (label := pending.pop()) not in part_of:
                    part_of[label] = parts[-1]
                    pending += neighbours[label]
        part_of[stretch.label].append(stretch)
    return parts


def _device_function(e: Emitter) -> str:
    function = e.function
    if any(instruction.opcode == "exit" for instruction in function.instructions()):
        raise UnsupportedPtx("exit in a function that is recursive or is called through a pointer")
    registers = emit_body(e, control_flow(function, lambda callee: False), None)
    setup = e.lines = []
    frame = e.cast("ptrtoint", Value("ptr", "%frame"), "i64")
    padding = e.binary("and", e.binary("sub", constant("i64", 0), frame), e.locals.align - 1)
    setup.append(_alias(LOCALS.text, e.offset(Value("ptr", "%frame"), padding)))
    stack = e.offset(LOCALS, max(e.locals.size, _SMALLEST_FRAME))
    setup.append(_alias("%stack", stack))
    with e.rarely(e.compare("ugt", stack, e.launch_field("stack_end"))):
        e.fault(abi.Fault.STACK_OVERFLOW)
    e.burn_fuel()
    e.prologue += setup
    body = _render(e, registers, e.stretches)
    passed_count = len(function.results + function.parameters)
    return frames.device_function(function_symbol(e, function), body, passed_count)


def _plan(
    analysis: Analysis, kernel: Function
) -> tuple[list[Block | Loop], lockstep.Pauses | None]:
    """Return a kernel's control flow, and its pauses if it must be stepped."""
    calls, accesses = analysis.calls, analysis.accesses[kernel]

    def instructions_of(start: Function) -> list[Instruction]:
        return [each for function in calls.reachable(start) for each in function.instructions()]

    stepped = lockstep.may_communicate(accesses, aliased=analysis.aliased)
    stepped = stepped or any(map(lockstep.synchronizes, instructions_of(kernel)))
    footprints = lockstep.footprints(accesses)

    # Only the kernel's own code can pause or end the thread, so functions that do are inlined.
    def inline(function: Function) -> bool:
        return not calls.is_recursive(function) and any(
            each.opcode == "exit" or lockstep.synchronizes(each) or (stepped and each in footprints)
            for each in instructions_of(function)
        )

    flow = control_flow(kernel, inline)
    items = list(walk(flow))
    if not stepped and not any(isinstance(item, Loop) and lockstep.polls(item) for item in items):
        return flow, None
    for block in items:
        for each in block.instructions if isinstance(block, Block) else ():
            targets = calls.targets(split_call(each)) if each.opcode == "call" else []
            if any(inner in footprints for target in targets for inner in instructions_of(target)):
                footprints[each] = lockstep.EVERYTHING
    return flow, lockstep.plan_pauses(flow, footprints)
