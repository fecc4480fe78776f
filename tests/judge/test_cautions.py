"""Warnings about budgets that hold, but may not check what their author meant."""

AS_ERRORS = "-Werror::pytest_devmem.DevmemWarning"


def test_a_budget_that_saw_nothing_warns(run):
    source = """
        @pytest.mark.max_peak(1)
        def test_failed_idle(): pass  # says: saw no allocation
        @pytest.mark.max_peak(99, op="matmul")
        def test_failed_op_did_not_run(): np.empty(1)  # says: saw no op 'matmul'
        @pytest.mark.max_peak(0)
        def test_passed_zero(): pass
        def test_passed_suite_default(): pass
    """
    result = run(source, "-W", "error::pytest_devmem.DevmemWarning", "--devmem-max-peak=9")
    result.assert_named_outcomes()
    assert "saw no allocation on CPU:0" in result.messages["test_failed_idle"]


def test_a_blind_spot_is_named_once(run, pytester):
    pytester.makepyfile(jax="")
    source = """
        import jax
        @pytest.mark.parametrize("n", [1, 2, 3])
        @pytest.mark.max_peak(99)
        def test_it(n): np.empty(n)
    """
    assert run(source, "-pxdist", "-n2").out.count("JAX is loaded") == 1


def test_a_budget_on_the_gpu_warns_of_far_more_on_the_host(run):
    source = """
        @pytest.fixture(scope="session", autouse=True)
        def warm_up(): cp.zeros(1)
        def test_failed_default(): cp.empty(1), np.empty(50_000_000)  # says: was judged on GPU:0
        def test_passed_scalars(): np.empty(100)
        @pytest.mark.max_peak("1 MiB", device="GPU")
        def test_passed_named_device(): cp.empty(1), np.empty(50_000_000)
    """
    result = run(source, "--devmem-max-peak=1MiB", AS_ERRORS, cupy=True)
    result.assert_named_outcomes()
    assert "the host's peak was 381 MiB" in result.messages["test_failed_default"]
    assert "device='cpu'" in result.messages["test_failed_default"]
