import ctypes
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pytest_devmem.errors import Unmeasured

MiB = 2**20
X = np.random.default_rng(0).random((300, 300))
WORKLOADS = [
    "np.sqrt(X * X + 1)",
    "X @ X.T",
    "np.concatenate([X, X]).astype('f4')",
    "X[X > 0.5]",
    "np.pad(X, 7)",
    "np.cumsum(X, axis=0).T.copy()",
    "np.zeros((0, 3))",
    "np.fromiter(range(5000), int)",
    "np.where(X > 0, X, 0).mean(axis=1)",
]


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)


def numpy_domain():
    snapshot = tracemalloc.take_snapshot()
    return sum(trace.size for trace in snapshot.traces if trace.domain == np.lib.tracemalloc_domain)


@pytest.mark.parametrize("code", WORKLOADS)
def test_live_bytes_equal_tracemalloc(dm, code):
    tracemalloc.start()
    try:
        with dm.measure() as m:
            result = eval(code)
        assert m.retained == numpy_domain() >= result.nbytes
    finally:
        tracemalloc.stop()


def test_the_peak_equals_tracemalloc_step_by_step(dm):
    """tracemalloc's own peak sums every domain, so NumPy's is sampled after each allocation."""
    steps = "a = X * X; b = a + X; del a; c = b.T.copy(); d = np.concatenate([c, c]); del b, c; e = d[::2] * d[::2]"
    levels, names = [], {"X": X, "np": np}
    tracemalloc.start()
    try:
        with dm.measure() as m:
            for step in steps.split("; "):
                exec(step, names)
                levels.append(numpy_domain())
    finally:
        tracemalloc.stop()
    assert m.peak == max(levels) == 4 * X.nbytes


def test_a_pool_that_started_earlier_is_counted():
    done = python("""
import numpy as np, concurrent.futures as futures, pytest_devmem
pool = futures.ThreadPoolExecutor(1)
old = pool.submit(np.empty, 100).result()
with pytest_devmem.Devmem().measure() as m:
    del old
    pool.submit(np.empty, 1000).result()
print(m.peak)""")
    assert done.stdout == "8000\n", done.stderr


def test_a_resize_is_a_free_and_then_an_allocation(dm):
    with dm.measure() as m:
        array = np.empty(1000, "u1")
        array.resize(3000, refcheck=False)
    assert (m.peak, m.total, m.retained) == (3000, 4000, 3000)


def test_reallocation_without_the_gil(dm):
    text = " ".join(["1.5"] * 20_000)
    with dm.measure() as m, ThreadPoolExecutor(4) as pool:
        arrays = list(pool.map(lambda _: np.fromstring(text, sep=" "), range(8)))
    assert m.retained == sum(array.nbytes for array in arrays) == 8 * 8 * 20_000


def test_zeros_stay_lazy():
    done = python("""
import numpy as np, pytest_devmem, resource
before = resource.getrusage(0).ru_maxrss
with pytest_devmem.Devmem().measure() as m:
    x = np.zeros(2**30, "u1")
print(m.peak, resource.getrusage(0).ru_maxrss - before < 100_000)""")
    assert done.stdout == f"{2**30} True\n", done.stderr


def test_numpy_importing_its_own_modules_costs_a_window_nothing():
    done = python("""
import numpy as np, pytest_devmem
with pytest_devmem.Devmem().measure() as m:
    import numpy.random, numpy.ma, numpy.polynomial
print(m.peak)""")
    assert done.stdout == "0\n", done.stderr


def test_memory_info(dm):
    dm.reset_memory_stats("CPU:0")
    base = dm.get_memory_info("CPU:0")["current"]
    np.empty(10**6, "f8")
    first = dm.get_memory_info("CPU:0")
    dm.reset_memory_stats("CPU:0")
    np.empty(10**6, "f4")
    second = dm.get_memory_info("cpu")
    assert first["peak"] - base == first["largest_alloc_size"] == 8 * 10**6
    assert (second["peak"] - base, second["num_allocs"]) == (4 * 10**6, 1)


def test_a_refused_allocation_is_not_counted(dm):
    with dm.measure() as m:
        for size in (2**62, 2**63):
            with pytest.raises((MemoryError, ValueError)):
                np.empty(size, "u1")
    assert m.peak == 0


def test_hooked_functions_keep_their_hash():
    done = python("""
import numpy as np, pytest_devmem
table = {np.empty: 1, np.array: 2}
pytest_devmem.Devmem()
print(table[np.empty], table[np.array])""")
    assert done.stdout == "1 2\n", done.stderr


def test_another_handler_makes_a_budget_unmeasured(dm):
    core = sys.modules.get("numpy._core._multiarray_umath") or np.core._multiarray_umath
    api = ctypes.PyDLL(None)
    api.PyCapsule_GetPointer.restype, api.PyCapsule_New.restype = ctypes.c_void_p, ctypes.py_object
    table = api.PyCapsule_GetPointer(ctypes.py_object(core._ARRAY_API), None)
    set_handler, get_handler = (ctypes.c_void_p * 306).from_address(table)[304:]
    set_handler = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(set_handler)
    default, name = ctypes.PYFUNCTYPE(ctypes.py_object)(get_handler)(), b"mem_handler"
    pointer = api.PyCapsule_GetPointer(ctypes.py_object(default), name)
    other = api.PyCapsule_New(ctypes.c_void_p(pointer), name, None)
    with pytest.raises(Unmeasured, match="another memory handler"), dm.max_peak(MiB):
        set_handler(set_handler(other))


def test_fork_multiprocessing_and_arrays_alive_at_exit():
    done = python("""
import multiprocessing, threading, numpy as np, pytest_devmem
dm, stop = pytest_devmem.Devmem(), False
def churn():
    while not stop: np.fromstring("1 2 3", sep=" ")
def child(n):
    with dm.measure() as m: np.empty(n, "u1")
    return m.peak
alive = np.ones(10)
dm.measure().__enter__()
thread = threading.Thread(target=churn); thread.start()
with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
    print(pool.map(child, range(1, 21), 1) == list(range(1, 21)))
stop = True""")
    assert (done.stdout, done.returncode) == ("True\n", 0), done.stderr
