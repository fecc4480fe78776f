"""Barriers, and the operations in which the lanes of a warp exchange values."""

import functools
import operator

import numpy as np
import pytest
from ptx_kit import build, expand, launch, run

# Each of these lists is the parameters of one test.
SHUFFLES = expand("shfl.sync.{up,down,bfly,idx}.b32")
VOTES = expand("vote.sync.{all,any,uni}.pred vote.sync.ballot.b32")
MATCHES = expand("match.{any,all}.sync.b{32,64}")
REDUCTIONS = expand("redux.sync.{add,min,max}.{s,u}32 redux.sync.{and,or,xor}.b32")
BARRIERS = expand("bar.sync bar.cta.sync barrier.sync barrier.cta.sync.aligned")
COUNTING_BARRIERS = expand("{bar,barrier.cta}.red.{popc.u32,and.pred,or.pred}")
WARP_BARRIERS, ACTIVE_MASKS = ["bar.warp.sync"], ["activemask.b32"]
ARRIVALS = ["bar.arrive", "barrier.arrive.aligned"]
FORMS = [
    *(*SHUFFLES, *VOTES, *MATCHES, *REDUCTIONS, *BARRIERS, *COUNTING_BARRIERS),
    *(*WARP_BARRIERS, *ACTIVE_MASKS, *ARRIVALS),
]

SHARED = ".shared .align 4 .b8 S[4096];"
OWN_SLOT = "mov.u32 %r20, S; mad.lo.u32 %r21, %t, 4, %r20;"


def _mask(lanes):
    return sum(1 << lane for lane in lanes)


def _in_groups(code, values, model):
    """Runs `code` on %r0, with the mask of its group in %r1, and compares %r2 with the model.

    Each warp is a block. Its lanes are in one group, or in two, or some of them exit first.
    """
    kernel = build(f"""ld.global.u32 %r0, [%at]; ld.global.u32 %r1, [%bt];
        setp.eq.u32 %p7, %r1, 0; @%p7 exit; {code} st.global.u32 [%ct], %r2;""")
    everyone, some = range(32), [0, 3, 4, 17, 31]
    others = [lane for lane in everyone if lane not in some]
    for groups in [everyone], [some, others], [others]:
        masks, wanted = np.zeros((2, *values.shape), np.uint32)
        for lanes in groups:
            masks[:, lanes] = _mask(lanes)
            for row, warp in zip(wanted, values.tolist(), strict=True):
                group = {lane: warp[lane] for lane in lanes}
                row[lanes] = [model(group, lane) % 2**32 for lane in lanes]
        got = np.zeros_like(wanted)
        launch(kernel, values, masks, got, grid=len(values))
        np.testing.assert_array_equal(got, wanted)


def _small_numbers():
    """Warps that hold only zeros, only ones, and mixtures."""
    mixed = np.random.default_rng(0).integers(0, [[2], [3], [9]], (3, 32))
    return np.vstack([np.zeros(32), np.ones(32), mixed]).astype(np.uint32)


@pytest.mark.parametrize("form", SHUFFLES)
def test_a_shuffle_reads_the_lane_that_cuda_documents(form):
    mode = form.split(".")[2]
    kernel = build(f"""ld.global.v2.u32 {{%r0, %r1}}, [%a]; {form} %r2|%p0, %t, %r0, %r1, -1;
        selp.u32 %r3, 1, 0, %p0; st.global.u32 [%bt], %r2; st.global.u32 [%ct], %r3;""")
    lane = np.arange(32)
    for width in 32, 8, 1:
        first = lane // width * width
        for step in range(32):
            packed = (32 - width) << 8 | (0 if mode == "up" else 31)
            source, valid = np.zeros((2, 32), np.uint32)
            launch(kernel, np.array([step, packed], np.uint32), source, valid)
            sources = {"up": lane - step, "down": lane + step, "bfly": lane ^ step}
            wanted = sources.get(mode, first + step % width)
            inside = wanted >= first if mode == "up" else wanted < first + width
            np.testing.assert_array_equal(valid, inside)
            np.testing.assert_array_equal(source, np.where(inside, wanted, lane))


