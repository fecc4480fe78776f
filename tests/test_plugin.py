"""Markers, the fixture and the options, on NumPy."""

import sys
from xml.etree import ElementTree

import pytest


def test_verdicts_and_the_wrong_passes_of_other_tools(run):
    result = run("""
        import threading, unittest
        budget = pytest.mark.max_peak(1000)
        def use(size): return np.empty(size, "u1")
        OLD = []

        @budget
        def test_passed_equal(): use(1000)

        @budget
        def test_failed_one_over(): use(1001)

        @budget
        def test_failed_in_a_thread():
            thread = threading.Thread(target=use, args=[2000])
            thread.start(), thread.join()

        @pytest.fixture
        def old(): OLD.append(use(5000))

        @budget
        def test_failed_old_array_freed(old):
            OLD.clear()
            use(5000)

        def test_failed_holding_an_array():
            x = use(MiB)
            assert False

        @budget
        def test_failed_after_it(devmem):
            assert devmem.get_memory_info("CPU:0")["current"] < MiB
            use(MiB)

        @budget
        def test_failed_despite_a_reset(devmem):
            use(2000)
            devmem.reset_memory_stats("CPU:0")

        @budget
        def test_failed_by_itself():
            use(2000)
            raise KeyError("mine")

        def test_failed_with_a_falsy_exception():
            raise type("Empty", (Exception,), {"__len__": lambda self: 0})()

        @budget
        @pytest.mark.xfail(strict=True, raises=AssertionError)
        def test_xfailed_breach(): use(2000)

        @pytest.mark.max_peak(1000, at_least=500)
        def test_failed_too_little(): use(499)

        def test_failed_block(devmem):
            with devmem.max_peak(10):
                use(11)

        def test_passed_caught_block(devmem):
            with pytest.raises(AssertionError), devmem.max_peak(10):
                use(11)

        def test_failed_block_never_entered(devmem):
            devmem.max_peak(10)

        @pytest.mark.max_allocations(2)
        def test_failed_allocations(): use(1), use(1), use(1)

        @pytest.mark.max_peak(1000, op="empty")
        def test_passed_op(): use(1000), use(1000), np.zeros(1000)

        @pytest.mark.max_peak(1000, op="zeros")
        def test_failed_op(): np.zeros(1000)

        @pytest.mark.max_peak(1, device="GPU:0")
        def test_skipped_absent(): pass

        def test_skipped_absent_block(devmem):
            with devmem.max_peak(1, "GPU"): pass

        class TestCase(unittest.TestCase):
            @budget
            def test_failed_case(self): use(2000)
            @budget
            def test_failed_case_itself(self): use(2000), self.fail("mine")
            @budget
            def test_skipped_case(self): self.skipTest("no")

        class TestAsync(unittest.IsolatedAsyncioTestCase):
            @budget
            async def test_failed_async_case(self): use(2000)
    """)
    result.assert_named_outcomes()
    assert "CPU:0 peak 1001 B exceeds max_peak 1000 B by 1 B (1,001 > 1,000 B)" in result.out
    assert "exceeds max_peak" in result.messages["test_failed_after_it"]
    assert "mine" in result.messages["test_failed_by_itself"]
    assert "mine" in result.messages["test_failed_case_itself"]
    assert "--devmem-dry-run" in result.messages["test_skipped_absent"]
    assert "devmem: CPU:0; real memory" in result.out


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
    tests = [f"@pytest.mark.{m}\ndef test_error_{i}(): pass" for i, m in enumerate(BAD_MARKERS)]
    result = run("\n".join(["def budget(n): return 1", *tests, "def test_passed_it(): pass"]))
    result.assert_named_outcomes()
    for index, cause in enumerate(BAD_MARKERS.values()):
        assert cause in result.messages[f"test_error_{index}"]


