"""What a run's figures depend on."""

import functools
import platform

import pytest_devmem
from pytest_devmem.measure import runtime
from pytest_devmem.measure.driver import real_gpus
from pytest_devmem.measure.imports import installed_version
from pytest_devmem.model.guards import comparable_name
from pytest_devmem.model.results import Environment
from pytest_devmem.model.sizes import format_size
from pytest_devmem.model.text import counted


def summary(trusted: bool) -> str:
    """The devices and the mode, for a header."""
    cards = runtime.current().cards
    names = [cards.name] * cards.number if cards else real_gpus()
    devices = ", ".join(["CPU:0", *(f"GPU:{number}" for number in range(len(names)))])
    if cards is None:
        listed = ", ".join(dict.fromkeys(names)) or "no GPU; --devmem-dry-run simulates one"
        return f"{devices}; real memory ({listed})"
    memory = format_size(cards.capacity) if cards.capacity else "no memory limit"
    trust = ", trusting estimates" if trusted else ""
    simulated = counted(cards.number, f"simulated {cards.name}")
    return f"{devices}; {_simulation()} on {simulated}, {memory}{trust}"


def _simulation() -> str:
    """The emulator runs on past reads, so its figures cannot be compared with a dry run's."""
    return "emulation" if runtime.current().emulated else "dry run"


@functools.cache
def _versions() -> dict[str, str]:
    return {n: v for n in ("cupy", "numpy", "torch") if (v := installed_version(n))}


def _card() -> str | None:
    cards = runtime.current().cards
    return cards.name if cards else next(iter(real_gpus()), None)


def full_name() -> str:
    """The card or the dry run, and the major version of each library that is installed."""
    mode = f"{_simulation()} {_card()}" if runtime.current().simulated else _card() or "no GPU"
    majors = [f"{name} {version.partition('.')[0]}" for name, version in _versions().items()]
    return ", ".join([mode, *majors])


def environment(trusted: bool) -> Environment:
    """Its `name` is the key of a baseline's entries."""
    cards = runtime.current().cards
    found: Environment = {
        "name": comparable_name(full_name()),
        "summary": summary(trusted),
        "dry_run": cards is not None,
        "card": _card(),
        "python": platform.python_version(),
        "pytest_devmem": pytest_devmem.__version__,
        **_versions(),  # type: ignore[typeddict-item]
    }
    if cards:
        found["models"] = cards.models
    return found
