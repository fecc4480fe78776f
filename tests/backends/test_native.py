"""What native code takes from malloc and its kin, outside any array."""

import ctypes
import os
import pickle
import shutil
import subprocess
import sys
import sysconfig
import threading
import zlib

import numpy as np
import pytest

import pytest_devmem
from pytest_devmem import BudgetExceeded, track_block

KiB, MiB = 2**10, 2**20
EXTENSION = """
#include <Python.h>
#include <dlfcn.h>
#include <cstdlib>
#include <thread>
#include <vector>

static void* volatile kept;
template <typename Work>
static PyObject* with_size(PyObject* size, Work work) {
  work(PyLong_AsSize_t(size));
  Py_RETURN_NONE;
}
#define FUNCTION(name, body) \\
  {#name, [](PyObject*, PyObject* size) { return with_size(size, [](size_t n) { body; }); }, METH_O}
static void scratch(size_t n) { free(kept = malloc(n)); }
static PyMethodDef functions[] = {
    FUNCTION(by_malloc, scratch(n)),
    FUNCTION(by_calloc, free(kept = calloc(n / 4, 4))),
    FUNCTION(by_realloc, free(kept = realloc(kept = realloc(kept = malloc(8), n / 2), n))),
    FUNCTION(by_memalign, void* p; if (!posix_memalign(&p, 4096, n)) free(kept = p)),
    FUNCTION(by_aligned_alloc, free(kept = aligned_alloc(64, n))),
    FUNCTION(by_new, kept = std::vector<char>(n).data()),
    FUNCTION(by_python, PyMem_RawFree(kept = PyMem_RawMalloc(n))),
    FUNCTION(without_the_gil, Py_BEGIN_ALLOW_THREADS scratch(n); Py_END_ALLOW_THREADS),
    FUNCTION(on_a_thread, Py_BEGIN_ALLOW_THREADS std::thread(scratch, n).join(); Py_END_ALLOW_THREADS),
    FUNCTION(past_our_hook, auto save = (PyThreadState* (*)())dlsym(RTLD_DEFAULT, "PyEval_SaveThread");
             auto* state = save(); scratch(n); PyEval_RestoreThread(state)),
    FUNCTION(leak, kept = malloc(n)),
    {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "scratch", nullptr, -1, functions};
PyMODINIT_FUNC PyInit_scratch() { return PyModule_Create(&module); }
"""
WAYS = """by_malloc by_calloc by_realloc by_memalign by_aligned_alloc by_new by_python
    without_the_gil on_a_thread""".split()


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    """An extension that is loaded after tracking has begun."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    folder = tmp_path_factory.mktemp("extension")
    include = sysconfig.get_path("include")
    command = ["g++", "-shared", "-fPIC", "-pthread", f"-I{include}", "-xc++", "-", "-oscratch.so"]
    clean = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    subprocess.run(command, input=EXTENSION, text=True, cwd=folder, env=clean, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return __import__("scratch")


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_allocate_counts_at_its_line(dm, scratch, way):
    allocate = getattr(scratch, way)
    with dm.measure() as m:
        allocate(3 * MiB)
    assert (m.peak, m.retained) == (3 * MiB, 0)
    assert m.sites[0].source == "allocate(3 * MiB)"
    # The op is read from the expression, whose columns Python 3.10 does not give.
    assert m.sites[0].parts[0].op == ("allocate" if sys.version_info >= (3, 11) else "other")


def test_only_blocks_of_64_kib_count(dm, scratch):
    for size, counted in [(64 * KiB - 1, 0), (64 * KiB, 64 * KiB)]:
        with dm.measure() as m:
            scratch.by_malloc(size)
        assert m.peak == counted


def test_a_tools_earlier_call_hides_nothing(dm, scratch):
    """Python and PyTorch give up the GIL in a way that we do not see."""
    as_ours = compile("scratch.without_the_gil(1)", pytest_devmem.__file__, "exec")
    with dm.measure() as m:
        exec(as_ours)
        scratch.past_our_hook(MiB)
    assert m.peak == MiB


def test_a_leak_in_an_extension_is_one(dm, scratch):
    with pytest.raises(BudgetExceeded, match=r"leak 1.00 MiB"), dm.max_leak(0):
        scratch.leak(MiB)


def test_native_code_that_we_call_for_the_user_counts(dm, scratch):
    assert dm.largest_fit(scratch.by_malloc, within="1 MiB", low=64 * KiB) == MiB


def test_threads_and_forks_leave_the_books_even(dm, scratch):
    def work():
        for _ in range(200):
            scratch.without_the_gil(MiB), scratch.by_realloc(MiB)

    threads = [threading.Thread(target=work) for _ in range(4)]
    with dm.measure() as m:
        for thread in threads:
            thread.start()
        for _ in range(3):
            if not (pid := os.fork()):
                os._exit(scratch.by_malloc(5 * MiB) or 0)
            assert os.waitpid(pid, 0)[1] == 0
        for thread in threads:
            thread.join()
    own = m.on("CPU:0")
    assert (own.total, own.retained) == (4 * 200 * (2 * MiB + MiB // 2), 0)
    assert [child.peak for child in m.children] == [5 * MiB] * 3


def test_lapack_copies_its_matrix(dm):
    n = 300
    matrix = np.eye(n)
    with dm.measure() as m:
        np.linalg.solve(matrix, matrix[0])
    assert m.peak == pytest.approx(8 * n * n, abs=4 * 8 * n)
    assert {op.name: op.peak.value for op in m["cpu"].ops}["solve"] == m.peak


def test_an_array_counts_once(dm):
    with dm.measure() as m:
        x = np.zeros(MiB, "u1")
        x.resize(2 * MiB, refcheck=False)
    assert (m.peak, m.total, m["cpu"].arrays_peak) == (2 * MiB, 3 * MiB, 2 * MiB)


def test_a_backends_block_counts_once(dm):
    with dm.measure() as m:
        data = ctypes.create_string_buffer(MiB)
        booking = track_block(MiB, "CPU:0", ctypes.addressof(data))
    assert m.peak == m.retained == MiB
    booking.release()


KEPT = []


@pytest.mark.parametrize("protocol", [4, 5])
def test_the_bytes_under_an_unpickled_array_have_a_holder(dm, protocol):
    blob = pickle.dumps(np.ones(MiB, "u1"), protocol)
    named = r"leak 1.00 MiB(?s:.*)held by .*\.KEPT"
    with pytest.raises(BudgetExceeded, match=named), dm.max_leak(0):
        KEPT.append(pickle.loads(blob))
    KEPT.clear()


def test_pythons_large_objects_count_but_not_its_tables(dm):
    with dm.measure() as objects:
        [None] * MiB
    with dm.measure() as tables:
        for number in range(100_000):
            sys.intern(f"name_{number}")
        dict.fromkeys(range(100_000))
    assert (objects.peak, tables.peak) == (8 * MiB, 0)


def test_our_own_work_is_left_out(dm):
    with dm.measure() as outer, dm.max_leak(0), dm.profile():
        for _ in range(20_000):
            np.empty(1)
    assert outer.peak == 8


def test_imports_and_other_tools_are_left_out(run, pytester):
    table = zlib.compress(bytes(4 * MiB))
    pytester.makepyfile(tables=f"import zlib\nTABLE = zlib.decompress({table!r})")
    pytester.makepyfile(long="def f():\n" + "    x = 1\n" * 5000)
    source = r"""
        import re, long
        @pytest.mark.max_peak(0)
        @pytest.mark.max_leak(0)
        def test_passed_it():
            import tables
            re.compile("[\u0100\u0200\u0400-\u0500]")
            long.f()
    """
    run(source, "-p", "pytest_cov", "--cov=.").assert_named_outcomes()


@pytest.mark.parametrize("hooks", ["--devmem-op-hooks", "--no-devmem-op-hooks"])
def test_building_cupys_first_kernel_is_left_out(run, hooks):
    source = """
        @pytest.mark.max_peak("4 KiB", device="cpu")
        @pytest.mark.max_leak(0)
        def test_passed_it(): cp.empty(8) + 1
    """
    run(source, hooks, cupy=True).assert_named_outcomes()


def test_each_test_pays_for_its_plans_in_scipy(run):
    pytest.importorskip("scipy")
    source = """
        import scipy.fft
        x = np.ones(100_003, "c16")
        def test_passed_unmeasured(): scipy.fft.fft(x)
        @pytest.mark.parametrize("turn", [1, 2])
        @pytest.mark.max_leak(0)
        def test_passed_it(turn): scipy.fft.fft(x)
    """
    result = run(source, "--devmem-json=report.json")
    result.assert_named_outcomes()
    peaks = {test["devices"]["CPU:0"]["peak"] for test in result.report().values()}
    assert len(peaks) == 1
    assert peaks.pop() > 3 * 16 * 100_003


def test_an_older_baseline_compares_only_arrays(run, pytester, monkeypatch):
    source = """
        import os, subprocess, sys
        def test_it():
            x = np.empty(int(os.environ["SIZE"]) * MiB, "u1")
            bytes(8 * MiB)
            subprocess.run([sys.executable, "-c", "bytes(2**24)"], check=True)
            subprocess.run([sys.executable, "-S", "-c", "pass"], check=True)
    """
    environment = f"no GPU, numpy {np.__version__[0]}"
    entries = {"test_it.py::test_it": {"CPU:0": {"peak": MiB}}}
    stored = {"version": 1, "environments": {environment: entries}}
    (pytester.path / "devmem-baseline.json").write_text(str(stored).replace("'", '"'))
    monkeypatch.setenv("SIZE", "1")
    assert "1 same" in run(source, "--devmem-compare").out
    monkeypatch.setenv("SIZE", "2")
    assert "grew from 1.00 MiB to 2.00 MiB" in run(None, "--devmem-compare").messages["test_it"]
