"""Saves a test's profile where the viewers look for it."""

import hashlib
import importlib.util
import json
import re
from pathlib import Path

from pytest_devmem.files import write_atomically
from pytest_devmem.profiler.profile import Profile


def file_stem(nodeid: str) -> str:
    """Safe on any file system. The hash keeps apart ids that differ only in case or punctuation."""
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", nodeid).strip("_-")[-100:]
    return f"{readable}-{hashlib.sha256(nodeid.encode(errors='surrogatepass')).hexdigest()[:12]}"


def can_write_xspace() -> bool:
    return bool(importlib.util.find_spec("google") and importlib.util.find_spec("google.protobuf"))


def save_profile(profile: Profile, folder: Path, nodeid: str) -> None:
    stem = file_stem(nodeid)
    write_atomically(folder / f"{stem}.trace.json", [json.dumps(profile.to_chrome_trace())])
    if can_write_xspace():
        run = folder / "plugins" / "profile" / stem
        write_atomically(run / "devmem.xplane.pb", [profile.to_xspace()])
        for stale in run.glob("ALL_HOSTS.*"):  # xprof's cache of the file that was there
            stale.unlink()
