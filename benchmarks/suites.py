"""What `--devmem-report` costs other projects' test suites, as they are installed."""

from harness import execute, overhead_row, pytest

# Files from several parts of pandas, all of them made of many small tests.
PANDAS = ["groupby.test_groupby", "reshape.merge.test_merge", "series.test_constructors"]


def suite(work, modules, target, rounds):
    tests = pytest("-m", "not slow", "--pyargs", *modules)
    execute([*tests, "--collect-only"])  # compiles the bytecode
    overhead_row(f"{work} with `--devmem-report`", tests, target, rounds)


def numpy_tests():
    suite("the tests of `numpy.ma` and `numpy.lib`", ["numpy.ma", "numpy.lib"], 1.15, 1)


def pandas_tests():
    suite("three files of pandas's tests", [f"pandas.tests.{n}" for n in PANDAS], 1.10, 1)


def pywavelets_tests():
    suite("PyWavelets's tests", ["pywt"], 1.05, 1)
