"""Reading and writing the baseline file."""

import contextlib
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_devmem import files
from pytest_devmem.baseline import file
from pytest_devmem.baseline.entries import Guard
from pytest_devmem.errors import FileRefused

PATH = Path(__file__).parents[1] / "data" / "version-1" / "c0b42b2" / "devmem-baseline.json"
STORED = PATH.read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_bom_or_crlf_reads_the_same(tmp_path, encoding, newline):
    path = tmp_path / "baseline.json"
    path.write_text(STORED, encoding=encoding, newline=newline)
    assert file.load(path) == file.load(PATH)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            STORED.replace(' "env', '<<<<<<< HEAD\n "env'),
            "not valid JSON: Expecting property name enclosed in double quotes: line 2",
        ),
        (STORED[: len(STORED) // 2], "not valid JSON"),
        ("", "not valid JSON"),
        (STORED.replace('"version": 1', '"version": 3'), "version 3 is newer"),
        (STORED.replace('"version": 1', '"version": true'), "got `bool` - at `$.version`"),
        (STORED.replace('"peak": ', '"peak": -'), "Expected `int` >= 0"),
        (STORED.replace('"version"', '"version": 1, "version"'), "appears twice"),
        ('{"version": 1, "tests": []}', "missing required field `environments`"),
        ("[" * 100_000 + "}", "recursion"),
    ],
    ids=lambda value: value if len(value) < 25 else "",
)
def test_a_damaged_file_is_refused_by_name_and_left_alone(refused, pytester, text, cause):
    path = pytester.path / "devmem-baseline.json"
    path.write_text(text)
    message = refused("--devmem-save")
    assert f"cannot read the baseline {path}: " in message
    assert cause in message
    assert path.read_text() == text


@given(
    st.integers(0, len(STORED)),
    st.integers(0, 40),
    st.binary(max_size=8) | st.sampled_from([b"[]", b"null", b"1e9"]),
)
def test_any_damage_loads_or_is_refused(tmp_path_factory, at, length, junk):
    path = tmp_path_factory.getbasetemp() / "fuzz.json"
    path.write_bytes(STORED.encode()[:at] + junk + STORED.encode()[at + length :])
    with contextlib.suppress(FileRefused):
        tests = [test for tests in file.load(path).values() for test in tests.values()]
        assert all(type(usage.peak) is int for test in tests for usage in test.values())


def test_a_huge_file_is_refused_unread(tmp_path):
    with open(tmp_path / "huge.json", "wb") as huge:
        huge.truncate(files.MAX_BYTES + 1)
    with pytest.raises(FileRefused, match="over the limit of 512 MiB"):
        file.load(tmp_path / "huge.json")


def test_shards_can_save_at_once(tmp_path):
    def shard(name):
        for number in range(15):
            file.save(tmp_path / "b.json", "e", {f"{name}{number}": {"CPU:0": Guard(1)}}, [])

    threads = [threading.Thread(target=shard, args=[name]) for name in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(file.load(tmp_path / "b.json")["e"]) == 45


def test_a_full_disk_leaves_the_old_file_whole(tmp_path):
    path = tmp_path / "b.json"
    path.write_text(STORED)
    code = f"""
import pathlib, resource
from pytest_devmem.baseline import file
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
file.save(pathlib.Path({str(path)!r}), "e", {{"t": {{"CPU:0": {{"peak": 1}}}}}}, [])"""
    done = subprocess.run([sys.executable, "-B", "-c", code], capture_output=True, text=True)
    assert f"FileRefused: cannot write {path}: File too large" in done.stderr
    assert (path.read_text(), list(tmp_path.glob("*.tmp"))) == (STORED, [])
