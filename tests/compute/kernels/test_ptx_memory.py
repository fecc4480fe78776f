"""Moves, loads, stores and atomics, and the variables of each state space."""

import ctypes

import exact_floats as exact
import numpy as np
import pytest
from exact_floats import FORMATS
from instruction_cases import Models, check, signed
from ptx_kit import Module, build, compile_ptx, launch, module_text, run

MODELS = Models()
model = MODELS.of
SLOTS = ".global .align 16 .b8 G[32]; .shared .align 16 .b8 S[32]; .const .u32 C = 7;"


@model("mov.pred mov.{b,s,u}{16,32,64} mov.f{32,64}")
def move(op, a):
    return a


@model("mov.b32", code="OP {%h0, %h1}, a; OP d, {%h1, %h0};")
@model("mov.b64", code="OP {%h0, %h1, %h2, %h3}, a; OP d, {%h2, %h3, %h0, %h1};")
@model("mov.b64", code="OP {%r1, _}, a; OP {_, %r2}, a; OP d, {%r2, %r1};")
def swap_halves(op, a):
    return a << op.bits // 2 | a >> op.bits // 2


_WIDEST = """{ .reg .b128 w; mov.b128 w, {a, b}; st.global.b128 [G], w;
    ld.global.b128 w, [G]; ldu.global.b128 w, [G]; mov.b128 {e, d}, w; }"""


@model("{mov,ld.global,ldu.global,st.global}.b128", "u64 u64", "u64 u64", _WIDEST)
@model("ld.shared.v2.u64", "u64 u64", code="st.shared.v2.u64 [S], {b, a}; OP {d, e}, [S];")
@model(
    "st.global.v4.u32",
    "u32 u32",
    code="OP [G], {a, b, a, a}; ld.v2.u32 {d, e}, [G+8]; ld.u32 d, [G+4];",
)
@model("ld.global.v4.f32", "f32 f32", code="st.v4.f32 [G], {a, a, b, a}; OP {_, _, d, e}, [G];")
def exchange_through_memory(op, a, b):
    return b, a


@model("{ld,ldu}.global.{b,s,u}{8,16,32,64}", "u64", "u64", "st.global.u64 [G+8], a; OP d, [G+8];")
@model(
    "ld.{volatile,relaxed.gpu,acquire.sys,nc,cg,nc.L1::no_allocate.L2::128B}.s16",
    "u64",
    "u64",
    "st.u64 [G], a; OP d, [G];",
)
@model("{ld,ldu}.global.f{32,64}", "same", "u64", "st.global.u64 [G], a; OP d, [G];")
def load(op, a):
    return signed(a, op.bits) if op.type[0] == "s" else a % 2**op.bits


@model(
    "st.shared.{b,s,u}{8,16,32,64} st.shared.f{32,64}",
    "u64",
    "same u64",
    "st.shared.u64 [S], b; OP [S], a; ld.shared.u64 d, [S];",
)
@model(
    "st.{volatile,release.cta,wt}.shared::cta.u16",
    "u64",
    "same u64",
    "st.shared.u64 [S], b; OP [S], a; ld.shared.u64 d, [S];",
)
def store(op, a, b):
    return b >> op.bits << op.bits | a % 2**op.bits


def _updated(op, old, b):
    if form := FORMATS.get(op.type.removesuffix("x2")):
        flush = form.flush if op.type == "f32" and op.has("global") else int

        def add(x, y):
            return flush(
                form.encode(exact.total(form.decode(flush(x)), form.decode(flush(y)), "rn"))
            )

        if op.type.endswith("x2"):
            return add(old & 0xFFFF, b & 0xFFFF) | add(old >> 16, b >> 16) << 16
        return add(old, b)
    results = {"and": old & b, "or": old | b, "xor": old ^ b, "exch": b, "add": old + b}
    results |= {"min": min(old, b), "max": max(old, b), "inc": 0 if old >= b else old + 1}
    return results.get(op.has(*results), b if old == 0 or old > b else old - 1)


