"""The memory that a `fits` budget gives a window, and how much of it the window takes."""

import gc
import os
from collections.abc import Sequence
from typing import final

from pytest_devmem import _native
from pytest_devmem.errors import is_out_of_memory
from pytest_devmem.measure import runtime, steady
from pytest_devmem.measure.driver import real_memory
from pytest_devmem.measure.registry import gpus_ever_used, registry
from pytest_devmem.model.budgets import Budget
from pytest_devmem.model.cards import CARDS, DEFAULT_CARD, Card, card_named
from pytest_devmem.model.devices import EACH_GPU, NAMES, AbsentDevice
from pytest_devmem.model.measurement import Figure, Measurement, Occupied

_NO_CONTEXT = Figure.exactly(0)
_open: list["Room"] = []


def _runs_card() -> Card | None:
    return card_named(next(iter(registry.gpus()), ""))


def capacity() -> int:
    """The memory of each of the run's GPUs. It is 0 if they never run out, or if there is none."""
    cards = runtime.current().cards
    return (cards.capacity or 0) if cards else real_memory()


def of_the_run() -> Budget:
    """The budget that is all of the run's card. Raises AbsentDevice if there is no GPU."""
    registry.expand(EACH_GPU)
    cards, model = runtime.current().cards, _runs_card()
    if cards and model:
        name = model.name if cards.capacity in (None, model.memory) else None
        return Budget("fits", cards.capacity or model.memory, EACH_GPU, card=name)
    if not (memory := real_memory()):
        raise AbsentDevice("the driver does not tell the size of this GPU: give a size")
    return Budget("fits", memory, EACH_GPU, card=registry.gpus()[0])


def require(budget: Budget) -> None:
    """Raises AbsentDevice unless the run's GPUs can stand for the budget's memory."""
    names, simulated = registry.gpus(), runtime.current().simulated
    # Another architecture takes other kernels and other workspaces.
    if budget.card is None or (
        names and budget.card in (names[0], getattr(_runs_card(), "name", None))
    ):
        return
    flag = next(f"--devmem-gpu={key}" for key, card in CARDS.items() if card.name == budget.card)
    found = f"is on the {names[0]}" if names else "has no GPU"
    flags = flag if simulated else f"--devmem-emulate {flag}"
    raise AbsentDevice(f"{budget.title} needs that card, and this run {found}: add {flags}")


def is_limited() -> bool:
    """Whether a `fits` budget is open."""
    return bool(_open)


def _context(budget: Budget) -> Figure:
    """What each process gives CUDA of the budget's memory."""
    cards, model = runtime.current().cards, _runs_card() or DEFAULT_CARD
    if budget.card:
        return model.overhead
    if cards and budget.limit == cards.capacity:  # The user has said that all of this is usable.
        return _NO_CONTEXT
    # A size that could not hold a context can only be meant for the pools.
    return model.context if (budget.limit or 0) > (model.context.high or 0) else _NO_CONTEXT


def ran_out(error: BaseException | None) -> bool:
    """Whether an exception is, or was raised in place of, one of running out of memory."""
    seen = set[int]()
    while error and id(error) not in seen and not is_out_of_memory(error):
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return is_out_of_memory(error)


@final
class Room:
    """Holds the GPUs to a budget's memory, from now until `close`. Garbage and caches go first.

    Attributes:
        budget: The one that was given, or that of the run's card if this has less.
    """

    def __init__(self, budget: Budget) -> None:
        if budget.card is None and 0 < capacity() <= (budget.limit or 0):
            budget = of_the_run()
        self.budget, self._limit, self._context = budget, budget.limit or 0, _context(budget)
        self._card = runtime.card if runtime.current().simulated else None
        self._is_whole_card = budget.card is not None
        self._records: dict[int, _native.RecordRow] = {}
        self._outer = (runtime.room() if self._card else None), registry.pool_limit
        _open.append(self)
        self.pause(False)

    def pause(self, paused: bool) -> None:
        """Lifts the limit or sets it. What has been allocated meanwhile counts if it is live."""
        self._fold_records(skip=None if paused else self)
        room, pool_limit = self._outer
        if not paused:
            steady.forget_last_failure()
            if any(_native.memory_info(gpu + 1).current for gpu in gpus_ever_used()):
                gc.collect()
            registry.empty_pools()
            estimate, low, high = self._context
            room = _native.Room(max(self._limit, 1), (estimate, low, high or 0))
            pool_limit = None if self._is_whole_card else max(self._limit - (high or 0), 1)
        if self._card and room:
            self._card.occupancy.room = room
            self._card.occupancy.forget_idle_contexts()
            self._fold_records(skip=self)
        else:
            registry.limit_pools(pool_limit)

    def _fold_records(self, skip: "Room | None" = None) -> None:
        """The card keeps one record for each GPU, of which every open room needs its part."""
        cards = runtime.current().cards
        if not (cards and self._card):
            return
        for gpu in range(cards.number):
            new = self._card.occupancy.take_record(gpu)
            for room in (each for each in _open if each is not skip):
                old = room._records.get(gpu, new)
                latest = new if new.refused_pid else old
                fullest = [*map(max, old.fullest, new.fullest)]
                room._records[gpu] = latest._replace(fullest=fullest)

    def close(self, found: Measurement, error: BaseException | None) -> tuple[Occupied, ...]:
        """What each GPU held in the window of `found`, which ended with `error` or with none."""
        self.release()
        if self._card:
            visible = {self._card.physical(n): NAMES[n + 1] for n in range(self._card.gpus)}
            return tuple(
                self._simulated(visible.get(gpu, NAMES[gpu + 1]), record, error)
                for gpu, record in self._records.items()
                if any(record.fullest) or record.refused_pid
            )
        pools: dict[str, list[int]] = {}  # what each process has taken from each GPU
        for process in found.processes:
            for device in NAMES[1 : found.gpus + 1]:
                now = 0 if process.child else _native.pooled(NAMES.index(device))
                if size := max(process.on(device).pooled, now):
                    pools.setdefault(device, []).append(size)
        return tuple(self._real(device, sizes, error) for device, sizes in pools.items())

    def release(self) -> None:
        """Gives the GPUs back the memory that they had."""
        if self in _open:
            self.pause(True)
            _open.remove(self)

    def _simulated(
        self, device: str, record: _native.RecordRow, error: BaseException | None
    ) -> Occupied:
        in_a_child = record.refused_pid not in (0, os.getpid())
        if (record.refused_pid and ran_out(error)) or (in_a_child and isinstance(error, Exception)):
            return Occupied(device, self._beyond(record.refused), self._context, ran_out=True)
        estimate, low, high = record.fullest
        if in_a_child:  # Only its exit status could tell whether it recovered.
            high = self._beyond(record.refused).high or 0
        return Occupied(
            device, Figure(estimate, low, high), self._context, child_ran_out=in_a_child
        )

    def _real(self, device: str, pools: list[int], error: BaseException | None) -> Occupied:
        bounds = [sum(pools) + len(pools) * (share or 0) for share in self._context]
        if ran_out(error):
            return Occupied(device, self._beyond(bounds), self._context, ran_out=True)
        if self._is_whole_card:  # The card itself has shown that it is enough.
            bounds = [min(bound, self._limit) for bound in bounds]
        return Occupied(device, Figure(*bounds), self._context)

    def _beyond(self, bounds: Sequence[int]) -> Figure:
        """A pool asks the card for more than its request, and that is what did not fit."""
        return Figure(*(max(bound, self._limit + 1) for bound in bounds))
