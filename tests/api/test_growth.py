"""Leaks, growth per call, and growth laws."""

import functools

import numpy as np
import pytest

from pytest_devmem import BudgetExceeded, Undecided

GiB = 2**30


def test_leaks_and_what_holds_them(run):
    source = """
        import functools
        HISTORY = {}
        class Model:
            weights = None

        @functools.lru_cache
        def table(n): return np.empty(n)

        pytestmark = [pytest.mark.max_leak(0), pytest.mark.max_peak("1 MiB")]

        def test_failed_global(): HISTORY["a"] = [np.empty(1000)[::2]]  # says: CPU:0 leak 7.81 KiB exceeds max_leak 0 B
        def test_failed_cache(): table(999)  # says: CPU:0 leak 7.80 KiB exceeds max_leak 0 B
        def test_failed_class(): Model.weights = np.empty(9)  # says: CPU:0 leak 72 B exceeds max_leak 0 B
        def test_failed_cycle():  # says: exceeds max_leak 0 B
            box = np.empty(1, object)
            box[0] = [box, np.empty(500)]

        def test_passed_collectable():
            cycle = [np.empty(1000)]
            cycle.append(cycle)

        @pytest.mark.max_leak(800)
        def test_passed_within(): HISTORY["b"] = np.empty(100)

        def test_failed_block(devmem):  # says: CPU:0 leak 8 B exceeds max_leak 7 B
            with devmem.max_leak(7):
                kept = np.empty(1)
    """
    result = run(source, "--devmem-report")
    result.assert_named_outcomes()
    messages = result.messages
    assert "CPU:0 leak 7.81 KiB exceeds max_leak 0 B" in messages["test_failed_global"]
    assert "test_it.py:15" in messages["test_failed_global"]
    assert "held by module global test_it.HISTORY" in messages["test_failed_global"]
    assert "held by the cache of test_it.table" in result.out
    assert "held by class attribute test_it.Model.weights" in messages["test_failed_class"]
    assert "held by a reference cycle" in messages["test_failed_cycle"]
    assert "test_passed_within" in result.out.split("left most behind")[1]


def test_an_fft_plan_is_cache_and_no_leak(dm, cp):
    from cupyx.scipy.fft import fft  # its plans keep their workspace in every version

    x = cp.ones(4352, "c8")
    message = r"not counted: 34.0 KiB of cache \(FFT plans\)"
    with pytest.raises(BudgetExceeded, match=message), dm.max_leak(0):
        kept = fft(x)
    assert kept.size


def test_first_use_costs_are_no_growth(dm):
    cached, last = functools.cache(np.empty), []

    def step():
        cached(1000)
        last[:] = [*last[-1:], np.empty(50)]

    dm.assert_no_growth(step)
    assert len(last) == 2


@pytest.mark.parametrize("every", [1, 2])
def test_growth_per_call_is_caught(dm, every):
    kept = []
    with pytest.raises(
        BudgetExceeded, match=r"CPU:0 grew by \d+ B over 6 calls(.|\n)*test_growth.py"
    ):
        dm.assert_no_growth(lambda: kept.append(len(kept) % every or np.empty(10)), repeats=6)


@pytest.mark.parametrize(
    ("size", "holds", "breaks"),
    [
        (lambda n: 5000, "1", None),
        (lambda n: 3 * n + 100, "n", "1"),
        (lambda n: int(n * np.log2(n)), "n log n", "n"),
        (lambda n: n * n, "n^2", "n log n"),
    ],
)
def test_growth_laws(dm, size, holds, breaks):
    def work(n):
        return np.empty(size(n), "u1")

    dm.assert_scaling(work, [100, 1000, 4000], at_most=holds)
    if breaks:
        with pytest.raises(BudgetExceeded, match="peak grows as"):
            dm.assert_scaling(work, [100, 1000, 4000], at_most=breaks)


def test_quadratic_memory_at_production_sizes(dm, cp):
    def distances(n):
        points = cp.ones(n, "f4")
        return points[:, None] - points

    with pytest.raises(BudgetExceeded) as caught:
        dm.assert_scaling(distances, sizes=[10**4, 10**5, 10**6], at_most="n")
    assert str(caught.value).startswith("GPU:0 peak grows as n^2.00, against at most n")
    assert str(caught.value).endswith("return points[:, None] - points")


def test_a_law_that_the_models_leave_open_does_not_pass(dm, cp):
    with pytest.raises(Undecided):
        dm.assert_scaling(lambda n: cp.linalg.svd(cp.ones((n, 4))), [100, 1000], at_most="n^2")


def test_bad_arguments(dm):
    with pytest.raises(ValueError, match="two different"):
        dm.assert_scaling(np.empty, [5, 5])
    with pytest.raises(ValueError, match="growth law"):
        dm.assert_scaling(np.empty, [5, 6], at_most="quick")
