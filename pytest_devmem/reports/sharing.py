"""Stores once what the tests of a JSON report repeat, such as frames, source lines and ops.

Under each key in `KEYS`, an item becomes its index in the list of that name in `shared`.
"""

import base64
import json
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, final

from pytest_devmem.files import read_json

VERSION = 2  # of the report's format
_LISTS = ("arrays", "frames", "ops", "stacks")
KEYS = (*_LISTS, "source", "curve", "timeline")
# These hold nothing to share, and a user may have named one of their keys "source".
_KEPT_WHOLE = ("modules", "composition", "no_advice", "outside", "peaks", "spans")
_MOST_CHART_BYTES = 1 << 20


def compact(value: object) -> str:
    """JSON with no spaces."""
    return json.dumps(value, separators=(",", ":"))


def _deflated(value: object) -> str:
    """As plain text, the charts' columns would be half of a report."""
    return base64.b64encode(zlib.compress(compact(value).encode())).decode()


def _inflated(text: str) -> Any:
    return json.loads(zlib.decompressobj().decompress(base64.b64decode(text), _MOST_CHART_BYTES))


def _copy(value: Any, field: Callable[[str, Any], Any]) -> Any:
    """Goes through lists down to the first objects, and has `field` convert what those hold."""
    if isinstance(value, list | tuple):
        return [_copy(each, field) for each in value]
    if isinstance(value, dict):
        return {key: field(key, item) for key, item in value.items()}
    return value


@final
class Packer:
    """Give it each test's plain data, and then write `tables`."""

    def __init__(self) -> None:
        self.tables: dict[str, dict[str, int]] = {key: {} for key in KEYS}  # from JSON to index

    def pack(self, value: Any) -> Any:
        """A copy with indices in place of the shared items."""
        return _copy(value, self._field)

    def _field(self, key: str, item: Any) -> Any:
        if key in _LISTS:
            return [self._index(key, self.pack(each)) for each in item]
        if key == "timeline":
            return self._index(key, self._timeline(item))
        if key == "curve":
            return self._index(key, _deflated(item))
        if key == "source":
            return self._index(key, item)
        return item if key in _KEPT_WHOLE else self.pack(item)

    def _index(self, key: str, item: object) -> int:
        return self.tables[key].setdefault(compact(item), len(self.tables[key]))

    def _timeline(self, timeline: dict[str, Any]) -> str:
        frames, ops = zip(*timeline["origins"], strict=True)
        origins = zip(self._field("frames", frames), ops, strict=True)
        packed = {"lines": self._field("frames", timeline["lines"]), "origins": [*origins]}
        return _deflated(timeline | packed)


@final
class Unpacker:
    """The reverse of `Packer`. Items that were stored once stay one object."""

    def __init__(self, tables: dict[str, list[Any]]) -> None:
        self._tables: dict[str, list[Any]] = {"source": tables["source"]}
        for key in _LISTS:  # Each of these refers only to those before it.
            self._tables[key] = self.unpack(tables[key])
        self._tables["curve"] = [*map(_inflated, tables["curve"])]
        self._tables["timeline"] = [*map(self._timeline, tables["timeline"])]

    def unpack(self, value: Any) -> Any:
        """A copy with the shared items in place of their indices."""
        return _copy(value, self._field)

    def _field(self, key: str, item: Any) -> Any:
        if key in _LISTS:
            return [self._tables[key][index] for index in item]
        if key in KEYS:
            return self._tables[key][item]
        return item if key in _KEPT_WHOLE else self.unpack(item)

    def _timeline(self, text: str) -> dict[str, Any]:
        timeline, frames = _inflated(text), self._tables["frames"]
        origins = [[frames[index], op] for index, op in timeline["origins"]]
        return {**timeline, "lines": self._field("frames", timeline["lines"]), "origins": origins}


def expanded(document: Any) -> Any:
    """The report with no indices. Raises ValueError if one of them leads nowhere."""
    if "shared" not in document:
        return document
    try:
        unpacker = Unpacker(document.pop("shared"))
        return {**document, "tests": unpacker.unpack(document["tests"])}
    except (LookupError, TypeError, zlib.error) as error:
        raise ValueError(f"its shared items do not match its tests ({error!r})") from None


def load_report(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A JSON report as plain data, with each shared item put back in place of its index."""
    return read_json(Path(path), "report", dict[str, Any], VERSION, expanded)
