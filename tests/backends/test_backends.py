"""Backends that are written outside the package."""

import pytest

LIBRARY = """
    LOG = []  # one (file, line, size) for each block
    hook = None
    def _allocate(size): return hook(size) if hook else None
    def zeros(size): return _allocate(size)
"""
BOOKING = """
    import pytest, pytest_devmem, mylib

    class Mine(pytest_devmem.Backend):
        module = "mylib"
        def start(self): mylib.hook = lambda size: pytest_devmem.track_block(size)
        def source_files(self): return [mylib.__file__]

    def pytest_devmem_backends(): return [Mine()]

    @pytest.fixture
    def make(): return lambda: mylib.zeros(30)
"""
RECORDS = """
    import mylib
    from pytest_devmem import Backend, External, ExternalBlock, Location, Unseen

    class Mine(Backend):
        module, devices = "mylib", ("GPU",)
        def start(self): pass
        def gpus(self): return ["Accelerator"]
        def watch(self):
            first = len(mylib.LOG)
            def report():
                yield Unseen("GPU:0", "mylib does not log frees", only="max_leak")
                blocks = [ExternalBlock(Location(f, n), "zeros", size) for f, n, size in mylib.LOG[first:]]
                total = sum(block.bytes for block in blocks)
                yield External("GPU:0", total, total, len(blocks), at_peak=tuple(blocks))
            return report

    def pytest_devmem_backends(): return [Mine()]
"""


def test_blame_passes_over_the_library_and_the_backend_but_not_its_conftest(run, pytester):
    pytester.makepyfile(mylib=LIBRARY, conftest=BOOKING)
    source = """
        import mylib
        def test_it(make): kept = mylib.zeros(100), make()
    """
    usage = run(source, "--devmem-json=report.json").report()["test_it"]["devices"]["CPU:0"]
    sites = [(site["file"], site["line"], site["bytes"]) for site in usage["sites"]]
    assert sites == [("test_it.py", 6, 100), ("conftest.py", 11, 30)]
    assert [(op["name"], op["bytes_allocated"]) for op in usage["ops"]] == [("zeros", 130)]


def test_a_backend_reports_from_records_and_says_what_it_cannot_see(run, pytester):
    pytester.makepyfile(mylib=LIBRARY, conftest=RECORDS)
    result = run("""
        import mylib
        def zeros(size): mylib.LOG.append((__file__, 6, size))
        @pytest.mark.max_peak(300, at_least=300)
        def test_passed_exact(): zeros(100), zeros(200)
        @pytest.mark.max_peak(299, "GPU:0")
        def test_failed_over(): zeros(300)  # says: exceeds max_peak
        @pytest.mark.max_leak(999)
        def test_failed_unseen(): zeros(1)  # says: unmeasured: mylib does not log frees
    """)
    result.assert_named_outcomes()
    assert "300 B  100%  1 block  test_it.py:6  def zeros" in result.messages["test_failed_over"]


@pytest.mark.parametrize("fault", ["1 / 0", "lambda: 1 / 0", "lambda: [External('GPU', 1, 1, 1)]"])
def test_a_faulty_watch_fails_budgets_and_no_other_test(run, pytester, fault):
    pytester.makepyfile(mylib=LIBRARY, conftest=RECORDS.replace("return report", f"return {fault}"))
    source = """
        @pytest.mark.max_peak(99)
        def test_failed_budget(): pass  # says: the mylib backend failed
        def test_passed_plain(): pass
    """
    result = run(source, "--devmem-report")
    result.assert_named_outcomes()


def test_a_watch_that_returns_nothing_leaves_its_device_unmeasured(run, pytester):
    forgetful = RECORDS.replace("return report", "return lambda: None")
    pytester.makepyfile(mylib=LIBRARY, conftest=forgetful)
    result = run("""
        import mylib
        @pytest.mark.max_peak(300, "GPU:0")
        def test_failed_unseen(): mylib.LOG.append((__file__, 6, 1000))  # says: the mylib backend failed
    """)
    result.assert_named_outcomes()
