"""The plugin as a part of pytest, and beside other plugins."""

from xml.etree import ElementTree

import pytest


def test_unused_it_imports_nothing(run, pytester):
    pytester.makepyfile("""
        import sys
        def test_passed_it():
            assert not {"numpy", "cupy", "pytest_devmem._native"} & set(sys.modules)
    """)
    run().assert_named_outcomes()


def test_a_library_imported_inside_the_test_is_measured(run, pytester):
    pytester.makepyfile("""
        import pytest, sys
        sys.modules["cupy"] = None
        @pytest.mark.max_peak(800, at_least=800)
        def test_passed_it():
            import numpy
            numpy.empty(100)
    """)
    run().assert_named_outcomes()


def test_async_tests_and_doctests(run, pytester):
    pytester.maketxtfile(test_failed_doc=">>> import numpy\n>>> x = numpy.empty(999)")
    source = """
        @pytest.mark.asyncio
        async def test_failed_async(): np.empty(999)
    """
    result = run(source, "-p", "asyncio", "--devmem-max-peak=100")
    assert result.outcomes == {"test_failed_doc.txt": "failed", "test_failed_async": "failed"}
    assert all("7.80 KiB exceeds max_peak 100 B" in text for text in result.messages.values())


def test_reruns_keep_one_entry_from_the_last_attempt(run):
    source = """
        SIZES = [50, 2000]
        @pytest.mark.flaky(reruns=1)
        @pytest.mark.max_peak(100)
        def test_it(): np.empty(SIZES.pop(), "u1")
    """
    result = run(source, "-p", "rerunfailures", "--devmem-json=report.json")
    (record,) = result.report().values()
    assert (record["outcome"], record["budgets"][0]["value"]) == ("passed", 50)
    case = list(ElementTree.parse(result.folder / "junit.xml").iter("testcase"))[-1]
    peaks = [p.get("value") for p in case.iter("property") if p.get("name") == "devmem.CPU:0.peak"]
    assert peaks == ["50"]


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests are built in from pytest 9")
def test_subtests_share_their_tests_window(run):
    source = """
        def test_it(subtests):
            for size in (10, 30, 20):
                with subtests.test():
                    np.empty(size, "u1")
                    assert size < 30
    """
    (record,) = run(source, "--devmem-json=report.json").report().values()
    assert (record["outcome"], record["devices"]["CPU:0"]["peak"]) == ("failed", 30)


def test_beside_other_plugins_with_warnings_as_errors(run):
    source = """
        @pytest.mark.max_peak(800, at_least=800)
        def test_passed_it(): np.empty(100)
    """
    plugins = ["-ppytest_cov", "-pmemray", "-ptimeout", "-prandomly"]
    flags = ["--cov=.", "--memray", "--timeout=60", "-Werror", "--devmem-report", "--devmem-advise"]
    run(source, *plugins, *flags).assert_named_outcomes()


def test_twice_in_one_process(run, pytester):
    source = """
        pytest_plugins = "pytester"
        @pytest.mark.parametrize("turn", [1, 2, 3])
        def test_passed_it(pytester, turn):
            pytester.makepyfile('''
                import numpy, pytest
                @pytest.mark.max_peak(800, at_least=800)
                def test_exact(): numpy.empty(100)
            ''')
            pytester.runpytest_inprocess("-pdevmem", "--devmem-report").assert_outcomes(passed=1)
    """
    run(source).assert_named_outcomes()


def test_ctrl_c_keeps_the_reports_so_far(run):
    source = """
        def test_one(): np.empty(9)
        def test_two(): raise KeyboardInterrupt
    """
    result = run(source, "--devmem-json=report.json", "--devmem-report")
    assert (result.ret, list(result.report())) == (pytest.ExitCode.INTERRUPTED, ["test_one"])


def test_the_measured_hook(run, pytester):
    pytester.makeconftest("""
        def pytest_devmem_measured(item, measurement):
            item.add_report_section("call", "mine", f"{item.name} used {measurement.peak}")
    """)
    assert "test_it used 72" in run("def test_it(devmem): np.empty(9)", "-rP").out


def test_the_installed_plugin_loads_without_a_warning(pytester):
    pytester.makepyfile("def test_it(devmem): assert not devmem.dry_run")
    result = pytester.runpytest_subprocess("-Werror::pytest.PytestAssertRewriteWarning")
    result.assert_outcomes(passed=1)
