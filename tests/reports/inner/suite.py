"""Every kind of budget, verdict and baseline status. It is saved, and then run with `LATER`."""

import os

import cupy as cp
import numpy as np
import pytest

MiB = 2**20
LATER = "LATER" in os.environ
KEPT = []


def gpu(mib):
    return cp.empty(int(mib * MiB), "u1")


def host(mib):
    return np.empty(int(mib * MiB), "u1")


def sort(mib):
    """It needs a copy for certain. Its estimate adds a sixteenth, and its high bound a half."""
    cp.empty(mib * MiB // 4, "f4").sort()


@pytest.fixture
def prepared():
    return np.empty(4 * MiB, "u1")


@pytest.mark.max_peak("4 MiB")
def test_held():
    host(3)


@pytest.mark.max_peak("2 MiB")
def test_over():
    first = gpu(1)
    second = gpu(2)
    del first, second
    host(1 / 64)


@pytest.mark.max_peak(0)
def test_zero():
    host(1)


@pytest.mark.max_peak("4 MiB", at_least="2 MiB")
def test_floor():
    host(1.5)


@pytest.mark.max_peak(None, at_least="2 MiB")
def test_floor_alone():
    host(0.5)


@pytest.mark.max_peak("1 GiB")
@pytest.mark.max_leak("1 MiB")
def test_leak():
    KEPT.append(np.empty(3 * MiB, "u1"))
    host(8)


@pytest.mark.max_allocations(1000)
def test_allocations():
    for _ in range(1200):
        host(1)


@pytest.mark.max_transfer("1 MiB")
def test_transfer():
    cp.asarray(host(2))


def test_op(devmem):
    x = gpu(4)
    with devmem.max_peak("1 MiB", op="add", label="sum"):
        x + x


@pytest.mark.max_peak("1 GiB")
def test_block(devmem):
    outside = np.empty(16 * MiB, "u1")
    for mib in (1, 3):
        with devmem.max_peak("2 MiB", label="load"):
            np.empty(mib * MiB, "u1")
    del outside


@pytest.mark.max_peak("2 MiB", include_setup=True)
def test_setup(prepared):
    host(1)


def test_caught(devmem):
    with pytest.raises(AssertionError), devmem.max_peak("1 MiB", label="try"):
        host(2)


@pytest.mark.xfail(reason="it is known")
@pytest.mark.max_peak("1 MiB")
def test_xfail():
    host(5)


@pytest.mark.max_peak("8 MiB", device="GPU:0")
@pytest.mark.max_peak("1 MiB", device="GPU:1")
def test_two_gpus():
    gpu(6)
    with cp.cuda.Device(1):
        gpu(2)


def test_no_growth(devmem):
    devmem.assert_no_growth(lambda: KEPT.append(np.empty(MiB, "u1")), repeats=2)


def test_scaling(devmem):
    devmem.assert_scaling(lambda n: host(n * n), [1, 2], at_most="n", tolerance=0)


@pytest.mark.max_peak("140 MiB")
def test_undecided():
    sort(64)


@pytest.mark.max_peak("100 MiB")
def test_over_by_at_least():
    sort(64)


@pytest.mark.max_peak("1 MiB")
def test_unmeasured(monkeypatch):
    if LATER:
        monkeypatch.setenv("HIDDEN", "the pool was replaced")
    host(0.5)


@pytest.mark.max_peak("4 MiB")
def test_own_failure():
    host(1)
    raise ValueError("<b>its own</b>")


def test_error(no_such_fixture):  # says: fixture 'no_such_fixture' not found
    pass


def test_grew():
    steady = np.empty(4 * MiB, "u1")
    growing = np.empty((1 + LATER) * MiB, "u1")
    del steady, growing


def test_within_tolerance():
    np.empty(MiB + 1000 * LATER, "u1")


def test_improved():
    host(2 - LATER)


def test_lost():
    x = gpu(1)
    if LATER:
        int(x[0])


def test_further():
    x = gpu(1)
    if not LATER:
        int(x[0])
    gpu(1)


@pytest.mark.parametrize("name", ["new" if LATER else "gone"])
def test_renamed(name):
    host(1)


@pytest.mark.parametrize("name", ["測試 é", "</script><script>window.hacked=1</script>"])
def test_id(name):
    np.empty(100)  # <img src=x onerror="window.hacked=1">


def test_many_lines():
    source = "\n".join(f"x{n} = np.empty({20 - n} * 1024, 'u1')" for n in range(12))
    exec(compile(source, "generated.py", "exec"), {"np": np}, names := {})
    KEPT.append(names)


def test_advice():
    x = cp.ones(MiB, "f4")
    y = cp.exp(x * 2)
    assert x.shape == y.shape
