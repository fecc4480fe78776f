"""The measured process's side: it tells its children of each window, and gathers their figures.

Nothing is written, and no folder is made, until the first child starts.
"""

import dataclasses
import itertools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import final

from pytest_devmem.measure import op_hooks, runtime, scope, sites
from pytest_devmem.measure.registry import registry
from pytest_devmem.measure.window import Window
from pytest_devmem.model.caveats import Child, Unseen
from pytest_devmem.model.devices import CPU, EACH_GPU
from pytest_devmem.model.measurement import IDLE, Leak, Measurement, Usage
from pytest_devmem.processes import calls, crashes, exchange
from pytest_devmem.processes.calls import family
from pytest_devmem.processes.exchange import Folder, OpenWindow, Script, State

_SECONDS_TO_ARRIVE, _SECONDS_TO_ANSWER, _SECONDS_IF_DEAF = 10.0, 60.0, 0.2
_IDLE_SECONDS = 0.001  # of CPU time
_NEVER_ARRIVED = "it could not be followed: install pytest-devmem for that Python, and omit -S"
_TOO_EARLY = "it was started before measuring began: start it in a fixture"
_CRASHED = "it crashed, or was killed from outside Python, before it could give its figures"
_DEAF = f"it did not give its figures within {_SECONDS_TO_ANSWER:.0f} s"


def _cpu_seconds(pid: int) -> float | None:
    """None once the process has ended."""
    try:
        if calls.state_and_parent(pid)[0] == b"Z":
            return None
        return time.clock_gettime(~pid << 3 | 2)  # This is how Linux numbers a process's clock.
    except OSError:
        return None


