"""The baseline file: environment -> test -> device -> `Guard`."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pytest_devmem.files import locked_folder, read_json, write_atomically
from pytest_devmem.model.guards import Entry, comparable_name
from pytest_devmem.model.results import Record, to_json

VERSION = 1

Environments = dict[str, dict[str, Entry]]


class _File(Record, frozen=True):
    environments: Environments


def load(path: Path) -> Environments:
    return read_json(path, "baseline", _File, VERSION).environments


def entries_for(stored: Environments, first_name: str) -> dict[str, Entry]:
    """The entries of every name that this environment has had.

    `first_name` is what the first release called it. An entry under just that name wins, since a
    later save would have removed it.
    """
    name = comparable_name(first_name)
    names = [other for other in stored if comparable_name(other) == name]
    names.sort(key=lambda other: (other == first_name, other == name))
    return {key: entry for other in names for key, entry in stored[other].items()}


def save(path: Path, environment: str, entries: Mapping[str, Entry], gone: Iterable[str]) -> None:
    """Changes only these entries. The file is read again under a lock: a shard may have written."""
    with locked_folder(path):
        document: dict[str, Any] = {"version": VERSION, "environments": {}}
        if path.exists():
            load(path)  # This checks it. Editing the plain JSON keeps keys that we do not know.
            document = read_json(path, "baseline", dict[str, Any], VERSION)
        environments, replaced = document["environments"], {*entries, *gone}
        for name in [name for name in environments if comparable_name(name) == environment]:
            environments[name] = {k: v for k, v in environments[name].items() if k not in replaced}
            if not environments[name]:
                del environments[name]
        if entries:
            environments.setdefault(environment, {}).update(to_json(entries))
        text = json.dumps(document, indent=1, sort_keys=True, ensure_ascii=False)
        write_atomically(path, [text, "\n"])
