import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_devmem import parse_size
from pytest_devmem.judge.growth import parse_law
from pytest_devmem.model.devices import parse_device
from pytest_devmem.model.sizes import format_size
from pytest_devmem.model.tolerance import parse_tolerance

SIZES = {
    "512 MiB": 512 * 2**20,
    "1.5GB": 1_500_000_000,
    "2 gib": 2 * 2**30,
    "1e9": 10**9,
    "1_000_000": 10**6,
    "1,024 MiB": 2**30,
    "0": 0,
    " 3\N{NO-BREAK SPACE}kB ": 3000,
    ".5 KiB": 512,
    "4.35 GB": 4_350_000_000,
    1000.9: 1000,
    np.int64(7): 7,
}


@pytest.mark.parametrize(("size", "expected"), SIZES.items())
def test_sizes(size, expected):
    assert parse_size(size) == expected
    assert type(parse_size(size)) is int


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        ("1,5 GiB", "write '1.5 GiB'"),
        ("0,500 GiB", "write '0.500 GiB'"),
        ("4G", "'4 GiB' .* or '4 GB'"),
        ("4Gi", "'4 GiB'"),
        ("-1", "negative"),
        (-1, "negative"),
        (float("nan"), "finite"),
        (float("inf"), "finite"),
        ("nan", "cannot parse"),
        ("", "cannot parse"),
        ("3 apples", "unknown unit"),
        (True, "not a size"),
        (None, "not a size"),
    ],
)
def test_refused_sizes(size, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        parse_size(size)


@given(st.integers(0, 2**59))
def test_a_formatted_size_reads_back_to_three_digits(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.005)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["GPU:0", "/device:GPU:0", "/gpu:0", "CUDA:0", " gpu:0 ", 0, np.int32(0)], "GPU:0"),
        (["cpu", "CPU:0", "/device:cpu:0"], "CPU:0"),
        (["GPU", "cuda"], "GPU"),
    ],
)
def test_devices(names, expected):
    assert {parse_device(name) for name in names} == {expected}


def test_a_cupy_device(cp):
    assert parse_device(cp.cuda.Device(1)) == "GPU:1"


@pytest.mark.parametrize(
    ("text", "slack"),
    [("5%", 50), ("1KiB", 1024), ("5%,10", 50), ("1 KiB, 5 %", 1024), ("5% or 70B", 70), ("0", 0)],
)
def test_tolerances(text, slack):
    assert parse_tolerance(text).slack(1000) == slack


@pytest.mark.parametrize("text", ["-5%", "1,5%", "5%,6%", "lots", "%"])
def test_refused_tolerances(text):
    with pytest.raises(ValueError, match="write '5%'"):
        parse_tolerance(text)


@pytest.mark.parametrize(
    ("law", "ratio"),
    [("1", 1), ("n", 4), ("n log n", 8), ("O(n^2)", 16), ("n**3", 64), ("log n", 2)],
)
def test_laws(law, ratio):
    assert parse_law(law)(16) / parse_law(law)(4) == pytest.approx(ratio)


@pytest.mark.parametrize("parse", [parse_size, parse_device, parse_tolerance, parse_law])
@given(st.text() | st.text("0123456789.,_e+-% kMGiB/:gpucdan^"))
def test_any_text_parses_or_is_a_value_error(parse, text):
    with contextlib.suppress(ValueError):
        assert parse(text) is not None