def test_shuffles_on_two_branches_meet_each_other():
    body = """and.b32 %r0, %t, 1; setp.eq.u32 %p0, %r0, 0; @%p0 bra even;
        shfl.sync.bfly.b32 %r1, 100, 1, 31, -1; bra both;
        even: shfl.sync.bfly.b32 %r1, %t, 1, 31, -1;
        both: st.global.u32 [%at], %r1;"""
    out = np.zeros(40, np.uint32)
    run(body, out, block=40)
    assert out.tolist() == [n - 1 if n % 2 else 100 for n in range(40)]


@pytest.mark.parametrize("form", VOTES)
def test_a_vote_counts_the_lanes_of_its_mask(form):
    def model(group, _):
        votes = [value == 0 for value in group.values()]
        outcomes = {"all": all(votes), "any": any(votes), "uni": len(set(votes)) == 1}
        return outcomes.get(form.split(".")[2], _mask(n for n in group if group[n] == 0))

    vote = f"{form} %p1, !%p0, %r1; selp.u32 %r2, 1, 0, %p1;"
    code = vote if form.endswith("pred") else f"{form} %r2, !%p0, %r1;"
    _in_groups(f"setp.ne.u32 %p0, %r0, 0; {code}", _small_numbers(), model)


@pytest.mark.parametrize("form", MATCHES)
def test_a_match_finds_the_lanes_with_the_same_value(form):
    def model(group, lane):
        same = [other for other in group if group[other] == group[lane]]
        return _mask(same) if "any" in form or len(same) == len(group) else 0

    source = "%rd0" if form.endswith("64") else "%r0"
    _in_groups(f"mov.b64 %rd0, {{5, %r0}}; {form} %r2, {source}, %r1;", _small_numbers(), model)


@pytest.mark.parametrize("form", REDUCTIONS)
def test_a_warp_reduction_combines_the_lanes_of_its_mask(form):
    name = form.split(".")[2]
    combine = {"min": min, "max": max}.get(name) or getattr(operator, f"__{name}__")
    values = np.random.default_rng(0).integers(0, 2**32, (4, 32), np.uint32)
    values = values.view(np.int32) if form.endswith("s32") else values
    _in_groups(f"{form} %r2, %r0, %r1;", values, lambda g, _: functools.reduce(combine, g.values()))


@pytest.mark.parametrize("form", ACTIVE_MASKS)
def test_lanes_are_active_together_until_they_branch_and_again_where_they_join(form):
    body = f"""setp.lt.u32 %p0, %t, 5; @%p0 bra few; {form} %r0; bra join; few: {form} %r0;
        join: {form} %r1; st.global.u32 [%at], %r0; st.global.u32 [%bt], %r1;"""
    apart, joined = np.zeros((2, 20), np.uint32)
    run(body, apart, joined, block=20)
    assert apart.tolist() == [_mask(range(5))] * 5 + [_mask(range(5, 20))] * 15
    assert joined.tolist() == [_mask(range(20))] * 20


@pytest.mark.parametrize("form", WARP_BARRIERS)
def test_a_warp_barrier_holds_lanes_that_are_on_different_branches(form):
    body = f"""{OWN_SLOT} setp.lt.u32 %p0, %t, 16; @%p0 bra low;
        st.shared.u32 [%r21], %t; {form} -1; ld.shared.u32 %r0, [%r21+-64]; bra both;
        low: st.shared.u32 [%r21], %t; {form} -1; ld.shared.u32 %r0, [%r21+64];
        both: add.u32 %r0, %r0, 1; st.global.u32 [%at], %r0;"""
    out = np.zeros(32, np.uint32)
    run(body, out, before=SHARED)
    np.testing.assert_array_equal(out, (np.arange(32) ^ 16) + 1)