def test_markers_and_the_fixture_that_appear_late(run):
    run("""
        def test_error_in_the_body(request): request.applymarker(pytest.mark.max_peak(1))
    """).assert_named_outcomes()
    run("""
        @pytest.fixture
        def marks(request): request.applymarker(pytest.mark.max_peak(1))
        def test_failed_by_a_fixture(marks): np.empty(9)
    """).assert_named_outcomes()
    run("""
        def test_failed_by_name(request):
            with request.getfixturevalue("devmem").max_peak(1): np.empty(9)
    """).assert_named_outcomes()


@pytest.mark.parametrize("flags", [(), ("--devmem-report",)])
def test_a_module_fixture_marks_every_test_of_its_module(run, flags):
    source = """
        @pytest.fixture(scope="module", autouse=True)
        def marks(request): request.applymarker(pytest.mark.max_peak(1))
        def test_failed_first(): np.empty(9)
        def test_failed_second(): np.empty(9)
    """
    run(source, *flags).assert_named_outcomes()


@pytest.mark.parametrize("flags", [(), ("--devmem-report",)])
def test_a_module_marker_that_is_added_during_a_test_does_not_pass_it(run, flags):
    source = """
        @pytest.fixture(scope="module")
        def marks(request): request.applymarker(pytest.mark.max_peak(1))
        def test_error_too_late(request): request.getfixturevalue("marks"), np.empty(9)
        def test_failed_next(): np.empty(9)
        @pytest.mark.skip
        def test_skipped_as_ever(): pass
    """
    run(source, *flags).assert_named_outcomes()


def test_a_budget_that_saw_nothing_warns(run):
    source = """
        @pytest.mark.max_peak(1)
        def test_failed_idle(): pass
        @pytest.mark.max_peak(99, op="matmull")
        def test_failed_typo(): np.empty(1)
        @pytest.mark.max_peak(0)
        def test_passed_zero(): pass
        def test_passed_suite_default(): pass
    """
    result = run(source, "-W", "error::pytest_devmem.DevmemWarning", "--devmem-max-peak=9")
    result.assert_named_outcomes()
    assert "saw no allocation on CPU:0" in result.messages["test_failed_idle"]


def test_require_gpu(run):
    source = "@pytest.mark.max_peak(1, 'GPU:0')\ndef test_error_it(): pass"
    run(source, "--devmem-require-gpu").assert_named_outcomes()


def test_unused_it_imports_nothing(run, pytester):
    pytester.makepyfile("""
        import sys
        def test_passed_it():
            assert not {"numpy", "cupy", "pytest_devmem._native"} & set(sys.modules)
    """)
    run().assert_named_outcomes()


def test_a_library_imported_inside_the_test_is_measured(run, pytester):
    pytester.makepyfile("""
        import pytest, sys
        sys.modules["cupy"] = None
        @pytest.mark.max_peak(800, at_least=800)
        def test_passed_it():
            import numpy
            numpy.empty(100)
    """)
    run().assert_named_outcomes()


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("pytest.ini", "[pytest]\ndevmem_report = true\ndevmem_max_peak = 1 KiB\n"),
        ("pytest.ini", '[pytest]\r\ndevmem_report =  Yes \r\ndevmem_max_peak = "1 kib"\r\n'),
        ("setup.cfg", "[tool:pytest]\ndevmem_report = 'ON'\ndevmem_max_peak = 1,024\n"),
        (
            "pyproject.toml",
            "[tool.pytest.ini_options]\ndevmem_report = true\ndevmem_max_peak = 1024",
        ),
        pytest.param(
            "pyproject.toml",
            "[tool.pytest]\ndevmem_report = true\ndevmem_max_peak = 1_024\ndevmem_debug = ['nan']",
            marks=pytest.mark.skipif(pytest.version_tuple < (9,), reason="native TOML is new"),
        ),
    ],
)
def test_ini_twins_work_and_the_command_line_wins(run, pytester, file, text):
    (pytester.path / file).write_bytes(text.encode())
    result = run("def test_it(): np.empty(1025, 'u1')")
    assert "(1,025 > 1,024 B)" in result.messages["test_it"]
    assert "devmem report" in result.out
    result = run(None, "--no-devmem-report", "--devmem-max-peak=none")
    assert (result.ret, "devmem report" in result.out) == (0, False)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("-odevmem_report=maybe", "devmem_report: 'maybe' is neither true nor false"),
        ("--devmem-max-peak=1,5GiB", "write '1.5GiB'"),
        ("--devmem-gpus=0", "from 1 to 63"),
        ("--devmem-gpu=voodoo", "choose from h100"),
        ("--devmem-allocator=best", "bfc or native"),
        ("--devmem-json=test_it.py/report.json", "cannot write"),
        ("--devmem-html=.", "is a folder"),
        ("--devmem-profile=test_it.py", "cannot write"),
        ("--devmem-compare", "record one with --devmem-save"),
    ],
)
def test_a_bad_option_is_refused_before_the_tests_run(run, flag, cause):
    result = run("def test_it(): pass", flag)
    assert (result.ret, result.outcomes) == (pytest.ExitCode.USAGE_ERROR, {})
    assert cause in result.out


