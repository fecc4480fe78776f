"""Where memory cannot be seen, budgets fail with the cause and every report says so."""

import subprocess
import sys

import pytest

BROKEN = """
    import pytest_devmem
    class Broken(pytest_devmem.Backend):
        module, devices = "json", ({device!r},)
        def start(self): raise RuntimeError("no such version")
    def pytest_devmem_backends(): return [Broken()]
"""
MIXED = """
    def test_passed_plain(): np.empty(1)
    def test_passed_fixture_unused(devmem): pass
    @pytest.mark.max_peak(None)
    def test_passed_opts_out(): np.empty(1)
    @pytest.mark.max_peak("1 MiB")
    def test_failed_marker(): np.empty(1)  # says: cannot measure here
    def test_failed_block(devmem):  # says: cannot measure here
        with devmem.max_peak("1 MiB"): np.empty(1)
"""


def test_a_backend_that_cannot_start_fails_the_budgets_on_its_devices(run, pytester):
    pytester.makeconftest(BROKEN.format(device="GPU"))
    result = run("""
        @pytest.mark.max_peak(99)
        def test_failed_no_device(): np.empty(1)  # says: the json backend could not start: no such version
        @pytest.mark.max_peak(99, "GPU:0")
        def test_failed_not_skipped_as_absent(): pass  # says: the json backend could not start: no such version
        @pytest.mark.max_peak(99, "cpu")
        def test_passed_host(): np.empty(1)
    """)
    result.assert_named_outcomes()
    assert "unmeasured: the json backend could not start: no such version" in result.out


def test_every_report_says_unmeasured(run, pytester):
    run("def test_it(): np.empty(1000)", "--devmem-json=old.json", "--devmem-save")
    pytester.makeconftest(BROKEN.format(device="CPU:0"))
    flags = ["--devmem-json=new.json", "--devmem-html=r.html", "--devmem-markdown=r.md"]
    result = run("def test_it(): pass", "--devmem-report", "--devmem-compare", *flags)
    assert "baseline on CPU:0 is unmeasured" in result.messages["test_it"]
    table = result.out.split(" devmem report ")[1]
    assert "unmeasured" in table
    assert "allocated nothing" not in table
    assert result.report("new.json")["test_it"]["devices"]["CPU:0"]["basis"] == "unmeasured"
    for name in ("r.html", "r.md", "junit.xml"):
        assert "could not start" in (result.folder / name).read_text()
    command = [sys.executable, "-m", "pytest_devmem", "diff", "old.json", "new.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[0]) == (3, "1 unmeasured")


@pytest.mark.parametrize("library", ["cupy", "torch"])
@pytest.mark.parametrize("stub", ["unittest.mock.MagicMock()", "types.ModuleType('stub')"])
def test_a_library_that_the_suite_has_stubbed_is_absent(run, library, stub):
    source = f"""
        import sys, types, unittest.mock
        sys.modules[{library!r}] = {stub}
        @pytest.mark.max_peak(80, at_least=80)
        def test_passed_host(): np.empty(10)
        @pytest.mark.max_peak(80, "GPU:0")
        def test_skipped_gpu(): pass  # says: no such device 'GPU:0'
    """
    result = run(source, "--devmem-json=report.json")
    result.assert_named_outcomes()
    assert len(result.report()) == 2


@pytest.mark.parametrize("flags", [[], ["--devmem-report"], ["--devmem-dry-run"]])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("import sys; sys.modules['pytest_devmem._native'] = None", "pytest_devmem._native"),
        (
            "from _pytest.fixtures import FixtureDef as F; old = F.execute\n"
            "F.execute = lambda self, request, new=None: old(self, request)",
            "FixtureDef.execute now takes",
        ),
    ],
    ids=["native", "pytest"],
)
def test_a_broken_installation_fails_only_budgets(run, pytester, damage, cause, flags):
    pytester.makepyfile(damage=damage)
    result = run(MIXED, "-p", "damage", *flags)
    result.assert_named_outcomes()
    assert cause in result.messages["test_failed_marker"]
    assert cause in result.messages["test_failed_block"]


def test_a_broken_installation_fails_the_default_budget(run, pytester):
    pytester.makepyfile(damage="import sys; sys.modules['pytest_devmem._native'] = None")
    source = """
        def test_failed_default(): pass  # says: cannot measure here
        @pytest.mark.max_peak(None)
        def test_passed_opts_out(): pass
    """
    run(source, "-p", "damage", "--devmem-max-peak=1MiB").assert_named_outcomes()
