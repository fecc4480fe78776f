"""Reading and writing the baseline file."""

import contextlib
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_devmem import files
from pytest_devmem.baseline import file as baseline
from pytest_devmem.errors import FileRefused
from pytest_devmem.model.guards import Guard
from pytest_devmem.model.results import to_json

STORED = (Path(__file__).parents[1] / "data" / "version-1" / "devmem-baseline.json").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_bom_or_crlf_reads_the_same(tmp_path, encoding, newline):
    path = tmp_path / "baseline.json"
    path.write_text(STORED, encoding=encoding, newline=newline)
    assert to_json(baseline.load(path)) == json.loads(STORED)["environments"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (STORED.replace(' "env', '<<<<<<< HEAD\n "env'), "merge conflict at line 2"),
        (STORED[: len(STORED) // 2], "cut off"),
        ("", "empty"),
        (STORED.replace('"version": 1', '"version": 2'), "version 2 is newer"),
        (STORED.replace('"peak": ', '"peak": -'), "wrong value"),
        (STORED.replace('"version"', '"version": 1, "version"'), "appears twice"),
        ('{"version": 1, "tests": []}', "missing required field `environments`"),
        ("[" * 100_000 + "}", "nested too deeply"),
    ],
    ids=lambda value: value if len(value) < 25 else "",
)
def test_a_damaged_file_is_refused_by_name_and_left_alone(run, pytester, text, cause):
    path = pytester.path / "devmem-baseline.json"
    path.write_text(text)
    result = run("def test_it(): pass", "--devmem-save")
    assert (result.ret, result.outcomes, path.read_text()) == (4, {}, text)
    assert str(path) in result.out
    assert cause in result.out


@given(
    st.integers(0, len(STORED)),
    st.integers(0, 40),
    st.binary(max_size=8) | st.sampled_from([b"[]", b"null", b"1e9"]),
)
def test_any_damage_loads_or_is_refused(tmp_path_factory, at, length, junk):
    path = tmp_path_factory.getbasetemp() / "fuzz.json"
    path.write_bytes(STORED.encode()[:at] + junk + STORED.encode()[at + length :])
    with contextlib.suppress(FileRefused):
        tests = [test for tests in baseline.load(path).values() for test in tests.values()]
        assert all(type(usage.peak) is int for test in tests for usage in test.values())


def test_a_huge_file_is_refused_unread(tmp_path):
    with open(tmp_path / "huge.json", "wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(FileRefused, match="over the limit of 512 MiB"):
        baseline.load(tmp_path / "huge.json")


def test_shards_can_save_at_once(tmp_path):
    def shard(name):
        for number in range(15):
            baseline.save(tmp_path / "b.json", "e", {f"{name}{number}": {"CPU:0": Guard(1)}}, [])

    threads = [threading.Thread(target=shard, args=[name]) for name in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(baseline.load(tmp_path / "b.json")["e"]) == 45


def test_a_full_disk_leaves_the_old_file_whole(tmp_path):
    path = tmp_path / "b.json"
    path.write_text(STORED)
    code = f"""
import pathlib, resource
from pytest_devmem.baseline import file as baseline
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
baseline.save(pathlib.Path({str(path)!r}), "e", {{"t": {{"CPU:0": {{"peak": 1}}}}}}, [])"""
    done = subprocess.run([sys.executable, "-B", "-c", code], capture_output=True, text=True)
    assert f"FileRefused: cannot write {path}: File too large" in done.stderr
    assert (path.read_text(), list(tmp_path.glob("*.tmp"))) == (STORED, [])


def test_an_unused_pytorch_does_not_change_the_environment(tmp_path):
    path, name = tmp_path / "b.json", "dry run H100, cupy 14, numpy 2"
    old = {key: {"CPU:0": {"peak": 1}} for key in "ab"}
    path.write_text(json.dumps({"version": 1, "environments": {f"{name}, torch 2": old}}))
    baseline.save(path, name, {"a": {"CPU:0": Guard(2)}}, [])
    for installed in (name, f"{name}, torch 2", f"{name}, torch 3"):
        found = baseline.entries_for(baseline.load(path), installed)
        assert found == {"a": {"CPU:0": Guard(2)}, "b": {"CPU:0": Guard(1)}}
