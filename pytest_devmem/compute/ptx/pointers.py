"""Traces each memory access back to where its address came from.

The analysis ignores the order of instructions: a register may hold whatever any instruction
assigns to it. An address that cannot be traced may point anywhere.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from pytest_devmem.compute.ptx.calls import CallGraph, split_call
from pytest_devmem.compute.ptx.syntax import (
    Address,
    Function,
    Instruction,
    Operand,
    ParsedModule,
    Register,
    Variable,
    Vector,
    elements,
)


class Origin(NamedTuple):
    """The source of an address.

    Attributes:
        kind: `argument` for a pointer that a kernel was given, `anywhere` for one that could not
            be traced, or else the state space of the memory.
        variable: The kernel parameter, or the global variable.
        offset: Where the pointer lies in the parameter.
    """

    kind: str
    variable: Variable | None = None
    offset: int = 0


ANYWHERE = Origin("anywhere")
SHARED = Origin("shared")


class Access(NamedTuple):
    """An instruction's access to memory that other threads can see. An atomic does both."""

    instruction: Instruction
    origins: frozenset[Origin]
    loads: bool
    stores: bool


# What holds a pointer: a register, or a parameter of a device function or of a call.
_Holder: TypeAlias = Register | Variable
_Source: TypeAlias = _Holder | Origin

# The operands through which each opcode can pass a pointer on to its result.
_CARRIERS = {
    **dict.fromkeys(("mov", "cvta", "cvt", "sub"), slice(1, 2)),
    **dict.fromkeys(("add", "and", "or", "xor", "min", "max", "selp", "slct"), slice(1, 3)),
    "mad": slice(3, 4),
}
_MAKE_OFFSETS = ("mul", "div", "rem", "shl", "shr", "neg", "not", "abs", "bfe")
_ONLY_LOAD = ("ld", "ldu")
_ONLY_HINT = ("prefetch", "prefetchu")
_PRIVATE_SPACES = ("local", "param", "const")