def test_async_tests_and_doctests(run, pytester):
    pytester.maketxtfile(test_failed_doc=">>> import numpy\n>>> x = numpy.empty(999)")
    source = """
        @pytest.mark.asyncio
        async def test_failed_async(): np.empty(999)
    """
    result = run(source, "-p", "asyncio", "--devmem-max-peak=100")
    result.assert_named_outcomes()
    assert len(result.outcomes) == 2


def test_reruns_keep_one_entry_from_the_last_attempt(run):
    source = """
        SIZES = [50, 2000]
        @pytest.mark.flaky(reruns=1)
        @pytest.mark.max_peak(100)
        def test_it(): np.empty(SIZES.pop(), "u1")
    """
    result = run(source, "-p", "rerunfailures", "--devmem-json=report.json")
    (record,) = result.report().values()
    assert (record["outcome"], record["budgets"][0]["value"]) == ("passed", 50)
    case = list(ElementTree.parse(result.folder / "junit.xml").iter("testcase"))[-1]
    peaks = [p.get("value") for p in case.iter("property") if p.get("name") == "devmem.CPU:0.peak"]
    assert peaks == ["50"]


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests are built in from pytest 9")
def test_subtests_share_their_tests_window(run):
    source = """
        def test_it(subtests):
            for size in (10, 30, 20):
                with subtests.test():
                    np.empty(size, "u1")
                    assert size < 30
    """
    (record,) = run(source, "--devmem-json=report.json").report().values()
    assert (record["outcome"], record["devices"]["CPU:0"]["peak"]) == ("failed", 30)


def test_beside_other_plugins_with_warnings_as_errors(run):
    source = """
        @pytest.mark.max_peak(800, at_least=800)
        def test_passed_it(): np.empty(100)
    """
    plugins = ["-ppytest_cov", "-pmemray", "-ptimeout", "-prandomly"]
    flags = ["--cov=.", "--memray", "--timeout=60", "-Werror", "--devmem-report", "--devmem-advise"]
    run(source, *plugins, *flags).assert_named_outcomes()


def test_twice_in_one_process(run, pytester):
    source = """
        pytest_plugins = "pytester"
        @pytest.mark.parametrize("turn", [1, 2, 3])
        def test_passed_it(pytester, turn):
            pytester.makepyfile('''
                import numpy, pytest
                @pytest.mark.max_peak(800, at_least=800)
                def test_exact(): numpy.empty(100)
            ''')
            pytester.runpytest_inprocess("-pdevmem", "--devmem-report").assert_outcomes(passed=1)
    """
    run(source).assert_named_outcomes()


