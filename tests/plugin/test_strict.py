"""A declared budget that gets no verdict is counted, and fails under --devmem-strict."""

import pytest

SUITE = """
    @pytest.mark.max_peak(GiB)
    @pytest.mark.max_leak(0)
    def test_read(): int(cp.ones(1)[0])
    @pytest.mark.max_peak("20 MiB")
    @pytest.mark.max_leak(0)
    def test_estimate(): cp.fft.fft(cp.ones(2**20, "c8"))
    def test_block_not_reached(devmem): int(cp.ones(1)[0])
    @pytest.mark.max_peak(1, "GPU:3")
    def test_absent(): pass
    @pytest.mark.skip(reason="later")
    @pytest.mark.max_peak(1)
    def test_marked_to_skip(): pass

    def test_no_budget(): int(cp.ones(1)[0])
    @pytest.mark.max_peak(None)
    def test_opted_out(): int(cp.ones(1)[0])
    def test_own_skip(devmem): pytest.skip("later")
    @pytest.mark.xfail
    @pytest.mark.max_peak(0)
    def test_known_breach(): cp.empty(1)
    @pytest.mark.max_peak(512)
    def test_holds(): cp.empty(1)
"""
UNJUDGED = {
    "test_read": "2 budgets not judged: budget held up to",
    "test_estimate": "1 budget not judged: undecided: GPU:0 peak is about",
    "test_block_not_reached": "1 budget not judged: dry run: device values were read",
    "test_absent": "1 budget not judged: no such device 'GPU:3'",
    "test_marked_to_skip": "1 budget not judged: later",
}


@pytest.mark.parametrize("workers", [(), ("-pxdist", "-n1")], ids=["alone", "xdist"])
def test_the_summary_counts_them(run, workers):
    result = run(SUITE, *workers, cupy=True)
    assert result.ret == 0
    assert "skips left 6 declared budgets not judged" in result.out


def test_strict_fails_them_and_no_others(run):
    result = run(SUITE, "--devmem-strict", "--devmem-json=report.json", cupy=True)
    failed = {name for name, outcome in result.outcomes.items() if outcome in ("failed", "error")}
    assert (result.ret, failed) == (1, set(UNJUDGED))
    for name, reason in UNJUDGED.items():
        assert f"--devmem-strict: {reason}" in result.report()[name]["reason"]


def test_a_strict_comparison_implies_it(run):
    source = "@pytest.mark.max_peak(GiB)\ndef test_it(): int(cp.ones(1)[0])"
    assert run(source, "--devmem-save", cupy=True).ret == 0
    result = run(None, "--devmem-strict-compare", cupy=True)
    assert result.messages["test_it"].startswith("--devmem-strict: 1 budget not judged")
    assert run(None, "--devmem-strict-compare", "--no-devmem-strict", cupy=True).ret == 0
