"""The baseline file: environment -> test -> device -> `Guard`.

A save keeps the keys that it does not know, both beside `environments` and in the guards that it
does not replace. So a key of either kind can be added without a new version.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pytest_devmem.baseline import migration
from pytest_devmem.baseline.entries import Entry
from pytest_devmem.errors import FileRefused
from pytest_devmem.files import locked_folder, read_json, write_atomically
from pytest_devmem.model.results import Record, from_json, to_json

VERSION = 2


class _File(Record, frozen=True):
    environments: dict[str, dict[str, Entry]]


def _read(path: Path) -> dict[str, Any]:
    """The file as plain JSON, checked and in the current version."""
    document = read_json(path, "baseline", dict[str, Any], VERSION)
    try:
        from_json(document, _File)
    except ValueError as error:
        raise FileRefused(f"cannot read the baseline {path}: {error}") from None
    return migration.from_version_1(document) if document["version"] == 1 else document


def load(path: Path) -> dict[str, dict[str, Entry]]:
    """The entries of each environment, by their keys."""
    return from_json(_read(path), _File).environments


def save(path: Path, environment: str, entries: Mapping[str, Entry], gone: Iterable[str]) -> None:
    """Changes only these entries. The file is read again under a lock: a shard may have written."""
    with locked_folder(path):
        empty: dict[str, Any] = {"version": VERSION, "environments": {}}
        document = _read(path) if path.exists() else empty
        stored = document["environments"].pop(environment, {})
        for key in gone:
            stored.pop(key, None)
        if stored or entries:
            document["environments"][environment] = stored | to_json(entries)
        text = json.dumps(document, indent=1, sort_keys=True, ensure_ascii=False)
        write_atomically(path, [text, "\n"])
