"""Tells the current scope where the simulated card falls short of a real one.

Those are values that nothing computed, calls that have no stand-in, and answers that a card would
give differently. The judge later decides what each of them means for a budget.
"""

from collections.abc import Callable
from typing import Literal, NoReturn

from pytest_devmem import _native
from pytest_devmem.errors import EndlessRead, NotSimulated, Undecided
from pytest_devmem.measure import scope, sites
from pytest_devmem.model.caveats import Computed, Doubt, Extra

# How often one line may read zeros before it counts as a loop that waits on a value.
_PATIENCE, _TRUSTING_PATIENCE = 1_000, 200_000
PLAIN_READS = ("other", "get", "item", "asnumpy")  # the ops of reads that the user makes


def meet(cause: str) -> Doubt:
    """The user's running line depends on something made up. Stops the test, where that is safe."""
    __tracebackhide__ = True
    current = scope.current()
    doubt = current.doubt_here(cause)
    current.meet(doubt)
    return doubt


def read_unknown(cause: str | None, *, patience: int | None = None) -> None:
    """The host is about to see a value that no kernel computed. If we return, it is made up.

    `patience` lowers the number of reads that its line may make, for a loop that is slow.
    """
    __tracebackhide__ = True
    if cause is None:
        op = sites.op_name(_native.current_op())
        by = "" if op in PLAIN_READS else f" by {op}"
        cause = f"device values were read{by}"
    where, current = meet(cause).where, scope.current()
    count = current.reads[where] = current.reads.get(where, 0) + 1
    if count > (patience or (_TRUSTING_PATIENCE if current.trusted else _PATIENCE)):
        raise EndlessRead(f"stopped a loop at {where}: it waits on values, and reads only zeros")


def withdraw_trust(because: str) -> None:
    """Stops code that trusts estimates at a read for which no made-up value is safe."""
    __tracebackhide__ = True
    current = scope.current()
    if not current.trusted:
        return
    doubt = current.doubt_here("unknown values were read")
    advice = "" if current.computes else "; --devmem-emulate computes them"
    doubt = doubt._replace(detail=f", and trust cannot replace them, as {because}{advice}")
    current.trusted, current.doubt = False, doubt
    current.meet(doubt)
    raise Undecided(str(doubt))


def not_simulated(call: str) -> NotSimulated:
    """Notes a call that has no stand-in, and gives the exception to raise in its place."""
    current, cause = scope.current(), f"{call} is not simulated"
    current.add_doubt(current.doubt_here(cause))
    return NotSimulated(f"{cause} {'by the emulator' if current.computes else 'in a dry run'}")


def unsimulated(call: str) -> Callable[..., NoReturn]:
    """A function that takes any arguments, and raises NotSimulated with the call's name."""

    def stand_in(*args: object, **kwargs: object) -> NoReturn:
        __tracebackhide__ = True
        raise not_simulated(call)

    return stand_in


def note_computed_read() -> None:
    """The host sees a value from the emulator, so the figures may now depend on it."""
    current = scope.current()
    current.computed = current.computed._replace(read=True)


def note_left_out() -> None:
    """The emulator does not compute some work, so the debug allocators cannot check it."""
    current = scope.current()
    current.computed = current.computed._replace(left_out=True)


def note_random_draw() -> None:
    """The emulator draws random numbers, which are not the ones that a card would draw."""
    current = scope.current()
    if current.computed.random is None:
        current.add_computed(Computed(random=current.doubt_here("").where))


def note_free_memory_read(spread: int | None) -> None:
    """On a card, any later peak may differ by `spread`, or with None by any amount."""
    current = scope.current()
    where = current.computed.free_memory or current.doubt_here("").where
    current.add_computed(Computed(free_memory=where, free_spread=spread))


def note_extra(kind: Literal["communicators", "timed"], size: tuple[int, int, int]) -> None:
    """The running code needs memory that no block stands for. See `Extra`."""
    current = scope.current()
    if all((each.kind, each.size) != (kind, size) for each in current.computed.extras):
        extra = Extra(kind, current.doubt_here("").where, size)
        current.add_computed(Computed(extras=frozenset([extra])))


def note_overflow(detail: str) -> None:
    """Memory has run out, and might not have on a card. `detail` names the estimates at fault."""
    current = scope.current()
    doubt = current.doubt_here("an estimate ran out of memory")._replace(detail=detail)
    if current.overflows is not None:
        current.overflows.append(doubt)
    elif not current.trusted:
        current.add_doubt(doubt)
