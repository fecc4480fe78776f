"""Reads and writes stored files, so that nothing is lost and every refusal has a name."""

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pytest_devmem.errors import FileRefused
from pytest_devmem.model.results import Value, from_json

MAX_BYTES = 512 << 20


def check_writable(path: Path) -> None:
    if path.is_dir():
        raise FileRefused(f"cannot write {path}: it is a folder")
    if path.exists() and not os.access(path, os.W_OK):
        raise FileRefused(f"cannot write {path}: permission denied")
    if not _is_special(path):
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


def _is_special(path: Path) -> bool:
    return path.exists() and not path.is_file()


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}.tmp")


def write_atomically(path: Path, parts: Iterable[str | bytes], name: Path | None = None) -> None:
    """A crash or a full disk leaves the old file whole."""
    special = _is_special(path)  # such as /dev/stdout, which must not be replaced
    target = path if special else path.resolve()
    temporary = target if special else _beside(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(temporary, "wb") as file:
            for part in parts:
                file.write(
                    part.encode(errors="backslashreplace") if isinstance(part, str) else part
                )
            file.flush()
            if not special:
                os.fsync(file.fileno())
        if not special:
            if target.exists():
                temporary.chmod(target.stat().st_mode)
            os.replace(temporary, target)
    except OSError as error:
        raise FileRefused(f"cannot write {name or path}: {error.strerror or error}") from None
    finally:
        if not special:
            with contextlib.suppress(OSError):
                temporary.unlink()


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


def read_json(path: Path, kind: str, shape: type[Value], version: int) -> Value:
    """Reads a file of this shape, in any format version up to `version`. Errors call it `kind`."""

    def refuse(why: str) -> FileRefused:
        return FileRefused(f"cannot read the {kind} {path}: {why}")

    try:
        if path.stat().st_size > MAX_BYTES:
            raise refuse(f"it is over the limit of {MAX_BYTES >> 20} MiB")
        data = path.read_bytes()
    except OSError as error:
        raise refuse(error.strerror or str(error)) from None
    try:
        document = json.loads(data, object_pairs_hook=_without_duplicates)
    except UnicodeDecodeError as error:
        raise refuse(f"it is not UTF-8 text (at byte {error.start})") from None
    except json.JSONDecodeError as error:
        raise refuse(_describe(error)) from None
    except RecursionError:
        raise refuse("it is nested too deeply") from None
    except ValueError as error:
        raise refuse(str(error)) from None
    stored = document.get("version") if isinstance(document, dict) else None
    if type(stored) is not int or stored < 1:
        raise refuse(f"its format version is {stored!r:.20}, not a whole number from 1")
    if stored > version:
        raise refuse(f"its format version {stored} is newer than {version}; upgrade pytest-devmem")
    try:
        return from_json(document, shape)
    except ValueError as error:
        raise refuse(f"it has a wrong value: {error}") from None


def _describe(error: json.JSONDecodeError) -> str:
    text = error.doc
    if conflict := re.search(r"^(<{7}|>{7})", text, re.MULTILINE):
        line = text.count("\n", 0, conflict.start()) + 1
        return f"it has a merge conflict at line {line}"
    if error.pos >= len(text.rstrip()) or not text.rstrip().endswith("}"):
        return f"it is empty, cut off or not JSON (line {error.lineno})"
    return f"it is not valid JSON: {error.msg} at line {error.lineno}"


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        seen: set[str] = set()
        twice = next(key for key, _ in pairs if key in seen or seen.add(key))  # type: ignore[func-returns-value]
        raise ValueError(f"the key {twice!r} appears twice, as after a bad merge")
    return result