def _enter_atomics(space, forms, bits):
    slot = f"[{space[0].upper()}]"
    around = f"st.{space}.b{bits} {slot}, a; {{}}; ld.{space}.b{bits} e, {slot};"
    for opcode, code in ("atom", f"OP d, {slot}, b"), ("red", f"OP {slot}, b; mov.b{bits} d, a"):
        names = [
            f"{opcode}.{space}.{each}"
            for each in forms.split()
            if opcode == "atom" or "exch" not in each
        ]
        model(" ".join(names), "same same", code=around.format(code))(atomic)


def atomic(op, old, b):
    return old, _updated(op, old, b)


_enter_atomics("global", "add.noftz.{f16,bf16}", 16)
_enter_atomics(
    "global", "{and,or,xor}.b32 exch.b32 {add,min,max}.{s,u}32 {inc,dec}.u32 add.f32", 32
)
_enter_atomics("shared", "add.f32 add.noftz.{f16,bf16}x2 relaxed.cta.add.u32", 32)
_enter_atomics("global", "{and,or,xor}.b64 exch.b64 {add,min,max}.{s,u}64 add.f64", 64)


@model("atom.global.cas.b16", "same same", code="st.b16 [G], a; OP d, [G], b, c; ld.b16 e, [G];")
@model("atom.global.cas.b32", "same same", code="st.b32 [G], a; OP d, [G], b, c; ld.b32 e, [G];")
@model("atom.cas.b64", "same same", code="st.b64 [G], a; OP d, [G], b, c; ld.b64 e, [G];")
def compare_and_swap(op, old, expected, new):
    return old, new if old == expected else old


_COPY = """st.global.v2.u64 [G], {a, a}; st.shared.v2.u64 [S], {-1, -1}; rem.u32 b, b, 9;
    OP [S], [G], 8, b; cp.async.wait_all; ld.shared.v2.u64 {d, e}, [S];"""


@model("cp.async.{ca,cg}.shared.global", "u64 u64", "u64 count", _COPY)
def copy_to_shared(op, a, valid):
    return a % 256 ** (valid % 9), -1


@model(
    "membar.{cta,gl,sys} fence.{sc,acq_rel}.gpu cp.async.{commit_group,wait_all}",
    code="OP; mov.b32 d, a;",
)
@model("nanosleep.u32 cp.async.wait_group", code="OP 0; mov.b32 d, a;")
@model("prefetch.global.L2 prefetchu.L1", code="OP [0]; mov.b32 d, a;")
def hint(op, a):
    return a


@model("cvta.shared.u64", "u32", "u32", "st.shared.u32 [S+4], a; OP %rd8, S; ld.u32 d, [%rd8+4];")
@model("cvta.global.u64", "u32", "u32", "st.global.u32 [G+4], a; OP %rd8, G+4; ld.u32 d, [%rd8];")
@model(
    "cvta.local.u64",
    "u32",
    "u32",
    ".local .u32 L; st.local.u32 [L], a; OP %rd8, L; ld.u32 d, [%rd8];",
)
@model(
    "cvta.to.shared.u64",
    "u32",
    "u32",
    "cvta.shared.u64 %rd8, S; st.u32 [%rd8], a; OP %rd8, %rd8; ld.shared.u32 d, [%rd8];",
)
@model(
    "cvta.const.u64",
    "u32",
    "u32",
    "OP %rd8, C; ld.u32 d, [%rd8]; add.u32 d, d, a; sub.u32 d, d, 7;",
)
@model(
    "cvta.param.u64",
    "u32",
    "u32",
    ".param .u32 P; st.param.u32 [P], a; OP %rd8, P; ld.u32 d, [%rd8];",
)
def through_a_generic_address(op, a):
    return a


_ANY_SPACE = """.local .u32 L; cvta.local.u64 %rd8, L; cvta.shared.u64 %rd9, S;
    selp.b64 %rd8, %rd8, %rd9, b; selp.b64 %rd8, %a, %rd8, a; OP d, %rd8;"""


@model("isspacep.{global,shared,local}", "pred", "pred pred", _ANY_SPACE)
def is_in_space(op, is_global, is_local):
    return bool(op.has("global" if is_global else "local" if is_local else "shared"))


@pytest.mark.parametrize("name", MODELS)
def test_a_memory_instruction_agrees_with_its_model(name):
    check(MODELS[name], SLOTS)


