"""Moves, loads, stores and atomics.

Only one thread runs at a time. So an atomic is a plain read and write, and the modifiers for
caches and for the order of memory have nothing to do.
"""

from pytest_devmem.compute.ptx.emitter import SINK, Emitter
from pytest_devmem.compute.ptx.instructions import formats
from pytest_devmem.compute.ptx.instructions.table import (
    BITS,
    FLOATS,
    HALVES,
    INTEGERS,
    instruction,
)
from pytest_devmem.compute.ptx.ir import Value, constant
from pytest_devmem.compute.ptx.syntax import (
    PRED,
    SPACES,
    TYPES,
    U32,
    U64,
    Instruction,
    Operand,
    Register,
    Type,
    Vector,
    elements,
)

_STORED = f"b8 s8 u8 b128 {BITS} {INTEGERS} {FLOATS}"
_SPACES = " ".join(SPACES)
_ORDERING = "weak volatile relaxed acquire release acq_rel sc cta gpu gl sys"
_CACHING = """ca cg cs lu cv wb wt nc L2::64B L2::128B L2::256B L1::no_allocate
    L1::evict_normal L1::evict_unchanged L1::evict_first L1::evict_last"""
_ACCESS = f"{_SPACES} {_ORDERING} {_CACHING} v2 v4"
_ATOMIC = f"global shared {_ORDERING}"


