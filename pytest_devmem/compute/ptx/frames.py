"""The LLVM functions around a translated body.

A body starts at the label `start`, or where it last paused, and goes to `thread_done` when its
thread ends or pauses. It counts the turns of its loops in `%fuel`. It ORs the addresses of its
4-byte accesses into `%addresses4`, and so on, so that a misaligned one shows with no branch.
"""

from typing import NamedTuple

from pytest_devmem.compute.ptx import abi

# LLVM would be free to delete a store through a null pointer, which must fault. Probing keeps a
# large frame from stepping over the guard page at the end of the host's stack.
_ATTRIBUTES = 'noinline nounwind null_pointer_is_valid "probe-stack"="inline-asm"'

_OWN_FUEL = f"""\
%fuel = alloca i32
store i32 {abi.FUEL}, ptr %fuel"""

DECLARATIONS = {
    "llvm.cttz.i32": "declare i32 @llvm.cttz.i32(i32, i1)",
    "devmem_fault": "declare void @devmem_fault(i32)",
}


class Body(NamedTuple):
    """Translated code, and what must run before it."""

    prologue: list[str]
    code: str
    access_sizes: list[int]


def _prologue(body: Body) -> str:
    lines = []
    for size in body.access_sizes:
        lines += [f"%addresses{size} = alloca i32", f"store i32 0, ptr %addresses{size}"]
    return "\n".join([*lines, *body.prologue])


def _check_alignment(body: Body) -> str:
    return "\n".join(
        f"""\
%seen{size} = load i32, ptr %addresses{size}
%low_bits{size} = and i32 %seen{size}, {size - 1}
%aligned{size} = icmp eq i32 %low_bits{size}, 0
br i1 %aligned{size}, label %checked{size}, label %misaligned{size}
misaligned{size}:
call void @devmem_fault(i32 {abi.Fault.MISALIGNED:d})
unreachable
checked{size}:"""
        for size in body.access_sizes
    )


def plain_kernel(symbol: str, body: Body, thread_setup: str, block: list[str]) -> str:
    """Return a function that runs all the threads of a block, one after another."""
    width, height, depth = block
    return f"""\
define void @{symbol}(ptr %launch) {_ATTRIBUTES} {{
entry:
{_OWN_FUEL}
%thread = alloca [{abi.THREAD_HEADER_SIZE} x i8], align 8
{_prologue(body)}
br label %next_row
next_row:
%y = phi i32 [0, %entry], [%following_y, %row_done]
%z = phi i32 [0, %entry], [%following_z, %row_done]
%row_start = phi i32 [0, %entry], [%following_start, %row_done]
br label %next_thread
next_thread:
%x = phi i32 [0, %next_row], [%following_x, %thread_done]
%index = add i32 %row_start, %x
{thread_setup}
br label %start
{body.code}
thread_done:
%following_x = add i32 %x, 1
%more_threads = icmp ult i32 %following_x, {width}
br i1 %more_threads, label %next_thread, label %row_done
row_done:
%following_start = add i32 %row_start, {width}
%y_plus_one = add i32 %y, 1
%wraps = icmp eq i32 %y_plus_one, {height}
%following_y = select i1 %wraps, i32 0, i32 %y_plus_one
%carry = zext i1 %wraps to i32
%following_z = add i32 %z, %carry
%more_rows = icmp ult i32 %following_z, {depth}
br i1 %more_rows, label %next_row, label %done
done:
{_check_alignment(body)}
ret void
}}"""


def stepped_part(
    symbol: str, body: Body, thread_setup: str, thread_size: int, entries: dict[int, str]
) -> str:
    """Return a function that runs the lanes in `%active` from one of `entries` to their next stops.

    It returns the stop that they all reached, or 0 if they reached different ones.
    """
    first, *others = entries
    cases = " ".join(f"i32 {position}, label %{entries[position]}" for position in others)
    return f"""\
define internal i32 @{symbol}(ptr %launch, ptr %warp, i32 %position, i32 %active) {_ATTRIBUTES} {{
entry:
{_OWN_FUEL}
%stop = alloca i32
{_prologue(body)}
br label %next_thread
next_thread:
%lanes = phi i32 [%active, %entry], [%other_lanes, %thread_done]
%in_any = phi i32 [0, %entry], [%now_in_any, %thread_done]
%in_all = phi i32 [-1, %entry], [%now_in_all, %thread_done]
%lane = call i32 @llvm.cttz.i32(i32 %lanes, i1 true)
%wide_lane = zext i32 %lane to i64
%thread = getelementptr [{thread_size} x i8], ptr %warp, i64 %wide_lane
{thread_setup}
switch i32 %position, label %{entries[first]} [{cases}]
{body.code}
thread_done:
%reached = load i32, ptr %stop
%stop_field = getelementptr i8, ptr %thread, i64 {abi.THREAD["stop"].offset}
store i32 %reached, ptr %stop_field
%now_in_any = or i32 %in_any, %reached
%now_in_all = and i32 %in_all, %reached
%lanes_minus_one = sub i32 %lanes, 1
%other_lanes = and i32 %lanes, %lanes_minus_one
%more_threads = icmp ne i32 %other_lanes, 0
br i1 %more_threads, label %next_thread, label %done
done:
{_check_alignment(body)}
%together = icmp eq i32 %now_in_any, %now_in_all
%common = select i1 %together, i32 %reached, i32 0
ret i32 %common
}}"""


def stepped_kernel(symbol: str, parts: list[str]) -> str:
    """Return the table that holds the part of a stepped kernel for each position."""
    pointers = ", ".join(f"ptr @{part}" for part in parts)
    return f"@{symbol} = constant [{len(parts)} x ptr] [{pointers}]"


def device_function(symbol: str, body: Body, passed_count: int) -> str:
    """Return a function that takes a pointer to each of its results and arguments."""
    passed = "".join(f", ptr %passed{index}" for index in range(passed_count))
    return f"""\
define internal void @{symbol}(ptr %launch, ptr %thread, ptr %frame{passed}) {_ATTRIBUTES} {{
entry:
%fuel = getelementptr i8, ptr %launch, i64 {abi.LAUNCH["fuel"].offset}
{_prologue(body)}
br label %start
{body.code}
thread_done:
{_check_alignment(body)}
ret void
}}"""
