"""In a dry run, no value that was made up reaches a test."""

import pytest


def test_a_test_stops_at_its_first_read(run):
    source = """
        STEPS = []
        def test_skipped_loop():  # says: device values were read
            try:
                while float(cp.ones(1).sum()) < 9: STEPS.append("loop")
            except Exception:
                STEPS.append("caught")
        def test_passed_nothing_ran_on(): assert STEPS == []
    """
    run(source, cupy=True).assert_named_outcomes()


def test_no_zero_is_cached_for_a_later_test(run):
    source = """
        import functools
        @functools.cache
        def count(): return int(cp.full(1, 20_000_000).sum())
        def test_skipped_first(): count()  # says: device values were read
        @pytest.mark.max_peak("1 MiB")
        def test_skipped_second(): cp.ones(count() + 1)  # says: device values were read
    """
    run(source, cupy=True).assert_named_outcomes()


COUNTED = """
    import functools, queue, threading
    from concurrent.futures import ThreadPoolExecutor
    from multiprocessing.pool import ThreadPool
    @functools.cache
    def count(): return int(cp.full(1, 20_000_000).sum())
"""


def test_a_thread_stops_at_its_read_and_nothing_waits_for_it(run):
    source = """
    def test_skipped_a_future():  # says: device values were read at test_it.py:10
        with ThreadPoolExecutor(1) as pool:
            pool.submit(count).result()
    def test_skipped_a_pool():  # says: device values were read
        with ThreadPool(2) as pool:
            pool.apply(count)
    def test_skipped_a_queue_and_a_stranded_thread():  # says: device values were read
        results = queue.Queue()
        threading.Thread(target=results.get).start()
        threading.Thread(target=lambda: results.put(count())).start()
        results.get()
    @pytest.mark.max_peak("1 MiB")
    def test_skipped_nothing_was_cached(): cp.ones(count() + 1)  # says: device values were read
    @pytest.mark.max_peak("1 MiB")
    def test_passed_later(): cp.ones(1)
    """
    result = run(COUNTED + source, "-Werror", cupy=True)
    result.assert_named_outcomes()
    assert result.ret == 0


def test_no_later_budget_passes_once_a_lasting_thread_was_given_zeros(run):
    source = """
    def test_skipped_a_daemon():  # says: device values were read
        thread = threading.Thread(target=count, daemon=True)
        thread.start()
        thread.join()
    @pytest.mark.max_peak("1 MiB")
    def test_skipped_later():  # says: the zeros that an earlier test was given at test_it.py:10
        if count():
            cp.ones(2**20)
    @pytest.mark.max_peak("1 MiB")
    def test_failed_a_breach(): cp.ones(2**20)  # says: exceeds max_peak
    def test_passed_no_budget(): pass
    """
    run(COUNTED + source, cupy=True).assert_named_outcomes()


def test_tests_that_ask_for_zeros_run_last(run):
    source = """
    @pytest.mark.devmem_trust_estimates
    def test_passed_trusted(): count()
    @pytest.mark.max_peak("1 MiB")
    def test_skipped_no_zero_is_cached(): cp.ones(count() + 1)  # says: device values were read
    @pytest.mark.max_peak("1 MiB")
    def test_passed_unrelated(): cp.ones(1)
    """
    run(COUNTED + source, cupy=True).assert_named_outcomes()


def test_a_branch_on_the_free_memory_is_undecided(run):
    source = """
        @pytest.mark.max_peak("1 MiB")
        def test_skipped_it():  # says: the free memory read at
            free, total = cp.cuda.Device().mem_info
            if free < total - 100 * MiB:
                cp.empty(100 * MiB, "u1")
    """
    run(source, cupy=True).assert_named_outcomes()


def test_a_read_in_a_teardown_leaves_the_other_finalizers_to_run(run):
    source = """
        STEPS = []
        @pytest.fixture
        def outer():
            yield
            STEPS.append("outer")
        @pytest.fixture
        def inner(outer):
            yield
            STEPS.append(float(cp.ones(1).sum()))
        def test_first(inner): pass
        def test_second(): assert STEPS == ["outer"]
    """
    result = run(source, cupy=True)
    assert (result.ret, result.outcomes["test_second"]) == (0, "passed")


