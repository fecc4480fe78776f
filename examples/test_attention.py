import pytest

cp = pytest.importorskip("cupy")

import attention  # noqa: E402

HEADS, TOKENS, FEATURES = 8, 8192, 64


def make_inputs(tokens):
    return [cp.random.rand(HEADS, tokens, FEATURES, dtype=cp.float32) for _ in "qkv"]


@pytest.fixture
def qkv():
    return make_inputs(TOKENS)


@pytest.mark.max_peak("512 MiB")
def test_chunked(qkv):
    assert attention.chunked(*qkv).shape == (HEADS, TOKENS, FEATURES)


# This one breaks its budget on purpose, so that `conftest.py` can print a failure and its advice.
@pytest.mark.xfail(strict=True, reason="it holds three copies of the score matrix")
@pytest.mark.max_peak("2.5 GiB")
def test_naive(qkv):
    attention.naive(*qkv)


def test_linear(devmem):
    devmem.assert_scaling(lambda n: attention.chunked(*make_inputs(n)), [2048, 8192], at_most="n")
