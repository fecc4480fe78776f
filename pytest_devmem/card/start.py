"""Starts the dry run. It lasts for the life of the process."""

import os

from pytest_devmem import _native
from pytest_devmem.backends import ensure_tracking
from pytest_devmem.backends.cupy import private
from pytest_devmem.card import overflows
from pytest_devmem.card.cupy import attach as attach_cupy
from pytest_devmem.card.simulated import Engine, SimulatedCard
from pytest_devmem.card.torch import attach as attach_torch
from pytest_devmem.card.workspaces.fingerprint import fingerprint
from pytest_devmem.errors import Unsupported
from pytest_devmem.measure import runtime
from pytest_devmem.measure.imports import installed_version, is_importable
from pytest_devmem.measure.registry import registry
from pytest_devmem.measure.runtime import Runtime, SimulatedCards
from pytest_devmem.model.cards import CARDS_IN_A_HOST, DEFAULT_CARD, Card
from pytest_devmem.model.measurement import Figure


def can_simulate() -> bool:
    """Whether a library that can run on the simulated card is installed."""
    return any(map(is_importable, ("cupy", "torch")))


def start_dry_run(
    card: Card | None = None,
    capacity: int | None = None,
    gpus: int = 1,
    world_size: int | None = None,
) -> None:
    """With no card and no capacity, it is an H100 whose memory never runs out."""
    simulate(card, capacity, gpus, world_size, None)


def _as_rank_zero(world_size: int) -> dict[str, str]:
    """The variables that torchrun would set. No server listens on that port."""
    local = min(world_size, CARDS_IN_A_HOST)
    sizes = {"WORLD": world_size, "ROLE_WORLD": world_size, "LOCAL_WORLD": local}
    sizes["GROUP_WORLD"] = -(-world_size // local)
    return {
        **{f"{name}_SIZE": str(size) for name, size in sizes.items()},
        **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK"), "0"),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
        "TORCHELASTIC_RUN_ID": "none",
        # gloo then makes its groups without looking for their other ranks.
        "TORCH_GLOO_LAZY_INIT": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def _meant_for_real_cards(gpus: int) -> str | None:
    """CUDA_VISIBLE_DEVICES, if it would hide each of the cards that the user has just asked for."""
    if cards := runtime.current().cards or runtime.inherited:
        return cards.real_visible
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    first = (listed or "").partition(",")[0].strip()
    return None if first in map(str, range(gpus)) else listed


def simulate(
    card: Card | None,
    capacity: int | None,
    gpus: int,
    world_size: int | None,
    engine: Engine | None,
) -> None:
    """Puts a simulated card under the libraries, or raises Unsupported."""
    compute_limit = engine.limit if engine else None
    # A capacity that the user has chosen is all usable, so no context is taken from it.
    context = Figure.exactly(0) if capacity else (card or DEFAULT_CARD).overhead
    capacity, card = capacity or (card.memory if card else None), card or DEFAULT_CARD
    known = runtime.current().cards or runtime.inherited
    visible, shared_at = _meant_for_real_cards(gpus), known.shared_at if known else ""
    cards = SimulatedCards(card.name, gpus, capacity, visible, fingerprint(), shared_at, world_size)
    wanted = Runtime(cards, engine is not None, compute_limit)
    if runtime.current() == wanted:
        return
    if runtime.current().simulated:
        raise Unsupported("this process already simulates other GPUs; use a new process")
    if not can_simulate():
        raise Unsupported(
            "the dry run needs CuPy's or PyTorch's wheel (no GPU or CUDA toolkit): "
            "install the extra cuda12 or cuda13, or `pip install cupy-cuda12x`"
        )
    version = installed_version("cupy") if is_importable("cupy") else None
    if version:
        private.check_version(version)
    if not _native.hide_real_gpus():
        raise Unsupported("the real GPUs cannot be hidden from this CUDA driver")
    attach_cupy.check_unused()
    attach_torch.check_unused()
    simulated = SimulatedCard(card, cards, context, engine)
    if cards.real_visible is not None:
        simulated.shared.disregard(cards.real_visible)
    os.register_at_fork(after_in_child=simulated.shared.after_fork)
    if world_size and not runtime.inherited:
        os.environ.update(_as_rank_zero(world_size))
    runtime.card = simulated.shared
    runtime.install(
        wanted._replace(cards=cards._replace(shared_at=simulated.shared.occupancy.path))
    )
    runtime.pollers.append(simulated.memory.poll)
    if version:
        attach_cupy.attach(simulated)
    attach_torch.attach(simulated)
    overflows.watch(simulated)
    ensure_tracking()
    if registry.unseen:
        raise Unsupported(registry.unseen[0].reason)