def test_ctrl_c_keeps_the_reports_so_far(run):
    source = """
        def test_one(): np.empty(9)
        def test_two(): raise KeyboardInterrupt
    """
    result = run(source, "--devmem-json=report.json", "--devmem-report")
    assert (result.ret, list(result.report())) == (pytest.ExitCode.INTERRUPTED, ["test_one"])


def test_the_measured_hook(run, pytester):
    pytester.makeconftest("""
        def pytest_devmem_measured(item, measurement):
            item.add_report_section("call", "mine", f"{item.name} used {measurement.peak}")
    """)
    assert "test_it used 72" in run("def test_it(devmem): np.empty(9)", "-rP").out


def test_a_blind_spot_is_named_once(run, pytester):
    pytester.makepyfile(jax="")
    source = """
        import jax
        @pytest.mark.parametrize("n", [1, 2, 3])
        @pytest.mark.max_peak(99)
        def test_it(n): np.empty(n)
    """
    assert run(source, "-pxdist", "-n2").out.count("JAX is loaded") == 1


def test_a_backend_that_cannot_start_fails_budgets(run, pytester):
    pytester.makeconftest("""
        import pytest_devmem
        class Broken(pytest_devmem.Backend):
            module, devices = "json", ("GPU",)
            def start(self): raise RuntimeError("no such version")
        def pytest_devmem_backends(): return [Broken()]
    """)
    result = run("""
        @pytest.mark.max_peak(99)
        def test_failed_no_device(): np.empty(1)
        @pytest.mark.max_peak(99, "cpu")
        def test_passed_host(): np.empty(1)
    """)
    result.assert_named_outcomes()
    assert "unmeasured: the json backend could not start" in result.out


def test_each_worker_gets_one_of_the_visible_gpus(run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, GPU-ab12")
    source = """
        import os
        def test_passed_it(worker_id):
            assert os.environ["CUDA_VISIBLE_DEVICES"] == {"gw0": "3", "gw1": "GPU-ab12"}[worker_id]
    """
    result = run(source, "-pxdist", "-n2", "--dist=each", "--devmem-spread-gpus")
    assert "2 passed" in result.out


def test_debug_allocators(run):
    source = """
        import ctypes
        def poke(array, offset): ctypes.memset(array.ctypes.data + offset, 0, 1)
        KEPT = []

        def test_failed_overrun(): poke(np.empty(10, "u1"), 10)
        def test_failed_underrun():
            KEPT.append(np.zeros(10, "u1"))
            poke(KEPT[0], -1)

        @pytest.mark.max_peak(8000, at_least=8000)
        def test_passed_same_peak_alignment_and_zeros():
            x = np.zeros(1000)
            assert x.ctypes.data % 16 == 0 and not x.tobytes().strip(b"\\0")

        @pytest.mark.devmem_debug("nan", "guard")
        def test_passed_nan():
            assert all(np.isnan(np.empty(9, dtype)).all() for dtype in "efdD")
            x = np.arange(3.0)
            x.resize(5000, refcheck=False)
            assert x[:4].tolist() == [0, 1, 2, 0]
            small = np.ones(8)
            address = small.ctypes.data
            del small
            assert ctypes.string_at(address + 32, 8) == b"\\xff" * 8

        @pytest.mark.devmem_debug("none")
        def test_passed_freed_after_the_guards_are_off(): KEPT.clear()
    """
    result = run(source, "--devmem-debug=guard")
    result.assert_named_outcomes()
    assert (
        "after a block of 10 B allocated at test_it.py:9" in result.messages["test_failed_overrun"]
    )
    assert (
        "before a block of 10 B allocated at test_it.py:11"
        in result.messages["test_failed_underrun"]
    )


def test_the_installed_plugin_loads_without_a_warning(pytester):
    pytester.makepyfile("def test_it(devmem): assert not devmem.dry_run")
    result = pytester.runpytest_subprocess("-Werror::pytest.PytestAssertRewriteWarning")
    result.assert_outcomes(passed=1)
