"""Buffer intervals, packing and placement."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_devmem._native import pack
from pytest_devmem.measure.explain.floor import floor
from pytest_devmem.model.locations import ArrayType, Location
from pytest_devmem.profiler.placement import plan
from pytest_devmem.profiler.trace import READ, Buffer, Step, Trace, Use

MiB = 2**20
HERE = Location("program.py", 1)
INTERVALS = st.lists(
    st.tuples(st.integers(0, 40), st.integers(1, 25), st.integers(1, 50)), max_size=40
).map(lambda rows: [(start, start + length, size) for start, length, size in rows])


@given(INTERVALS)
def test_packed_buffers_never_overlap(intervals):
    placed = zip(intervals, pack(intervals), strict=True)
    for ((a0, a1, a_size), a), ((b0, b1, b_size), b) in itertools.combinations(placed, 2):
        assert a1 <= b0 or b1 <= a0 or a + a_size <= b or b + b_size <= a
    found = floor(intervals)
    assert found.live <= found.packed <= sum(size for _, _, size in intervals)


@given(INTERVALS)
def test_packing_is_best_fit_largest_first(intervals):
    offsets = {}
    for index, (start, end, size) in sorted(enumerate(intervals), key=lambda item: -item[1][2]):
        others = [i for i in offsets if intervals[i][0] < end and start < intervals[i][1]]
        gaps, top = [], 0
        for low, high in sorted((offsets[i], offsets[i] + intervals[i][2]) for i in others):
            gaps += [(low - top, top)] if low - top >= size else []
            top = max(top, high)
        offsets[index] = min(gaps)[1] if gaps else top
    assert pack(intervals) == [offsets[index] for index in range(len(intervals))]


@st.composite
def traces(draw):
    """Step i takes the ticks 4i to 4i + 2, and the frees after it come at 4i + 3."""
    steps = tuple(Step("op", "copy", HERE, 4 * i, 4 * i + 2) for i in range(12))
    buffers = []
    for _ in range(draw(st.integers(1, 10))):
        used = sorted(draw(st.sets(st.integers(0, 11), min_size=1, max_size=4)))
        size = draw(st.integers(2, 100))
        uses = tuple(Use(4 * i + 2, i, READ) for i in used)
        end = 4 * draw(st.integers(used[-1], 11)) + 3
        array = ArrayType("uint8", (size,), 1)
        buffers.append(Buffer(size, 4 * used[0] + 1, end, used[0], uses, HERE, "op", array))
    return Trace("GPU:0", tuple(buffers), steps, 48)


@given(traces(), st.integers(0, 400))
def test_a_plan_never_evicts_a_buffer_in_use_and_replays(trace, capacity):
    found = plan(trace, capacity)
    levels, needed = [], []
    for tick in range(trace.length):
        live = [b for b in trace.buffers if b.start <= tick < b.end]
        busy = [b for b in live if any(u.tick - 2 <= tick <= u.tick for u in b.uses)]
        away = [m.buffer for m in found.moves if m.evict <= tick < m.prefetch]
        assert not {*map(id, away)} & {*map(id, busy)}
        levels.append(sum(b.size for b in live) - sum(b.size for b in away))
        needed.append(sum(b.size for b in busy))
    assert found.peak == max(levels)
    assert found.fits == (max(needed) <= capacity)


def test_intervals_and_a_plan_of_real_code(dm):
    with dm.profile() as p:
        weights = np.zeros(MiB, "u1")
        np.zeros(2 * MiB, "u1").max()
        weights[:10].max()
    first, second = (buffer for buffer in p.buffers if buffer.size >= MiB)
    steps = p.trace().steps
    assert {steps[use.step].name for use in first.uses} == {"zeros", "getitem", "max"}
    assert first.start < second.start < second.end < first.uses[-1].tick < first.end
    found = p.plan("2.1 MiB")
    (move,) = found.moves
    assert (found.fits, found.bytes_moved, move.buffer) == (True, 2 * MiB, first)
    assert (move.evict_after.name, move.prefetch_before.name) == ("zeros", "getitem")
    assert str(p.plan("1 MiB")).startswith(
        "cannot fit in 1.00 MiB: the peak goes from 3.00 MiB to 2.00"
    )
    assert p.floor().live == p.floor().packed == p.peak


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("x = cp.zeros(())", "scalar"),
        ("x = cp.zeros(99); x[:9].set(np.ones(9))", "host transfer"),
        ("x = cp.zeros(99); x += 1", "aliases an operand"),
        ("x = cp.zeros(99); x + 1\nwith cp.cuda.Stream(): x + 1", "another stream"),
        (
            "x = cp.zeros(99)\nwith cp.cuda.Stream() as s: s.begin_capture(); x + 1; s.end_capture()",
            "graph",
        ),
        ("x = cp.zeros(99); t = cp.asarray([x.data.ptr] * 2, 'u8')", "pointer table"),
        ("x = cp.zeros(99); x.__cuda_array_interface__", "exported"),
    ],
)
def test_what_is_never_moved(dm, cp, code, reason):
    with dm.profile() as p:
        exec(f"{code}\ncp.empty(2**20, 'u1')", {"cp": cp, "np": np})
    found = p.plan(MiB)
    assert not found.fits
    assert found.moves == ()
    assert all(reason in entry.reason for entry in found.pinned)
    assert reason in str(found)
    assert p.floor().reserved >= p.floor().packed
