"""Kernels that rely on a warp moving in step, with no instruction that says so."""

import itertools
import random

import numpy as np
import pytest
from ptx_kit import call, run

LANES = np.arange(32, dtype=np.uint32)
# The first 32 items of each memory: in %b, and shared by its own and by its generic address.
BASES = {".global": "%b", ".shared": "%rd1", "": "%rd2"}


def _statements(source, depth):
    """A random program, in which lanes branch and loop by values that they read from each other."""
    program = []
    for _ in range(source.randint(1, 5)):
        kind = source.choice(["load", "store", "call"] + ["if", "repeat", "repeat"] * (depth > 0))
        if kind in ("if", "repeat"):
            program.append((kind, source.randrange(8), _statements(source, depth - 1)))
        else:
            program.append((kind, source.randrange(32), source.choice(list(BASES))))
    return program


def _ptx(program, labels, depth=0):
    lines = []
    for kind, number, detail in program:
        label, turns = f"L{next(labels)}", f"%r{10 + depth}"
        if kind == "if":
            lines += [f"bfe.u32 %r1, %r0, {number}, 1; setp.eq.u32 %p0, %r1, 0; @%p0 bra {label};"]
            lines += [_ptx(detail, labels, depth + 1), f"{label}:"]
        elif kind == "repeat":
            lines += [
                f"bfe.u32 {turns}, %r0, {number}, 2; {label}:",
                _ptx(detail, labels, depth + 1),
            ]
            lines += [
                f"sub.s32 {turns}, {turns}, 1; setp.ge.s32 %p0, {turns}, 0; @%p0 bra {label};"
            ]
        elif kind == "call":
            lines += [f"xor.b32 %r1, %t, {number};", call("swap", "%r1", "%r0", result="%r0")]
        else:
            lines += [f"xor.b32 %r1, %t, {number}; mad.wide.u32 %rd0, %r1, 4, {BASES[detail]};"]
            load = f"ld{detail}.u32 %r1, [%rd0]; mad.lo.u32 %r0, %r0, 5, %r1;"
            lines += [load if kind == "load" else f"st{detail}.u32 [%rd0], %r0;"]
    return "\n".join(lines)


def _in_step(program, active, values, memories):
    """Runs each statement for all the active lanes at once."""
    for kind, number, detail in program:
        if kind == "if":
            _in_step(detail, active & (values >> number & 1 == 1), values, memories)
        elif kind == "repeat":
            turns = values >> number & 3
            for turn in range(4):
                _in_step(detail, active & (turns >= turn), values, memories)
        else:
            memory = memories[int(kind == "call" or detail != ".global")]
            places, own = (LANES ^ number)[active], values[active]
            if kind != "store":
                values[active] = own * 5 + memory[places]
            if kind != "load":
                memory[places if kind == "store" else LANES[active]] = own


SWAP = """.shared .align 4 .b8 S[128];
    .func (.param .b32 y) swap(.param .b32 lane, .param .b32 x) {
    .reg .b32 %r<6>; ld.param.b32 %r0, [lane]; ld.param.b32 %r1, [x]; mov.u32 %r2, S;
    mad.lo.u32 %r3, %r0, 4, %r2; ld.shared.u32 %r4, [%r3]; mov.u32 %r0, %tid.x;
    mad.lo.u32 %r3, %r0, 4, %r2; st.shared.u32 [%r3], %r1; mad.lo.u32 %r5, %r1, 5, %r4;
    st.param.b32 [y], %r5; ret; }"""


@pytest.mark.parametrize("seed", range(16))
def test_a_random_program_gives_what_a_warp_in_step_gives(seed):
    program = _statements(random.Random(seed), depth=2)
    state = np.random.default_rng(seed).integers(0, 2**32, (3, 32), np.uint32)
    wanted = state.copy()
    _in_step(program, np.ones(32, bool), wanted[0], wanted[1:])
    body = f"""mov.u64 %rd1, S; cvta.shared.u64 %rd2, %rd1; mad.wide.u32 %rd3, %t, 4, %rd1;
        ld.global.u32 %r0, [%ct]; st.shared.u32 [%rd3], %r0; ld.global.u32 %r0, [%at];
        {_ptx(program, itertools.count())}
        st.global.u32 [%at], %r0; ld.shared.u32 %r0, [%rd3]; st.global.u32 [%ct], %r0;"""
    run(body, *state, before=SWAP)
    np.testing.assert_array_equal(state, wanted)


def test_a_warp_shifts_an_array_in_place():
    values = np.arange(33, dtype=np.uint32)
    run("ld.global.u32 %r0, [%at]; st.global.u32 [%at+4], %r0;", values)
    assert values.tolist() == [0, *range(32)]


def test_lanes_join_where_the_text_has_the_join_before_the_branch():
    body = """setp.eq.u32 %p0, %t, 31; @%p0 bra late;
        join: ld.global.u32 %r0, [%a]; st.global.u32 [%bt], %r0; ret;
        late: ld.global.u32 %r1, [%a]; add.u32 %r1, %r1, 9; st.global.u32 [%a], %r1; bra join;"""
    seen = np.zeros(32, np.uint32)
    run(body, np.zeros(1, np.uint32), seen)
    assert seen.tolist() == [9] * 32
