"""What a run's figures depend on."""

import functools
import platform

import pytest_devmem
from pytest_devmem.measure import runtime
from pytest_devmem.measure.driver import real_gpus
from pytest_devmem.measure.imports import installed_version
from pytest_devmem.model.results import Environment
from pytest_devmem.model.sizes import format_size
from pytest_devmem.model.text import counted


def summary(trusted: bool) -> str:
    """The devices and the mode, for a header. `trusted` is whether the run trusts estimates."""
    cards = runtime.current().cards
    names = [cards.name] * cards.number if cards else real_gpus()
    devices = ", ".join(["CPU:0", *(f"GPU:{number}" for number in range(len(names)))])
    if cards is None:
        listed = ", ".join(dict.fromkeys(names)) or "no GPU; --devmem-dry-run simulates one"
        return f"{devices}; real memory ({listed})"
    memory = format_size(cards.capacity) if cards.capacity else "no memory limit"
    trust = ", trusting estimates" if trusted else ""
    simulated = counted(cards.number, f"simulated {cards.name}")
    return f"{devices}; {_simulation()} on {simulated}, {memory}{_world()}{trust}"


def _world() -> str:
    cards = runtime.current().cards
    return f", rank 0 of {cards.world_size}" if cards and cards.world_size else ""


def _simulation() -> str:
    """The emulator runs on past reads, so its figures cannot be compared with a dry run's."""
    return "emulation" if runtime.current().emulated else "dry run"


@functools.cache
def _versions() -> dict[str, str]:
    return {n: v for n in ("cupy", "numpy", "torch") if (v := installed_version(n))}


def _card() -> str | None:
    cards = runtime.current().cards
    return cards.name if cards else next(iter(real_gpus()), None)


def major_versions(*libraries: str) -> list[str]:
    """Such as "numpy 2", for each of these libraries that is installed."""
    return [f"{n} {_versions()[n].partition('.')[0]}" for n in libraries if n in _versions()]


def name() -> str:
    """The key of this run's entries in a baseline, such as "dry run H100, cupy 14, numpy 2"."""
    card = _card()
    if card is None:
        return ", ".join(["no GPU", *major_versions("numpy")])
    mode = f"{_simulation()} {card}{_world()}" if runtime.current().simulated else card
    return ", ".join([mode, *major_versions("cupy", "numpy")])


def environment(trusted: bool) -> Environment:
    """What a report says of this run. `trusted` is whether the run trusts estimates."""
    cards = runtime.current().cards
    found: Environment = {
        "name": name(),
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
