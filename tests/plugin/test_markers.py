"""What a budget marker decides, on NumPy."""

import sys

import pytest

BUDGET = """
        import threading, unittest
        budget = pytest.mark.max_peak(1000)
        def use(size): return np.empty(size, "u1")
        OLD = []
"""


def test_a_budget_holds_to_the_byte(run):
    result = run(
        BUDGET
        + """
        @budget
        def test_passed_equal(): use(1000)

        @budget
        def test_failed_one_over(): use(1001)  # says: CPU:0 peak 1001 B exceeds max_peak 1000 B

        @pytest.mark.max_peak(1000, at_least=500)
        def test_failed_too_little(): use(499)  # says: CPU:0 peak 499 B is under at_least 500 B
    """
    )
    result.assert_named_outcomes()
    assert "CPU:0 peak 1001 B exceeds max_peak 1000 B by 1 B (1,001 > 1,000 B)" in result.out
    assert "devmem: CPU:0; real memory" in result.out


def test_a_thread_a_reset_or_a_freed_array_hides_no_breach(run):
    run(
        BUDGET
        + """
        @budget
        def test_failed_in_a_thread():  # says: CPU:0 peak 1.95 KiB exceeds max_peak 1000 B
            thread = threading.Thread(target=use, args=[2000])
            thread.start(), thread.join()

        @pytest.fixture
        def old(): OLD.append(use(5000))

        @budget
        def test_failed_old_array_freed(old):  # says: CPU:0 peak 4.88 KiB exceeds max_peak 1000 B
            OLD.clear()
            use(5000)

        @budget
        def test_failed_despite_a_reset(devmem):  # says: CPU:0 peak 1.95 KiB exceeds max_peak 1000 B
            use(2000)
            devmem.reset_memory_stats("CPU:0")
    """
    ).assert_named_outcomes()


def test_an_earlier_failure_keeps_no_array_alive(run):
    result = run(
        BUDGET
        + """
        def test_failed_holding_an_array():  # says: assert False
            x = use(MiB)
            assert False

        @budget
        def test_failed_after_it(devmem):  # says: CPU:0 peak 1.00 MiB exceeds max_peak 1000 B
            assert devmem.get_memory_info("CPU:0")["current"] < MiB
            use(MiB)
    """
    )
    result.assert_named_outcomes()
    assert "exceeds max_peak" in result.messages["test_failed_after_it"]


def test_a_tests_own_exception_comes_first(run):
    result = run(
        BUDGET
        + """
        @budget
        def test_failed_by_itself():  # says: KeyError: 'mine'
            use(2000)
            raise KeyError("mine")

        def test_failed_with_a_falsy_exception():  # says: test_it.Empty
            raise type("Empty", (Exception,), {"__len__": lambda self: 0})()
    """
    )
    result.assert_named_outcomes()
    assert "mine" in result.messages["test_failed_by_itself"]


def test_a_breach_is_an_assertion_error(run):
    run(
        BUDGET
        + """
        @budget
        @pytest.mark.xfail(strict=True, raises=AssertionError)
        def test_xfailed_breach(): use(2000)

        def test_failed_block(devmem):  # says: CPU:0 peak 11 B exceeds max_peak 10 B
            with devmem.max_peak(10):
                use(11)

        def test_passed_caught_block(devmem):
            with pytest.raises(AssertionError), devmem.max_peak(10):
                use(11)
    """
    ).assert_named_outcomes()


def test_a_block_has_to_be_entered(run):
    run(
        BUDGET
        + """
        def test_failed_block_never_entered(devmem):  # says: measured nothing
            devmem.max_peak(10)
    """
    ).assert_named_outcomes()


def test_budgets_on_counts_and_on_one_op(run):
    run(
        BUDGET
        + """
        @pytest.mark.max_allocations(2)
        def test_failed_allocations(): use(1), use(1), use(1)  # says: CPU:0 allocations 3 exceeds max_allocations 2

        @pytest.mark.max_peak(1000, op="empty")
        def test_passed_op(): use(1000), use(1000), np.zeros(1000)

        @pytest.mark.max_peak(1000, op="zeros")
        def test_failed_op(): np.zeros(1000)  # says: CPU:0 peak of zeros 7.81 KiB exceeds max_peak 1000 B
    """
    ).assert_named_outcomes()


