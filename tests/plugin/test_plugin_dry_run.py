"""The dry run's options and devices, through pytest."""

import json

import pytest


def test_64_gib_in_little_memory_with_cupy_imported_by_a_conftest(run, pytester):
    pytester.makeconftest("import cupy")
    source = """
        import os, re
        @pytest.mark.max_peak("64 GiB", at_least="64 GiB")
        def test_passed_big():
            cp.ones(8 << 30, "f4") * 2

        def test_skipped_big_download():  # says: device values were read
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

        def test_failed_fragmented():  # says: OutOfMemoryError
            cp.get_default_memory_pool().free_all_blocks()
            cp.empty(16 * GiB, "u1")
            parts = [cp.empty(size * GiB, "u1") for size in (3, 5, 3, 5)]
            del parts[::2]
            assert cp.get_default_memory_pool().free_bytes() == 6 * GiB
            cp.empty(4 * GiB, "u1")

        def test_failed_on_the_bfc(devmem):  # says: OutOfMemoryError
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
        def test_failed_second(): on(1, 1025)  # says: GPU:1 peak 1.50 KiB exceeds max_peak 1.00 KiB

        @pytest.mark.max_peak(512)
        @pytest.mark.max_peak(2048, device="cuda:1")
        def test_passed_named_beats_none(): on(0, 512), on(1, 2048)

        @pytest.mark.max_peak(1, device=2)
        def test_skipped_absent(): pass  # says: no such device 'GPU:2'

        @pytest.mark.parametrize("turn", [1, 2])
        @pytest.mark.max_peak(0)
        def test_passed_a_cached_fixture_still_picks_the_gpu(x, turn): np.empty(9)

        @pytest.mark.max_peak(1024)
        def test_failed_using_allocator():  # says: GPU:0 peak 2.00 KiB exceeds max_peak 1.00 KiB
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
    assert run(source, "--no-devmem-dry-run").messages["test_passed_it"].startswith("assert False")


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("pytest.ini", "[pytest]\nfilterwarnings = error::cupy.exceptions.ComplexWarning"),
        ("pytest.ini", "[pytest]\npythonpath = .\naddopts = -p early"),
    ],
    ids=["warning filter", "plugin"],
)
def test_cupy_may_be_imported_before_the_dry_run_starts(run, pytester, file, text):
    (pytester.path / file).write_text(text)
    pytester.makepyfile(early="import cupy")
    source = """
        @pytest.mark.max_peak(1024, at_least=1024)
        def test_passed_it(): cp.ones(4) * 2
        def test_skipped_read(): cp.ones(4).get()  # says: device values were read
    """
    run(source, cupy=True).assert_named_outcomes()


def test_cupy_may_not_be_tracked_before_the_dry_run_starts(run, pytester):
    pytester.makepyfile(
        early="import cupy, pytest_devmem\nwith pytest_devmem.Devmem().measure(): pass"
    )
    result = run("def test_it(): pass", "-p", "early", cupy=True)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert result.out.count("CuPy was used before the dry run could start") == 1


def test_a_kernel_with_too_few_arguments_is_an_error_of_its_test(run):
    source = """
        KERNEL = cp.RawKernel('extern "C" __global__ void k(float* a, float* b, float* c){}', "k")
        def test_failed_one_argument(): KERNEL((1,), (1,), (cp.ones(3, "f4"),))  # says: TypeError: the kernel k takes 3 arguments, not 1
        def test_failed_no_argument(): KERNEL((1,), (1,), ())  # says: TypeError: the kernel k takes 3 arguments, not 0
        def test_passed_three(): KERNEL((1,), (1,), (cp.ones(3, "f4"),) * 3)
    """
    result = run(source, cupy=True)
    result.assert_named_outcomes()
    assert "takes 3" in result.messages["test_failed_one_argument"]


def test_an_unsupported_cupy(run, pytester):
    """Only its version file is read, so a folder with that file is enough."""
    pytester.makepyfile(**{"cupy/__init__": "", "cupy/_version": "__version__ = '12.3.0'"})
    result = run("def test_it(): pass", "--devmem-dry-run")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "CuPy 12.3.0 is not supported; use 13.6 or 14.x" in result.out


def test_with_no_library_it_says_what_to_install(run, pytester):
    pytester.makepyfile(elsewhere="import sys\nsys.modules['cupy'] = sys.modules['torch'] = None")
    result = run("def test_it(): pass", "-p", "elsewhere", "--devmem-dry-run")
    assert "needs CuPy's or PyTorch's wheel" in result.out


def test_debug_allocators_say_that_they_cannot_check(run):
    result = run("def test_it(): cp.ones(1)", "--devmem-debug=guard", cupy=True)
    assert "cannot check anything in a dry run" in result.out


def test_a_suite_on_the_host_still_counts_transfers_and_lists_skipped_tests(run):
    source = """
        @pytest.mark.max_transfer(7)
        def test_failed_upload(): cp.asarray(np.ones(1))  # says: GPU:0 transfer 8 B exceeds max_transfer 7 B

        @pytest.mark.max_peak(7)
        def test_failed_host(): cp.empty(1), np.empty(1)  # says: CPU:0 peak 8 B exceeds max_peak 7 B

        @pytest.mark.skip
        def test_skipped_by_a_mark(): pass  # says: unconditional skip
        """
    result = run(source, "--devmem-device=cpu", "--devmem-json=report.json", cupy=True)
    result.assert_named_outcomes()
    assert {name: test["outcome"] for name, test in result.report().items()} == result.outcomes
