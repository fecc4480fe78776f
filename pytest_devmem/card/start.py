"""Starts the dry run. It lasts for the life of the process."""

import os
import sys
from collections.abc import Callable

from pytest_devmem.backends import ensure_tracking
from pytest_devmem.backends.cupy import private
from pytest_devmem.card import free_memory, overflows
from pytest_devmem.card.captures import Captures
from pytest_devmem.card.cards import CARDS, Card
from pytest_devmem.card.cupy import attach
from pytest_devmem.card.cupy.attach import Parts
from pytest_devmem.card.cupy.kernels import DryDriver
from pytest_devmem.card.cupy.libraries import NoOverrides
from pytest_devmem.card.cupy.reads import Copies
from pytest_devmem.card.memory import Memory
from pytest_devmem.card.torch import attach as attach_torch
from pytest_devmem.card.workspaces.fingerprint import fingerprint
from pytest_devmem.errors import Unsupported
from pytest_devmem.measure import runtime
from pytest_devmem.measure.imports import installed_version, is_importable
from pytest_devmem.measure.registry import registry
from pytest_devmem.measure.runtime import Runtime, SimulatedCards


def can_simulate() -> bool:
    return sys.platform == "linux" and any(map(is_importable, ("cupy", "torch")))


def start_dry_run(card: Card | None = None, capacity: int | None = None, gpus: int = 1) -> None:
    """With no card and no capacity, it is an H100 whose memory never runs out."""
    simulate(card, capacity, gpus, _dry_parts)


def _dry_parts(card: Card, capacity: int | None, gpus: int) -> Parts:
    copies = Copies(Memory(gpus, capacity))
    captures = Captures(copies.memory.shared)
    return Parts(copies, captures, DryDriver(card, captures, copies), NoOverrides())


def simulate(
    card: Card | None,
    capacity: int | None,
    gpus: int,
    assemble: Callable[[Card, int | None, int], Parts],
    compute_limit: int | None = None,
) -> None:
    """Puts the parts that `assemble` makes under the libraries, or raises Unsupported.

    `assemble` is given the card, its capacity and the number of GPUs. Only parts that compute
    values have a `compute_limit`.
    """
    capacity = capacity or (card.memory if card else None)
    card = card or CARDS["h100"]
    cards = SimulatedCards(card.name, gpus, capacity, fingerprint())
    if (runtime.current().cards, runtime.current().compute_limit) == (cards, compute_limit):
        return
    if runtime.current().simulated:
        raise Unsupported("this process already simulates other GPUs; use a new process")
    if sys.platform != "linux":
        raise Unsupported(f"the dry run needs Linux, and this is {sys.platform}")
    if not can_simulate():
        raise Unsupported(
            "the dry run needs CuPy's or PyTorch's wheel (no GPU or CUDA toolkit): "
            "install the extra cuda12 or cuda13, or `pip install cupy-cuda12x`"
        )
    version = installed_version("cupy") if is_importable("cupy") else None
    if version:
        private.check_version(version)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUB's own runtime must find no card to write to.
    attach.check_unused()
    attach_torch.check_unused()
    parts = assemble(card, capacity, gpus)
    runtime.install(
        Runtime(cards, compute_limit is not None, parts.copies.memory.poll, compute_limit)
    )
    if version:
        attach.attach(card, parts, capacity or card.memory)
        free_memory.watch_cupy()
    attach_torch.attach(card, capacity or card.memory, parts.copies, parts.captures)
    overflows.watch(parts.copies.memory.shared, capacity, capacity or card.memory)
    ensure_tracking()
    if registry.unseen:
        raise Unsupported(registry.unseen[0].reason)
