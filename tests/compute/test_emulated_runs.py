"""Whole runs under --devmem-emulate."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_devmem.compute.cache import FOLDER_VARIABLE

INNER = Path(__file__).with_name("inner")
ROOT = INNER.parents[2]
SMALL = "--devmem-emulate-limit=1MiB"
ADDS = "def test_it(): assert (cp.asarray([1.0]) + 1.0).tolist() == [2]"
SPINS = """
import cupy as cp
SPIN = cp.RawKernel('extern "C" __global__ void spin(volatile int* x) { while (!*x); }', "spin")

def test_spins():
    x = cp.zeros(1, "i4")
    SPIN.compile()
    print("launching", flush=True)
    SPIN((1,), (1,), (x,))
"""


def test_each_kind_of_kernel(emulate):
    result = emulate(INNER / "kernels.py", "--devmem-gpus=2")
    assert set(result.outcomes.values()) == {"passed"}, result.out


def test_the_limits_of_launches_are_those_of_a_dry_run(emulate):
    result = emulate(ROOT / "tests" / "card" / "test_launches.py")
    assert set(result.outcomes.values()) == {"passed"}, result.out


def test_work_past_the_limit_is_unknown(emulate):
    emulate(INNER / "unknown.py", SMALL).assert_named_outcomes()


def test_verdicts(emulate):
    result = emulate(INNER / "verdicts.py", SMALL, "--devmem-json=report.json")
    result.assert_named_outcomes()
    for name, text in {
        "failed_a_kernel_writes_one_byte_outside[-1]": "overwritten before a block of 100 B",
        "failed_a_kernel_writes_one_byte_outside[100]": "overwritten after a block of 100 B",
    }.items():
        assert text in result.messages[f"test_{name}"]
    unchecked = result.report()["test_passed_guards_of_a_block_past_the_limit[2097152]"]
    assert "did not check kernels past" in unchecked["notes"][0]


def test_the_tests_for_a_card_that_need_only_values(emulate):
    tests = ROOT / "tests" / "gpu" / "on_hardware.py"
    result = emulate(tests, "-k", "not (device_times or pytorch)", "--devmem-gpu=t4")
    assert sorted(result.outcomes.values()) == ["passed"] * 4 + ["xfailed"] * 2, result.out


def test_the_example(emulate):
    result = emulate(ROOT / "examples" / "test_cells.py")
    assert result.outcomes == {"test_cell_areas": "passed"}


def test_traced_figures_are_those_of_a_dry_run(emulate, run):
    source = """
        from cupyx.scipy import ndimage

        @pytest.mark.parametrize("side", [30, 30_000])
        @pytest.mark.parametrize("work", [
            lambda x: x * x,
            lambda x: x.sum(axis=0),
            lambda x: x @ x.T,
            lambda x: cp.concatenate([x, x]),
            lambda x: ndimage.uniform_filter(x, 3),
        ], ids=range(5))
        def test_it(work, side):
            work(cp.ones((side, side), "f4"))
    """
    emulated = emulate(source, "--devmem-json=report.json").report()
    dry = run(None, "--devmem-json=report.json", cupy=True).report()
    figures = [{name: test["devices"] for name, test in each.items()} for each in (emulated, dry)]
    assert [test["GPU:0"]["basis"] for test in figures[1].values()] == ["traced"] * 10
    assert figures[0] == figures[1]


def test_reads_and_draws_on_import_count_for_that_module(emulate, pytester):
    pytester.makepyfile(
        test_other="import cupy as cp\ndef test_failed_other(): assert cp.empty(1) is None  # says: ) is None"
    )
    source = """
        NOISE = cp.random.default_rng(1).random(4).tolist()
        def test_failed_it(): assert cp.empty(1).size and NOISE[0] > 1  # says: > 1
    """
    result = emulate(source, "--devmem-json=report.json")
    result.assert_named_outcomes()
    bases = {name: test["devices"]["GPU:0"]["basis"] for name, test in result.report().items()}
    assert bases == {"test_failed_it": "emulated", "test_failed_other": "traced"}
    assert result.out.count("other random numbers than the emulator did at test_it.py:6") == 1


def test_only_numbers_that_a_card_would_not_draw_get_a_note(emulate):
    source = """
        def test_failed_curand(): assert cp.random.rand(1).item() > 1  # says: > 1
        def test_failed_behind_a_cards_generator():  # says: > 1
            numbers = cp.random.RandomState(1)
            numbers.rand(2**30)
            assert numbers.rand(1).item() > 1
    """
    result = emulate(source)
    result.assert_named_outcomes()
    assert result.out.count("A card draws other random numbers") == 1
    assert "than the emulator did at test_it.py:10" in result.out


def test_a_baseline_guards_past_reads_and_is_apart_from_a_dry_runs(emulate, run):
    source = "def test_it(): cp.empty(int((cp.asarray([{}.0]) + 1.0)[0]) * MiB, 'u1')"
    emulate(source.format(1), "--devmem-save")
    assert emulate(source.format(1), "--devmem-strict-compare").ret == 0
    assert emulate(source.format(2), "--devmem-compare").outcomes == {"test_it": "failed"}
    assert "NOTHING WAS COMPARED" in run(None, "--devmem-compare", cupy=True).out


@pytest.mark.parametrize(
    ("arguments", "header"),
    [
        ([], "emulation on"),
        (["--no-devmem-emulate", "--devmem-dry-run"], "dry run on"),
        (["--no-devmem-dry-run", "--devmem-report"], "real memory"),
    ],
)
def test_auto_emulates_where_there_is_no_gpu(emulate, run, arguments, header):
    assert header in run("def test_it(): assert np", "-o", "devmem_emulate=auto", *arguments).out


def test_one_message_says_what_to_install(run, pytester):
    pytester.makepyfile(no_llvm="import sys\nsys.modules['llvmlite'] = None")
    result = run(ADDS, "-p", "no_llvm", "--devmem-emulate")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "needs llvmlite" in result.out
    assert "pip install 'pytest-devmem[emulate]'" in result.out


def test_workers_share_a_cache_that_the_next_run_needs_no_compiler_for(
    emulate, monkeypatch, tmp_path
):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "kernels"))
    source = """
        @pytest.mark.parametrize("turn", range(4))
        def test_it(devmem, turn):
            devmem.unload_programs()
            with devmem.profile() as profile:
                assert (cp.asarray([1.0]) + 1.0).tolist() == [2]
            print("cached", [program.cached for program in profile.programs])
    """
    cold = emulate(source, "-p", "xdist", "-n2", "-rP")
    warm = emulate(source, "-rP")
    assert (cold.ret, warm.ret) == (0, 0)
    assert "cached [False]" in cold.out
    assert warm.out.count("cached [True]") == 4


def test_a_long_compilation_shows_progress_past_the_capture(
    emulate, pytester, monkeypatch, tmp_path
):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "kernels"))
    pytester.makepyfile(
        impatient="from pytest_devmem.compute import builder\nbuilder._FIRST_REPORT_SECONDS = 0"
    )
    result = emulate(ADDS, "-p", "impatient")
    assert result.outcomes == {"test_it": "passed"}
    assert "devmem: compiling kernels for the emulator: 1 so far" in result.out


def test_a_kernel_that_never_ends_fails_only_its_test(emulate, monkeypatch):
    monkeypatch.setenv("PYTEST_DEVMEM_KERNEL_SECONDS", "0.2")
    result = emulate(SPINS + ADDS)
    assert result.outcomes == {"test_spins": "failed", "test_it": "passed"}
    assert "time limit" in result.messages["test_spins"]


def test_ctrl_c_stops_a_kernel(emulate, pytester):
    pytester.makepyfile(SPINS)
    command = [sys.executable, "-m", "pytest", "-p", "devmem", "--devmem-emulate", "-s"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert any("launching" in line for line in process.stdout)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.5)
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=60)[0]
    assert process.returncode == pytest.ExitCode.INTERRUPTED


def test_a_script(emulate, pytester):
    pytester.makepyfile(
        script="import cupy as cp\ncp.empty(int((cp.asarray([1.0]) + 1.0)[0]) << 20, 'u1')"
    )
    result = pytester.run(sys.executable, "-m", "pytest_devmem", "run", "--emulate", "script.py")
    assert "GPU:0 peak 2.00 MiB (2,097,152 B, emulated)" in result.outlines
