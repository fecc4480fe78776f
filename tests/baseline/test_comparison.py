"""The tables that decide how a test compares with its entry. None of this starts a process."""

import pytest

from pytest_devmem.baseline.changes import growth_lines
from pytest_devmem.baseline.comparison import Reach, Rules, compare, reach
from pytest_devmem.baseline.entries import UNKNOWN_MODELS, Guard
from pytest_devmem.model.results import DeviceResult, SiteResult, Stop, StopPlace, TestResult
from pytest_devmem.model.tolerance import Tolerance

CHECK = StopPlace("read", "a.py", "test_a", "assert y.sum()", 5)
OTHER = StopPlace("read", "lib.py", "scale", "if x.any():", 1)


@pytest.mark.parametrize(
    ("old", "new", "old_line_exists", "expected"),
    [
        (None, None, False, Reach.SAME),
        (None, CHECK, False, Reach.EARLIER),
        (CHECK, None, False, Reach.FURTHER),
        (CHECK, StopPlace("read", "a.py", "test_a", "assert y.sum()", 9), True, Reach.SAME),
        (CHECK, StopPlace("read", "a.py", "test_a", "assert y.max()", 5), False, Reach.SAME),
        (CHECK, StopPlace("read", "a.py", "test_a", "assert y.max()", 5), True, Reach.EARLIER),
        (
            CHECK,
            StopPlace("read", "a.py", "test_a", "assert y.sum()", 5, "x"),
            True,
            Reach.SAME_LINE,
        ),
        (CHECK, OTHER, True, Reach.EARLIER),
        (OTHER, CHECK, False, Reach.UNKNOWN),
    ],
)
def test_how_far_a_guard_reaches(old, new, old_line_exists, expected):
    assert reach(old, new, Rules(Tolerance(), None, lambda place: old_line_exists)) is expected


def usage(peak, sites=(), unmodelled=None):
    return DeviceResult(peak, peak, peak, 0, peak, 1, "traced", sites, unmodelled_peak=unmodelled)


def result(devices, until=None):
    stop = until and Stop("read", 1, until)
    return TestResult("a.py::test_a", "passed", (), devices, (), until=stop)


@pytest.mark.parametrize(
    ("old", "new", "peak", "status"),
    [
        (None, None, 1010, "same"),
        (None, None, 1011, "grew"),
        (None, None, 989, "improved"),
        (CHECK, CHECK, 1011, "grew"),
        (None, CHECK, 1000, "lost"),
        (None, CHECK, 1, "lost"),
        (None, CHECK, 1011, "grew"),
        (CHECK, None, 1000, "same"),
        (CHECK, None, 1011, "undecided"),
        (OTHER, CHECK, 1, "lost"),
        (OTHER, CHECK, 1011, "undecided"),
    ],
)
def test_a_peak_against_a_guard_of_1000_bytes(old, new, peak, status):
    stored = {"GPU:0": Guard(1000, until=old)}
    found = compare(result({"GPU:0": usage(peak)}, new), stored, Rules(Tolerance()))
    assert found.result.status == status


@pytest.mark.parametrize(
    ("stored", "models", "now", "status"),
    [
        (Guard(900, models="a", unmodelled_peak=500), "a", usage(2000, unmodelled=500), "grew"),
        (Guard(900, models="a", unmodelled_peak=500), "b", usage(2000, unmodelled=500), "same"),
        (Guard(900, models="a", unmodelled_peak=500), "b", usage(700, unmodelled=600), "grew"),
        (Guard(900, models="a"), "b", usage(2000, unmodelled=500), "improved"),
        (Guard(900, models=UNKNOWN_MODELS), "b", usage(2000, unmodelled=500), "same"),
        (Guard(900, models=UNKNOWN_MODELS), "b", usage(2000, unmodelled=1000), "grew"),
        (Guard(900, models="a", unmodelled_peak=500), UNKNOWN_MODELS, usage(900), "same"),
    ],
)
def test_a_change_in_our_models_is_no_regression(stored, models, now, status):
    found = compare(result({"GPU:0": now}), {"GPU:0": stored}, Rules(Tolerance(), models))
    assert found.result.status == status


@pytest.mark.parametrize(
    ("gpu", "host", "status"), [(True, 4096, "same"), (True, 4097, "grew"), (False, 1, "grew")]
)
def test_a_few_host_scalars_beside_a_gpu_are_no_growth(gpu, host, status):
    stored = {"CPU:0": Guard(0), **({"GPU:0": Guard(512)} if gpu else {})}
    now = {"CPU:0": usage(host), **({"GPU:0": usage(512)} if gpu else {})}
    assert compare(result(now), stored, Rules(Tolerance(0, 0))).result.status == status


def test_an_edited_lines_growth_is_its_difference():
    sites = (SiteResult("a.py", 3, 300, 1, "x = ones(300)"), SiteResult("a.py", 4, 7, 1, "f(x)"))
    old = Guard(200, {"a.py: x = ones(200)": 200})
    assert list(growth_lines(usage(307, sites), old)) == [
        "sites that grew:",
        "  +100 B  a.py:3  x = ones(300)",
        "  +7 B  a.py:4  f(x)",
    ]


@pytest.mark.parametrize(
    ("host", "status"),
    [({"CPU:0": Guard(0, recorded=False)}, "same"), ({"CPU:0": Guard(0)}, "grew"), ({}, "grew")],
)
def test_only_a_host_that_was_not_recorded_may_grow(host, status):
    now = result({"CPU:0": usage(10**6), "GPU:0": usage(512)})
    assert compare(now, {**host, "GPU:0": Guard(512)}, Rules(Tolerance())).result.status == status
