"""Converts a baseline of version 1, which commits 3a9bb09 and c0b42b2 both wrote.

One file can hold entries of both, so each entry is judged by what it has.
"""

import re
from typing import Any

from pytest_devmem.baseline.entries import UNKNOWN_MODELS
from pytest_devmem.baseline.keys import without_group
from pytest_devmem.measure.environment import major_versions
from pytest_devmem.model.devices import CPU


def environment_name(old: str) -> str:
    """3a9bb09 named every installed library, even those that cannot have changed a figure."""
    unused = "torch|cupy" if old.startswith("no GPU") else "torch"
    return re.sub(rf", ({unused}) \d+", "", old)


def from_version_1(document: dict[str, Any]) -> dict[str, Any]:
    """Where two entries come to have one name, the file keeps the other under `superseded`."""
    installed = major_versions("cupy", "numpy", "torch")

    def precedence(name: str) -> tuple[bool, bool, str]:
        # A name with just the installed libraries is the latest: c0b42b2's save would remove it.
        return name.split(", ")[1:] == installed, name == environment_name(name), name

    environments: dict[str, Any] = {}
    for name in sorted(document["environments"], key=precedence, reverse=True):
        entries = environments.setdefault(environment_name(name), {})
        for key, entry in sorted(document["environments"][name].items()):
            if without_group(key) in entries:
                document.setdefault("superseded", {}).setdefault(name, {})[key] = entry
            else:
                entries[without_group(key)] = _entry(entry, simulated=name.startswith("dry run"))
    return document | {"version": 2, "environments": environments}


def _entry(entry: dict[str, Any], *, simulated: bool) -> dict[str, Any]:
    """Spells out how it was measured. Some keys show that it is c0b42b2's, and not 3a9bb09's."""
    for guard in entry.values():
        guard["plain"] = guard["arrays_only"] = True
    if not entry or any(guard.keys() & {"models", "until", "trusted"} for guard in entry.values()):
        return entry
    # c0b42b2 always stored the host, and it was the first to clear caches between tests.
    unrecorded = {"peak": 0, "recorded": False, "warm_caches": True}
    entry.setdefault(CPU, unrecorded | {"plain": True, "arrays_only": True})
    for device, guard in entry.items():
        guard["by_node_id"] = True
        if simulated and device != CPU:
            guard["models"] = UNKNOWN_MODELS
    return entry