def test_the_skip_names_the_users_line_when_a_decorator_reads(run):
    source = """
        from cupy import testing
        @testing.numpy_cupy_allclose()
        def test_it(xp): return xp.ones(4) * 2
    """
    result = run(source, "-rs", cupy=True)
    assert result.messages["test_it"].partition("; next: ")[0].endswith(" at test_it.py:8")
    assert "_pytest" not in result.out


@pytest.mark.parametrize("order", [[], ["test_d.py", "test_c.py", "test_b.py", "test_a.py"]])
def test_a_read_on_import_counts_only_where_its_value_can_be(run, pytester, order):
    pytester.makepyfile(
        mylib="def normalise(x): return x / float(x.max())",
        data="import cupy, mylib\nIMAGE = mylib.normalise(cupy.ones(9))",
        test_a="import data\ndef test_skipped_importer(): pass  # says: read at mylib.py:1",
        test_b="import cupy, mylib\ndef test_passed_other(): cupy.ones(1)",
        test_c="from data import IMAGE\ndef test_skipped_later_importer(): pass  # says: read at mylib.py:1",
        test_d="def test_skipped_import_inside(): import data  # says: read at mylib.py:1\ndef test_passed_beside(): pass",
    )
    result = run(None, *order, cupy=True)
    result.assert_named_outcomes()
    assert "mylib.py:1" in result.messages["test_skipped_later_importer"]


def test_every_way_to_import_a_module_meets_its_read(run, pytester):
    """This fails if a release of Python bypasses the wrappers of its import functions."""
    pytester.makepyfile(data="import cupy\nN = int(cupy.ones(1).sum())")
    source = """
        @pytest.mark.parametrize("code", [
            "import data",
            "import data as again",
            "from data import N",
            "__import__('data')",
            "import importlib; importlib.import_module('data')",
            "import importlib; importlib.__import__('data')",
        ], ids=range(6))
        def test_skipped_it(code):  # says: read at data.py:2
            exec(code, {})
        def test_passed_beside(): cp.ones(1)
    """
    run(source, cupy=True).assert_named_outcomes()


def test_a_conftests_read_counts_for_its_own_folder(run, pytester):
    pytester.makepyfile(
        **{
            "a/conftest": "import cupy\nN = int(cupy.ones(1).sum())",
            "a/test_a": "def test_skipped_below(): pass  # says: read at a/conftest.py:2",
            "b/test_b": "def test_passed_elsewhere(): pass",
        }
    )
    run(None, cupy=True).assert_named_outcomes()


def test_a_marker_trusts_estimates_for_its_own_tests(run):
    source = """
        def train():
            print(float(cp.ones(1).sum()))
            cp.empty(2048, "u1")

        @pytest.mark.devmem_trust_estimates
        class TestTrusted:
            @pytest.mark.max_peak(2048)
            def test_passed_within(self): train()
            @pytest.mark.max_peak(2047)
            def test_failed_over(self): train()  # says: exceeds max_peak
            @pytest.mark.devmem_trust_estimates(False)
            def test_skipped_opts_out(self): train()  # says: device values were read

        def test_skipped_unmarked(): train()  # says: device values were read
    """
    run(source, "--strict-markers", cupy=True).assert_named_outcomes()


def test_a_shared_fixture_that_reads_serves_trusted_and_other_tests(run):
    source = """
        @pytest.fixture(scope="module")
        def loss(): return float(cp.ones(1).sum())
        def test_skipped_before(loss): pass  # says: device values were read
        @pytest.mark.devmem_trust_estimates
        def test_passed_trusted(loss): assert loss == 0
        def test_skipped_after(loss): pass  # says: device values were read
    """
    run(source, cupy=True).assert_named_outcomes()


def test_with_trust_a_mask_selects_everything(run):
    source = """
        pytestmark = [pytest.mark.devmem_trust_estimates, pytest.mark.max_peak("1 MiB")]
        def test_passed_sizes():
            x = cp.ones(100, "i4")
            assert x[x > 0].size == cp.nonzero(x)[0].size == cp.unique(x).size == 100
            assert int(x.cumsum()[-1]) == 0
        def test_skipped_no_worst_case(): cp.bincount(cp.ones(4, "i4"))  # says: they decide a size
    """
    run(source, cupy=True).assert_named_outcomes()