@final
class _Children:
    """All that one process knows of its children. Its lock guards it."""

    folder: Folder | None = None
    script: Script | None = None
    to_wake = users = 0

    def __init__(self) -> None:
        self.pid, self.lock = os.getpid(), threading.RLock()
        self.watches: dict[int, Watch] = {}
        self.strangers: dict[Child, str] = {}  # They run unfollowed, for that reason.
        self._here: dict[str, Child] = {}  # by key
        self._arrived: set[int] = set()
        self._deaf: set[str] = set()
        self._state: State | None = None
        self._scope: tuple[weakref.ref[scope.Scope], int] = weakref.ref(scope.root()), 0
        self._started_in = self._scope[0]  # the scope that started the latest child

    def folder_for_child(self) -> Folder:
        with self.lock:
            if self.folder is None:
                import tempfile  # Every child loads this module, and few start another.

                self.folder = Folder(tempfile.mkdtemp(prefix="devmem-"))
                family.on_end.append(self._remove_folder)
            self._write_state(leaks=False)
            self._started_in = self._scope[0]
            return self.folder

    def _remove_folder(self) -> None:
        if self.folder and os.getpid() == self.pid:
            import shutil

            shutil.rmtree(self.folder.path, ignore_errors=True)

    def _write_state(self, *, leaks: bool) -> bool:
        """False if nothing has changed."""
        current = scope.current()
        if self._scope[0]() is not current:
            self._scope = weakref.ref(current), self._scope[1] + 1
        state = State(
            runtime=runtime.current() if runtime.current().simulated else family.runtime,
            gpus=registry.gpu_count(),
            visible=os.environ.get("CUDA_VISIBLE_DEVICES"),
            root=sites.root(),
            op_hooks=op_hooks.enabled(),
            backends=tuple(registry.known),
            script=self.script,
            to_wake=self.to_wake,
            scope=self._scope[1],
            in_test=current.test is not None,
            trusted=current.trusted,
            emulates=current.emulates,
            windows={number: watch.window for number, watch in self.watches.items()},
            leaks=leaks,
        )
        if self.folder is None or state == self._state:
            return False
        self.folder.put("state", "", state)
        self._state = state
        return True

    def _is_alone(self, folder: Folder) -> bool:
        """True if no child is left to read the state, so that later tests need not write it."""
        if self._here or self._started_in() is scope.current():
            return False
        family.started[:] = [pid for pid in family.started if _cpu_seconds(pid) is not None]
        return not (family.started or folder.names("here") or folder.names("expected"))

    def publish(self, *, leaks: bool = False, closing: "Watch | None" = None) -> None:
        """Has every child catch up with this process, and notes those that cannot."""
        with self.lock:
            folder = self.folder
            if folder is None or self._is_alone(folder) or not self._write_state(leaks=leaks):
                return
            affected = [*self.watches.values(), *filter(None, [closing])]
            self._meet_new_children(folder, affected, patient=closing is not None)
            for key, who in list(self._here.items()):
                seconds = _SECONDS_IF_DEAF if key in self._deaf else _SECONDS_TO_ANSWER
                answer = exchange.ask(key, exchange.CATCH_UP, seconds)
                (self._deaf.add if answer is None else self._deaf.discard)(key)
                if not (answer or folder.get("farewell", key)):
                    for watch in affected:
                        watch.missed[who] = _DEAF if answer is None else _CRASHED
                if answer is False:
                    del self._here[key]
                    for kind in ("here", "farewell"):
                        folder.remove(kind, key)

    def _meet_new_children(self, folder: Folder, affected: list["Watch"], *, patient: bool) -> None:
        """If it is `patient`, it waits for those that are still starting."""
        deadline = time.monotonic() + _SECONDS_TO_ARRIVE
        while True:
            # A child that had ended by now has arrived by now, if it ever will.
            expected = {
                int(name): folder.get("expected", name) for name in folder.names("expected")
            }
            running = {pid for pid in expected if pid > 0 and _cpu_seconds(pid) is not None}
            for key in folder.names("here"):
                if key not in self._here:
                    self._here[key], known_as = folder.get("here", key)
                    self._arrived.update(known_as)
            is_late = patient and time.monotonic() > deadline
            for pid, note in expected.items():
                if pid in running and pid not in self._arrived and not is_late:
                    continue
                running.discard(pid)
                folder.remove("expected", pid)
                if note and pid not in self._arrived:
                    self.strangers[note.child] = _NEVER_ARRIVED
                    for watch in affected:
                        watch.missed[note.child] = _NEVER_ARRIVED
                self._arrived.discard(pid)
            if not (patient and running):
                return
            time.sleep(0.005)

    def poll(self) -> None:
        """A child's read counts as this process's own, if it was made for the current scope."""
        if self.folder is None or os.getpid() != self.pid:
            return
        current = scope.current()
        for _, (number, doubt, went_on) in self.folder.take("doubt"):
            if (weakref.ref(current), number) == self._scope or not current.test:
                current.add_doubt(doubt)
                current.given_zeros = current.given_zeros or (doubt.where if went_on else None)


_children: _Children | None = None
_numbers = itertools.count()


def _own() -> _Children:
    """A forked child starts afresh, since its parent's children are not its own."""
    global _children
    if _children is None or _children.pid != os.getpid():
        before, _children = _children, _Children()
        if before:
            _children.users, _children.to_wake = before.users, before.to_wake and os.getpid()
            _children.script = before.script
        runtime.pollers.append(_children.poll)
    return _children


def lead(on_fork: Callable[[Folder], None]) -> Callable[[], None]:
    """Has new children report to this process, until the result is called."""
    children = _own()
    if not children.users:
        calls.install()
        crashes.watch_pools()
        family.own, family.on_fork = children.folder_for_child, on_fork
        if children.folder is None and not family.joined and "multiprocessing" in sys.modules:
            for each in sys.modules["multiprocessing"].active_children():
                children.strangers[Child(each.name, each.pid)] = _TOO_EARLY
    children.users += 1
    pending = [children]

    def stop() -> None:
        if pending:
            pending.pop().users -= 1
            family.own = family.own if children.users else None

    return stop


def _lead_after_a_fork() -> None:
    """A fork that runs a test or a block of its own, as under pytest-forked, is a parent too."""
    if family.own is None and (children := _own()).users:
        family.own = children.folder_for_child


def publish() -> None:
    """Call it when another test has begun, or its markers have been read."""
    _lead_after_a_fork()
    if _children and _children.folder:
        _own().publish()


def wake_at_reads() -> None:
    """This process handles `exchange.WAKE` from now on."""
    _own().to_wake = os.getpid()


