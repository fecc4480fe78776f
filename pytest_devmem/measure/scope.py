"""The state of one test, or of one outermost `with` block in a script."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType
from typing import TYPE_CHECKING, NamedTuple, Protocol, final

from pytest_devmem import _native
from pytest_devmem.errors import BudgetExceeded, Unmeasured
from pytest_devmem.measure import runtime, sites
from pytest_devmem.model.caveats import Assumption, Computed, Doubt
from pytest_devmem.model.locations import Location

if TYPE_CHECKING:
    from pytest_devmem.model.budgets import Verdict
    from pytest_devmem.model.measurement import Measurement


class OpenBudget(Protocol):
    """A budget's `with` block that has been entered and not yet left."""

    def already_breached(self) -> bool:
        """True if it is over its limit, whatever the rest of the block does."""

    def abandon(self) -> list[Verdict]:
        """Closes its window, and gives verdicts that fail."""


class TestCode(Protocol):
    """What a scope asks about its test. The answers are rarely needed, so they come lazily."""

    def place(self) -> Location:
        """The test's own line, for what happens with none of the user's lines running."""

    def functions(self) -> tuple[CodeType, ...]:
        """The code by which the test's frame is known in a traceback."""


class Effects(NamedTuple):
    """What a stretch of code did to its scope. A cached fixture passes these on to each test."""

    devices: int
    doubt: Doubt | None
    assumptions: list[Assumption]
    computed: Computed


@final
class Scope:
    """Owns what is uncertain and since where, the devices in use, and the blocks' verdicts.

    Libraries call us on any thread and pass no context, so one scope is current for the whole
    process. Below all others lies the root scope, for code outside any test or block.
    """

    # Set while the test's own code runs. It raises, if the running thread can be stopped.
    stop_at_read: Callable[[Doubt], None] | None = None
    given_zeros: Location | None = None  # the first read that went on with made-up values
    earlier_zeros: Location | None = None  # the same, of an earlier test in this process
    doubt: Doubt | None = None  # the first one
    guessed_valid: Location | None = None  # a library's check of values that was taken to pass
    emulates = True  # False for a test that runs as a plain dry run, on the emulator
    computed = Computed()
    # While sizes are being tried, an overflow by an estimate goes here and is no doubt.
    overflows: list[Doubt] | None = None
    threads_left_by: Mapping[int | None, str] = {}  # the earlier test of each thread, by native id
    large_work = 0  # the bytes of large tensors that the emulator has computed on
    _devices = 0  # The ledger holds this mask while the scope is current.
    _windows_open = 0

    def __init__(self, *, trusted: bool = False, test: TestCode | None = None) -> None:
        self.trusted, self.test = trusted, test
        self.thread, self.first_serial = threading.get_ident(), _native.next_serial()
        self.assumptions: list[Assumption] = []
        self.assumed: list[object] = []  # the answers for the next scalar reads
        self.doubt_listeners: list[Callable[[Doubt], None]] = []
        self.windows: list[Measurement] = []
        self.verdicts: list[Verdict] = []
        self.unanswered: list[Verdict] = []  # verdicts that no exception has told the test about
        self.unentered: dict[object, Location] = {}
        self.open_budgets: list[OpenBudget] = []
        self._raised_elsewhere: list[_RaisedElsewhere] = []
        self.reads: dict[Location, int] = {}  # how often each line has been given zeros

    @property
    def computes(self) -> bool:
        """Whether the kernels that this scope launches compute their values."""
        return self.emulates and runtime.current().computes_values

    def add_computed(self, computed: Computed) -> None:
        """Notes what the card came up with. After a look at free memory, low bounds stop rising."""
        self.computed = self.computed.merged(computed)
        if computed.free_memory:
            _tell_ledger()

    def add_doubt(self, doubt: Doubt) -> None:
        """Notes a doubt and lets the code go on. Only the first is kept, but listeners hear all."""
        if self.doubt is None:
            self.doubt = doubt
            _tell_ledger()
        for listener in list(self.doubt_listeners):
            listener(doubt)

    def meet(self, doubt: Doubt) -> None:
        """The running code is about to use a made-up value. This stops it, where it can."""
        __tracebackhide__ = True
        self.add_doubt(doubt)
        if self.stop_at_read and not self.trusted:
            self.stop_at_read(doubt)
        self.given_zeros = self.given_zeros or doubt.where

    def doubt_here(self, cause: str) -> Doubt:
        """A doubt at the user's running line."""
        # A decorator from a library, such as cupy.testing's, reads with no user's line running.
        found = sites.users_line() or self._line_awaiting_backward()
        return Doubt(cause, *(found or (self.test.place() if self.test else sites.here(), 0)))

    def _line_awaiting_backward(self) -> tuple[Location, int] | None:
        """Autograd's thread runs none of the user's lines, so the one that started it is named."""
        waiting = sys._current_frames().get(self.thread)
        in_backward = waiting and waiting.f_code.co_name == "_engine_run_backward"
        return sites.users_line(waiting) if in_backward else None

    def own_blocks(self) -> frozenset[tuple[int, int]]:
        """The ranges of the ledger's serials that this scope and its fixtures have allocated."""
        return self.computed.blocks | {(self.first_serial, _native.next_serial())}

    def start_recording(self) -> Callable[[], Effects]:
        """The result ends the recording, and gives what has happened to this scope since."""
        earlier, assumed = _native.exchange_touched(0), len(self.assumptions)
        computed_earlier, first_serial, large_work = (
            self.computed,
            self.first_serial,
            self.large_work,
        )
        self.first_serial, self.large_work = _native.next_serial(), 0
        self.computed = computed_earlier.of_free_memory()
        doubts: list[Doubt] = []
        self.doubt_listeners.append(doubts.append)

        def finish() -> Effects:
            self.doubt_listeners.remove(doubts.append)
            devices = _native.touched()
            _native.touch(earlier)
            computed = self.computed._replace(blocks=self.own_blocks())
            self.computed = computed_earlier.merged(computed)
            self.first_serial, self.large_work = first_serial, large_work
            doubt = doubts[0] if doubts else None
            return Effects(devices, doubt, self.assumptions[assumed:], computed)

        return finish

    def inherit(self, effects: Effects) -> None:
        """Takes on what a cached fixture did when it ran. Its read stops this test too."""
        __tracebackhide__ = True
        _native.touch(effects.devices)
        self.assumptions += effects.assumptions
        self.add_computed(effects.computed)
        if effects.doubt:
            self.meet(effects.doubt)

    def follow(
        self, error: BudgetExceeded | Unmeasured, failed: list[Verdict]
    ) -> BudgetExceeded | Unmeasured:
        """Gives back `error`. Off the test's thread it could be swallowed, so it is followed."""
        if self.test and threading.get_ident() != self.thread:
            self._raised_elsewhere.append(_RaisedElsewhere(error, failed, self.test.functions()))
        return error

    def take_unanswered(self) -> list[Verdict]:
        """The verdicts that the test still has to answer for. Each is given once."""
        verdicts, self.unanswered = self.unanswered, []
        while self._raised_elsewhere:
            raised = self._raised_elsewhere.pop(0)
            verdicts += [] if raised.reached_the_test() else raised.verdicts
        return verdicts


