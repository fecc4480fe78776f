"""Baselines of version 1 open whole and still guard. tests/data/README.md says who wrote them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from pytest_devmem.baseline import file
from pytest_devmem.baseline.entries import Guard
from pytest_devmem.measure.environment import major_versions

STORED = Path(__file__).parents[1] / "data" / "version-1"
DRY_RUN = "dry run H100, cupy 14, numpy 2"
CHUNKED = "test_attention.py::test_chunked"


def stored(commit):
    return json.loads((STORED / commit / "devmem-baseline.json").read_text())


@pytest.fixture
def install(pytester, cp):
    """Makes a document the project's baseline, as if saved with today's CuPy and NumPy."""

    def install(document):
        text = re.sub(r"cupy \d+", f"cupy {cp.__version__.split('.')[0]}", json.dumps(document))
        text = re.sub(r"numpy \d+", f"numpy {np.__version__.split('.')[0]}", text)
        (pytester.path / "devmem-baseline.json").write_text(text)

    return install


@pytest.mark.parametrize("commit", ["3a9bb09", "c0b42b2"])
def test_a_save_writes_version_2_and_loses_nothing(tmp_path, commit):
    path, old = tmp_path / "b.json", stored(commit)
    old["fixtures"] = {"a later key": 1}
    for entries in old["environments"].values():
        for entry in entries.values():
            next(iter(entry.values()))["counted"] = ["pinned"]
    path.write_text(json.dumps(old))
    before = file.load(path)
    added = {"a.py::test_a": {"CPU:0": Guard(1)}}
    file.save(path, "another", added, [])

    assert file.load(path) == before | {"another": added}
    new = json.loads(path.read_text())
    assert (new["version"], new["fixtures"]) == (2, old["fixtures"])
    for name, entries in old["environments"].items():
        for key, entry in entries.items():
            kept = new["environments"][name.removesuffix(", torch 2")][key]
            assert all(kept[device].items() >= guard.items() for device, guard in entry.items())


def test_what_an_entry_lacks_is_spelled_out():
    first = file.load(STORED / "3a9bb09" / "devmem-baseline.json")[DRY_RUN][CHUNKED]
    assert first["CPU:0"] == Guard(
        0, recorded=False, warm_caches=True, by_node_id=True, plain=True, arrays_only=True
    )
    assert (first["GPU:0"].peak, first["GPU:0"].models) == (400 << 20, "unknown")
    later = file.load(STORED / "c0b42b2" / "devmem-baseline.json")[DRY_RUN]
    assert later["test_it.py::test_blocks"]["CPU:0"] == Guard(0, plain=True, arrays_only=True)
    assert later["test_it.py::test_blocks"]["GPU:0"].models == "36d2b8f6"


def test_of_two_entries_for_one_test_one_guards_and_both_are_kept(tmp_path):
    def entry(peak):
        return {"CPU:0": {"peak": peak}}

    name = ", ".join(["A100", *major_versions("cupy", "numpy")])
    installed = ", ".join([name, *major_versions("torch")])
    environments = {
        name: {"f::b": entry(1)},
        f"{name}, torch 0": {"f::a": entry(2), "f::b": entry(3)},
    }
    environments.setdefault(installed, {}).update({"f::a": entry(4), "f::a@gpu": entry(5)})
    path = tmp_path / "b.json"
    path.write_text(json.dumps({"version": 1, "environments": environments}))
    file.save(path, name, {"f::c": {"CPU:0": Guard(6)}}, [])

    peaks = {key: found["CPU:0"].peak for key, found in file.load(path)[name].items()}
    assert peaks == {"f::a": 4, "f::b": 1, "f::c": 6}
    assert json.loads(path.read_text())["superseded"] == {
        installed: {"f::a@gpu": entry(5)},
        f"{name}, torch 0": environments[f"{name}, torch 0"],
    }


def test_c0b42b2s_baseline_still_guards(run, pytester, install, monkeypatch):
    install(stored("c0b42b2"))
    pytester.makeini("[pytest]")
    folder = pytester.mkdir("elsewhere")
    (pytester.path / "test_it.py").write_text((STORED / "c0b42b2" / "suite.py").read_text())
    exact = ["--devmem-strict-compare", "--devmem-tolerance=0", "-pxdist"]
    for way in (["-n1", "--dist=loadgroup"], [f"--rootdir={folder}", "test_it.py"]):
        result = run(None, *exact, *way, "--devmem-baseline=devmem-baseline.json", cupy=True)
        assert (result.ret, "\n4 same\n" in result.out) == (0, True), result.out
    assert "\n1 same\n" in run(None, *exact, "-k", "test_host").out

    monkeypatch.setenv("GROWTH", "2")
    grown = run(None, "--devmem-compare", "-pxdist", cupy=True)
    assert list(grown.outcomes.values()) == ["failed"] * 4
    assert all(" grew from " in message for message in grown.messages.values())
    assert "GPU:0 peak grew from 2.00 MiB to 4.00 MiB" in grown.messages["test_read"]


@pytest.mark.parametrize(("folder", "group"), [(".", ""), ("sub", "@gpu")])
def test_3a9bb09s_baseline_still_guards(run, pytester, install, folder, group):
    """Its keys are node ids: they start at pytest's root, and end with any xdist group."""
    install(json.loads(json.dumps(stored("3a9bb09")).replace(CHUNKED, CHUNKED + group)))
    pytester.makeini("[pytest]")
    (pytester.path / folder).mkdir(exist_ok=True)
    flags = [folder, f"--rootdir={folder}", "--devmem-baseline=devmem-baseline.json"]

    def run_with(mib, flag):
        (pytester.path / folder / "test_attention.py").write_text(
            "import cupy, numpy\n"
            f"def test_chunked(): cupy.empty({mib} << 20, 'u1'), numpy.empty(1 << 20)"
        )
        return run(None, flag, *flags, cupy=True)

    same = run_with(400, "--devmem-strict-compare")
    assert (same.ret, "\n1 same" in same.out) == (0, True), same.out
    grown = run_with(800, "--devmem-compare")
    assert "grew from 400 MiB to 800 MiB" in grown.messages["test_chunked"]

    run_with(800, "--devmem-save")
    (entries,) = file.load(pytester.path / "devmem-baseline.json").values()
    (key,) = [key for key in entries if "test_chunked" in key]
    assert (key, entries[key]["CPU:0"].peak) == (Path(folder, CHUNKED).as_posix(), 8 << 20)


def test_caches_stay_warm_for_entries_that_were_measured_so(run, install):
    entries = {f"test_it.py::test_it[{n}]": {"GPU:0": {"peak": p}} for n, p in ((1, 512), (2, 0))}
    install({"version": 1, "environments": {DRY_RUN: entries}})
    source = """
        @cp.memoize(for_each_device=True)
        def table(): return cp.empty(512, "u1")
        @pytest.mark.parametrize("turn", [1, 2])
        def test_it(turn): table()
    """
    assert "\n2 same\n" in run(source, "--devmem-compare", cupy=True).out
