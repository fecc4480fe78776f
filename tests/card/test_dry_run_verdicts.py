"""How a test with a budget ends in a dry run."""

import pytest

BUDGET = """
        import unittest
        budget = pytest.mark.max_peak("1 MiB")
"""


def test_a_certain_breach_outranks_a_read_or_a_skip(run):
    run(
        BUDGET
        + """
        @budget
        def test_failed_low_bound_over_then_a_read():  # says: exceeds max_peak
            float(cp.empty(2 * MiB, "u1")[0])
            assert False

        @budget
        def test_failed_low_bound_over_then_a_skip():  # says: exceeds max_peak
            cp.empty(2 * MiB, "u1")
            pytest.skip("enough")

        def test_failed_block_with_a_read_and_an_artefact(devmem):  # says: exceeds max_peak
            with devmem.max_peak(1):
                assert cp.ones(1).sum() == 1

        @pytest.mark.max_transfer(100)
        def test_failed_download_counts_before_it_blinds():  # says: exceeds max_transfer
            cp.ones(100).get()
    """,
        cupy=True,
    ).assert_named_outcomes()


def test_a_failure_before_any_read_is_the_tests_own(run):
    result = run(
        BUDGET
        + """
        @budget
        def test_failed_own_exception():  # says: (3,) == (4,)
            x = cp.ones(3)
            assert x.shape == (4,), x.shape

        def test_failed_assert_that_prints_an_array():  # says: 0.]) is None
            x = cp.ones(3)
            assert x is None
    """,
        "--devmem-json=report.json",
        cupy=True,
    )
    result.assert_named_outcomes()
    assert result.report()["test_failed_own_exception"]["budgets"][0]["verdict"] == "held"


def test_a_read_skips_the_test(run):
    result = run(
        BUDGET
        + """
        @budget
        def test_skipped_read():  # says: device values were read
            assert cp.ones(1000).sum() == 1000

        @budget
        def test_skipped_over_only_after_a_read():  # says: device values were read
            cp.ones(1).get()
            cp.empty(2 * MiB, "u1")

        def test_skipped_without_a_budget():  # says: device values were read
            assert cp.ones(1).sum() == 0

        def test_skipped_endless():  # says: device values were read
            while not cp.ones(1).sum():
                pass
    """,
        "--devmem-json=report.json",
        cupy=True,
    )
    result.assert_named_outcomes()
    assert result.messages["test_skipped_read"].startswith("budget held up to test_it.py:11 (GPU:0")
    assert result.report()["test_skipped_read"]["budgets"][0]["verdict"] == "undecided"


def test_what_is_not_simulated_skips_the_test(run):
    result = run(
        BUDGET
        + """
        @budget
        def test_skipped_not_simulated_even_if_caught():  # says: ipcGetMemHandle is not simulated
            try:
                cp.cuda.runtime.ipcGetMemHandle(cp.ones(1).data.ptr)
            except Exception:
                pass

        def test_skipped_validity_was_guessed():  # says: taken to be valid
            with pytest.raises(ValueError):
                cp.random.exponential(-1.0, 3)
    """,
        cupy=True,
    )
    result.assert_named_outcomes()


def test_an_estimate_is_judged_by_its_bounds(run):
    result = run(
        BUDGET
        + """
        @budget
        def test_passed_high_bound_within():
            cp.fft.fft(cp.ones(1000, "c8"))

        @budget
        def test_skipped_undecided():  # says: from 512 KiB to 2.00 MiB
            cp.fft.fft(cp.ones(2**15, "c8"))

        def test_skipped_undecided_block(devmem):  # says: workspace of cuSOLVER gesvd
            with devmem.max_peak("1 MiB"):
                cp.linalg.svd(cp.ones((9, 9)))

        def test_skipped_largest_fit(devmem):  # says: cannot tell whether n=1 fits
            devmem.largest_fit(lambda n: cp.linalg.eigvals(cp.ones((n + 1, n + 1))), "1 GiB")
    """,
        cupy=True,
    )
    result.assert_named_outcomes()