def test_variables_start_with_their_initial_values_and_keep_what_is_written():
    before = """.const .align 4 .f32 table[2][3] = {{1.5, 0f40000000}, {-3}};
        .global .u32 counter = 7; .global .u64 pointer = generic(counter);"""
    body = """mov.u64 %rd0, table; mad.wide.u32 %rd0, %t, 4, %rd0; ld.const.f32 %f0, [%rd0];
        st.global.f32 [%at], %f0; ld.global.u64 %rd1, [pointer]; red.add.u32 [%rd1], 1;"""
    module, out = Module(compile_ptx(module_text(body, before))), np.ones(6, np.float32)
    launch(module.kernel("k"), out, block=6)
    assert out.tolist() == [1.5, 2, 0, -3, 0, 0]
    address, size = module.variable("table")
    ctypes.c_float.from_address(address + size - 4).value = 9
    launch(module.kernel("k"), out, block=6)
    assert out[5] == 9
    assert ctypes.c_uint32.from_address(module.variable("counter")[0]).value == 7 + 12


def test_static_and_dynamic_shared_memory_do_not_overlap():
    before = ".extern .shared .align 4 .b8 dynamic[]; .shared .align 4 .b8 fixed[256];"
    body = """mov.u32 %r0, fixed; mov.u32 %r1, dynamic; mad.lo.u32 %r2, %t, 4, %r0;
        mad.lo.u32 %r3, %t, 4, %r1; st.shared.u32 [%r2], %g; mov.u32 %r4, %dynamic_smem_size;
        st.shared.u32 [%r3], %r4; bar.sync 0; xor.b32 %r5, %t, 63; mad.lo.u32 %r2, %r5, 4, %r0;
        ld.shared.u32 %r6, [%r2]; ld.shared.u32 %r7, [%r3]; add.u32 %r6, %r6, %r7;
        st.global.u32 [%at], %r6;"""
    out = np.zeros(192, np.uint32)
    run(body, out, before=before, grid=3, block=64, shared=100_000)
    np.testing.assert_array_equal(out, (np.arange(192) ^ 63) + 100_000)


def test_each_thread_keeps_its_local_memory_across_a_barrier():
    body = """.local .align 4 .b8 own[64]; mov.u64 %rd0, own; and.b32 %r0, %t, 15;
        mad.wide.u32 %rd0, %r0, 4, %rd0; st.local.u32 [%rd0], %t; bar.sync 0;
        ld.local.u32 %r1, [%rd0]; st.global.u32 [%at], %r1;"""
    out = np.zeros(1024, np.uint32)
    run(body, out, block=1024)
    np.testing.assert_array_equal(out, np.arange(1024))


def test_atomics_give_each_thread_of_a_grid_its_own_ticket():
    tickets, counter = np.zeros(700, np.uint32), np.zeros(1, np.uint32)
    body = "atom.global.add.u32 %r0, [%b], 1; st.global.u32 [%at], %r0;"
    run(body, tickets, counter, grid=7, block=100)
    assert sorted(tickets) == list(range(700))
    assert counter == 700


@pytest.mark.parametrize("pause", ["", "bar.sync 0;"])
def test_special_registers_number_a_grid_of_three_dimensions(pause):
    grid, block = (2, 3, 2), (5, 3, 4)
    places = [("ctaid", "nctaid", axis) for axis in "zyx"] + [("tid", "ntid", a) for a in "zyx"]
    body = "".join(
        f"mov.u32 %r1, %{index}.{axis}; mov.u32 %r2, %{size}.{axis}; mad.lo.u32 %r0, %r0, %r2, %r1;"
        for index, size, axis in places
    )
    body = f"""mov.u32 %r0, 0; {body} {pause} mov.u32 %r1, %laneid; mov.u32 %r2, %warpid;
        mov.u32 %r3, %lanemask_lt; mov.u32 %r4, %lanemask_ge; mad.wide.u32 %rd0, %r0, 16, %a;
        st.global.v4.u32 [%rd0], {{%r1, %r2, %r3, %r4}};"""
    out = np.zeros((12, 60, 4), np.uint32)
    launch(build(body), out, grid=grid, block=block)
    wanted = [[n % 32, n // 32, 2 ** (n % 32) - 1, 2**32 - 2 ** (n % 32)] for n in range(60)]
    assert out.tolist() == [wanted] * 12