def size_script(file: str, steps: int | None) -> Path:
    """Has the children protect the user's files, and count steps. Gives `Protection` its log."""
    _own().script = Script(file, steps)
    return Path(_own().folder_for_child().path, exchange.FILES_MADE)


@final
class Watch:
    """One window in all children, present and future. It is open until `close`.

    Attributes:
        missed: The children whose figures it lacks, each with the reason.
        samples: Once it is closed, the samples of each child that has taken them all.
    """

    is_open = True

    def __init__(self, *, stacks: bool, samples: int = 0, for_parent: bool = False) -> None:
        """A window that is opened `for_parent` leaves that process in charge of new children."""
        if not for_parent:
            _lead_after_a_fork()
        self._children = children = _own()
        self.window, self._number = OpenWindow(stacks, samples), next(_numbers)
        self.missed: dict[Child, str] = {}
        self.samples: dict[Child, list[dict[str, Leak]]] = {}
        self._found: list[Measurement] = []
        self._strangers = {each: _cpu_seconds(each.pid) for each in children.strangers}
        children.watches[self._number] = self
        if children.folder:
            children.publish()
            self.missed.clear()  # What has happened so far was before this window.

    def pause(self, paused: bool) -> None:
        """Pauses or resumes the window."""
        self.window = self.window._replace(paused=paused)
        self._children.publish()

    def sample(self) -> None:
        """Has each child call `Window.sample_leaks`."""
        self.window = self.window._replace(sampled=self.window.sampled + 1)
        self._children.publish()

    def close(self, *, leaks: bool) -> None:
        """Ends the window, and gathers the figures."""
        children, self.is_open = self._children, False
        del children.watches[self._number]
        if not (children.folder or self._strangers) or children.pid != os.getpid():
            return
        children.publish(leaks=leaks or bool(self.window.samples), closing=self)
        for who, before in self._strangers.items():
            now = _cpu_seconds(who.pid)
            if before is None:
                children.strangers.pop(who, None)
            elif now is None or now - before > _IDLE_SECONDS:
                self.missed[who] = children.strangers.get(who, _NEVER_ARRIVED)
        reports = children.folder.take("report", f"{self._number}.") if children.folder else ()
        for _, (measurement, samples) in reports:
            self._found += [measurement, *measurement.children]
            if samples and len(samples) == self.window.samples:
                self.samples[measurement.child] = samples

    @property
    def saw_a_child(self) -> bool:
        """Ask it once it is closed."""
        return bool(self._found or self.missed)

    def measurements(self, own: Measurement) -> tuple[Measurement, ...]:
        """The children's, as parts of this process's `own` measurement of the window."""
        if not self.saw_a_child:
            return ()
        unmeasured = Usage(CPU, "unmeasured", peak_high=None)
        missed = [
            Measurement((unmeasured,), (CPU,), IDLE, unmeasured=_unseen(who, why), child=who)
            for who, why in self.missed.items()
        ]
        return tuple(
            dataclasses.replace(
                each,
                label=own.label,
                gpus=own.gpus,
                judged=own.judged if own.device_named else each.judged,
                device_named=own.device_named,
                children=(),
            )
            for each in (*self._found, *missed)
        )


def _unseen(who: Child, why: str) -> tuple[Unseen, ...]:
    reason = f"a Python child ({who.name}) was not measured, as {why}"
    return Unseen(CPU, reason), Unseen(EACH_GPU, reason)


def stop_both(window: Window, children: Watch | None, *, leaks: bool) -> None:
    """Stops a window here and in the children."""
    try:
        if children and children.is_open:  # A child's read counts for this process too.
            children.close(leaks=leaks)
    finally:
        window.stop(leaks=leaks)


def close_both(
    window: Window,
    children: Watch | None,
    device: str | None = None,
    *,
    leaks: bool,
) -> Measurement:
    """Closes a window here and in the children, and gives it with their measurements."""
    stop_both(window, children, leaks=leaks)
    own = window.close(device)
    found = children.measurements(own) if children else ()
    return dataclasses.replace(own, children=found) if found else own
