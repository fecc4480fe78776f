"""Tests with no marker, which get only what the run's options ask for."""

import pytest

SUITE = """
    import threading
    kept = []

    def test_nothing(): pass
    def test_views_only(shared): shared[::2].T
    @pytest.fixture
    def shared(): return np.ones(1000)

    def test_temporaries():
        x = np.ones(MiB, "u1")
        (x + x).sum()
    def test_small_blocks_outweigh_a_large_one():
        large = np.empty(3 * MiB, "u1")
        small = [np.empty(MiB, "u1") for _ in range(2)], np.zeros(2 * MiB, "u1")
    def test_tie():
        def later(): return np.empty(4 * MiB, "u1")
        first = np.empty(4 * MiB, "u1")
        second = later()
    def test_leak():
        scratch = np.empty(8 * MiB, "u1")
        kept.append(np.empty(MiB, "u1"))
    def test_thread():
        thread = threading.Thread(target=np.ones, args=(10 * MiB, "u1"))
        thread.start(), thread.join()
    def test_library_function(): np.pad(np.empty(5 * MiB, "u1"), MiB)
    def test_block(devmem):
        with devmem.max_peak("20 MiB"):
            np.empty(13 * MiB, "u1")
"""


def table(result):
    assert result.ret == 0, result.out
    return (
        result.out.partition(" devmem report ")[2].partition("\ndevmem: wrote")[0].splitlines()[2:]
    )


def test_the_table_alone_and_without_op_hooks(run):
    full = table(run(SUITE, "--devmem-report", "--devmem-json=report.json"))
    alone = table(run(None, "--devmem-report"))
    assert alone[: len(full)] == full
    assert any(line.startswith("top ops") for line in full)
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in full if line}
    assert rows["test_leak"].startswith("9.00 MiB - - 1.00 MiB 2 ")

    unhooked = table(run(None, "--devmem-report", "--no-devmem-op-hooks"))
    assert not any(line.startswith("top ops") for line in unhooked)
    of_tests = [line for line in full if "test_" in line]
    assert [line for line in unhooked if "test_" in line] == of_tests


ENDINGS = """
    import ctypes, sys, threading, unittest
    from pytest_devmem import Devmem, Undecided

    @pytest.fixture
    def broken_setup(): raise ValueError("setup")
    @pytest.fixture
    def broken_teardown():
        yield
        raise ValueError("teardown")
    @pytest.fixture
    def marks(request): request.applymarker(pytest.mark.max_peak(MiB))
    @pytest.fixture
    def block_around():
        with Devmem().max_peak(MiB): yield
    @pytest.fixture
    def block_after():
        yield
        with Devmem().max_peak(MiB): np.empty(2 * MiB, "u1")

    def test_failed_out_of_memory():  # says: Unable to allocate
        held = np.empty(7 * MiB, "u1")
        np.empty(2**60, "u1")
    def test_failed_assertion(): assert np.empty(2 * MiB, "u1").size == 0  # says: AssertionError: assert 2097152 == 0
    def test_skipped_inside():  # says: no more
        np.empty(3 * MiB, "u1")
        pytest.skip("no more")
    @pytest.mark.skip
    def test_skipped_by_a_mark(): pass  # says: unconditional skip
    @pytest.mark.xfail
    def test_xfailed(): raise ValueError(np.empty(4 * MiB, "u1").size)
    class Case(unittest.TestCase):
        def test_failed_case(self): self.assertEqual(np.empty(5 * MiB, "u1").size, 0)  # says: AssertionError: 5242880 != 0
    def test_error_in_setup(broken_setup): pass  # says: ValueError: setup
    def test_error_in_teardown(broken_teardown): np.empty(6 * MiB, "u1")  # says: ValueError: teardown
    def test_skipped_undecided(): raise Undecided("nobody knows")  # says: nobody knows
    def test_failed_marker_from_a_fixture(marks): np.empty(8 * MiB, "u1")  # says: CPU:0 peak 8.00 MiB exceeds max_peak 1.00 MiB
    def test_error_marker_too_late(request):  # says: added after setup
        request.applymarker(pytest.mark.max_peak(MiB))
        np.empty(9 * MiB, "u1")
    def test_passed_fixture_by_name(request):
        before = np.empty(10 * MiB, "u1")
        with request.getfixturevalue("devmem").max_peak(MiB): np.empty(MiB, "u1")
    def test_error_block_around(block_around): np.empty(12 * MiB, "u1")  # says: CPU:0 peak 12.0 MiB exceeds max_peak 1.00 MiB
    def test_error_block_after(block_after): np.empty(13 * MiB, "u1")  # says: CPU:0 peak 2.00 MiB exceeds max_peak 1.00 MiB
    def test_failed_block_never_entered(request):  # says: measured nothing
        np.empty(14 * MiB, "u1")
        request.getfixturevalue("devmem").max_peak(MiB)
    def test_failed_breach_that_a_thread_swallows():  # says: CPU:0 peak 15.0 MiB exceeds max_peak 1.00 MiB
        def work():
            try:
                with Devmem().max_peak(MiB): np.empty(15 * MiB, "u1")
            except AssertionError: pass
        thread = threading.Thread(target=work)
        thread.start(), thread.join()
    def test_passed_under_another_handler():
        core = sys.modules.get("numpy._core._multiarray_umath") or np.core._multiarray_umath
        api = ctypes.PyDLL(None)
        api.PyCapsule_GetPointer.restype = ctypes.c_void_p
        api.PyCapsule_New.restype = ctypes.py_object
        table = api.PyCapsule_GetPointer(ctypes.py_object(core._ARRAY_API), None)
        setter, getter = (ctypes.c_void_p * 306).from_address(table)[304:]
        setter = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(setter)
        default, name = ctypes.PYFUNCTYPE(ctypes.py_object)(getter)(), b"mem_handler"
        pointer = api.PyCapsule_GetPointer(ctypes.py_object(default), name)
        setter(setter(api.PyCapsule_New(ctypes.c_void_p(pointer), name, None)))
    def test_passed_after_all_that(): np.empty(16 * MiB, "u1")
"""


