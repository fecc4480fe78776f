"""A failure names what its sites do not show: a cycle, a thread that was left, or a cache."""

import gc
import re

import numpy as np
import pytest

from pytest_devmem import BudgetExceeded

SOURCE = """
    import functools, gc, threading

    def attempt():
        try:
            a = cp.ones((1024, 1024))
            raise RuntimeError
        except RuntimeError as error:
            last = error

    def retry():
        gc.disable()
        for _ in range(20):
            attempt()
        gc.enable()

    @pytest.mark.max_peak("20 MB")
    def test_failed_retries(): in_use = cp.empty(50 * MiB, "u1"); retry()  # says: exceeds max_peak 19.1 MiB

    @pytest.fixture
    def retried(): gc.disable(); attempt()

    @pytest.mark.max_peak("20 MB")
    @pytest.mark.max_peak("30 MB", "GPU:0", include_setup=True)
    def test_failed_with_setup(retried): retry()  # says: exceeds max_peak 28.6 MiB

    @pytest.mark.max_peak(0)
    def test_failed_with_a_caught_error():  # says: CPU:0 peak 8.00 MiB exceeds max_peak 0 B
        in_use = np.empty(MiB)
        with pytest.raises(ZeroDivisionError) as caught: 1 / 0

    go, done = threading.Event(), threading.Event()

    def prefetch():
        go.wait()
        np.empty(8 * MiB, "u1")
        done.set()

    def test_passed_leaves_a_thread():
        threading.Thread(target=prefetch, name="loader\\x1b[2J", daemon=True).start()

    def test_passed_between(): pass

    @pytest.mark.max_peak("1 MiB")
    def test_failed_innocent():  # says: CPU:0 peak 8.00 MiB exceeds max_peak 1.00 MiB
        go.set()
        done.wait()

    @pytest.mark.max_peak("1 MiB")
    def test_failed_by_its_own_thread():  # says: CPU:0 peak 8.00 MiB exceeds max_peak 1.00 MiB
        thread = threading.Thread(target=prefetch)
        thread.start()
        thread.join()

    @functools.cache
    def table(n): return np.empty(n, "u1")

    @cp.memoize(for_each_device=True)
    def weights(n): return cp.empty(n, "u1")

    def remembered(function):
        memo = {}
        return lambda n: memo.setdefault(n, function(n))

    window = remembered(np.empty)
    _PLAN_CACHE, MEMORY = {}, []

    @pytest.mark.max_leak(0)
    def test_failed_caches():  # says: CPU:0 leak 7.50 KiB exceeds max_leak 0 B
        table(4096)
        window(256)
        _PLAN_CACHE[1] = np.empty(1024, "u1")
        MEMORY.append(np.empty(512, "u1"))

    @pytest.mark.max_leak(0)
    def test_failed_memoized(): weights(512)  # says: GPU:0 leak 512 B exceeds max_leak 0 B

    def test_failed_growing_cache(devmem):  # says: grew by 20 B over 5 calls
        sizes = iter(range(1, 9))
        devmem.assert_no_growth(lambda: table(next(sizes)))
    """


def causes_in(message):
    return re.findall(r"^(?:E +)?cause: (.*)", message, re.MULTILINE)


def test_failures_and_reports_name_the_same_causes(run):
    result = run(SOURCE, "--devmem-json=report.json", "--tb=short", cupy=True)
    result.assert_named_outcomes()
    _, *failures = re.split(r"\n_+ (test_\w+) _+\n", result.out.partition("short test summary")[0])
    causes = dict(zip(failures[::2], map(causes_in, failures[1::2]), strict=True))
    for name, test in result.report().items():
        assert causes.get(name, []) == [
            c for budget in test["budgets"] for c in budget.get("causes", ())
        ]

    (cycle,) = causes["test_failed_retries"]
    assert cycle.startswith("160 MiB of the peak (20 blocks from test_it.py:10) was held by a ref")
    assert "through the frame of attempt() and an instance of RuntimeError" in cycle
    assert causes["test_failed_with_setup"][0].startswith("168 MiB of the peak (21 blocks")

    assert causes["test_failed_with_a_caught_error"] == []

    (thread,) = causes["test_failed_innocent"]
    assert thread.startswith(
        "8.00 MiB of the peak (1 block from test_it.py:40) was allocated by the thread "
        "'loader\\x1b[2J', which test_it.py::test_passed_leaves_a_thread left running."
    )
    assert causes["test_failed_by_its_own_thread"] == []

    assert [cause.partition(". If")[0] for cause in causes["test_failed_caches"]] == [
        "4.00 KiB of what is left behind is in the cache of test_it.table",
        "2.00 KiB of what is left behind is in the cache of test_it.window",
        "1.00 KiB of what is left behind is in test_it._PLAN_CACHE, which is named like a cache",
    ]
    assert "is in the cache of test_it.weights" in causes["test_failed_memoized"][0]
    assert causes["test_failed_growing_cache"] == [
        "21 B of what is left behind is in the cache of test_it.table. "
        "If every call adds to it, give it a maximum size."
    ]


class Node:
    def __init__(self, size):
        self.me, self.arrays = self, {"data": np.empty(size, "u1")}


class Reader:
    def __init__(self, size):
        self.chunks = self.read(size)
        next(self.chunks)

    def read(self, size):
        buffer = np.empty(size, "u1")
        yield buffer.size


def breach(dm, limit, *steps):
    """The causes of a block in which each step's result is kept to the end."""
    with pytest.raises(BudgetExceeded) as caught, dm.max_peak(limit):
        kept = [step() for step in steps]
    del kept
    return causes_in(str(caught.value))


def test_only_garbage_that_matters_is_named(dm, no_collections):
    def garbage(kind, size):
        return lambda: kind(size) is None

    def data():
        return np.empty(1000, "u1")

    (cause,) = breach(dm, 0, garbage(Node, 500), data)
    assert re.match(r"500 B of the peak .* cycle \(through an instance of Node\)", cause)
    # The collector closes a generator before it frees anything else.
    assert breach(dm, 0, garbage(Reader, 400), data)[0].startswith("400 B of the peak")
    assert breach(dm, 0, garbage(Node, 300), data, gc.collect)[0].startswith("300 B of the peak")
    assert breach(dm, 0, garbage(Node, 10), data) == []
    assert breach(dm, 1000, garbage(Node, 10), data)[0].startswith("10 B of the peak")
    assert breach(dm, 0, data, garbage(np.empty, 1000), garbage(Node, 500)) == []  # after the peak
    assert breach(dm, 0, lambda: Node(500)) == []  # a cycle that is still in use
    assert (gc.garbage, gc.get_debug()) == ([], 0)


def test_a_cycle_is_named_wherever_the_next_collection_falls(dm):
    def work(due_after):
        gc.disable()
        Node(1000)
        gc.set_threshold(gc.get_count()[0] + due_after)
        gc.enable()

    thresholds = gc.get_threshold()
    gc.freeze()  # Each breach runs full collections, which are then quick.
    try:
        for due_after in range(1, 120, 4):
            with pytest.raises(BudgetExceeded, match="held by a reference cycle"), dm.max_peak(0):
                work(due_after)
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()
