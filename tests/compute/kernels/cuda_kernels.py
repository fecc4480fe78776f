"""Tests that run under --devmem-emulate. Each one's name says how it must end."""

import random

import cupy as cp
import numpy as np
import pytest


def run(body, *arrays, before="", threads=64, blocks=1, options=()):
    """Runs a kernel on the arrays `a`, `b` and so on, and returns what they then hold."""
    types = {"int32": "int", "uint64": "unsigned long long"}
    names = (f"{types[x.dtype.name]}* {n}" for x, n in zip(arrays, "abcd", strict=False))
    source = f"""{before} extern "C" __global__ void k({", ".join(names)}) {{
        int t = threadIdx.x; {body} }}"""
    on_device = tuple(map(cp.asarray, arrays))
    cp.RawKernel(source, "k", options)((blocks,), (threads,), on_device)
    return [each.get() for each in on_device]


def test_passed_unrolled_warp_reduction():
    body = """__shared__ int items[64];
        items[t] = a[blockIdx.x * 64 + t];
        __syncthreads();
        if (t < 32) {
            volatile int* v = items;
            v[t] += v[t + 32]; v[t] += v[t + 16]; v[t] += v[t + 8];
            v[t] += v[t + 4]; v[t] += v[t + 2]; v[t] += v[t + 1];
        }
        if (t == 0) b[blockIdx.x] = items[0];"""
    values = np.random.default_rng(0).integers(0, 99, (5, 64), "i4")
    _, sums = run(body, values, np.zeros(5, "i4"), blocks=5)
    np.testing.assert_array_equal(sums, values.sum(axis=1))


@pytest.mark.parametrize("k", [5, 700])
def test_passed_partition(k):
    values = np.random.default_rng(0).permutation(20_000)
    parted = cp.partition(cp.asarray(values), k).get()
    for result in parted, values[cp.argpartition(cp.asarray(values), k).get()]:
        assert result[:k].max() < result[k] == k
        np.testing.assert_array_equal(np.sort(result), np.arange(20_000))


def test_passed_division_of_128_bits():
    source = random.Random(0)
    pairs = [[source.getrandbits(source.randint(1, 128)) | 1 for _ in "ab"] for _ in range(1024)]
    a, b = (
        np.array([[n % 2**64, n >> 64] for n in column], "u8")
        for column in zip(*pairs, strict=True)
    )
    body = """auto x = (unsigned __int128*)a + t, y = (unsigned __int128*)b + t;
        auto quotient = *x / *y; *y = *x % *y; *x = quotient;"""
    results = run(body, a, b, threads=1024, options=("--device-int128",))
    got = [[low | high << 64 for low, high in each.tolist()] for each in results]
    assert list(zip(*got, strict=True)) == [divmod(*pair) for pair in pairs]


@pytest.mark.parametrize("options", [(), ("-G",)], ids=["optimized", "debug"])
def test_passed_virtual_calls_and_structures(options):
    before = """struct Pair { double sum; char bytes[5]; };
        struct Base { __device__ virtual Pair apply(Pair p, int t) = 0; };
        struct Adds : Base {
            __device__ Pair apply(Pair p, int t) { p.sum += p.bytes[t % 5]; return p; }
        };
        struct Scales : Base { __device__ Pair apply(Pair p, int t) { p.sum *= t; return p; } };"""
    body = """Adds adds; Scales scales; Base* volatile chosen = t & 1 ? (Base*)&adds : &scales;
        a[t] = chosen->apply({3, {0, 10, 20, 30, 40}}, t).sum;"""
    (got,) = run(body, np.zeros(64, "i4"), before=before, options=options)
    assert got.tolist() == [3 + 10 * (t % 5) if t % 2 else 3 * t for t in range(64)]


def test_passed_sine_of_huge_angles():
    angles = 10.0 ** np.arange(0, 300, 7)
    np.testing.assert_allclose(cp.sin(cp.asarray(angles)).get(), np.sin(angles), rtol=1e-15)


def test_failed_assertion():  # says: the assertion `a[t] == 1` failed
    run("assert(a[t] == 1);", np.zeros(64, "i4"))


def test_skipped_heap():  # says: the device function malloc is not simulated
    run("int* volatile p = new int; a[t] = *p;", np.zeros(64, "i4"))
