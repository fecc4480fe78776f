"""A child's side: it keeps the parent's windows open, and leaves its figures for the parent.

A thread of its own does that whenever the parent asks, and otherwise sleeps. Python's `threading`
does not list it, and it takes no signals.
"""

import _socket
import _thread
import contextlib
import dataclasses
import functools
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, final

from pytest_devmem import _native
from pytest_devmem.backends import ensure_tracking
from pytest_devmem.backends.torch import steps
from pytest_devmem.errors import Undecided
from pytest_devmem.measure import op_hooks, runtime, scope, sites
from pytest_devmem.measure.imports import before_import, is_loaded, when_imported
from pytest_devmem.measure.registry import registry
from pytest_devmem.measure.window import Window
from pytest_devmem.model.caveats import Child, Doubt, Unseen
from pytest_devmem.model.devices import CPU, EACH_GPU
from pytest_devmem.model.locations import Location
from pytest_devmem.model.measurement import Leak, Measurement
from pytest_devmem.model.text import printable
from pytest_devmem.processes import calls, exchange, parent
from pytest_devmem.processes.calls import family
from pytest_devmem.processes.exchange import Arrival, Folder, OpenWindow, State

if TYPE_CHECKING:
    from pytest_devmem.card.user_files import Rollback

_SECONDS_TO_DROP_A_RESULT, _SECONDS_TO_ASK, _SECONDS_TO_DIE = 0.05, 10.0, 1.0
_start_thread, _sleep = _thread.start_new_thread, time.sleep  # gevent would replace these.
_follower: "_Follower | None" = None


def start(variable: str) -> None:
    """Called as Python starts, by `pytest_devmem_follow.pth`, if a parent has asked for that."""
    ticket, _, path = variable.partition(":")
    folder = Folder(path)
    state: State | None = folder.get("state", "")
    if state is None or calls.is_helper(sys.orig_argv):
        return
    sites.set_root(state.root)
    if not state.op_hooks:
        op_hooks.turn_off()
    registry.driver_gpus = state.gpus
    if state.runtime.simulated:
        simulate = functools.partial(_simulate, state.runtime)
        before_import("torch", simulate)
        when_imported("cupy", simulate, first=True)
    ensure_tracking()
    calls.install()
    family.joined, family.runtime, family.on_fork = folder, state.runtime, start_forked
    if state.script:
        from pytest_devmem.card.user_files import Protection

        Protection(state.script.file, _refuse_change, Path(folder.path, exchange.FILES_MADE))
        if state.script.steps:
            steps.Counter(state.script.steps)
    _follow(folder, calls.describe(sys.orig_argv), int(ticket))


def start_forked(folder: Folder) -> None:
    """The part of `start` that a forked child has not inherited."""
    _follow(folder, "forked")


def _follow(folder: Folder, name: str, ticket: int = 0) -> None:
    global _follower
    if _follower:
        _follower.socket.close()  # It would make the process that forked seem alive for too long.
    _follower = _Follower(folder, name, ticket)


def _simulate(parents: runtime.Runtime) -> None:
    """Starts the parent's simulation, unless this process has started one of its own."""
    if runtime.current().simulated or not (cards := parents.cards):
        return
    from pytest_devmem.card.start import start_dry_run
    from pytest_devmem.model.cards import find_card

    runtime.inherited = cards
    card = find_card(cards.name) if cards.capacity else None
    if parents.emulated:
        from pytest_devmem.compute.start import start_emulation

        start_emulation(card, cards.capacity, cards.number, cards.world_size, parents.compute_limit)
    else:
        start_dry_run(card, cards.capacity, cards.number, cards.world_size)
    if _follower:
        _follower.guard_files()


def _refuse_change(change: str) -> None:
    where = scope.current().doubt_here("").where
    print(f"devmem: refused to {change} at {where}, in a child process", file=sys.stderr)


def _known_as() -> Iterator[int]:
    yield (pid := os.getpid())
    with contextlib.suppress(OSError):
        while pid := calls.state_and_parent(pid)[1]:
            if "python" in os.path.basename(os.readlink(f"/proc/{pid}/exe")):
                return
            yield pid


