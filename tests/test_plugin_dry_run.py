"""The dry run's verdict table and options, through pytest."""

import json

import pytest


def test_each_row_of_the_verdict_table(run):
    result = run(
        """
        import unittest
        budget = pytest.mark.max_peak("1 MiB")

        @budget
        def test_failed_low_bound_over_then_a_read():
            float(cp.empty(2 * MiB, "u1")[0])
            assert False

        @budget
        def test_failed_low_bound_over_then_a_skip():
            cp.empty(2 * MiB, "u1")
            pytest.skip("enough")

        @budget
        def test_failed_own_exception():
            x = cp.ones(3)
            assert x.shape == (4,), x.shape

        def test_failed_assert_that_prints_an_array():
            x = cp.ones(3)
            assert x is None

        @budget
        def test_skipped_read():
            assert cp.ones(1000).sum() == 1000

        @budget
        def test_skipped_over_only_after_a_read():
            cp.ones(1).get()
            cp.empty(2 * MiB, "u1")

        def test_skipped_without_a_budget():
            assert cp.ones(1).sum() == 0

        @budget
        def test_skipped_not_simulated_even_if_caught():
            try:
                cp.cuda.runtime.ipcGetMemHandle(cp.ones(1).data.ptr)
            except Exception:
                pass

        def test_skipped_endless():
            while not cp.ones(1).sum():
                pass

        def test_skipped_validity_was_guessed():
            with pytest.raises(ValueError):
                cp.random.exponential(-1.0, 3)

        @budget
        def test_passed_high_bound_within():
            cp.fft.fft(cp.ones(1000, "c8"))

        @budget
        def test_skipped_undecided():
            cp.fft.fft(cp.ones(2**15, "c8"))

        @pytest.mark.max_peak("1 GiB", at_least="600 KiB")
        def test_skipped_at_least_undecided():
            cp.fft.fft(cp.ones(2**15, "c8"))

        @pytest.mark.max_peak("1 GiB", at_least="1 MiB")
        def test_failed_at_least():
            cp.ones(10)

        def test_failed_block_with_a_read_and_an_artefact(devmem):
            with devmem.max_peak(1):
                assert cp.ones(1).sum() == 1

        def test_skipped_undecided_block(devmem):
            with devmem.max_peak("1 GiB"):
                cp.linalg.svd(cp.ones((9, 9)))

        def test_skipped_largest_fit(devmem):
            devmem.largest_fit(lambda n: cp.linalg.svd(cp.ones((n, n))), "1 GiB")

        @pytest.mark.max_transfer(100)
        def test_failed_download_counts_before_it_blinds():
            cp.ones(100).get()

        @budget
        def test_passed_assuming(devmem):
            with devmem.assume_values(255.0):
                assert float(cp.ones(1).max()) == 255

        class TestCase(unittest.TestCase):
            def test_skipped_case(self):
                self.assertEqual(float(cp.ones(1).sum()), 1)

            def test_failed_case(self):
                self.assertIsNone(cp.ones(1))
        """,
        "--devmem-json=report.json",
        "--devmem-report",
        cupy=True,
    )
    result.assert_named_outcomes()
    assert result.messages["test_skipped_read"].startswith("budget held up to test_it.py:30 (GPU:0")
    assert "ipcGetMemHandle is not" in result.messages["test_skipped_not_simulated_even_if_caught"]
    assert "from 512 KiB to 2.50 MiB" in result.messages["test_skipped_undecided"]
    assert "assumed 255.0 at test_it.py" in result.out
    report = result.report()
    verdicts = [
        report[f"test_{n}"]["budgets"][0]["verdict"]
        for n in ("failed_own_exception", "skipped_read", "failed_at_least")
    ]
    assert verdicts == ["held", "undecided", "exceeded"]


