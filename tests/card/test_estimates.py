"""What a dry run may claim where a model, a retry or the card's free memory decides a size.

The workspace in these tests is that of a sort of n float32 items. It takes at least a copy (4n
bytes). Its estimate adds n/4 bytes of counters, and its high bound 2n bytes and 32 KiB.
"""

import subprocess
import sys

import pytest

from pytest_devmem import BudgetExceeded, Undecided
from pytest_devmem.judge.budgets import figure_for
from pytest_devmem.model.budgets import Budget

MiB = 2**20
ON_A_SMALL_CARD = """
    def sort(mib):
        cp.empty(mib * MiB // 4, "f4").sort()

    @pytest.fixture(autouse=True)
    def empty_pool():
        import gc
        gc.collect()
        cp.get_default_memory_pool().free_all_blocks()

    @pytest.mark.max_peak("2 GiB")
    def test_skipped_full_only_by_the_estimate():  # says: an estimate ran out of memory
        sort(504)

    def test_skipped_without_a_budget():  # says: an estimate ran out of memory
        sort(504)

    def test_skipped_an_expected_error_proves_nothing():  # says: an estimate ran out of memory
        with pytest.raises(MemoryError):
            sort(504)

    @pytest.mark.max_peak("2 GiB")
    def test_skipped_the_high_bound_would_not_fit():  # says: may run out of memory
        sort(480)

    def test_skipped_older_arrays_fill_the_card_too(devmem):  # says: may run out of memory
        older = cp.empty(800 * MiB, "u1")
        with devmem.max_peak("300 MiB"):
            sort(100)

    @pytest.mark.max_peak("2 GiB")
    def test_passed_the_high_bound_fits():
        sort(400)

    def test_passed_without_a_budget():
        sort(480)

    def test_passed_a_search_is_not_left_in_doubt(devmem):
        fit = devmem.largest_fit(sort, "1 GiB", low=256)
        assert int(1024 / 2.5) == fit < fit.likely <= 1024 / 2.0625  # less, if the pool splits

    def test_passed_a_certain_error_is_expected():
        with pytest.raises(MemoryError):
            sort(520)

    @pytest.mark.devmem_trust_estimates
    def test_failed_trusted():  # says: OutOfMemoryError
        sort(504)

    @pytest.mark.max_peak("2 GiB")
    def test_failed_full_at_the_low_bound():  # says: OutOfMemoryError
        sort(520)

    @pytest.mark.max_peak("1 MiB")
    def test_failed_a_breach_comes_first():  # says: exceeds max_peak
        sort(504)

    def test_failed_on_a_modelled_size():  # says: assert
        sort(1)
        assert cp.get_default_memory_pool().total_bytes() == 0

    @pytest.mark.max_peak("16 MiB")
    def test_passed_a_capacity_of_the_users_has_no_range():
        cp.empty(cp.cuda.Device().mem_info[0] // 64, "u1")
"""
SIZED_IN_A_FIXTURE = """
    @pytest.fixture(scope="module")
    def chunk():
        return cp.cuda.Device().mem_info[0] // 100

    @pytest.mark.parametrize("turn", range(2))
    @pytest.mark.max_peak("1 GiB")
    def test_skipped_sized_in_a_cached_fixture(chunk, turn):  # says: the free memory read at test_it.py
        cp.empty(chunk, "u1")

    def test_passed_sized_without_a_budget(chunk):
        cp.empty(chunk, "u1")

    @pytest.mark.max_peak("1 MiB")
    def test_passed_after_those():
        cp.empty(MiB, "u1")
"""
SIZED_ON_IMPORT = """
    import cupy, pytest
    CHUNK = cupy.cuda.runtime.memGetInfo()[0] // 100

    @pytest.mark.max_peak("1 GiB")
    def test_skipped_sized_on_import():  # says: the free memory read at test_early.py:2
        cupy.empty(CHUNK, "u1")
"""


def test_a_size_from_the_free_memory_keeps_its_range_in_later_tests(run, pytester):
    pytester.makepyfile(test_early=SIZED_ON_IMPORT)
    run(SIZED_IN_A_FIXTURE, cupy=True).assert_named_outcomes()


def test_outcomes_on_a_small_card_and_their_reports(run, pytester):
    reports = ["--devmem-json=report.json", "--devmem-html=r.html", "--devmem-markdown=r.md"]
    result = run(
        ON_A_SMALL_CARD, "--devmem-gpu-memory=1GiB", "--devmem-report", *reports, cupy=True
    )
    result.assert_named_outcomes()
    full = result.messages["test_skipped_full_only_by_the_estimate"]
    assert "an estimate ran out of memory; whether a card would is undecided" in full
    assert "test_it.py:7 (about 536 MiB, from 504 MiB to 756 MiB)" in full
    note = result.report()["test_failed_on_a_modelled_size"]["diagnosis"]
    assert note.startswith("With no card, a model chose the workspace of Thrust sort at")
    assert note in result.out

    name = "test_skipped_the_high_bound_would_not_fit"
    because = result.report()[name]["budgets"][0]["because"]
    assert because.endswith("test_it.py:7 (about 510 MiB, from 480 MiB to 720 MiB)")
    assert f"may run out of memory, because of {because}" in result.messages[name]
    assert f"max_peak is undecided because of {because}" in " ".join(result.out.split())
    for file in ("r.html", "r.md"):
        assert "about 510 MiB, from 480 MiB to 720 MiB" in (pytester.path / file).read_text()
    assert f'because" value="{because}"' in (pytester.path / "junit.xml").read_text()


