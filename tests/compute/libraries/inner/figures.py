"""Library calls that read no values, and so run to their end in a plain dry run as well."""

import cupy as cp
import cupyx.scipy.fft
import numpy as np
import pytest

CALLS = {
    "matmul": lambda x: x @ x,
    "inv": cp.linalg.inv,
    "batched_inv": lambda x: cp.linalg.inv(x.reshape(-1, 8, 8)),
    "batched_qr": lambda x: cp.linalg.qr(x.reshape(-1, 40, 40)),
    "batched_svd": lambda x: cp.linalg.svd(x.reshape(-1, 40, 40)),
    "eigh": cp.linalg.eigh,
    "fft": cp.fft.rfft,
    "planned_fft": cupyx.scipy.fft.rfft,
    "sum": cp.sum,
    "cumsum": cp.cumsum,
    "argsort": cp.argsort,
    "curand": lambda x: cp.random.standard_normal(x.shape),
    "default_rng": lambda x: cp.random.default_rng(1).random(x.shape),
}
if cp.__version__.startswith("13."):  # there the emulator lists other operations for this call
    del CALLS["default_rng"]
VALUES = np.random.default_rng(0).normal(size=(200, 200))


@pytest.mark.parametrize("name", CALLS)
def test_passed_the_call_allocates(name, devmem):
    x = cp.asarray(VALUES)
    with devmem.measure() as measured:
        CALLS[name](x)
    assert measured.peak > 0
