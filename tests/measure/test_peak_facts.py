"""What a window knows beside its sites: threads, garbage, and the timeline."""

import gc
import random
import threading

import numpy as np
import pytest

from pytest_devmem.measure.window import Window
from pytest_devmem.model.measurement import Span, Timeline


@pytest.fixture(autouse=True)
def started(dm):
    with dm.measure():
        pass


def test_threads_are_named_even_after_they_have_ended():
    kept, go = [], threading.Event()

    def load(size):
        go.wait()
        kept.append(np.empty(size, "u1"))

    older = threading.Thread(target=load, args=[300], name="loader")
    older.start()
    window = Window()
    go.set()
    older.join()
    newer = threading.Thread(target=load, args=[200])
    newer.start()
    newer.join()
    load(100)
    usage = window.close()["CPU:0"]
    assert [thread[:4] for thread in usage.threads] == [
        (older.native_id, "loader", True, 300),
        (newer.native_id, "", False, 200),
    ]
    assert [site.bytes for site in usage.threads[0].sites] == [300]
    assert [(part.bytes, part.blocks) for part in usage.sites[0].parts] == [
        (300, 1),
        (200, 1),
        (100, 1),
    ]


def drop_in_a_cycle(size):
    cycle = [np.empty(size, "u1")]
    cycle.append(cycle)


def test_only_the_peaks_blocks_that_the_collector_frees_are_collected(no_collections):
    drop_in_a_cycle(1)  # older than the window
    window = Window(stacks=True)
    drop_in_a_cycle(10)
    gc.collect(0)  # before the peak
    drop_in_a_cycle(200)
    held = [np.empty(3000, "u1")]
    held.append(held)
    kept = np.empty(40_000, "u1")
    np.empty(500_000, "u1")
    gc.collect(0)
    del held
    drop_in_a_cycle(7)  # after the peak
    closed = window.close()
    completed = window.with_garbage(closed)
    assert [site.bytes for site in closed["CPU:0"].collected] == [200]
    assert [site.bytes for site in completed["CPU:0"].collected] == [3000, 200]
    assert (completed.peak, completed.retained) == (543_200, 3007 + kept.nbytes)


MAKERS = [
    lambda size: np.empty(size, "u1"),
    lambda size: np.zeros(size, "u1"),
    lambda size: np.empty(size, "i1") if size % 2 else np.zeros(size, "i1"),
    lambda size: np.empty(size, "?"),
    lambda size: np.zeros(size, "?"),
    lambda size: np.empty((1, size), "u1"),
    lambda size: np.zeros((1, size), "u1"),
]


@pytest.mark.parametrize("events", [1, 96, 97, 193, 3000])
def test_the_timeline_agrees_with_a_replay(events):
    generator, live, history = random.Random(events), [], []
    window = Window(curve=True)
    for _ in range(events):
        if freed := bool(live) and generator.random() < 0.48:
            line = live.pop(generator.randrange(len(live)))[0]
        else:
            maker = generator.choice(MAKERS)
            line = maker.__code__.co_firstlineno
            live.append((line, maker(generator.randint(1, 50))))
        history.append((line, freed, [(at, array.nbytes) for at, array in live]))
    usage = window.close()["CPU:0"]
    count, lines, by_line, moments, origins, origin_of, fell = usage.timeline
    totals = [sum(size for _, size in blocks) for *_, blocks in history]
    assert count == events
    assert min(events, 49) <= len(moments) <= 96
    assert usage.curve == tuple(totals[event - 1] for event in moments)
    assert totals.index(usage.peak) + 1 in moments
    most, before = {}, {}
    for index, event in enumerate(moments):
        blocks, (place, op) = history[event - 1][2], origins[origin_of[index]]
        shares = {at: sum(size for other, size in blocks if other == at) for at, _ in blocks}
        most |= {at: max(size, most.get(at, 0)) for at, size in shares.items()}
        changes = {at: shares.get(at, 0) - before.get(at, 0) for at in (*shares, *before)}
        if change := sum(changes.values()):  # A point names the call that moved most its way.
            two_calls = MAKERS[2].__code__.co_firstlineno
            moves = [size * change for at, size in changes.items() if at != two_calls]
            assert place.line == two_calls or changes[place.line] * change == max(moves)
            assert fell[index] == (change < 0)
        assert op in ("empty", "zeros")
        assert [row[index] for row in by_line] == [shares.get(each.line, 0) for each in lines]
        before = shares
    assert [place.line for place in lines] == sorted(most, key=lambda at: (-most[at], at))[:5]


def test_blocks_know_their_place_on_the_timeline(dm, cp):
    window = Window(curve=True)
    np.empty(1)
    with dm.measure() as first:
        kept = np.empty(2)
    with dm.measure() as second:
        cp.empty(3)
    del kept
    window.close()
    with dm.measure() as outside:
        np.empty(1)
    assert first.spans == (Span("CPU:0", 2, 3),)
    assert second.spans == (Span("CPU:0", 3, 3), Span("GPU:0", 0, 2))
    assert (outside.spans, outside["CPU:0"].timeline) == ((), Timeline())
