"""Callers in failures, which runs record them, and `--devmem-skip-frames`."""

import re

import pytest

from pytest_devmem.judge.callers import caller_lines
from pytest_devmem.model.results import FrameResult, SiteResult, StackResult

LIBRARY = """\
import numpy as np
def product(n): return np.empty(n, "u1")
def distances(n): return product(n)
def kernel(n): return product(n)
def both(n): return distances(n), kernel(2 * n)
"""

SOURCE = """
    import gc, os, library
    GROWN = "GROWN" in os.environ

    def output_like(n): return np.empty(n, "u1")
    def blur(n): return output_like(n)
    def derivatives(n): return [blur(n) for _ in range(3)]

    @pytest.mark.max_peak(0)
    def test_two_calls():
        a = library.distances(1024)
        b = library.distances(4096)

    @pytest.mark.max_peak(0)
    def test_two_ways_inside():
        library.both(1024)

    @pytest.mark.max_peak(0)
    def test_one_way():
        derivatives(1024)

    def test_no_budget():
        a = blur(MiB)
        cycle = [output_like(4 * MiB if GROWN else MiB)]
        cycle.append(cycle)
    """

# Says which tests had their callers recorded.
CONFTEST = """
def pytest_devmem_measured(item, measurement):
    print(f"\\n{item.name} has stacks: {bool(measurement.sites[0].stacks)}")
"""


@pytest.fixture
def suite(run, pytester):
    (pytester.mkdir("site-packages") / "library.py").write_text(LIBRARY)
    pytester.makeconftest(CONFTEST)
    pytester.makeini("[pytest]\npythonpath = site-packages\naddopts = -s --tb=short")
    return lambda *flags: run(SOURCE, *flags)


def explanation(result, name):
    """A failure's lines, without their indentation and the op under each site."""
    text = re.split(r"\n[_=]+ ", result.out.partition(f"_ {name} _")[2])[0]
    lines = [line[1:] for line in text.splitlines() if line.startswith("E ")]
    return [" ".join(line.split()) for line in lines if "empty uint8[" not in line]


def test_failures_show_callers_and_baselines_do_not_keep_them(suite, monkeypatch):
    result = suite("--devmem-report", "--devmem-save")
    assert explanation(result, "test_two_calls")[2:-1] == [
        '5.00 KiB 100% 2 blocks library.py:2 def product(n): return np.empty(n, "u1")',
        "4.00 KiB from test_it.py:15 b = library.distances(4096)",
        "1.00 KiB from test_it.py:14 a = library.distances(1024)",
    ]
    assert explanation(result, "test_two_ways_inside")[3:-1] == [
        "2.00 KiB from library.py:4 def kernel(n): return product(n)",
        "1.00 KiB from library.py:3 def distances(n): return product(n)",
        "all called from test_it.py:19 library.both(1024)",
    ]
    assert explanation(result, "test_one_way")[3:-1] == [
        "called from test_it.py:9 < test_it.py:10 "
        "def derivatives(n): return [blur(n) for _ in range(3)]",
        "which is called from test_it.py:23 derivatives(1024)",
    ]
    assert "test_one_way has stacks: True" in result.out
    key = 'test_it.py: def output_like(n): return np.empty(n, "u1")'
    assert result.baseline()["test_no_budget"]["CPU:0"]["sites"] == {key: 2 << 20}

    monkeypatch.setenv("GROWN", "1")
    lines = explanation(suite("--devmem-compare", "-k", "no_budget"), "test_no_budget")
    assert lines[1].startswith("cause: 4.00 MiB of the peak (1 block from test_it.py:8) was held")
    assert lines[2:7] == [
        "sites that grew:",
        '+3.00 MiB test_it.py:8 def output_like(n): return np.empty(n, "u1")',
        "it now holds 5.00 MiB:",
        "4.00 MiB from test_it.py:27 cycle = [output_like(4 * MiB if GROWN else MiB)]",
        "1.00 MiB from test_it.py:9 def blur(n): return output_like(n)",
    ]


def test_skipped_packages_pass_the_blame_to_their_callers(suite):
    result = suite("-o", "devmem_skip_frames=library, json", "--devmem-html=page.html")
    assert explanation(result, "test_two_calls")[2:-1] == [
        "4.00 KiB 80% 1 block test_it.py:15 b = library.distances(4096)",
        "1.00 KiB 20% 1 block test_it.py:14 a = library.distances(1024)",
    ]
    assert "test_no_budget has stacks: True" in result.out


@pytest.mark.parametrize(
    ("name", "problem"), [("scikit-learn", "is not a name that can be imported"), ("libary", "")]
)
def test_a_package_that_cannot_be_skipped_is_refused(refused, pytester, name, problem):
    pytester.makepyfile("def test_it(): pass")
    message = refused(f"--devmem-skip-frames={name}")
    assert re.search(f"--devmem-skip-frames: .*'{name}'.*{problem}", message)


def stack(size, *lines):
    return StackResult(size, tuple(FrameResult("a.py", line, "f", f"\x1b{line}") for line in lines))


def test_lists_of_callers_say_what_they_leave_out():
    def lines(*stacks):
        return caller_lines([SiteResult("a.py", 1, 0, 0, stacks=stacks)])[0][0]

    many = [stack(100 - n, 1, 10 + n) for n in range(7)]
    assert lines(*many)[4:] == [" 96 B from a.py:14  \\x1b14", "and 189 B from 2 more callers"]
    merged = StackResult(30, stack(0, 1).frames, merged=3)
    assert lines(many[0], merged) == ["100 B from a.py:10  \\x1b10", "and 30 B from 3 more callers"]
    assert lines(stack(2, 1, 2), stack(1, 1)) == ["2 B from a.py:2  \\x1b2", "1 B directly"]
    assert lines(stack(1, *range(1, 10)))[0].startswith("called from a.py:2 < (4 more) < a.py:7 <")
    assert lines(stack(1, 1)) == lines() == []