def test_a_budget_on_an_absent_gpu_skips(run):
    result = run(
        BUDGET
        + """
        @pytest.mark.max_peak(1, device="GPU:0")
        def test_skipped_absent(): pass  # says: no such device 'GPU:0'

        def test_skipped_absent_block(devmem):  # says: no such device 'GPU'
            with devmem.max_peak(1, "GPU"): pass
    """
    )
    result.assert_named_outcomes()
    assert "--devmem-dry-run" in result.messages["test_skipped_absent"]


def test_unittest_cases(run):
    result = run(
        BUDGET
        + """
        class TestCase(unittest.TestCase):
            @budget
            def test_failed_case(self): use(2000)  # says: CPU:0 peak 1.95 KiB exceeds max_peak 1000 B
            @budget
            def test_failed_case_itself(self): use(2000), self.fail("mine")  # says: AssertionError: mine
            @budget
            def test_skipped_case(self): self.skipTest("not today")  # says: not today

        class TestAsync(unittest.IsolatedAsyncioTestCase):
            @budget
            async def test_failed_async_case(self): use(2000)  # says: CPU:0 peak 1.95 KiB exceeds max_peak 1000 B
    """
    )
    result.assert_named_outcomes()
    assert "mine" in result.messages["test_failed_case_itself"]


def test_the_failure_shows_lines_ops_and_shapes(run):
    result = run("""
        @pytest.mark.max_peak("2.5 MiB")
        def test_it():
            x = np.empty((512, 512), "f4")
            y = np.concatenate([x, x])
    """)
    lines = result.out.split("BudgetExceeded: ")[1].replace("\nE   ", "\n").splitlines()[:7]
    marks = (
        [" " * 43 + "^" * 22, " " * 43 + "^" * 26]
        if sys.version_info >= (3, 11)
        else [" " * 38] * 2
    )
    assert lines == [
        "CPU:0 peak 3.00 MiB exceeds max_peak 2.50 MiB by 512 KiB (3,145,728 > 2,621,440 B)",
        "live at the peak:",
        "  2.00 MiB  67%  1 block  test_it.py:8  y = np.concatenate([x, x])",
        f" {marks[0]} concatenate float32[1024,512]",
        '  1.00 MiB  33%  1 block  test_it.py:7  x = np.empty((512, 512), "f4")',
        f" {marks[1]} empty float32[512,512]",
        "--devmem-advise says what to change",
    ]


def test_which_marker_wins(run, pytester):
    pytester.makeini("[pytest]\ndevmem_max_peak = 600")
    pytester.makepyfile(test_plain="import numpy\ndef test_ini(): numpy.empty(1)")
    source = """
        pytestmark = pytest.mark.max_peak(500)
        def test_module(): np.empty(1)

        @pytest.mark.max_peak(400)
        class Base: pass

        class TestInherits(Base):
            def test_base(self): np.empty(1)

        @pytest.mark.max_peak(300)
        class TestOwn(Base):
            def test_class(self): np.empty(1)

            @pytest.mark.max_peak(200)
            @pytest.mark.parametrize("n", [1, pytest.param(2, marks=pytest.mark.max_peak(100))])
            def test_function(self, n): np.empty(1)

            @pytest.mark.max_peak(None)
            def test_opts_out(self): np.empty(1000)

            @pytest.mark.max_peak(20)
            @pytest.mark.max_peak(30, device="cpu")
            def test_named(self): np.empty(1)

        @pytest.fixture
        def extra(): return 7

        @pytest.mark.parametrize("n", [8])
        @pytest.mark.max_peak(limit=lambda n, extra, factor=2: n * factor + extra)
        def test_callable(n): np.empty(1)

        @pytest.fixture
        def marks(request): request.applymarker(pytest.mark.max_peak(50))
        def test_applied(marks): np.empty(1)
    """
    result = run(source, "--devmem-json=report.json")
    limits = {
        n.split("test_")[-1]: [b["limit"] for b in r["budgets"]] for n, r in result.report().items()
    }
    assert limits == {
        "ini": [600],
        "module": [500],
        "base": [400],
        "class": [300],
        "function[1]": [200],
        "function[2]": [100],
        "opts_out": [],
        "named": [30],
        "callable[8]": [23],
        "applied": [50],
    }
    assert result.ret == 0


