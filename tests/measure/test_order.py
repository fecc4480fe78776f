"""A verdict does not depend on which test ran first, or on where an op was called from."""

import pytest


def test_a_librarys_lazy_import_is_no_leak(run):
    run("""
        import scipy
        KEPT = []

        @pytest.mark.parametrize("turn", [1, 2])
        @pytest.mark.max_leak(0)
        def test_passed_import(turn): scipy.integrate.trapezoid(np.ones(40))

        @pytest.mark.max_leak(0)
        def test_failed_leak_beside_an_import(): KEPT.append(scipy.signal.windows.hann(40))  # says: exceeds max_leak 0 B
    """).assert_named_outcomes()


def test_the_projects_own_constants_are_no_leak(run, pytester):
    pytester.makepyfile(tables="import numpy\nTABLE = numpy.ones(1000)")
    run("""
        @pytest.mark.parametrize("turn", [1, 2])
        @pytest.mark.max_leak(0)
        def test_passed_it(turn): import tables
    """).assert_named_outcomes()


def test_an_fft_plan_on_a_worker_thread_counts_each_time(run):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        POOL = ThreadPoolExecutor(1)

        @pytest.mark.parametrize("turn", [1, 2])
        @pytest.mark.max_leak(0)
        def test_passed_it(turn): POOL.submit(lambda: cp.fft.fft(cp.ones(MiB, "c8")).size).result()
    """
    result = run(source, "--devmem-trust-estimates", "--devmem-json=report.json", cupy=True)
    result.assert_named_outcomes()
    # The input, the output and the plan's workspace are 8 MiB each.
    assert [test["devices"]["GPU:0"]["peak"] for test in result.report().values()] == [24 << 20] * 2


@pytest.mark.parametrize(
    "call",
    [
        "np.fromiter(((U @ V).sum() for _ in range(2)), float)",
        "np.vectorize(lambda i: (U @ V).sum(), otypes=[float])([1, 2])",
        "np.apply_along_axis(lambda row: (U @ V).sum(), 1, np.ones((2, 2)))",
    ],
)
def test_an_op_inside_another_ops_callback_is_counted(run, call):
    result = run(f"""
        U, V = np.ones((1000, 1)), np.ones((1, 1000))
        @pytest.mark.max_peak("1 MiB", op="matmul")
        def test_failed_it(): V @ U, {call}
    """)
    assert "(8,000,000 > 1,048,576 B)" in result.messages["test_failed_it"]
