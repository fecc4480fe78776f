"""Decides whether the threads of a warp must move in step, and where they then pause.

On a card the 32 threads of a warp run each instruction together, and real kernels rely on that
with no barrier: one thread stores a value, and its neighbour loads it on the next line. Running
each thread to its end would give such a kernel wrong results.

The order of threads shows only where two accesses touch the same memory and one of them writes.
A kernel with no such pair and no synchronization runs one thread after another. In any other
kernel, a thread pauses between the two accesses of each pair, and the scheduler resumes the
threads that are furthest behind. Threads that took different branches therefore meet again where
the branches join.
"""

from collections import Counter
from dataclasses import dataclass, field

from pytest_devmem.compute.ptx.flow import Block, Loop, walk
from pytest_devmem.compute.ptx.pointers import ANYWHERE, SHARED, Access
from pytest_devmem.compute.ptx.syntax import Instruction, Negated, Register, elements

# What an access does, as a set of bits. Each bit for a write is twice its bit for a read.
_READS_SHARED, _READS_GLOBAL = 0b0001, 0b0100
_READS, _WRITES = 0b0101, 0b1010
EVERYTHING = _READS | _WRITES

_SYNCHRONIZING = ("bar", "barrier", "shfl", "vote", "match", "redux", "activemask")


def synchronizes(instruction: Instruction) -> bool:
    """Whether an instruction waits for other threads. Such an instruction pauses by itself."""
    return instruction.opcode in _SYNCHRONIZING


def may_communicate(accesses: list[Access], *, aliased: bool) -> bool:
    """Whether one of a kernel's stores may touch the same memory as another of its accesses.

    Unless they are `aliased`, pointers from different arguments lead to different memory.
    """
    uses = Counter(origin for access in accesses for origin in access.origins)
    written = {origin for access in accesses if access.stores for origin in access.origins}
    if aliased or ANYWHERE in uses:
        return bool(written) and len(accesses) > 1
    return any(uses[origin] > 1 for origin in written)


def footprints(accesses: list[Access]) -> dict[Instruction, int]:
    """Return what each access does, leaving out reads of memory that the kernel never writes."""
    found = {}
    written = 0
    for access in accesses:
        reads = 0
        if access.origins & {SHARED, ANYWHERE} and access.instruction.space != "global":
            reads |= _READS_SHARED
        # `ld.global.nc` promises that nothing writes to the memory during the kernel.
        if access.origins - {SHARED} and not access.instruction.has("nc"):
            reads |= _READS_GLOBAL
        found[access.instruction] = reads << 1 if access.stores else reads
        written |= reads if access.stores else 0
    return {each: kept for each, bits in found.items() if (kept := bits & (written | _WRITES))}


def _conflict(earlier: int, later: int) -> bool:
    """Whether two footprints share a kind of memory that at least one of them writes."""
    written = (earlier | later) >> 1
    return bool((earlier | earlier >> 1) & (later | later >> 1) & written & _READS)


def polls(loop: Loop) -> bool:
    """Whether a loop may be waiting for another thread, as a spin lock does.

    That is so if leaving the loop depends on an atomic or volatile read inside it. A fence makes
    every read of the loop such a one.
    """
    instructions = [each for block in loop.blocks for each in block.instructions]
    fenced = any(each.opcode in ("membar", "fence") for each in instructions)
    fresh = {each for each in instructions if _reads_afresh(each, fenced)}
    if not fresh:
        return False
    exits = [block.condition for block in loop.blocks if set(block.successors) - loop.blocks]
    deciding = {each.predicate if isinstance(each, Negated) else each for each in exits}
    while True:
        known = len(deciding)
        for instruction in instructions:
            if instruction.operands and deciding.intersection(elements(instruction.operands[0])):
                if instruction in fresh:
                    return True
                deciding.update(each for each in instruction.leaves() if isinstance(each, Register))
        if len(deciding) == known:
            return False


def _reads_afresh(instruction: Instruction, fenced: bool) -> bool:
    if instruction.opcode == "ld" and instruction.space not in ("param", "local", "const"):
        return fenced or bool(instruction.choice("volatile", "relaxed", "acquire", "cv", "cg"))
    return instruction.opcode == "atom"


@dataclass
class Pauses:
    """Where the threads of a kernel pause, besides at instructions that synchronize.

    Attributes:
        loops: The loops at whose head a thread waits until the others have finished the turn.
        accesses: The accesses before which a thread pauses, each with its block.
    """

    loops: set[Loop] = field(default_factory=set)
    accesses: set[tuple[Block, Instruction]] = field(default_factory=set)


def plan_pauses(flow: list[Block | Loop], footprint: dict[Instruction, int]) -> Pauses:
    """Place pauses so that no two conflicting accesses run without one between them."""
    pauses = Pauses()
    innermost: dict[Block, Loop] = {}
    # For the end of each block: the last pause, and what a thread may have done since.
    states: dict[Block, tuple[object, int]] = {}
    for item in walk(flow):
        if isinstance(item, Loop):
            instructions = (each for block in item.blocks for each in block.instructions)
            if any(each in footprint or synchronizes(each) for each in instructions):
                pauses.loops.add(item)
                innermost.update(dict.fromkeys(item.blocks, item))
            continue
        is_head = item in innermost and innermost[item].head is item
        last, done = (item, 0) if is_head else _on_entry(item, states, innermost)
        for instruction in item.instructions:
            bits = footprint.get(instruction, 0)
            if synchronizes(instruction):
                last, done = (item, instruction), 0
            elif _conflict(done, bits):
                pauses.accesses.add((item, instruction))
                last, done = (item, instruction), 0
            done |= bits
        states[item] = last, done
    return pauses


def _on_entry(
    block: Block, states: dict[Block, tuple[object, int]], innermost: dict[Block, Loop]
) -> tuple[object, int]:
    """Merge the states of a block's predecessors.

    If threads can arrive from different pauses, or from different turns of a loop, then an early
    one must wait for the rest before its next access, whatever that is.
    """
    earlier = [each for each in block.predecessors if each in states]
    lasts = {states[each][0] for each in earlier}
    leaves_loop = any(each in innermost and block not in innermost[each].blocks for each in earlier)
    if leaves_loop or len(lasts) > 1:
        return block, EVERYTHING
    done = 0
    for each in earlier:
        done |= states[each][1]
    return (lasts.pop() if lasts else block), done
