"""What `--devmem-report` costs other projects' test suites, as they are installed."""

from harness import execute, overhead_row, pytest

# Files from several parts of pandas, all of them made of many small tests.
PANDAS = ["groupby.test_groupby", "reshape.merge.test_merge", "series.test_constructors"]


def suite(work, arguments, target):
    """One round is enough, since each of these takes many seconds."""
    tests = pytest("--pyargs", *arguments)
    execute([*tests, "--collect-only"])  # compiles the bytecode
    overhead_row(f"{work} with `--devmem-report`", tests, target, rounds=1)


def numpy_tests():
    arguments = ["numpy.ma", "numpy.lib", "-m", "not slow"]  # as `numpy.test()` runs them
    suite("the tests of `numpy.ma` and `numpy.lib`", arguments, 1.15)


def pandas_tests():
    suite("three files of pandas's tests", [f"pandas.tests.{n}" for n in PANDAS], 1.10)


def pywavelets_tests():
    suite("PyWavelets's tests", ["pywt"], 1.05)
