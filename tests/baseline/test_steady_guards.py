"""A guard sees growth wherever it is, and unchanged code is the same in any order."""

EXACT = ("--devmem-strict-compare", "--devmem-tolerance=0%")


def test_growth_in_a_function_scoped_fixture_fails(run):
    source = """
        @pytest.fixture(scope="session")
        def shared(): return np.empty(9 * MiB, "u1")
        @pytest.fixture
        def result(request):
            request.getfixturevalue("shared")
            return np.empty({} * MiB, "u1")
        @pytest.mark.parametrize("n", [1, 2])
        def test_it(result, n): pass
    """
    saved = run(source.format(1), "--devmem-save").baseline()
    assert [entry["CPU:0"]["fixtures"]["peak"] for entry in saved.values()] == [2**20] * 2
    result = run(source.format(50), "--devmem-compare", "--devmem-html=page.html")
    message = result.messages["test_it[2]"]
    assert "CPU:0 peak in the test's fixtures grew from 1.00 MiB to 50.0 MiB" in message
    assert "+49.0 MiB  test_it.py:10" in message
    assert "grew: test_it.py::test_it[1]  CPU:0 in fixtures +49.0 MiB" in result.out


def test_a_guard_does_not_depend_on_when_python_collects(run, monkeypatch):
    """The objects stand for those of a first use, such as compiling a kernel."""
    source = """
        import os
        class Solver:
            def __init__(self, size): self.state, self.itself = np.empty(size, "u1"), self
        def churn(): return [[] for _ in range(int(os.environ["OBJECTS"]))]
        def test_few():
            for _ in range(4): Solver(MiB), churn()
        def test_many():
            for _ in range(1000): Solver(10 * MiB), churn()
    """
    monkeypatch.setenv("OBJECTS", "3000")
    saved = run(source, "--devmem-save").baseline()
    assert saved["test_few"]["CPU:0"]["peak"] == 4 * 2**20
    # The 26th array passes 256 MiB, and is the only one to outlive the collection that follows.
    assert 260 * 2**20 <= saved["test_many"]["CPU:0"]["peak"] < 2**30
    monkeypatch.setenv("OBJECTS", "0")
    assert "2 same" in run(None, *EXACT).out


def test_each_test_pays_for_what_it_puts_in_a_function_cache(run):
    source = """
        import functools
        table, filled = functools.cache(np.empty), functools.lru_cache(lambda n: np.empty(n))
        filled(500)
        def test_first(): table(1000), filled(500), filled(1)
        def test_second(): table(1000), filled(500)
    """
    saved = run(source, "--devmem-save").baseline()
    assert [entry["CPU:0"]["peak"] for entry in saved.values()] == [8008, 8000]
    assert "1 same" in run(None, *EXACT, "-k", "second").out


def test_an_earlier_tests_garbage_is_gone_from_the_card(run):
    source = """
        import gc
        from pytest_devmem import get_memory_info
        def test_passed_and_leaves_a_cycle():
            cycle = [cp.empty(GiB, "u1")]
            cycle.append(cycle)
            gc.collect()  # Only a full collection can free it now.
        def test_passed_next(): assert get_memory_info("GPU:0")["current"] == 0
    """
    run(source, cupy=True).assert_named_outcomes()


THREADS = """
    import os, threading
    SIZE, AT_ONCE, KEEP = (int(os.environ[name]) for name in ("SIZE", "AT_ONCE", "KEEP"))
    def test_it():
        turns, together = threading.Semaphore(AT_ONCE), threading.Barrier(AT_ONCE)
        alive = threading.Barrier(4)
        def work():
            with turns:
                kept = [np.empty(SIZE, "u1") for _ in range(KEEP)]
                for _ in range(3 - KEEP): np.empty(SIZE, "u1")
                together.wait()
                del kept
            alive.wait()
        threads = [threading.Thread(target=work) for _ in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
"""


def test_threads_may_overlap_in_any_way_but_not_take_more(run, monkeypatch):
    def ends(*flags, **variables):
        for name, value in ({"SIZE": 2**20, "AT_ONCE": 1, "KEEP": 1} | variables).items():
            monkeypatch.setenv(name, str(value))
        return run(THREADS, *flags)

    guard = ends("--devmem-save").baseline()["test_it"]["CPU:0"]
    assert (guard["peak"], guard["thread_peaks"], guard["total"]) == (2 << 20, 8 << 20, 12 << 20)
    assert "1 same" in ends(*EXACT, AT_ONCE=4).out
    doubled = ends("--devmem-compare", SIZE=2**21).messages["test_it"]
    assert "sum of the threads' peaks grew from 8.00 MiB to 16.0 MiB" in doubled
    held = ends("--devmem-compare", AT_ONCE=4, KEEP=3).messages["test_it"]
    assert "peak grew from 2.00 MiB to 12.0 MiB" in held


def test_a_test_can_have_a_tolerance_of_its_own(run):
    source = """
        @pytest.mark.devmem_tolerance("20%")
        def test_passed_loose(): np.empty({0}, "u1")
        @pytest.mark.devmem_tolerance("5%")
        def test_failed_tight(): np.empty({0}, "u1")  # says: 1,200 > 1,050 B allowed
        @pytest.mark.devmem_tolerance(None)
        def test_passed_exempt(): np.empty(9 * {0}, "u1")
    """
    saved = run(source.format(1000), "--devmem-save")
    assert set(saved.baseline()) == {"test_passed_loose", "test_failed_tight"}
    bad = """
        @pytest.mark.devmem_tolerance(0.2)
        def test_error_it(): pass  # says: devmem_tolerance: 0.2 has no unit: write '20%'
    """
    result = run(source.format(1200) + bad, "--devmem-strict-compare")
    result.assert_named_outcomes()
    assert "1 exempt by a marker" in result.out
    assert run(None, "--devmem-strict-compare", "-k", "exempt").ret == 0


def test_a_comparison_of_nothing_fails(run):
    run("def test_old(): np.empty(9)", "--devmem-save")
    result = run("def test_new(): np.empty(9)", "--devmem-compare")
    assert (result.ret, "nothing was compared" in result.out) == (1, True)


def test_an_empty_list_of_parameters_loses_its_guards(run):
    source = (
        "@pytest.mark.parametrize('n', {})\ndef test_it(n): np.empty(n)\ndef test_other(): pass"
    )
    run(source.format([1, 2]), "--devmem-save")
    result = run(source.format([]), "--devmem-strict-compare")
    assert (result.ret, "2 lost" in result.out) == (1, True)


def test_a_test_that_has_left_the_gpu_has_not_improved(run):
    run("def test_it(): cp.empty(9)", "--devmem-save", cupy=True)
    result = run("def test_it(): pass", "--devmem-strict-compare", cupy=True)
    assert "lost: the test used a GPU, and now uses none" in result.messages["test_it"]