@final
class _Mirror:
    """One of the parent's windows, as it is open here."""

    def __init__(self, wanted: OpenWindow, owner: tuple[scope.Scope, int]) -> None:
        self.window = Window(stacks=wanted.stacks, samples=wanted.samples, owner=owner)
        # These are the children that report here, once this process measures for itself too.
        self._children = parent.Watch(stacks=wanted.stacks, for_parent=True)
        self.samples: list[dict[str, Leak]] = []
        self._seen = wanted._replace(paused=False)

    def catch_up(self, wanted: OpenWindow) -> None:
        if wanted.paused != self._seen.paused:
            (self.window.native.pause if wanted.paused else self.window.native.resume)()
        if wanted.sampled != self._seen.sampled:
            self._let_results_go()
            self.samples.append(self.window.sample_leaks())
        self._seen = wanted

    def close(self, *, leaks: bool) -> Measurement:
        if leaks:
            self._let_results_go()
        return parent.close_both(self.window, self._children, leaks=leaks)

    def _let_results_go(self) -> None:
        """A pool's worker sends its result before it drops it, and that is no leak."""
        if any(usage.retained for usage in self.window.snapshot().usages):
            _sleep(_SECONDS_TO_DROP_A_RESULT)


@final
class _Follower:
    """It is the `TestCode` of the one scope that the child has throughout."""

    _files: "Rollback | None" = None

    def __init__(self, folder: Folder, name: str, ticket: int) -> None:
        self._folder, self._name, self._pid = folder, name, os.getpid()
        self._key, self._lock = f"{self._pid}-{os.urandom(8).hex()}", _thread.RLock()
        self._scope = scope.Scope(test=self)
        self._scope.doubt_listeners.append(self._tell_parent)
        self._owner = self._scope, _native.thread_id()
        self._mirrors: dict[int, _Mirror] = {}
        self._state: State | None = None
        self._has_ended, self._signals = False, 0
        scope.enter(self._scope)
        self.socket, address = exchange.socket_for(self._key)
        self.socket.bind(address)
        self.socket.listen()
        # The note comes first, so that the parent cannot open a window that this child misses.
        folder.put("here", self._key, Arrival(self._identity(), (ticket, *_known_as())))
        self._catch_up()
        if runtime.current().simulated:
            self.guard_files()
        family.on_end.insert(0, self._end)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        _start_thread(self._serve, ())
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def place(self) -> Location:
        return sites.here()

    def functions(self) -> tuple[CodeType, ...]:
        return ()

    def _identity(self) -> Child:
        """`multiprocessing` gives a process its name only once that has started."""
        process = getattr(sys.modules.get("multiprocessing.process"), "_current_process", None)
        is_named = (
            process is not None and process.pid == self._pid and process.name != "MainProcess"
        )
        return Child(process.name if process and is_named else self._name, self._pid)

    def guard_files(self) -> None:
        """From now on, a file that a read spoils is put back, as it is for a test."""
        if self._state and not self._state.script:
            from pytest_devmem.card.user_files import Rollback

            self._files = Rollback(self._state.root)
            self._scope.doubt_listeners.append(self._files.note_read)
            self._files.resume()

    def _serve(self) -> None:
        with contextlib.suppress(OSError):  # The program may close every descriptor that it has.
            while True:
                link = _socket.socket(fileno=self.socket._accept()[0])  # type: ignore[attr-defined]
                with contextlib.closing(link), contextlib.suppress(ConnectionError, TimeoutError):
                    link.settimeout(_SECONDS_TO_ASK)
                    self._answer(link.recv(1))
                    link.send(b".", _socket.MSG_NOSIGNAL)

    def _answer(self, question: bytes) -> None:
        with self._lock:
            if self._has_ended:
                return
            self._catch_up()
            if question == exchange.FAREWELL:
                for number, mirror in self._mirrors.items():
                    self._report(number, mirror.window.snapshot(), [])
                self._say_farewell()
                self._signals += 1
                _start_thread(self._outlive, (self._signals,))

    def _outlive(self, signals: int) -> None:
        """A signal need not be the end, and a later crash must not pass for it."""
        _sleep(_SECONDS_TO_DIE)
        with self._lock:
            if signals == self._signals and not self._has_ended:
                self._folder.remove("farewell", self._key)

    def _catch_up(self) -> None:
        before, state = self._state, self._folder.get("state", "")
        if state is None:
            return
        for number in [each for each in self._mirrors if each not in state.windows]:
            mirror = self._mirrors.pop(number)
            self._report(number, mirror.close(leaks=state.leaks), mirror.samples)
        self._state = state
        if before is None or before.scope != state.scope:
            self._begin_test()
        self._scope.trusted, self._scope.emulates = state.trusted, state.emulates
        self._scope.stop_at_read = _stop if state.in_test else None
        for number, wanted in state.windows.items():
            if number not in self._mirrors:
                if self._signals:  # Its farewell has no figures for this window.
                    self._folder.remove("farewell", self._key)
                if before and not self._mirrors:
                    for backend in registry.active:
                        backend.clear_caches()
                    registry.empty_pools()
                self._mirrors[number] = _Mirror(wanted, self._owner)
            self._mirrors[number].catch_up(wanted)

    def _begin_test(self) -> None:
        own = self._scope
        if self._files:
            self._files.undo()
        own.earlier_zeros = own.earlier_zeros or own.given_zeros
        own.doubt, own.given_zeros, own.large_work = None, None, 0
        own.computed = own.computed.of_free_memory()
        own.reads.clear()
        _native.set_in_doubt(own.computed.free_memory is not None)

    def _tell_parent(self, doubt: Doubt) -> None:
        state, own = self._state, self._scope
        if state is None or doubt is not own.doubt or os.getpid() != self._pid:
            return
        goes_on = own.trusted or not state.in_test
        in_child = doubt._replace(detail=f", in a child process{doubt.detail}")
        self._folder.put("doubt", self._key, (state.scope, in_child, goes_on))
        if state.to_wake and not goes_on and self._folder.get("state", ""):
            with contextlib.suppress(OSError):
                os.kill(state.to_wake, exchange.WAKE)

    def _report(self, number: int, found: Measurement, samples: list[dict[str, Leak]]) -> None:
        assert self._state
        others = [name for name in self._state.backends if name not in registry.known]
        reasons = [f"a child has no backend for {name}" for name in others if is_loaded(name)]
        unseen = [Unseen(device, reason) for reason in reasons for device in (CPU, EACH_GPU)]
        found = dataclasses.replace(
            found, unmeasured=(*found.unmeasured, *unseen), child=self._identity()
        )
        is_unseen = any(not each.only for each in found.unmeasured)
        if (
            is_unseen
            or found.children
            or any(usage.allocations or usage.transferred for usage in found.usages)
        ):
            renamed = found.renamed(_parents_names(self._state))
            self._folder.put("report", f"{number}.{self._key}", (renamed, samples))

    def _say_farewell(self) -> None:
        if self._files:
            self._files.undo()
        self._folder.put("farewell", self._key, True)

    def _end(self) -> None:
        """All of this process's memory is about to be freed, so it has no leaks."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if not self._has_ended:
                self._has_ended = True
                for number, mirror in self._mirrors.items():
                    self._report(number, mirror.close(leaks=False), [])
                self._say_farewell()


def _stop(doubt: Doubt) -> None:
    """It is an `Exception`, which pools pass on to the test."""
    __tracebackhide__ = True
    raise Undecided(printable(f"dry run: {doubt}"))


def _parents_names(state: State) -> dict[str, str]:
    """The parent's name for each GPU, where CUDA_VISIBLE_DEVICES has given it another here."""
    own, cards = os.environ.get("CUDA_VISIBLE_DEVICES"), state.runtime.cards
    if own is None or own == state.visible:
        return {}
    sees_all = state.visible is None or (cards and state.visible == cards.real_visible)
    parents = (
        [*map(str, range(state.gpus))]
        if sees_all
        else str(state.visible).replace(" ", "").split(",")
    )
    listed = enumerate(own.replace(" ", "").split(","))
    return {f"GPU:{n}": f"GPU:{parents.index(name)}" for n, name in listed if name in parents}