def test_a_read_in_a_fixture_counts_for_each_user(run, pytester):
    pytester.makepyfile(
        test_module="import cupy as cp\nN = int(cp.ones(1).sum())\ndef test_skipped_on_import(): pass"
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
            def test_skipped_direct(self, turn, selection, clean): selection + 1
            def test_skipped_derived(self, turn, derived): pass
            def test_skipped_by_name(self, turn, request): request.getfixturevalue("selection")
            def test_skipped_fixture_error(self, turn, broken): pass
            def test_passed_unaffected(self, turn, clean): clean + 1

        class TestCase(unittest.TestCase):
            @classmethod
            def setUpClass(cls): cp.ones(1).get()
            def test_skipped_one(self): pass
            def test_skipped_two(self): pass
        """,
        cupy=True,
    ).assert_named_outcomes()


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests are built in from pytest 9")
def test_a_subtest_after_a_read_does_not_fail(run):
    source = """
        def test_skipped_it(subtests):
            with subtests.test():
                assert cp.ones(1).sum() == 1
        """
    assert run(source, cupy=True).ret == 0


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

        def test_failed_own():
            assert cp.ones(1).sum() == 1

        @pytest.mark.max_peak("800 KiB")
        def test_passed_estimate():
            cp.fft.fft(cp.ones(2**15, "c8"))
        """
    run(source, "--devmem-trust-estimates", cupy=True).assert_named_outcomes()


def test_64_gib_in_little_memory_with_cupy_imported_by_a_conftest(run, pytester):
    pytester.makeconftest("import cupy")
    source = """
        import os, re
        @pytest.mark.max_peak("64 GiB", at_least="64 GiB")
        def test_passed_big():
            cp.ones(8 << 30, "f4") * 2

        def test_skipped_big_download():
            cp.ones(1 << 30, "f4").get()

        def test_passed_small():
            assert int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) < 500_000
            assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
            assert not re.search(r"libcu(blas|fft|solver|da)", open("/proc/self/maps").read())
        """
    run(source, cupy=True).assert_named_outcomes()


def test_a_card_runs_out_and_shows_the_pools_fragmentation(run):
    source = """
        def test_passed_card():
            device = cp.cuda.Device()
            assert device.mem_info == (16 * GiB, 16 * GiB)
            assert (device.attributes["MultiProcessorCount"], device.compute_capability) == (40, "75")
            x = cp.empty(GiB, "u1")
            assert device.mem_info[0] == 15 * GiB

        def test_failed_fragmented():
            cp.get_default_memory_pool().free_all_blocks()
            cp.empty(16 * GiB, "u1")
            parts = [cp.empty(size * GiB, "u1") for size in (3, 5, 3, 5)]
            del parts[::2]
            assert cp.get_default_memory_pool().free_bytes() == 6 * GiB
            cp.empty(4 * GiB, "u1")

        def test_failed_on_the_bfc(devmem):
            [cp.empty(7 * GiB, "u1") for _ in range(3)]
        """
    result = run(
        source, "--devmem-gpu=T4", "--devmem-gpu-memory=16GiB", "--devmem-json=r", cupy=True
    )
    result.assert_named_outcomes()
    assert (
        "OutOfMemoryError: Out of memory allocating 4,294,967,296"
        in result.messages["test_failed_fragmented"]
    )
    assert "GPU:0 live peak 14.0 GiB, packed 14.0 GiB, pool reserved" in result.out
    assert "*" * 100 in result.out
    assert "devmem: CPU:0, GPU:0; dry run on 1 simulated T4, 16.0 GiB" in result.out
    assert json.loads((result.folder / "r").read_text())["environment"]["card"] == "T4"


def test_devices_and_allocators(run):
    source = """
        def on(device, size):
            with cp.cuda.Device(device):
                return cp.empty(size, "u1")

        @pytest.fixture(scope="module")
        def x():
            return on(0, 1)

        @pytest.mark.max_peak(1024)
        def test_passed_each_separately(): on(0, 1024), on(1, 1024), np.empty(MiB)

        @pytest.mark.max_peak(1024, device="GPU")
        def test_failed_second(): on(1, 1025)

        @pytest.mark.max_peak(512)
        @pytest.mark.max_peak(2048, device="cuda:1")
        def test_passed_named_beats_none(): on(0, 512), on(1, 2048)

        @pytest.mark.max_peak(1, device=2)
        def test_skipped_absent(): pass

        @pytest.mark.parametrize("turn", [1, 2])
        @pytest.mark.max_peak(0)
        def test_passed_a_cached_fixture_still_picks_the_gpu(x, turn): np.empty(9)

        @pytest.mark.max_peak(1024)
        def test_failed_using_allocator():
            with cp.cuda.using_allocator(cp.cuda.MemoryPool().malloc):
                on(0, 2048)

        @pytest.mark.max_peak(1024)
        def test_passed_marked_is_on_the_bfc():
            assert type(on(0, 1).data.mem).__name__ == "TrackedMemory"

        def test_passed_unmarked_is_on_the_pool():
            assert type(on(0, 1).data.mem).__name__ == "PooledMemory"

        @pytest.mark.parametrize("turn", [1, 2])
        @pytest.mark.max_peak(MiB, at_least=0)
        @pytest.mark.max_allocations(3, at_least=2)
        @pytest.mark.max_leak(0)
        def test_passed_plans_are_cleared_and_no_leak(turn): cp.fft.fft(cp.ones(64, "c8"))
        """
    result = run(source, "--devmem-gpus=2", "--devmem-json=report.json", cupy=True)
    result.assert_named_outcomes()
    assert result.messages["test_failed_second"].split(": ")[1].startswith("GPU:1 peak")
    plans = [r["devices"]["GPU:0"] for name, r in result.report().items() if "plans" in name]
    assert [usage["peak"] for usage in plans] == [3 * 512] * 2


def test_the_same_bytes_in_any_order_under_xdist_and_either_allocator(run):
    source = """
        @pytest.mark.parametrize("n", [3, 100, 777])
        @pytest.mark.parametrize("xp", [np, cp], ids=["np", "cp"])
        @pytest.mark.max_peak("1 GiB")
        def test_it(xp, n):
            x = xp.random.default_rng(0).random((n, n))
            xp.sort(xp.abs(xp.fft.fft2(x @ x)))
        """

    def peaks(*flags):
        result = run(source, "--devmem-json=report.json", *flags, cupy=True)
        assert result.ret == 0
        return {n: r["budgets"][0]["value"] for n, r in result.report().items()}

    plain = peaks()
    assert len(plain) == 6
    assert peaks("-p", "randomly", "-p", "no:cacheprovider", "--devmem-allocator=native") == plain
    assert peaks("-p", "xdist", "-n", "2", "--devmem-allocator=bfc") == plain


def test_auto_simulates_where_there_is_no_gpu(run, pytester):
    pytester.makeini("[pytest]\ndevmem_dry_run = auto")
    source = "def test_passed_it(devmem):\n    assert devmem.dry_run"
    run(source).assert_named_outcomes()
    assert run(source, "--no-devmem-dry-run").outcomes == {"test_passed_it": "failed"}


def test_cupy_imported_too_early(run, pytester):
    pytester.makepyfile(early="import cupy")
    result = run("def test_it(): pass", "-p", "early", cupy=True)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert result.out.count("CuPy was imported before the dry run could start") == 1


def test_an_unsupported_cupy(run, pytester):
    """Only its version file is read, so a folder with that file is enough."""
    pytester.makepyfile(**{"cupy/__init__": "", "cupy/_version": "__version__ = '12.3.0'"})
    result = run("def test_it(): pass", "--devmem-dry-run")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "CuPy 12.3.0 is not supported; use 13.6 or 14.x" in result.out


@pytest.mark.parametrize(
    ("prelude", "message"),
    [
        ("sys.platform = 'darwin'", "needs Linux"),
        ("sys.modules['cupy'] = sys.modules['torch'] = None", "needs CuPy's wheel"),
    ],
)
def test_where_it_cannot_run_it_says_so(run, pytester, prelude, message):
    pytester.makepyfile(elsewhere=f"import sys, numpy\n{prelude}")
    result = run("def test_it(): pass", "-p", "elsewhere", "--devmem-dry-run")
    assert message in result.out


def test_debug_allocators_say_that_they_cannot_check(run):
    result = run("def test_it(): cp.ones(1)", "--devmem-debug=guard", cupy=True)
    assert "cannot check anything in a dry run" in result.out


def test_a_suite_on_the_host_still_counts_transfers_and_lists_skipped_tests(run):
    source = """
        @pytest.mark.max_transfer(7)
        def test_failed_upload(): cp.asarray(np.ones(1))

        @pytest.mark.max_peak(7)
        def test_failed_host(): cp.empty(1), np.empty(1)

        @pytest.mark.skip
        def test_skipped_by_a_mark(): pass
        """
    result = run(source, "--devmem-device=cpu", "--devmem-json=report.json", cupy=True)
    result.assert_named_outcomes()
    assert {name: test["outcome"] for name, test in result.report().items()} == result.outcomes
