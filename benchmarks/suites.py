"""What the README's CI job costs other projects' test suites, as they are installed."""

from harness import execute, memray, pytest, ratios, row

# Files from several parts of pandas, all of them made of many small tests.
PANDAS = ["groupby.test_groupby", "reshape.merge.test_merge", "series.test_constructors"]
# A few of these tests differ from run to run, and a failure would end the benchmark.
JOB = ["--devmem-strict-compare", "--devmem-tolerance=50%,1MiB"]
JOB += ["--devmem-html=suite.html", "--devmem-markdown=suite.md"]


def suite(work, arguments):
    """One round is enough, since each of these takes many seconds."""
    tests = pytest("--pyargs", *arguments)
    ours = [*tests, "-pdevmem", f"--devmem-baseline={arguments[0]}.json"]
    execute([*ours, "--devmem-save"])
    found = ratios(tests, {"job": [*ours, *JOB], "table": [*ours, "--devmem-report"]}, 1)
    beside = f"`--devmem-report` alone {found['table']:.2f}x, {memray(tests)}"
    row(f"{work}, with the README's job", found["job"], 1.2, beside=beside)


def numpy_tests():
    arguments = ["numpy.ma", "numpy.lib", "-m", "not slow"]  # as `numpy.test()` runs them
    suite("the tests of `numpy.ma` and `numpy.lib`", arguments)


def pandas_tests():
    suite("three files of pandas's tests", [f"pandas.tests.{n}" for n in PANDAS])


def pywavelets_tests():
    suite("PyWavelets's tests", ["pywt"])
