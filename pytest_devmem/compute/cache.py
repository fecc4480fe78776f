"""A disk cache of compiled kernels, which processes share without a lock.

An entry is one file: a checksum, a line of JSON, and raw bytes. It is written under another name
and then renamed, so no reader meets half of one, and a file that fails its checksum is a miss.
"""

import contextlib
import hashlib
import json
import os
import re
import uuid
from pathlib import Path
from typing import Any, NamedTuple, final

FOLDER_VARIABLE = "PYTEST_DEVMEM_CACHE_DIR"
_MOST_BYTES = 512 << 20
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# The folder may be one that holds other files too. Only these are ever deleted.
_OUR_FILES = re.compile(r"[0-9a-f]{64}\.kernel(\.[0-9a-f]{32})?")


class Entry(NamedTuple):
    """What is stored under a key."""

    facts: dict[str, Any]  # anything that JSON can hold
    data: bytes


def default_folder() -> Path:
    """The folder that the environment names, or one in the user's cache folder."""
    if named := os.environ.get(FOLDER_VARIABLE):
        return Path(named).expanduser().absolute()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "pytest-devmem", "kernels").absolute()


def key_of(*parts: object) -> str:
    """A key that changes with any of the parts, which JSON must be able to hold."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


@final
class DiskCache:
    """Drops the entries that were used longest ago. A folder that cannot be written stays empty."""

    def __init__(self, folder: Path, most_bytes: int = _MOST_BYTES) -> None:
        self.folder = folder
        self._most_bytes = most_bytes
        self._bytes_until_trim = 0

    def get(self, key: str) -> Entry | None:
        """The entry, or None if it is missing or damaged."""
        path = self.folder / f"{key}.kernel"
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        checksum, body = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum != _checksum(key, body):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        facts, _, data = body.partition(b"\n")
        return Entry(json.loads(facts), data)

    def put(self, key: str, entry: Entry) -> None:
        """Stores the entry, in place of any other under that key."""
        body = json.dumps(entry.facts).encode() + b"\n" + entry.data
        path = self.folder / f"{key}.kernel"
        draft = self.folder / f"{path.name}.{uuid.uuid4().hex}"
        with contextlib.suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft.write_bytes(_checksum(key, body) + body)
            draft.replace(path)
            self._bytes_until_trim -= _CHECKSUM_BYTES + len(body)
            if self._bytes_until_trim < 0:
                self._trim()

    def _trim(self) -> None:
        """Leaves a tenth of the room free, so that the folder is seldom listed."""
        files = []
        with os.scandir(self.folder) as listing:
            for file in listing:
                if _OUR_FILES.fullmatch(file.name):
                    with contextlib.suppress(FileNotFoundError):  # another process is trimming
                        status = file.stat()
                        files.append((status.st_mtime_ns, status.st_size, file.path))
        self._bytes_until_trim = self._most_bytes // 10
        excess = sum(size for _, size, _ in files) + self._bytes_until_trim - self._most_bytes
        for _, size, path in sorted(files):
            if excess <= 0:
                break
            Path(path).unlink(missing_ok=True)
            excess -= size


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()
