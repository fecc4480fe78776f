import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_devmem.compute.cache import DiskCache, Entry, default_folder, key_of

KEY = key_of("source")
ENTRY = Entry({"names": {"f<int>": "_Z1fIiEv"}, "log": "two\nlines"}, b"\n\0\xff code")


def test_another_process_finds_an_entry(tmp_path):
    DiskCache(tmp_path / "new").put(KEY, ENTRY)
    assert DiskCache(tmp_path / "new").get(KEY) == ENTRY
    assert DiskCache(tmp_path / "new").get(key_of("other")) is None


def test_a_key_tells_where_one_part_ends():
    assert len({key_of("ab", "c"), key_of("a", "bc"), key_of(["a", "bc"]), key_of("abc")}) == 4


def test_a_damaged_entry_is_a_miss(tmp_path):
    cache = DiskCache(tmp_path)
    cache.put(KEY, ENTRY)
    [path] = tmp_path.iterdir()
    whole = path.read_bytes()
    cut = [whole[:size] for size in range(len(whole))]
    for damaged in [*cut, whole[:-1] + b"?", pickle.dumps(ENTRY)]:
        path.write_bytes(damaged)
        assert cache.get(KEY) is None
    cache.put(KEY, ENTRY)
    assert cache.get(KEY) == ENTRY


def test_a_reader_never_meets_half_an_entry(tmp_path):
    entries = [Entry({}, bytes([n]) * 200_000) for n in range(4)]
    DiskCache(tmp_path).put(KEY, entries[0])

    def write_and_read(entry):
        cache = DiskCache(tmp_path)
        cache.put(KEY, entry)
        return cache.get(KEY)

    with ThreadPoolExecutor(4) as threads:
        assert all(entry in entries for entry in threads.map(write_and_read, entries * 20))
    assert len(list(tmp_path.iterdir())) == 1


def test_the_entries_used_longest_ago_make_room(tmp_path):
    notes, draft = tmp_path / "notes.txt", tmp_path / f"{KEY}.kernel.{'0' * 32}"
    for old in (notes, draft):  # the draft is what a killed run leaves
        old.write_bytes(bytes(500))
        os.utime(old, (0, 0))
    cache = DiskCache(tmp_path, most_bytes=20_000)
    for n in range(100):
        cache.put(key_of(n), Entry({}, bytes(1000)))
        os.utime(tmp_path / f"{key_of(n)}.kernel", (n + 1, n + 1))
        assert cache.get(key_of(0))
        assert sum(path.stat().st_size for path in tmp_path.glob("*.kernel*")) <= 20_000
    assert cache.get(key_of(99))
    assert not cache.get(key_of(1))
    assert (notes.exists(), draft.exists()) == (True, False)


def test_a_folder_that_cannot_be_made_stays_empty(tmp_path):
    (tmp_path / "file").touch()
    cache = DiskCache(tmp_path / "file" / "cache")
    cache.put(KEY, ENTRY)
    assert cache.get(KEY) is None


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        ("PYTEST_DEVMEM_CACHE_DIR", "/x"),
        ("XDG_CACHE_HOME", "/x/pytest-devmem/kernels"),
        ("HOME", "/x/.cache/pytest-devmem/kernels"),
    ],
)
def test_the_folder(monkeypatch, variable, expected):
    for name in ("PYTEST_DEVMEM_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, "/x")
    assert str(default_folder()) == expected