@instruction("mov", types=f"pred b128 {BITS} {INTEGERS} {FLOATS}")
def move(e: Emitter, op: Instruction, d: Operand, a: Operand) -> None:
    """Copy a value, take an address, or pack or unpack a vector."""
    if isinstance(a, Vector):
        part_type = _part_type(e, op, a)
        value = e.join([e.read(item, part_type) for item in a.items])
    else:
        value = e.read(a, op.type)
    if isinstance(d, Vector):
        parts = e.split(value, op.type.bits // _part_type(e, op, d).bits)
        for item, part in zip(d.items, parts, strict=True):
            e.write(item, part)
    else:
        e.write(d, value)


def _part_type(e: Emitter, op: Instruction, vector: Vector) -> Type:
    count = len(vector.items)
    if count not in (1, 2, 4) or op.type.bits < 8 * count:
        raise e.invalid(f"{op.name} cannot be split into {count} parts")
    return TYPES[f"b{op.type.bits // count}"]


def _items(e: Emitter, op: Instruction, operand: Operand) -> tuple[Operand, ...]:
    count = 4 if op.has("v4") else 2 if op.has("v2") else 1
    if len(elements(operand)) != count:
        raise e.invalid(f"{op.name} moves {count} values")
    return elements(operand)


@instruction("ld ldu", types=_STORED, modifiers=_ACCESS)
def load(e: Emitter, op: Instruction, d: Operand, address: Operand) -> None:
    """Read one value or a vector. A register may be wider than the type."""
    items = _items(e, op, d)
    pointer = e.pointer(address, op.space, op.type.size * len(items))
    for index, item in enumerate(items):
        value = e.load(op.type.llvm, e.offset(pointer, index * op.type.size))
        e.write(item, value, signed=op.type.signed)


@instruction("st", types=_STORED, modifiers=_ACCESS)
def store(e: Emitter, op: Instruction, address: Operand, a: Operand) -> None:
    """Write one value or a vector."""
    items = _items(e, op, a)
    pointer = e.pointer(address, op.space, op.type.size * len(items))
    for index, item in enumerate(items):
        if item != SINK:
            e.store(e.read(item, op.type), e.offset(pointer, index * op.type.size))


@instruction("cp", modifiers="async shared global L2::64B L2::128B L2::256B", one_of="ca cg")
def copy_to_shared(
    e: Emitter, op: Instruction, d: Operand, a: Operand, size: Operand, valid: Operand | None = None
) -> None:
    """Copy `valid` bytes, and fill up to `size` with zeros. It is done at once, and not later."""
    if not isinstance(size, int) or size not in (4, 8, 16):
        raise e.invalid("cp.async copies 4, 8 or 16 bytes")
    target, source = e.pointer(d, "shared", size), e.pointer(a, "global", size)
    if isinstance(valid, Register) and valid.type is PRED:
        count = e.select(e.read(valid, PRED), constant("i32", 0), size)
    else:
        count = e.intrinsic("umin", e.read(size if valid is None else valid, U32), size)
    e.store(constant(f"i{8 * size}", 0), target)
    e.call("llvm.memmove.p0.p0.i32", "void", target, source, count, constant("i1", 0))


@instruction("cvta", types="u64", modifiers="to", one_of=_SPACES)
def convert_address(e: Emitter, op: Instruction, d: Operand, a: Operand) -> None:
    """Convert to or from a generic address. Only shared addresses differ from generic ones."""
    address = e.read(a, U64)
    if op.space == "shared":
        base = e.cast("ptrtoint", e.launch_field("shared"), "i64")
        address = e.binary("sub" if op.has("to") else "add", address, base)
    e.write(d, address)


@instruction("isspacep", one_of="global shared local")
def is_in_space(e: Emitter, op: Instruction, d: Operand, a: Operand) -> None:
    """Whether a generic address lies in a state space."""
    address = e.read(a, U64)
    shared, local, end = (
        e.cast("ptrtoint", e.launch_field(name), "i64")
        for name in ("shared", "locals", "stack_end")
    )
    # The launcher lays out shared memory, then local memory, then the stack.
    start, stop = {"shared": (shared, local), "local": (local, end)}.get(
        op.modifiers[0], (shared, end)
    )
    inside = e.binary("and", e.compare("uge", address, start), e.compare("ult", address, stop))
    e.write(d, e.invert(inside) if op.space == "global" else inside)


@instruction("membar fence", modifiers=_ORDERING)
@instruction("prefetch prefetchu", modifiers="global local L1 L2 L2::evict_last L2::evict_normal")
@instruction("nanosleep", types="u32")
@instruction("cp", modifiers="async", one_of="commit_group wait_group wait_all")
def do_nothing(e: Emitter, op: Instruction, *operands: Operand) -> None:
    """Fences, hints, waits and delays, none of which changes a value."""


@instruction("atom", types=BITS, modifiers=_ATOMIC, one_of="cas")
def compare_and_swap(
    e: Emitter, op: Instruction, d: Operand, address: Operand, expected: Operand, new: Operand
) -> None:
    """Store `new` if memory holds `expected`, and return what it held."""
    pointer = e.pointer(address, op.space, op.type.size)
    old = e.load(op.type.llvm, pointer)
    matches = e.compare("eq", old, e.read(expected, op.type))
    e.store(e.select(matches, e.read(new, op.type), old), pointer)
    e.write(d, old)


@instruction("atom", types="b32 b64", modifiers=_ATOMIC, one_of="and or xor exch")
@instruction("atom", types="s32 u32 s64 u64", modifiers=_ATOMIC, one_of="add min max")
@instruction("atom", types="u32", modifiers=_ATOMIC, one_of="inc dec")
@instruction("atom", types=f"{FLOATS} {HALVES}", modifiers=f"{_ATOMIC} noftz", one_of="add")
def atomic(e: Emitter, op: Instruction, d: Operand, address: Operand, b: Operand) -> None:
    """Update memory, and return what it held."""
    pointer = e.pointer(address, op.space, op.type.size)
    old = e.load(op.type.llvm, pointer)
    e.store(_updated(e, op, old, e.read(b, op.type)), pointer)
    e.write(d, old)


@instruction("red", types="b32 b64", modifiers=_ATOMIC, one_of="and or xor")
@instruction("red", types="s32 u32 s64 u64", modifiers=_ATOMIC, one_of="add min max")
@instruction("red", types="u32", modifiers=_ATOMIC, one_of="inc dec")
@instruction("red", types=f"{FLOATS} {HALVES}", modifiers=f"{_ATOMIC} noftz", one_of="add")
def reduce_into(e: Emitter, op: Instruction, address: Operand, b: Operand) -> None:
    """An atomic that returns nothing."""
    atomic(e, op, SINK, address, b)


def _updated(e: Emitter, op: Instruction, old: Value, b: Value) -> Value:
    type_ = op.type
    if type_.is_half:
        pairs = zip(e.split(old, type_.bits // 16), e.split(b, type_.bits // 16), strict=True)
        sums = (e.binary("fadd", *(formats.widen(e, h, type_) for h in pair)) for pair in pairs)
        return e.join([formats.narrow(e, total, type_) for total in sums])
    if type_.name == "f32" and op.space != "shared" and not op.has("noftz"):
        # A card flushes subnormals when it adds floats in global memory.
        return formats.flush(e, e.binary("fadd", formats.flush(e, old), formats.flush(e, b)))
    if old.is_float:
        return e.binary("fadd", old, b)
    if operator := op.choice("add", "and", "or", "xor"):
        return e.binary(operator, old, b)
    if extreme := op.choice("min", "max"):
        return e.intrinsic(type_.name[0] + extreme, old, b)
    if op.has("inc"):
        return e.select(e.compare("uge", old, b), constant(old.type, 0), e.binary("add", old, 1))
    if op.has("dec"):
        wraps = e.binary("or", e.compare("eq", old, 0), e.compare("ugt", old, b))
        return e.select(wraps, b, e.binary("sub", old, 1))
    return b
