"""No way of running pytest loses an entry of the baseline, or a file."""

import subprocess
import sys

import pytest

from pytest_devmem.cli import main

ONE = "import numpy\ndef test_{}(): numpy.empty(9)"


def test_xdist_groups_are_no_part_of_a_key(run):
    source = "@pytest.mark.xdist_group('gpu')\ndef test_it(): np.empty(9)"
    grouped = ["-pxdist", "-n1", "--dist=loadgroup"]
    for _ in range(2):
        assert list(run(source, "--devmem-save", *grouped).baseline()) == ["test_it"]
    assert run(None, "--devmem-strict-compare", "-pxdist").ret == 0


def test_installed_packages_keep_their_entries_apart(run, pytester, monkeypatch, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    for package in ("one", "two"):
        (site / package).mkdir()
        (site / package / "__init__.py").touch()
        (site / package / "test_a.py").write_text(ONE.format(package))
    monkeypatch.setenv("PYTHONPATH", str(site))
    pytester.makeini("[pytest]")
    run(None, "--pyargs", "one", "--devmem-save")
    assert set(run(None, "--pyargs", "two", "--devmem-save").baseline()) == {"test_one", "test_two"}
    assert run(None, "--pyargs", "one", "two", "--devmem-strict-compare").ret == 0


def test_another_root_directory_shares_the_keys(run, pytester):
    pytester.makeini("[pytest]")
    pytester.makepyfile(**{"test_a": ONE.format("top"), "sub/test_b": ONE.format("sub")})
    before = run(None, "--devmem-save").baseline()
    (pytester.path / "sub" / "pytest.ini").touch()
    flags = ["sub", "--devmem-baseline=devmem-baseline.json"]
    assert run(None, *flags, "--devmem-strict-compare").ret == 0
    assert set(run(None, *flags, "--devmem-save").baseline()) == set(before)


def test_only_pruning_removes_entries_and_it_lists_them(run, pytester):
    both = ONE.format("a") + "\ndef test_generated(): pass"
    pytester.makepyfile(test_a=both, test_b=ONE.format("b"), test_c=ONE.format("c"))
    run(None, "--devmem-save")
    pytester.makepyfile(test_a=ONE.format("a"))
    (pytester.path / "test_c.py").unlink()
    result = run(None, "--devmem-save")
    assert (len(result.baseline()), "--devmem-prune removes them" in result.out) == (4, True)
    result = run(None, "--devmem-prune", ".")
    assert (result.ret, set(result.baseline())) == (0, {"test_a", "test_b"})
    assert "removed test_a.py::test_generated\nremoved test_c.py::test_c\n" in result.out


def test_pruning_refuses_a_partial_run(run, pytester):
    pytester.makeini("[pytest]")
    pytester.makepyfile(**{"test_a": ONE.format("a"), "sub/test_b": ONE.format("b")})
    before = run(None, "--devmem-save").baseline()
    for flags, cause in {
        ("test_a.py",): "it was given test_a.py",
        ("test_a.py", "-pxdist", "-n1"): "it was given test_a.py",
        ("sub",): "it did not look at test_a.py",
        ("--ignore=sub",): "it was given --ignore=sub",
        ("--setup-only",): "it was given --setup-only",
        ("-k", "test_a"): "some tests were deselected",
    }.items():
        result = run(None, "--devmem-prune", *flags)
        assert (result.ret, result.baseline()) == (pytest.ExitCode.USAGE_ERROR, before)
        assert f"nothing was pruned: that needs a whole run, and {cause}" in result.out


def test_merging_keeps_both_results_of_one_test(run):
    source = "@pytest.mark.max_peak(100)\ndef test_it(): np.empty({}, 'u1')"
    for name, size in (("a", 10), ("b", 101), ("again", 10)):
        result = run(source.format(size), f"--devmem-json={name}.json")
    assert main(["merge", "a.json", "b.json", "again.json", "-o", "all.json"]) == 0
    outcomes = {name: test["outcome"] for name, test in result.report("all.json").items()}
    assert outcomes == {"test_it": "failed", "test_it (a.json)": "passed"}


@pytest.mark.parametrize("source", ["raise ImportError", "pytest.importorskip('absent')"])
def test_a_file_that_is_not_collected_keeps_its_entries(run, pytester, source):
    pytester.makepyfile(test_a=ONE.format("a"))
    before = run("def test_it(): np.empty(9)", "--devmem-save").baseline()
    assert run(source, "--devmem-save", "--continue-on-collection-errors").baseline() == before


# What pytest-forked does. The plugin itself cannot send the reports of pytest 9.2.
FORKING = """
    import os, pickle, pytest
    from _pytest.runner import runtestprotocol

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(item):
        if os.fork() == 0:
            with open("reports", "wb") as file:
                pickle.dump(runtestprotocol(item, log=False), file)
            os._exit(0)
        os.wait()
        with open("reports", "rb") as file:
            for report in pickle.load(file):
                item.ihook.pytest_runtest_logreport(report=report)
        return True
"""


def test_forked_tests_are_recorded(run, pytester):
    pytester.makeconftest(FORKING)
    source = "def test_it(): np.empty({})"
    assert run(source.format(9), "--devmem-save").baseline()["test_it"]["CPU:0"]["peak"] == 72
    result = run(source.format(18), "--devmem-compare", "--devmem-json=report.json")
    assert result.report()["test_it"]["baseline"]["status"] == "grew"


@pytest.mark.parametrize("flag", ["json", "html", "markdown", "baseline"])
@pytest.mark.parametrize("name", ["test_it.py", "package.json"])
def test_an_output_does_not_replace_something_else(refused, pytester, flag, name):
    (pytester.path / "package.json").write_text('{"version": 1, "name": "mine"}')
    pytester.makepyfile(test_it="def test_it(): pass")
    before = (pytester.path / name).read_bytes()
    assert name in refused(f"--devmem-{flag}={name}", "--devmem-save")
    assert (pytester.path / name).read_bytes() == before


def test_merge_does_not_replace_a_baseline(run):
    saved = run("def test_it(): np.empty(9)", "--devmem-save", "--devmem-json=r.json")
    command = [
        sys.executable,
        "-m",
        "pytest_devmem",
        "merge",
        "r.json",
        "-o",
        "devmem-baseline.json",
    ]
    assert subprocess.run(command, capture_output=True).returncode == 2
    assert list(saved.baseline()) == ["test_it"]
