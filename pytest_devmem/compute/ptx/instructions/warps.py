"""Barriers, and operations that exchange values within a warp.

A thread leaves its part in its own fields and pauses. The native scheduler fills in the result
when all the threads that take part have arrived.
"""

from pytest_devmem.compute.ptx.abi import WHOLE_WARP, Wait
from pytest_devmem.compute.ptx.emitter import SINK, Emitter
from pytest_devmem.compute.ptx.instructions.table import instruction
from pytest_devmem.compute.ptx.ir import Value, constant
from pytest_devmem.compute.ptx.syntax import PRED, U32, Instruction, Operand, elements


def _meet(e: Emitter, wait: Wait, members: Operand, value: Value | None = None) -> Value:
    """Wait for the lanes in the mask `members`, and return this thread's 32-bit result."""
    mask = e.read(members, U32)
    e.set_thread_field("members", mask)
    if value:
        e.set_thread_field("value", value)
    e.pause(wait | WHOLE_WARP if mask == constant("i32", -1) else wait)
    return e.resize(e.thread_field("result"), "i32")


def _with_predicate(e: Emitter, d: Operand) -> tuple[Operand, Operand]:
    """Split the results `d|p`, of which `p` is optional."""
    results = elements(d)
    if len(results) not in (1, 2):
        raise e.invalid("expected one or two results")
    return results[0], results[1] if len(results) == 2 else SINK


@instruction("bar", modifiers="sync", one_of="warp")
def synchronize_warp(e: Emitter, op: Instruction, members: Operand) -> None:
    """Wait for the lanes in the mask."""
    _meet(e, Wait.WARP_SYNC, members)


@instruction("bar barrier", modifiers="cta aligned", one_of="sync arrive")
def barrier(e: Emitter, op: Instruction, number: Operand, threads: Operand = 0) -> None:
    """Wait for that many threads, or for the whole block. `arrive` counts but does not wait."""
    e.set_thread_field("argument", e.read(number, U32))
    _meet(e, Wait.BARRIER_ARRIVE if op.has("arrive") else Wait.BARRIER, threads)


@instruction(
    "bar barrier", types="u32", modifiers="cta aligned red", one_of="popc", counts=range(3, 5)
)
@instruction(
    "bar barrier", types="pred", modifiers="cta aligned red", one_of="and or", counts=range(3, 5)
)
def barrier_with_vote(
    e: Emitter, op: Instruction, d: Operand, number: Operand, *rest: Operand
) -> None:
    """A barrier that also says for how many threads, for all or for any, a predicate is true."""
    threads = rest[0] if len(rest) == 2 else 0
    vote = e.read(rest[-1], PRED)
    e.set_thread_field("argument", e.read(number, U32))
    # It is true for all threads if it is false for none.
    count = _meet(e, Wait.BARRIER_COUNT, threads, e.invert(vote) if op.has("and") else vote)
    e.write(d, count if op.has("popc") else e.compare("eq" if op.has("and") else "ne", count, 0))


@instruction("activemask", types="b32")
def active_lanes(e: Emitter, op: Instruction, d: Operand) -> None:
    """The lanes that reach this instruction together."""
    e.pause(Wait.TURN)
    e.write(d, Value("i32", "%active"))


@instruction("shfl", types="b32", modifiers="sync", one_of="up down bfly idx")
def shuffle(
    e: Emitter, op: Instruction, d: Operand, a: Operand, b: Operand, c: Operand, members: Operand
) -> None:
    """Take `a` from another lane. A thread whose source is out of range keeps its own.

    `c` holds two numbers: the last lane of a segment, and above it the mask of the bits that say
    which segment a lane is in.
    """
    result, in_range = _with_predicate(e, d)
    lane, packed = e.lane(), e.read(c, U32)
    step = e.binary("and", e.read(b, U32), 31)
    segment_bits = e.binary("and", e.binary("lshr", packed, 8), 31)
    lane_bits = e.binary("xor", segment_bits, 31)
    first = e.binary("and", lane, segment_bits)
    bound = e.binary("or", first, e.binary("and", packed, lane_bits))
    if op.has("idx"):
        source = e.binary("or", first, e.binary("and", step, lane_bits))
    else:
        source = e.binary("sub" if op.has("up") else "add" if op.has("down") else "xor", lane, step)
    valid = e.compare("sge" if op.has("up") else "sle", source, bound)
    e.set_thread_field("argument", e.select(valid, source, lane))
    e.write(in_range, valid)
    e.write(result, _meet(e, Wait.SHUFFLE, members, e.read(a, U32)))


@instruction("vote", types="b32", modifiers="sync", one_of="ballot")
@instruction("vote", types="pred", modifiers="sync", one_of="all any uni")
def vote(e: Emitter, op: Instruction, d: Operand, a: Operand, members: Operand) -> None:
    """The lanes whose predicate is true, or whether that is all, any, or all or none of them."""
    ballot = _meet(e, Wait.BALLOT, members, e.read(a, PRED))
    everyone = e.compare("eq", ballot, e.thread_field("participants"))
    anyone = e.compare("ne", ballot, 0)
    unanimous = e.binary("or", everyone, e.invert(anyone))
    results = {"ballot": ballot, "all": everyone, "any": anyone, "uni": unanimous}
    e.write(d, results[str(op.choice(*results))])


@instruction("match", types="b32 b64", modifiers="sync", one_of="any all")
def match_values(e: Emitter, op: Instruction, d: Operand, a: Operand, members: Operand) -> None:
    """The lanes that hold the same value as this one. With `.all`, none unless all of them do."""
    result, agreed = _with_predicate(e, d)
    same = _meet(e, Wait.MATCH, members, e.read(a, op.type))
    everyone = e.compare("eq", same, e.thread_field("participants"))
    e.write(result, e.select(everyone, same, constant("i32", 0)) if op.has("all") else same)
    e.write(agreed, everyone)


@instruction("redux", types="s32 u32", modifiers="sync", one_of="add min max")
@instruction("redux", types="b32", modifiers="sync", one_of="and or xor")
def reduce_lanes(e: Emitter, op: Instruction, d: Operand, a: Operand, members: Operand) -> None:
    """Combine the values of the lanes in the mask."""
    operator = str(op.choice("add", "min", "max", "and", "or", "xor"))
    value = e.resize(e.read(a, op.type), "i64", signed=op.type.signed)
    e.write(d, _meet(e, Wait[f"REDUCE_{operator.upper()}"], members, value))
