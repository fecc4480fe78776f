"""With op hooks off, budgets keep their figures, and those that need ops never pass."""

import pytest

SOURCE = """
    kept = []

    @pytest.mark.max_peak(MiB, op="add")
    def test_failed_op_on_the_host(): np.ones(8) + 1  # says: is unmeasured: op hooks are turned off

    @pytest.mark.max_peak(MiB, op="add")
    def test_failed_op_that_allocates_nothing(): pass  # says: is unmeasured: op hooks are turned off

    def test_failed_op_in_a_block(devmem):  # says: is unmeasured: op hooks are turned off
        with devmem.max_peak(MiB, at_least=1, op="add"):
            cp.ones(8) + 1

    @pytest.mark.max_peak(2 * MiB, at_least=2 * MiB)
    @pytest.mark.max_allocations(2, at_least=2)
    def test_passed_peak():
        cp.ones(MiB, "u1") + 1

    @pytest.mark.max_allocations(1)
    def test_failed_allocations(): cp.ones(8) + 1  # says: max_allocations

    @pytest.mark.max_transfer(MiB - 1)
    def test_failed_transfer(): cp.asarray(np.ones(MiB, "u1"))  # says: exceeds max_transfer

    @pytest.mark.max_leak(0)
    def test_failed_leak(): kept.append(cp.empty(8))  # says: exceeds max_leak

    @pytest.mark.max_peak(GiB)
    def test_skipped_read():  # says: device values were read
        if cp.ones(8).sum() > 0:
            cp.empty(2 * GiB, "u1")

    def test_passed_profiler_is_refused(devmem):
        with pytest.raises(RuntimeError, match="the profiler needs ops"), devmem.profile():
            pass
    """


def test_budgets(run):
    flags = "-o", "devmem_op_hooks=false", "--devmem-json=report.json", "--tb=short"
    result = run(SOURCE, *flags, cupy=True)
    result.assert_named_outcomes()
    for name, message in result.messages.items():
        assert ("is unmeasured: op hooks are turned off" in message) == ("_op_" in name)
    assert "ops are not listed: op hooks are turned" in result.messages["test_failed_allocations"]
    (site,) = result.report()["test_passed_peak"]["devices"]["GPU:0"]["sites"]
    assert (site["source"], site["bytes"]) == ('cp.ones(MiB, "u1") + 1', 2 << 20)


@pytest.mark.parametrize("flag", ["--devmem-advise", "--devmem-profile=traces"])
def test_flags_that_need_ops_are_refused(refused, flag):
    assert f"{flag.partition('=')[0]} needs op hooks" in refused("--no-devmem-op-hooks", flag)