def test_so_is_a_floor(run):
    result = run(
        BUDGET
        + """
        @pytest.mark.max_peak("1 GiB", at_least="600 KiB")
        def test_skipped_at_least_undecided():  # says: against at_least 600 KiB
            cp.fft.fft(cp.ones(2**15, "c8"))

        @pytest.mark.max_peak("1 GiB", at_least="1 MiB")
        def test_failed_at_least():  # says: is under at_least
            cp.ones(10)
    """,
        "--devmem-json=report.json",
        cupy=True,
    )
    result.assert_named_outcomes()
    assert result.report()["test_failed_at_least"]["budgets"][0]["verdict"] == "exceeded"


def test_an_assumed_value_is_no_read(run):
    result = run(
        BUDGET
        + """
        @budget
        def test_passed_assuming(devmem):
            with devmem.assume_values(255.0):
                assert float(cp.ones(1).max()) == 255
    """,
        "--devmem-report",
        cupy=True,
    )
    result.assert_named_outcomes()
    assert "assumed 255.0 at test_it.py" in result.out


def test_unittest_cases(run):
    run(
        BUDGET
        + """
        class TestCase(unittest.TestCase):
            def test_skipped_case(self):  # says: device values were read
                self.assertEqual(float(cp.ones(1).sum()), 1)

            def test_failed_case(self):  # says: is not None
                self.assertIsNone(cp.ones(1))
    """,
        cupy=True,
    ).assert_named_outcomes()


def test_a_read_in_a_fixture_counts_for_each_user(run, pytester):
    pytester.makepyfile(
        test_module="import cupy as cp\nN = int(cp.ones(1).sum())\ndef test_skipped_on_import(): pass  # says: device values were read"
    )
    run(
        """
        import unittest

        @pytest.fixture(scope="session")
        def selection():
            x = cp.ones(1000)
            return x[x > 0]

        @pytest.fixture(scope="module")
        def derived(request):
            return request.getfixturevalue("selection") * 2

        @pytest.fixture(scope="module")
        def broken():
            assert cp.ones(1).sum() == 1

        @pytest.fixture(scope="module")
        def clean():
            return cp.ones(10)

        @pytest.mark.parametrize("turn", [1, 2])
        @pytest.mark.max_peak(512)
        class TestAll:
            def test_skipped_direct(self, turn, selection, clean): selection + 1  # says: device values were read
            def test_skipped_derived(self, turn, derived): pass  # says: device values were read
            def test_skipped_by_name(self, turn, request): request.getfixturevalue("selection")  # says: device values were read
            def test_skipped_fixture_error(self, turn, broken): pass  # says: device values were read
            def test_passed_unaffected(self, turn, clean): clean + 1

        class TestCase(unittest.TestCase):
            @classmethod
            def setUpClass(cls): cp.ones(1).get()
            def test_skipped_one(self): pass  # says: device values were read
            def test_skipped_two(self): pass  # says: device values were read
        """,
        cupy=True,
    ).assert_named_outcomes()


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests are built in from pytest 9")
def test_a_subtest_after_a_read_does_not_fail(run):
    source = """
        def test_skipped_it(subtests):  # says: device values were read
            with subtests.test():
                assert cp.ones(1).sum() == 1
        """
    result = run(source, "-rs", cupy=True)
    assert (result.ret, "pytest_devmem" in result.out) == (0, False)


def test_trusting_runs_a_suite_with_its_own_hook(run):
    source = """
        class Hook(cp.cuda.MemoryHook):
            name = "mine"
            total = 0
            def malloc_preprocess(self, mem_size, **_):
                self.total += mem_size

        def test_passed_hook():
            x = cp.ones(MiB, "c8")
            with Hook() as hook:
                cp.fft.fft(x).get()
            assert hook.total == 2 * x.nbytes

        def test_failed_own():  # says: assert array(0.) == 1
            assert cp.ones(1).sum() == 1

        @pytest.mark.max_peak("800 KiB")
        def test_passed_estimate():
            cp.fft.fft(cp.ones(2**15, "c8"))
        """
    run(source, "--devmem-trust-estimates", cupy=True).assert_named_outcomes()
