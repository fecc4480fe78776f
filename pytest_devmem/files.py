"""Reads and writes stored files, so that nothing is lost and every error names the file."""

import contextlib
import fcntl
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec

from pytest_devmem.errors import FileRefused
from pytest_devmem.model.results import Record, Value, from_json

MAX_BYTES = 512 << 20


class _Versioned(Record, frozen=True):
    version: Annotated[int, msgspec.Meta(ge=1)]


def check_writable(path: Path) -> None:
    """Raises FileRefused now, so that a long run does not end with nowhere to write."""
    if path.is_dir():
        raise FileRefused(f"cannot write {path}: it is a folder")
    if path.exists() and not os.access(path, os.W_OK):
        raise FileRefused(f"cannot write {path}: permission denied")
    if not is_special(path):
        probe = _beside(path.resolve())
        write_atomically(probe, [], name=path)
        probe.unlink()


def check_replaceable(path: Path, kind: str, start: re.Pattern[bytes]) -> None:
    """An output may replace only an empty file, or one whose beginning `start` matches."""
    check_writable(path)
    if not path.is_file():
        return
    try:
        with path.open("rb") as file:
            head = file.read(4096)
    except OSError as error:
        raise FileRefused(f"cannot tell what {path} holds: {error.strerror}") from None
    if head.strip() and not start.match(head):
        raise FileRefused(
            f"{path} holds something other than {kind}: choose another path, or remove it first"
        )


def is_special(path: Path) -> bool:
    """True for a pipe or a device, which can be written only once."""
    return path.exists() and not path.is_file()


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}.tmp")


def write_atomically(path: Path, parts: Iterable[str | bytes], name: Path | None = None) -> None:
    """A crash or a full disk leaves the old file whole. Errors call the file `name`."""
    data = (p.encode(errors="backslashreplace") if isinstance(p, str) else p for p in parts)
    try:
        if is_special(path):  # such as /dev/stdout, which must not be replaced
            with path.open("wb") as file:
                file.writelines(data)
        else:
            _replace(path.resolve(), data)
    except OSError as error:
        raise FileRefused(f"cannot write {name or path}: {error.strerror or error}") from None


def _replace(target: Path, data: Iterable[bytes]) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = _beside(target)
    try:
        with temporary.open("wb") as file:
            file.writelines(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            temporary.chmod(target.stat().st_mode)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def locked_folder(path: Path) -> Iterator[None]:
    """Locks the folder, since the file gets replaced and a lock file would litter the checkout."""
    with contextlib.ExitStack() as stack:
        try:
            folder = os.open(path.resolve().parent, os.O_RDONLY)
            stack.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX)
        except OSError as error:
            raise FileRefused(f"cannot lock the folder of {path}: {error.strerror}") from None
        yield


def read_json(
    path: Path,
    kind: str,
    shape: type[Value],
    version: int,
    prepare: Callable[[Any], Any] = lambda document: document,
) -> Value:
    """Reads a file in any format version up to `version`. Errors call it `kind`.

    It must have the `shape` once `prepare` has been applied.
    """
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES >> 20} MiB")
        document = json.loads(path.read_bytes(), object_pairs_hook=_without_duplicates)
        stored = from_json(document, _Versioned).version
        if stored > version:
            raise ValueError(f"its version {stored} is newer than {version}; upgrade pytest-devmem")
        return from_json(prepare(document), shape)
    except OSError as error:
        cause = error.strerror
    except json.JSONDecodeError as error:
        cause = f"it is not valid JSON: {error}"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise FileRefused(f"cannot read the {kind} {path}: {cause}")


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` would keep the last of two entries without a word, and a save would lose the other."""
    result = dict(pairs)
    if len(result) < len(pairs):
        ((twice, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {twice!r} appears twice, as after a bad merge")
    return result
