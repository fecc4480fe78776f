"""The tests that the files in this folder are about. GROWTH multiplies the size of each."""

import os

import cupy as cp
import numpy as np
import pytest

GROWTH = int(os.environ.get("GROWTH", "1"))
MiB = 2**20


def test_host():
    np.empty(GROWTH * MiB, "u1")


@pytest.mark.xdist_group("gpu")
def test_read():
    x = cp.empty(GROWTH * 2 * MiB, "u1")
    int(x[0])


def test_workspace():
    cp.linalg.svd(cp.empty((GROWTH * 64, 64), "f4"), compute_uv=False)


@pytest.mark.max_peak("16 MiB")
def test_blocks(devmem):
    for size in (1, 3):
        with devmem.max_peak("8 MiB", label="step"):
            cp.empty(GROWTH * size * MiB, "u1")