def sort(cp, items):
    cp.empty(items, "f4").sort()


@pytest.mark.parametrize(("limit", "certain"), [(63, True), (65, False)])
def test_a_pools_limit_is_a_capacity_too(cp, dm, limit, certain):
    pool = cp.cuda.MemoryPool()
    pool.set_limit(limit * MiB)
    with cp.cuda.using_allocator(pool.malloc), dm.measure() as m, pytest.raises(MemoryError):
        sort(cp, 8 * MiB)
    assert (m.doubt is None) == certain


def test_only_a_workspace_at_the_peak_is_named(cp, dm):
    def work():
        sort(cp, 64 * MiB)  # The widest range, but far below the peak.
        return cp.empty(1024 * MiB, "u1"), cp.empty(MiB, "f4").sort()

    with pytest.raises(Undecided) as caught, dm.max_peak(1033 * MiB):
        work()
    line = work.__code__.co_firstlineno + 2
    assert f".py:{line} (about 4.25 MiB, from 4.00 MiB to 6.03 MiB)" in str(caught.value)
    assert str(caught.value).count("the workspace of") == 1


def test_a_workspace_without_a_bound_is_named_wherever_it_is(cp, dm):
    with pytest.raises(Undecided, match=r"of cuSOLVER.* to no known bound"), dm.max_peak("1 TiB"):
        cp.linalg.eigvals(cp.ones((9, 9))).repeat(MiB)


@pytest.mark.parametrize("kind", ["max_allocations", "max_transfer"])
def test_retries_widen_counts_and_transfers(cp, dm, kind):
    def draw(top=3 * 2**30):  # A quarter of the samples is rejected.
        cp.random.randint(0, top, 10**6, dtype="u4")

    draw()
    with dm.measure() as m:
        draw()
    first_round = figure_for(Budget(kind, 0), m.result, "GPU:0").value
    budget = getattr(dm, kind)
    with pytest.raises(Undecided, match="the retries of randint at"), budget(first_round):
        draw()
    with pytest.raises(BudgetExceeded), budget(1):
        draw()
    with budget(200):
        draw()
    with budget(first_round):
        draw(2**31)  # A power of two rejects nothing.


def test_a_structure_that_decides_an_error_is_read(cp, dm):
    from cupyx.scipy import ndimage

    hollow = cp.asarray([[0, 1, 0], [1, 0, 1], [0, 1, 0]]) > 0
    with dm.measure() as m:
        ndimage.binary_erosion(cp.ones((9, 9), bool), hollow, iterations=2)
    assert "values were read" in m.doubt.cause


def test_a_size_from_the_free_memory_has_the_contexts_range(cp, dm):
    with dm.measure() as m:
        before = cp.empty(MiB, "u1")
        free, _ = cp.cuda.Device().mem_info
        cp.empty(1 + free // 2**20, "u1")
    assert (m.basis, m.peak_low, m.doubt) == ("estimated", before.size, None)
    assert 300 * MiB < m.peak_high - m.peak < 600 * MiB


@pytest.mark.parametrize("kind", ["max_peak", "max_leak", "max_allocations", "max_transfer"])
@pytest.mark.parametrize("limit", [0, 10**15])
def test_no_budget_is_decided_after_a_branch_inside_that_range(cp, dm, kind, limit):
    free = cp.cuda.runtime.memGetInfo()[0]
    size = 1 if free > int(free) - MiB else 2
    with pytest.raises(Undecided, match="the free memory read at"), getattr(dm, kind)(limit):
        kept = cp.asarray([0] * size)
    del kept


def test_other_looks_at_the_free_memory_change_nothing(cp, dm):
    with dm.measure() as m:
        print(cp.cuda.Device().mem_info)
        cp.cuda.MemoryPool().set_limit(fraction=0.5)
        cp.empty(cp.cuda.Device().mem_info[1] // 2**20, "u1")
    assert (m.basis, m.peak_low, m.peak_high) == ("traced", m.peak, m.peak)


def test_likely_answers(run_inner):
    """All that is live counts in a search, so it gets a process of its own."""
    run_inner("likely_answers").assert_named_outcomes()


def test_the_fit_command_tells_both(tmp_path):
    (tmp_path / "it.py").write_text("import cupy\ndef f(n): cupy.empty(n << 20, 'f4').sort()")
    command = [sys.executable, "-m", "pytest_devmem", "fit", "--dry-run", "--within=1001MiB"]
    done = subprocess.run([*command, "it.py:f"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "100\n", done.stderr
    assert "121 is likely to fit" in done.stderr