@final
class _RaisedElsewhere:
    """A failure that a block raised on another thread. A future may pass it on to the test.

    Keeping the exception would keep its frames' arrays alive, and so change later figures. Its
    traceback is therefore read just before it dies, or at the test's end if it still lives.
    """

    def __init__(
        self,
        error: BudgetExceeded | Unmeasured,
        verdicts: list[Verdict],
        test_functions: tuple[CodeType, ...],
    ) -> None:
        self.verdicts, self._test_functions = verdicts, test_functions
        self._error, self._reached = weakref.ref(error), False
        error.on_discard = self._look

    def _look(self, error: BaseException) -> None:
        # A traceback starts at the frame that caught the exception.
        frame: FrameType | None = error.__traceback__.tb_frame if error.__traceback__ else None
        while frame and frame.f_code not in self._test_functions:
            frame = frame.f_back
        self._reached = frame is not None

    def reached_the_test(self) -> bool:
        if (error := self._error()) is not None:
            self._look(error)
        return self._reached


_scopes = [Scope()]
_lock = threading.RLock()


def root() -> Scope:
    """The scope of code outside any test or block."""
    return _scopes[0]


def current() -> Scope:
    """The innermost scope, on whichever thread asks."""
    return _scopes[-1]


def blamed(site: int, test: TestCode | None = None) -> Location:
    """A library's decorator on a test allocates with none of the user's lines running.

    Its site is then the runner's call of the test, which says nothing, so the test stands in.
    That is by default the running one.
    """
    place = sites.location(site)
    if not sites.calls_tests(place):
        return place
    test = test or current().test
    return test.place() if test else place


def _tell_ledger() -> None:
    """In doubt, allocations and copies no longer raise the low bounds."""
    scope = current()
    _native.set_in_doubt(scope.doubt is not None or scope.computed.free_memory is not None)


def enter(scope: Scope) -> None:
    """Makes `scope` the current one, with no device in use yet."""
    with _lock:
        current()._devices = _native.exchange_touched(0)
        _scopes.append(scope)
        _tell_ledger()


def leave(scope: Scope) -> None:
    """Undoes `enter`. Threads may leave their scopes in any order."""
    with _lock:
        was_current = scope is current()
        _scopes.remove(scope)
        if was_current:
            _native.exchange_touched(_scopes[-1]._devices)
            _tell_ledger()


def join() -> Scope:
    """The scope for a window that opens now. Each call needs a `release`.

    Inside a test or another window, it is theirs. Otherwise it is a new one, which starts with
    what the code outside all windows has read or assumed, since the window may use those values.
    """
    if (outer := current()).test:
        return outer
    with _lock:
        scope = outer = current()
        if not (outer.test or outer._windows_open):
            scope = Scope(trusted=outer.trusted)
            scope.doubt, scope.assumed, scope.computed = outer.doubt, outer.assumed, outer.computed
            scope.assumptions += outer.assumptions
            scope.first_serial = outer.first_serial
            scope.doubt_listeners += outer.doubt_listeners
            enter(scope)
        scope._windows_open += 1
        return scope


def release(scope: Scope) -> None:
    """Undoes `join`. A block's scope ends with its last window."""
    if scope.test:
        return
    with _lock:
        scope._windows_open -= 1
        if not scope._windows_open:
            leave(scope)


@contextlib.contextmanager
def joined() -> Iterator[Scope]:
    """Keeps one scope for several windows in a row."""
    scope = join()
    try:
        yield scope
    finally:
        release(scope)
