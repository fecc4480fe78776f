"""Budgets that could pass without having looked at the memory that they are about."""

import resource
import subprocess
import sys

import numpy as np
import pytest

from pytest_devmem import BudgetExceeded, Unmeasured


def test_a_fixtures_gpu_array_leaves_the_host_guarded(run):
    source = """
        KEPT = []
        @pytest.fixture(scope="session", autouse=True)
        def x(): return cp.zeros(8, "f4")

        @pytest.mark.max_peak(MiB)
        def test_failed_peak(): np.empty(MiB + 1, "u1")  # says: CPU:0 peak 1.00 MiB exceeds
        @pytest.mark.max_allocations(2)
        def test_failed_count():  # says: CPU:0 allocations 1,000 exceeds
            for _ in range(1000): np.empty(10)
        @pytest.mark.max_leak(0)
        def test_failed_leak_beside_gpu_work(x):  # says: CPU:0 leak 1.00 MiB exceeds
            x + x, KEPT.append(np.empty(MiB, "u1"))
        def test_failed_growth(devmem, x):  # says: CPU:0 grew by 400 B over 5 calls
            devmem.assert_no_growth(lambda: (x + x, KEPT.append(np.empty(10))))
        def test_failed_law(devmem):  # says: CPU:0 peak grows as n^2.00
            devmem.assert_scaling(lambda n: (cp.empty(n), np.empty((n, n))), [100, 1000])
        @pytest.mark.max_peak(MiB, op="zeros")
        def test_failed_op(x): x + x, np.zeros(2 * MiB, "u1")  # says: CPU:0 peak of zeros 2.00 MiB

        def test_passed_fit(devmem):
            assert devmem.largest_fit(lambda n: np.empty(n, "u1"), MiB, high=10**8) == MiB
        def test_passed_measure(devmem):
            with devmem.measure() as m: np.empty(MiB, "u1")
            assert (m.peak, m.device) == (MiB, "CPU:0")
        def test_failed_fit_on_an_idle_device(devmem):  # says: saw no allocation on GPU:0
            devmem.largest_fit(lambda n: np.empty(n, "u1"), MiB, high=10**7, device="GPU")
        @pytest.mark.max_peak(0)
        @pytest.mark.max_leak(0)
        @pytest.mark.max_allocations(0)
        def test_passed_scalars(x):
            for n in range(1000): x += np.array(n).item()
        @pytest.mark.max_peak(0, "GPU")
        @pytest.mark.max_leak(0, "GPU")
        def test_passed_named_device(): KEPT.append(np.empty(MiB, "u1"))
    """
    run(source, cupy=True).assert_named_outcomes()


def test_a_small_host_leak_fails_where_no_gpu_is_used(dm):
    with pytest.raises(BudgetExceeded, match="CPU:0 leak 8 B"), dm.max_leak(0):
        kept = np.empty(1)
    assert kept.size == 1


def test_a_leak_block_that_an_exception_leaves_is_judged(run):
    run("""
        KEPT = []
        def load(into):
            scratch = np.empty(4 * MiB, "u1")
            into.append(np.empty(MiB, "u1"))
            raise ValueError
        def wraps():
            try: load([])
            except ValueError as error: raise KeyError from error

        def test_failed_global(devmem):  # says: leak 1.00 MiB exceeds
            with pytest.raises(ValueError), devmem.max_leak(0): load(KEPT)
        def test_failed_local(devmem):  # says: leak 1.00 MiB exceeds
            kept = []
            with pytest.raises(ValueError), devmem.max_leak(0): load(kept)
        def test_passed_only_the_traceback_holds_them(devmem):
            with pytest.raises(KeyError), devmem.max_leak(0): wraps()
        def test_passed_a_suspended_generator_lives_on(devmem):
            def catching():
                try: raise ValueError
                except ValueError as error: yield error
                yield "alive"
            def rethrow(error):
                scratch = np.empty(MiB, "u1")
                raise error
            generator = catching()
            with pytest.raises(ValueError), devmem.max_leak(0): rethrow(next(generator))
            assert next(generator) == "alive"
    """).assert_named_outcomes()


def test_a_script_that_catches_its_own_error_still_hears_of_the_breach(dm):
    def step():
        with dm.max_peak(9):
            raise ValueError(np.empty(10, "u1").size)

    with pytest.raises(BudgetExceeded, match="peak 10 B") as caught:
        step()
    assert isinstance(caught.value.__context__, ValueError)


@pytest.mark.parametrize("limit", [0, 10**6])
@pytest.mark.parametrize(
    ("op", "problem"),
    [
        ("matmull", "no loaded library has an op 'matmull'; those seen are: absolute"),
        ("add.reduec", "no loaded library has an op"),
        ("fixture", "no loaded library has an op"),  # It is a function, but of no array library.
        ("abs", "count as the op 'absolute'"),
    ],
)
def test_an_op_that_nothing_is_called_is_unmeasured(dm, limit, op, problem):
    x = np.empty(3)
    with pytest.raises(Unmeasured, match=problem), dm.max_peak(limit, op=op):
        np.abs(x)


@pytest.mark.parametrize("op", "matmul copy getitem sum norm astype add.outer concatenate".split())
def test_an_op_that_did_not_run_holds(dm, op):
    with dm.max_peak(0, op=op) as block:
        np.empty(3)
    assert block.peak == 24


def test_a_hand_made_budget_has_to_be_entered(run):
    source = """
        from pytest_devmem import Devmem
        LATER = Devmem().max_peak(8)
        def test_error_dropped(): Devmem().max_peak(1)  # says: test_it.py:7 measured nothing
        def test_passed_next(): pass
        def test_passed_kept_for_later():
            with LATER: np.empty(1)
    """
    run(source).assert_named_outcomes()
    code = "import pytest_devmem; pytest_devmem.Devmem().max_peak(1); print('done')"
    script = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (script.returncode, script.stdout) == (1, "done\n")
    assert "measured nothing" in script.stderr


def test_printing_a_failed_assertion_is_not_charged(run):
    source = """
        X = np.arange(1000.0)
        def test_failed_it(): assert X is None, X  # says: array([
    """
    result = run(source, "--devmem-json=report.json")
    result.assert_named_outcomes()
    assert result.report()["test_failed_it"]["devices"]["CPU:0"]["total"] == 0


def test_a_host_budget_leaves_the_processs_own_record_alone(dm):
    np.ones(64 << 20, "u1")
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with dm.max_peak(8):
        np.empty(1)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >= before