def test_include_setup_adds_only_function_fixtures(run):
    source = """
        @pytest.fixture(scope="module")
        def wide(): return np.empty(MiB, "u1")
        @pytest.fixture(scope="module")
        def late(): return np.empty(MiB, "u1")
        @pytest.fixture
        def own(wide, request): return request.getfixturevalue("late"), np.empty(100, "u1")

        @pytest.mark.max_peak(110, at_least=110, include_setup=True)
        @pytest.mark.max_allocations(1)
        def test_passed_with(own): np.empty(10, "u1")

        @pytest.mark.max_peak(10, at_least=10, include_setup=True)
        def test_passed_with_no_fixture(): np.empty(10, "u1")
    """
    run(source).assert_named_outcomes()


BAD_MARKERS = {
    "max_peak('4G')": "'4 GiB'",
    "max_peak(-1)": "negative",
    "max_peak(1, device='tpu')": "cannot parse device",
    "max_peak(1, devise=0)": "unknown keyword 'devise'",
    "max_peak()": "needs a limit",
    "max_peak": "needs a limit",
    "max_peak(1, at_least=2)": "above the limit",
    "max_peak(limit=lambda missing: 1)": "no parameter or fixture 'missing'",
    "max_peak(limit=lambda: 1 / 0)": "ZeroDivisionError",
    "max_peak(limit=lambda: None)": "returned None",
    "max_peak(budget)": "write limit=budget",
    "max_peak(1)\n@pytest.mark.max_peak(2)": "duplicate",
    "max_allocations('5 MiB')": "not a count",
    "max_leak(1, op='x')": "unknown keyword",
    "devmem_debug('fence')": "not a debug allocator",
}


def test_a_bad_marker_is_an_error_of_that_test_alone(run):
    tests = [
        f"@pytest.mark.{marker}\ndef test_error_{index}(): pass  # says: {cause}"
        for index, (marker, cause) in enumerate(BAD_MARKERS.items())
    ]
    result = run("\n".join(["def budget(n): return 1", *tests, "def test_passed_it(): pass"]))
    result.assert_named_outcomes()


def test_markers_and_the_fixture_that_appear_late(run):
    run("""
        def test_error_in_the_body(request): request.applymarker(pytest.mark.max_peak(1))  # says: added after setup
    """).assert_named_outcomes()
    run("""
        @pytest.fixture
        def marks(request): request.applymarker(pytest.mark.max_peak(1))
        def test_failed_by_a_fixture(marks): np.empty(9)  # says: CPU:0 peak 72 B exceeds max_peak 1 B
    """).assert_named_outcomes()
    run("""
        def test_failed_by_name(request):  # says: CPU:0 peak 72 B exceeds max_peak 1 B
            with request.getfixturevalue("devmem").max_peak(1): np.empty(9)
    """).assert_named_outcomes()


@pytest.mark.parametrize("flags", [(), ("--devmem-report",)])
def test_a_module_fixture_marks_every_test_of_its_module(run, flags):
    source = """
        @pytest.fixture(scope="module", autouse=True)
        def marks(request): request.applymarker(pytest.mark.max_peak(1))
        def test_failed_first(): np.empty(9)  # says: CPU:0 peak 72 B exceeds max_peak 1 B
        def test_failed_second(): np.empty(9)  # says: CPU:0 peak 72 B exceeds max_peak 1 B
    """
    run(source, *flags).assert_named_outcomes()


@pytest.mark.parametrize("flags", [(), ("--devmem-report",)])
def test_a_module_marker_that_is_added_during_a_test_does_not_pass_it(run, flags):
    source = """
        @pytest.fixture(scope="module")
        def marks(request): request.applymarker(pytest.mark.max_peak(1))
        def test_error_too_late(request): request.getfixturevalue("marks"), np.empty(9)  # says: added after setup
        def test_failed_next(): np.empty(9)  # says: CPU:0 peak 72 B exceeds max_peak 1 B
        @pytest.mark.skip
        def test_skipped_as_ever(): pass  # says: unconditional skip
    """
    run(source, *flags).assert_named_outcomes()


def test_require_gpu(run):
    source = "@pytest.mark.max_peak(1, 'GPU:0')\ndef test_error_it(): pass  # says: --devmem-require-gpu: no such device"
    run(source, "--devmem-require-gpu").assert_named_outcomes()
