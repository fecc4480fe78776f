"""A measured test's Python children are measured too, and have its simulated card."""

import os
import subprocess
import sys

import pytest

MiB = 2**20
WORKER = """
    import multiprocessing, os
    def take(size): return np.empty(size, "u1").size
    def test_it():
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(take, [int(os.environ["SIZE"]) * MiB] * 4)
"""


def test_on_the_host(run_inner):
    run_inner("host", mode="--devmem-report").assert_named_outcomes()


def test_on_the_emulator(run_inner, emulate, pytester, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    (pytester.path / "result.txt").write_text("the user's own")
    run_inner("card", "--devmem-gpus=2", mode="--devmem-emulate").assert_named_outcomes()
    assert (pytester.path / "result.txt").read_text() == "the user's own"


@pytest.mark.torch_cuda
def test_of_pytorch(run_inner):
    run_inner("tensors", "--devmem-gpus=2", mode="--devmem-emulate").assert_named_outcomes()


@pytest.mark.parametrize("workers", [[], ["-p", "xdist", "-n1"]], ids=["alone", "xdist"])
def test_baselines_and_reports_have_them(run, monkeypatch, workers):
    monkeypatch.setenv("SIZE", "4")
    saved = run(WORKER, "--devmem-save", "--devmem-report", "--devmem-json=report.json", *workers)
    assert saved.baseline()["test_it"]["CPU:0"]["children"]["peak"] == 4 * MiB
    (window, *_) = saved.report()["test_it"]["windows"]
    assert window["process"]["name"].startswith("ForkPoolWorker-")
    assert window["devices"]["CPU:0"]["peak"] == 4 * MiB
    assert "largest child process" in saved.out
    assert "1 same" in run(None, "--devmem-compare", "--devmem-tolerance=0", *workers).out
    monkeypatch.setenv("SIZE", "5")
    grown = run(None, "--devmem-compare", *workers).messages["test_it"]
    assert "peak in the test's child processes grew from 4.00 MiB to 5.00 MiB" in grown


def test_a_pool_from_before_measuring_began_is_not_passed_over(run):
    source = """
        import multiprocessing
        POOL = multiprocessing.get_context("fork").Pool(1)
        POOL.apply(abs, (1,))
        @pytest.mark.max_peak("1 MiB")
        def test_passed_unused(): np.empty(1)
        @pytest.mark.max_peak("1 MiB")
        def test_failed_used():  # says: started before measuring began
            POOL.apply(sum, (range(10**6),))
    """
    run(source).assert_named_outcomes()


def test_a_python_that_is_no_child_of_ours_loads_nothing():
    code = "import sys; print([name for name in sys.modules if name.startswith('pytest_devmem')])"
    environment = {name: value for name, value in os.environ.items() if "DEVMEM" not in name}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"[]\n"


@pytest.mark.parametrize(
    ("visible", "count"), [("1", 1), ("2,0", 2), ("0,7,1", 1), ("", 3), ("5", 3)]
)
def test_the_users_choice_of_gpus_is_kept(run, monkeypatch, visible, count):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    source = f"""
        import os
        def test_passed_it():
            assert os.environ["CUDA_VISIBLE_DEVICES"] == {visible!r}
            assert cp.cuda.runtime.getDeviceCount() == {count}
    """
    run(source, "--devmem-gpus=3", cupy=True).assert_named_outcomes()


def test_a_real_driver_is_told_that_no_gpu_is_visible(run, pytester, monkeypatch):
    source = 'char* getenv(const char*); char* visible() { return getenv("CUDA_VISIBLE_DEVICES"); }'
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", pytester.path / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(pytester.path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    source = """
        import ctypes
        def test_passed_it():
            visible = ctypes.CDLL("libcuda.so.1").visible
            visible.restype = ctypes.c_char_p
            assert visible() == b""
    """
    run(source, cupy=True).assert_named_outcomes()


def test_a_sized_scripts_children_are_reported_and_spoil_no_file(pytester):
    child = "import cupy; cupy.empty(2**23, 'u1'); open('new', 'w'); open('old', 'w')"
    script = f"import subprocess, sys\nopen('new', 'w')\nsubprocess.run([sys.executable, '-c', {child!r}])"
    (pytester.path / "job.py").write_text(script)
    (pytester.path / "old").write_text("the user's own")
    result = pytester.run(sys.executable, "-m", "pytest_devmem", "run", "--dry-run", "job.py")
    result.stdout.fnmatch_lines(["GPU:0 peak 8.00 MiB * in child process *"])
    result.stderr.fnmatch_lines(["devmem: refused to change */old at *"])
    assert (pytester.path / "old").read_text() == "the user's own"
