"""Who calls whom, and which variables each function names."""

from typing import NamedTuple

from pytest_devmem.compute.ptx.syntax import (
    Function,
    Instruction,
    ParsedModule,
    PtxSyntaxError,
    Register,
    UnsupportedPtx,
    Variable,
    Vector,
)


class Call(NamedTuple):
    """The operands of `call (results), target, (arguments)`."""

    results: list[Variable]
    target: Function | Register
    arguments: list[Variable]

    def fits(self, function: Function) -> bool:
        """Whether the function takes this many arguments and gives this many results."""
        return (
            not function.is_kernel
            and len(function.parameters) == len(self.arguments)
            and len(function.results) == len(self.results)
        )


def split_call(instruction: Instruction) -> Call:
    """Sort the operands of a `call` instruction, of which both lists are optional."""
    operands = list(instruction.operands)

    def take_list() -> list[Variable]:
        if not (operands and isinstance(first := operands[0], Vector)):
            return []
        del operands[0]
        variables = [item for item in first.items if isinstance(item, Variable)]
        if len(variables) != len(first.items):
            raise UnsupportedPtx("a PTX call that passes registers or literals")
        return variables

    results = take_list()
    target = operands.pop(0) if operands else None
    if not isinstance(target, Function | Register):
        raise PtxSyntaxError(instruction.line, "call needs a function or a register")
    call = Call(results, target, take_list())
    if isinstance(target, Function) and not call.fits(target):
        raise PtxSyntaxError(instruction.line, f"the call does not match {target.name}")
    return call


class CallGraph:
    """The calls of one module. A call through a pointer may reach any function that fits."""

    def __init__(self, program: ParsedModule) -> None:
        self._program = program
        self._callees: dict[Function, list[Function]] = {}
        self._variables: dict[Function, list[Variable]] = {}
        for function in program.functions:
            callees = self._callees[function] = []
            named = self._variables[function] = []
            for instruction in function.instructions():
                if instruction.opcode == "call":
                    callees += self.targets(split_call(instruction))
                named += (leaf for leaf in instruction.leaves() if isinstance(leaf, Variable))

    def targets(self, call: Call) -> list[Function]:
        """Return the functions that a call may reach."""
        if isinstance(call.target, Function):
            return [call.target]
        defined = (function for function in self._program.functions if function.body is not None)
        return [function for function in defined if call.fits(function)]

    def reachable(self, start: Function) -> list[Function]:
        """Return a function and all that it may call, directly or not."""
        found = [start]
        for function in found:
            found += (new for new in dict.fromkeys(self._callees[function]) if new not in found)
        return found

    def is_recursive(self, function: Function) -> bool:
        """Whether a function may call itself, directly or not."""
        return any(function in self._callees[other] for other in self.reachable(function))

    def variables(self, start: Function, space: str) -> list[Variable]:
        """Return the variables of one space that a function or its callees name."""
        named = (variable for each in self.reachable(start) for variable in self._variables[each])
        return [variable for variable in dict.fromkeys(named) if variable.space == space]
