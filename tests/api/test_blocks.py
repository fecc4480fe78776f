"""`with` blocks on other threads, in generators and in scripts."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from pytest_devmem import BudgetExceeded, Undecided

BREACH = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        def breach(devmem):
            with devmem.max_peak("1 KiB", label="step"): np.empty(2048, "u1")
"""


def test_a_breach_on_another_thread_fails_the_test(run):
    result = run(
        BREACH
        + """
        def test_failed_future_dropped(devmem):  # says: CPU:0 peak 2.00 KiB exceeds max_peak 1.00 KiB
            with ThreadPoolExecutor() as pool: pool.submit(breach, devmem)

        def test_failed_swallowed_there(devmem):  # says: CPU:0 peak 2.00 KiB exceeds max_peak 1.00 KiB
            def work():
                try: breach(devmem)
                except Exception: pass
            thread = threading.Thread(target=work)
            thread.start(), thread.join()

        def test_passed_handed_to_the_test(devmem):
            with ThreadPoolExecutor() as pool, pytest.raises(AssertionError):
                pool.submit(breach, devmem).result()
    """
    )
    result.assert_named_outcomes()
    assert "(2,048 > 1,024 B)" in result.messages["test_failed_future_dropped"]


def test_a_breach_that_the_test_catches_shows_in_reports(run):
    source = (
        BREACH
        + """
        def test_passed_it(devmem):
            try: breach(devmem)
            except Exception: pass
    """
    )
    result = run(source, "--devmem-report", "--devmem-json=report.json", "--devmem-markdown=r.md")
    result.assert_named_outcomes()
    assert result.report()["test_passed_it"]["budgets"][0]["verdict"] == "exceeded"
    assert "caught" in result.out.split(" devmem report ")[1]
    assert "exceeded, caught by the test" in (result.folder / "r.md").read_text()


def test_a_block_that_is_never_left_cannot_pass(run):
    result = run("""
        KEPT = []
        def batches(devmem, size):
            with devmem.max_peak("1 KiB"):
                while True: yield np.empty(size, "u1")

        def test_failed_over(devmem):  # says: CPU:0 peak 2.00 KiB exceeds max_peak 1.00 KiB
            KEPT.append(batches(devmem, 2048))
            next(KEPT[-1])

        def test_error_within(devmem):  # says: was entered and never left
            KEPT.append(batches(devmem, 1))
            next(KEPT[-1])

        def test_failed_closed_by_the_collector(devmem): next(batches(devmem, 2048))  # says: CPU:0 peak 2.00 KiB exceeds max_peak 1.00 KiB

        @pytest.fixture
        def around(devmem):
            with devmem.max_peak("1 KiB"): yield

        def test_passed_left_in_teardown(around): np.empty(1)
        def test_error_breached_in_teardown(around): np.empty(2048)  # says: CPU:0 peak 16.0 KiB exceeds max_peak 1.00 KiB
    """)
    result.assert_named_outcomes()
    assert "was entered and never left" in result.messages["test_error_within"]


def test_two_blocks_in_a_script_are_independent(dm, cp):
    with pytest.raises(Undecided), dm.max_peak("1 MiB"):
        cp.ones(1).get()
    with pytest.raises(BudgetExceeded, match="CPU:0 peak 2"), dm.max_peak("1 KiB"):
        np.empty(2048, "u1")
    with dm.max_peak(512) as third:
        cp.empty(1)
    assert (third.device, third.basis) == ("GPU:0", "traced")


def test_an_unpickled_measurement_is_plain_data(dm, cp):
    with dm.measure() as window:
        cp.empty(1000, "u1")
    code = """
import pickle, sys
measurement = pickle.load(sys.stdin.buffer)
print([measurement[device].peak for device in ("GPU:0", "cuda:1", "cpu")])
print({"cupy", "numpy", "pytest_devmem._native"} & set(sys.modules))"""
    done = subprocess.run(
        [sys.executable, "-c", code], input=pickle.dumps(window), capture_output=True
    )
    assert done.stdout == b"[1024, 0, 0]\nset()\n", done.stderr