@pytest.mark.parametrize("workers", [(), ("-pxdist", "-n1")], ids=["alone", "xdist"])
def test_every_way_for_a_test_with_no_marker_to_end(run, workers):
    result = run(ENDINGS, "--devmem-report", "--devmem-json=report.json", *workers)
    result.assert_named_outcomes()
    tests = result.report()
    diagnosis = tests["test_failed_out_of_memory"]["diagnosis"]
    assert "7.00 MiB" in diagnosis
    assert diagnosis in result.out
    words = " ".join(result.out.split())
    assert "test_passed_fixture_by_name 11.0 MiB" in words
    assert "test_passed_under_another_handler unmeasured" in words
    assert {test["process"]["name"] for test in tests.values()} == {"gw0" if workers else "main"}


def test_a_block_in_a_test_with_no_marker_has_the_costs_of_its_ops(run):
    source = """
        from pytest_devmem import Devmem
        def test_passed():
            x = np.ones(1000)
            x + x
            with Devmem().measure() as measured:
                x + x
            (op,) = measured.usages[0].ops
            assert (op.name, op.occurrences, op.flops) == ("add", 1, 1000)
    """
    run(source, "--devmem-report").assert_named_outcomes()


def test_a_thread_is_put_down_to_the_test_with_no_marker_that_left_it(run):
    source = """
        import threading
        go, done = threading.Event(), threading.Event()
        def work():
            go.wait()
            np.empty(2 * MiB, "u1")
            done.set()
        def test_passed_and_leaves(): threading.Thread(target=work, daemon=True).start()
        def test_passed_between(): pass
        @pytest.mark.max_peak(MiB)
        def test_failed():  # says: CPU:0 peak 2.00 MiB exceeds max_peak 1.00 MiB
            go.set()
            done.wait()
    """
    result = run(source, "--devmem-report")
    result.assert_named_outcomes()
    assert "test_it.py::test_passed_and_leaves left running" in " ".join(result.out.split())


def test_a_budget_is_judged_while_a_wider_fixture_forbids_imports(run):
    source = """
        import sys
        class Refusing:
            def find_spec(self, name, *_):
                assert not name.startswith("pytest_devmem"), name
        @pytest.fixture(scope="module", autouse=True)
        def no_imports():
            sys.meta_path.insert(0, finder := Refusing())
            yield
            sys.meta_path.remove(finder)
        def test_passed_first(): np.empty(MiB, "u1")
        @pytest.mark.max_peak(MiB)
        def test_passed_within(): np.empty(MiB, "u1")
    """
    run(source, "--devmem-report").assert_named_outcomes()


def test_a_test_with_no_marker_that_imports_its_library_is_measured(run, pytester):
    pytester.makepyfile(test_late="def test_it(): import numpy; numpy.empty(3 * 2**20, 'u1')")
    lines = table(run(None, "--devmem-report"))
    assert [line.split()[:3] for line in lines if "test_it" in line] == [["test_it", "3.00", "MiB"]]


def test_a_test_with_no_marker_that_starts_a_card_gets_the_note_on_running_out(run):
    source = """
        def test_failed():  # says: OutOfMemoryError
            from pytest_devmem.card.start import start_dry_run
            start_dry_run(capacity=GiB)
            import cupy
            held = cupy.empty(768 * MiB, "u1")
            cupy.empty(512 * MiB, "u1")
    """
    result = run(source, "--devmem-report")
    result.assert_named_outcomes()
    note = result.out.partition("Captured devmem call")[2]
    assert all(part in note for part in ("512 MiB", "768 MiB", "GPU:0 test")), note


def test_results_that_wait_give_the_same_table(run):
    """Plain tests are worked out in batches, and most without their lines, unless JUnit is on."""
    source = """
        KEPT = []
        @pytest.fixture
        def late_skip():
            yield
            pytest.skip()
        @pytest.mark.parametrize("n", range(120))
        def test_it(n):
            np.ones(n * 37 % 101 + 1) * 2
            KEPT.append(np.empty(n % 9))
        def test_late(late_skip): np.empty(999)
    """
    at_once = run(source, "--devmem-report", "--devmem-save")
    for flags in (["--devmem-compare"], []):
        waited = run(None, "--devmem-report", "--junitxml=", *flags)
        lines = [table(each) for each in (at_once, waited)]
        end = lines[0].index("left most behind") + 6
        assert lines[0][:end] == lines[1][:end]
        assert ("121 same" in waited.out) == bool(flags)
    grown = run(source.replace("* 2", "* np.ones((2, 1))"), "--devmem-compare", "--junitxml=")
    assert "119 grew" in grown.out