@pytest.mark.parametrize("form", BARRIERS)
def test_a_tree_of_barriers_sums_each_block(form):
    body = f"""{OWN_SLOT} ld.global.u32 %r0, [%at]; st.shared.u32 [%r21], %r0; mov.u32 %r1, 512;
        level: {form} 0; setp.ge.u32 %p0, %t, %r1; @%p0 exit;
        mad.lo.u32 %r2, %r1, 4, %r21; ld.shared.u32 %r3, [%r2]; add.u32 %r0, %r0, %r3;
        st.shared.u32 [%r21], %r0; shr.u32 %r1, %r1, 1; setp.ne.u32 %p0, %r1, 0; @%p0 bra level;
        st.global.u32 [%bt], %r0;"""
    values = np.random.default_rng(0).integers(0, 1000, (3, 1024), np.uint32)
    sums = np.zeros_like(values)
    run(body, values, sums, before=SHARED, grid=3, block=1024)
    np.testing.assert_array_equal(sums[:, 0], values.sum(axis=1))


@pytest.mark.parametrize("form", COUNTING_BARRIERS)
def test_a_barrier_counts_the_votes_of_a_block(form):
    code = (
        f"{form} %r1, 0, %p0;"
        if "popc" in form
        else f"{form} %p1, 0, %p0; selp.u32 %r1, 1, 0, %p1;"
    )
    votes = np.array([[0] * 70, [1] * 70, [1] * 69 + [0]], np.uint32)
    out = np.zeros_like(votes)
    body = f"ld.global.u32 %r0, [%at]; setp.ne.u32 %p0, %r0, 0; {code} st.global.u32 [%bt], %r1;"
    run(body, votes, out, grid=3, block=70)
    wanted = {"popc": [0, 70, 69], "and": [0, 1, 0], "or": [0, 1, 1]}[form.split(".")[-2]]
    assert out.tolist() == [[each] * 70 for each in wanted]


@pytest.mark.parametrize("form", ARRIVALS)
def test_named_barriers_pass_values_between_two_of_three_warps(form):
    body = f"""{OWN_SLOT} mov.u32 %r0, 0; mov.u32 %r1, 0; shr.u32 %r2, %t, 5;
        roles: .branchtargets take, idle, give; brx.idx %r2, roles;
        give: add.u32 %r0, %r0, %t; st.shared.u32 [%r21+-256], %r0; {form} 1, 64; bar.sync 2, 64;
        add.u32 %r1, %r1, 1; setp.lt.u32 %p0, %r1, 4; @%p0 bra give; bra idle;
        take: bar.sync 1, 64; ld.shared.u32 %r3, [%r21]; add.u32 %r0, %r0, %r3; {form} 2, 64;
        add.u32 %r1, %r1, 1; setp.lt.u32 %p0, %r1, 4; @%p0 bra take;
        idle: bar.sync 0; st.global.u32 [%at], %r0;"""
    out = np.zeros(96, np.uint32)
    run(body, out, before=SHARED, block=96)
    np.testing.assert_array_equal(out[:32], np.arange(64, 96) * (1 + 2 + 3 + 4))


def test_a_spin_lock_is_taken_by_every_thread_in_turn():
    body = """spin: atom.global.cas.b32 %r0, [%a], 0, 1; setp.ne.u32 %p0, %r0, 0; @%p0 bra spin;
        ld.global.u32 %r1, [%b]; add.u32 %r1, %r1, 1; st.global.u32 [%b], %r1;
        atom.global.exch.b32 %r0, [%a], 0;"""
    lock, count = np.zeros((2, 1), np.uint32)
    run(body, lock, count, grid=2, block=70)
    assert (lock, count) == (0, 140)


@pytest.mark.parametrize("read", ["ld.volatile.global.u32", "membar.gl; ld.global.u32"])
@pytest.mark.parametrize("threads", [2, 64])
def test_threads_that_poll_let_a_later_thread_set_their_flag(read, threads):
    body = f"""setp.eq.u32 %p0, %t, {threads - 1}; @%p0 bra set;
        poll: {read} %r0, [%a]; setp.eq.u32 %p1, %r0, 0; @%p1 bra poll;
        set: st.global.u32 [%a], 5; st.global.u32 [%bt], %r0;"""
    seen = np.zeros(threads, np.uint32)
    run(body, np.zeros(1, np.uint32), seen, block=threads)
    assert seen[:-1].tolist() == [5] * (threads - 1)
