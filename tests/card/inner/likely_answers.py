"""Searches in which a workspace leaves the largest size in doubt."""

import math

import cupy as cp
import pytest

from pytest_devmem import Undecided

MiB = 2**20


def test_passed_largest_fit_tells_the_likely_answer(devmem):
    calls = []

    def work(n):
        calls.append(n)
        cp.empty(n * MiB, "f4").sort()

    fit = devmem.largest_fit(work, within=1001 * MiB)
    assert (fit, fit.likely) == (int(1001 / 10), int(1001 / 8.25))
    assert len(calls) == len(set(calls))
    with pytest.raises(ValueError, match=r"even n=110 does not fit.* likely answer is n=121"):
        devmem.largest_fit(work, within=1001 * MiB, low=110)


def test_passed_without_a_high_bound_there_is_still_a_likely_answer(devmem):
    def work(n):
        cp.linalg.eigvals(cp.ones((9, 9)))
        cp.empty(n * MiB, "u1")

    with pytest.raises(Undecided, match="likely answer is n=100") as caught:
        devmem.largest_fit(work, within=100 * MiB)
    assert caught.value.likely == 100


def test_skipped_a_read_leaves_no_likely_answer(devmem):  # says: values were read
    with pytest.raises(Undecided) as caught:
        devmem.largest_fit(lambda n: float(cp.ones(n).sum()), within=MiB)
    assert caught.value.likely is None


def test_passed_with_no_workspace_it_is_certain(devmem):
    """Each of the two arrays is rounded up to 512 B, and the context may take 1 GiB."""
    found = devmem.largest_fit(lambda n: cp.ones((n, n), "f4") * 2, within="40 GiB", high=10**6)
    assert found == math.isqrt(39 * 2**30 // 8)