class Pointers:
    """The origins of the addresses in one module."""

    def __init__(self, program: ParsedModule, calls: CallGraph) -> None:
        self._calls = calls
        kernels = [function for function in program.functions if function.is_kernel]
        self._arguments = {parameter for kernel in kernels for parameter in kernel.parameters}
        self._definitions: dict[Register, list[Instruction]] = defaultdict(list)
        instructions = [each for function in program.functions for each in function.instructions()]
        for instruction in instructions:
            for register in _wide_results(instruction):
                self._definitions[register].append(instruction)
        self._addresses = self._certain_addresses()
        self._origins = _propagate(flow for each in instructions for flow in self._flows(each))

    def accesses(self, kernel: Function) -> list[Access]:
        """Return the accesses of a kernel and of the functions that it calls."""
        found = []
        for function in self._calls.reachable(kernel):
            for instruction in function.instructions():
                opcode = instruction.opcode
                if opcode in _ONLY_HINT or opcode in ("mov", "cvta"):
                    continue
                origins = {
                    origin
                    for operand in instruction.operands
                    if isinstance(operand, Address)
                    for origin in self._accessed(kernel, instruction, operand)
                }
                if origins:
                    loads, stores = opcode != "st", opcode not in _ONLY_LOAD
                    found.append(Access(instruction, frozenset(origins), loads, stores))
        return found

    def _accessed(self, kernel: Function, access: Instruction, address: Address) -> set[Origin]:
        if access.space in _PRIVATE_SPACES:
            return set()
        if access.space == "shared" and not access.has("global"):
            return {SHARED}
        # A device function that several kernels call has collected the arguments of them all.
        origins = {
            origin
            for origin in self._origins_of(address)
            if origin.kind != "argument" or origin.variable in kernel.parameters
        }
        return {origin for origin in origins or {ANYWHERE} if origin.kind not in _PRIVATE_SPACES}

    def _origins_of(self, address: Address) -> set[Origin]:
        source = _source(address)
        if isinstance(source, Origin):
            return {source}
        return self._origins.get(source, set()) if source else set()

    def _certain_addresses(self) -> set[_Source]:
        """Find the registers that hold an address for certain, and not an offset.

        The compiler passes a pointer through `cvta` before it uses it. Without this knowledge,
        both sides of `pointer + offset` would count as origins of the sum.
        """
        flows: list[tuple[_Source, _Holder]] = []
        for register, definitions in self._definitions.items():
            for instruction in definitions:
                if instruction.opcode == "cvta":
                    flows.append((ANYWHERE, register))
                flows += ((source, register) for source in _carried(instruction))
        return set(_propagate(flows))

    def _flows(self, instruction: Instruction) -> Iterator[tuple[_Source, _Holder]]:
        """Yield the pairs of a source and a holder between which a pointer may move."""
        opcode, operands = instruction.opcode, instruction.operands
        if opcode == "call":
            call = split_call(instruction)
            for callee in self._calls.targets(call):
                yield from zip(call.arguments, callee.parameters, strict=True)
                yield from zip(callee.results, call.results, strict=True)
                if callee.body is None:
                    yield from ((ANYWHERE, result) for result in call.results)
        elif opcode == "st" and instruction.space == "param" and len(operands) == 2:
            for parameter, _ in self._parameters_at(operands[0]):
                values = (_source(value) for value in elements(operands[1]))
                yield from ((value, parameter) for value in values if value)
        for index, register in enumerate(_wide_results(instruction)):
            yield from ((source, register) for source in self._sources(instruction, index))

    def _sources(self, instruction: Instruction, index: int) -> list[_Source]:
        """Return where an instruction's 64-bit result, the one at `index`, may come from."""
        opcode, operands = instruction.opcode, instruction.operands
        if opcode == "ld" and instruction.space == "param" and len(operands) == 2:
            return self._loaded_parameter(operands[1], 8 * index) or [ANYWHERE]
        if opcode == "cvta" and instruction.space != "global":
            return [Origin(instruction.space or "anywhere")]
        if opcode in _MAKE_OFFSETS:
            return []
        if opcode not in _CARRIERS or isinstance(operands[-1], Vector):
            return [ANYWHERE]
        carried = _carried(instruction)
        if opcode == "add":
            certain = [s for s in carried if isinstance(s, Origin) or s in self._addresses]
            return certain or carried
        return carried

    def _loaded_parameter(self, address: Operand, skip: int) -> list[_Source]:
        sources: list[_Source] = []
        for parameter, offset in self._parameters_at(address):
            if parameter not in self._arguments:
                sources.append(parameter)
            elif offset is not None:
                sources.append(Origin("argument", parameter, offset + skip))
            else:
                words = range(0, min(parameter.size, 1 << 15) - 7, 8)
                sources += (Origin("argument", parameter, word) for word in words)
        return sources

    def _parameters_at(self, address: Operand) -> list[tuple[Variable, int | None]]:
        """Return the parameters that an address may lie in, each with the offset if it is fixed."""
        if not isinstance(address, Address):
            return []
        found: list[tuple[Variable, int | None]] = []
        pending: list[tuple[Operand | None, int | None]] = [(address.base, address.offset)]
        seen = set()
        while pending:
            base, offset = pending.pop()
            if isinstance(base, Variable):
                found.append((base, offset))
            elif isinstance(base, Address):
                pending.append((base.base, None))
            elif isinstance(base, Register) and base not in seen:
                seen.add(base)
                definitions = self._definitions.get(base, [])
                for each in definitions:
                    fixed = offset if each.opcode == "mov" and len(definitions) == 1 else None
                    carriers = each.operands[_CARRIERS.get(each.opcode, slice(0))]
                    pending += ((operand, fixed) for operand in carriers)
        return found


def _wide_results(instruction: Instruction) -> list[Register]:
    """Return the registers that an instruction writes and that are wide enough for a pointer."""
    if not instruction.operands or instruction.opcode == "call":
        return []
    results = elements(instruction.operands[0])
    return [each for each in results if isinstance(each, Register) and each.type.bits == 64]


def _source(operand: Operand | None) -> _Source | None:
    if isinstance(operand, Address):
        operand = operand.base
    if isinstance(operand, Variable):
        return Origin(operand.space, operand if operand.space == "global" else None)
    return operand if isinstance(operand, Register) else None


def _carried(instruction: Instruction) -> list[_Source]:
    carriers = instruction.operands[_CARRIERS.get(instruction.opcode, slice(0))]
    return [source for source in map(_source, carriers) if source]


def _propagate(flows: Iterable[tuple[_Source, _Holder]]) -> dict[_Source, set[Origin]]:
    """Return the origins that reach each holder along the flows."""
    followers: dict[_Source, list[_Holder]] = defaultdict(list)
    for source, holder in flows:
        followers[source].append(holder)
    reached: dict[_Source, set[Origin]] = defaultdict(set)
    for origin in [source for source in followers if isinstance(source, Origin)]:
        pending = list(followers[origin])
        while pending:
            holder = pending.pop()
            if origin not in reached[holder]:
                reached[holder].add(origin)
                pending += followers.get(holder, ())
    return dict(reached)
