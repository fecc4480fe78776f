"""Calls and traps. Branches and returns are part of the control flow, which `flow` builds."""

from pytest_devmem.compute.ptx import abi
from pytest_devmem.compute.ptx.calls import Call, split_call
from pytest_devmem.compute.ptx.emitter import Emitter
from pytest_devmem.compute.ptx.instructions.table import instruction
from pytest_devmem.compute.ptx.syntax import U64, Function, Instruction, Operand, UnsupportedPtx

# The functions that a driver provides: the native one for each, its result and its parameters.
_SYSTEM_CALLS = {
    "vprintf": ("devmem_printf", "i32", ("ptr", "ptr")),
    "__assertfail": ("devmem_assert_failed", "void", ("ptr", "ptr", "i32", "ptr", "i64")),
}


def function_symbol(e: Emitter, function: Function) -> str:
    """Return the name of a device function's code."""
    return f"function_{e.analysis.layout.function_address(function)}"


@instruction("trap brkpt")
def trap(e: Emitter, op: Instruction) -> None:
    """End the launch with an error."""
    e.fault(abi.Fault.TRAP)


@instruction("call", modifiers="uni")
def call_function(e: Emitter, op: Instruction, *operands: Operand) -> None:
    """Call a function by name or through a pointer. Arguments and results are passed in memory."""
    call = split_call(op)
    if isinstance(call.target, Function):
        if call.target.body is None:
            _call_system(e, call, call.target.name)
        else:
            _call_defined(e, call, call.target)
        return
    address = e.read(call.target, U64)
    unknown, after = e.fresh(), e.fresh()
    labels = {function: e.fresh() for function in e.analysis.calls.targets(call)}
    cases = " ".join(
        f"i64 {e.analysis.layout.function_address(function)}, label %{label}"
        for function, label in labels.items()
    )
    e.lines.append(f"switch {address}, label %{unknown} [{cases}]")
    for function, label in labels.items():
        e.lines.append(f"{label}:")
        _call_defined(e, call, function)
        e.lines.append(f"br label %{after}")
    e.lines.append(f"{unknown}:")
    e.fault(abi.Fault.BAD_JUMP)
    e.lines += ["unreachable", f"{after}:"]


def _call_defined(e: Emitter, call: Call, function: Function) -> None:
    e.callees.append(function)
    passed = "".join(f", {e.variable_pointer(each)}" for each in call.results + call.arguments)
    symbol = function_symbol(e, function)
    e.lines.append(f"call void @{symbol}(ptr %launch, ptr %thread, ptr %stack{passed})")


def _call_system(e: Emitter, call: Call, name: str) -> None:
    if name not in _SYSTEM_CALLS:
        raise UnsupportedPtx(f"the device function {name}")
    symbol, result_type, types = _SYSTEM_CALLS[name]
    if len(call.arguments) != len(types) or len(call.results) != (result_type != "void"):
        raise e.invalid(f"{name} is declared with the wrong parameters")
    pairs = zip(types, call.arguments, strict=True)
    result = e.call(symbol, result_type, *(e.load(t, e.variable_pointer(v)) for t, v in pairs))
    for variable in call.results:
        e.store(result, e.variable_pointer(variable))
