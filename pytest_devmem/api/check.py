"""The one check of a window: it is closed, judged, blamed, advised and cautioned here.

Markers, `with` blocks, growth checks and baselines differ only in the budgets that they bring.
"""

import dataclasses
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, final

from pytest_devmem.backends.ops import names_of
from pytest_devmem.collector import no_collection
from pytest_devmem.errors import DevmemWarning, Undecided
from pytest_devmem.judge import cautions, messages
from pytest_devmem.judge.budgets import judge_each
from pytest_devmem.measure import room
from pytest_devmem.measure.explain.cycles import blame
from pytest_devmem.measure.registry import registry
from pytest_devmem.measure.scope import Scope
from pytest_devmem.measure.usages import Detail
from pytest_devmem.measure.window import PlainFigures, Window
from pytest_devmem.model.budgets import Budget, Verdict
from pytest_devmem.model.devices import CPU, EACH_GPU, AbsentDevice
from pytest_devmem.model.locations import Location
from pytest_devmem.model.measurement import Measurement
from pytest_devmem.model.text import printable
from pytest_devmem.processes import parent

if TYPE_CHECKING:
    from pytest_devmem.profiler.profile import Profile
    from pytest_devmem.profiler.session import DeviceProfilerSession

Judge = Callable[[Measurement], Iterable[Verdict]]


def start_profile(**options: Any) -> "DeviceProfilerSession":
    """Starts a session. The profiler is a large part of the package, and few runs load it."""
    from pytest_devmem.profiler.session import DeviceProfilerSession

    return DeviceProfilerSession.create(**options)


def _reraise(error: AbsentDevice) -> NoReturn:
    raise error


def _print_progress(line: str) -> None:
    print(f"devmem: {line}", file=sys.stderr, flush=True)


class Policy(NamedTuple):
    """How budgets are applied. The defaults are those of a script; the fixture has the suite's."""

    device: str | None = None  # for budgets that name none
    advise: bool = False
    in_test: bool = False  # An undecided verdict then waits for the test's end.
    on_absent: Callable[[AbsentDevice], NoReturn] = _reraise
    progress: Callable[[str], object] = _print_progress

    def require(self, device: str | None, budgets: Iterable[Budget] = ()) -> None:
        """Calls `on_absent` unless the device, by default the suite's, and each card exist."""
        __tracebackhide__ = True
        try:
            for budget in budgets:
                if budget.kind == "fits":
                    room.require(budget)
                    registry.expand(EACH_GPU)
            if name := device or self.device:
                registry.expand(name)
            return
        except AbsentDevice as error:
            absent = error
        self.on_absent(absent)

    def settle(
        self, scope: Scope, verdicts: list[Verdict], where: Location, *, raising: bool = False
    ) -> None:
        """Ends a block with an exception, a warning, or a debt for the test's end.

        If the block is `raising` an exception of its own in a test, that one goes first.
        """
        __tracebackhide__ = True
        verdicts = self.cautioned(verdicts)
        scope.verdicts += verdicts
        failed = [verdict for verdict in verdicts if verdict.fails]
        undecided = any(verdict.outcome == "undecided" for verdict in verdicts)
        # With no test around it, nothing would tell of the breach if that exception is caught.
        if failed and not (raising and scope.test):
            raise scope.follow(messages.failure_of(failed), failed)
        if self.in_test or failed or threading.get_ident() != scope.thread:
            scope.unanswered += verdicts
        if raising:
            return
        if undecided and not self.in_test:
            raise Undecided(messages.skip_reason(verdicts, scope.doubt))
        warn(verdicts, where)

    def cautioned(self, verdicts: Sequence[Verdict]) -> list[Verdict]:
        """Marks the budgets that held, but may not check what their author meant."""
        on_host = {verdict.budget.kind for verdict in verdicts if verdict.device == CPU}

        def marked(verdict: Verdict) -> Verdict:
            found = [cautions.saw_nothing(verdict)]
            if not self.device and verdict.budget.kind not in on_host:
                found.append(cautions.missed_the_host(verdict))
            return verdict._replace(cautions=tuple(filter(None, found))) if any(found) else verdict

        return [*map(marked, verdicts)]


def warn(verdicts: Iterable[Verdict], where: Location) -> None:
    """Gives a warning for each of the verdicts' cautions."""
    __tracebackhide__ = True
    for text in dict.fromkeys(text for verdict in verdicts for text in verdict.cautions):
        warnings.warn_explicit(text, DevmemWarning, where.file, where.line)


def _with_op_checked(verdict: Verdict) -> Verdict:
    """A budget on an op that did not run holds, but only if an op could have had that name."""
    op, measurement = verdict.budget.op, verdict.measurement
    if op is None or verdict.outcome != "held" or measurement.child:
        return verdict
    usages = [usage for process in measurement.processes for usage in process.usages]
    seen = sorted({each.name for usage in usages for each in usage.ops})
    if op in seen:
        return verdict
    names = names_of(op)
    if aliases := sorted(names.intersection(seen)):
        problem = f"the calls of {op!r} count as the op {aliases[0]!r}: use that name"
    elif op not in names:
        problem = f"no loaded library has an op {op!r}; those seen are: {', '.join(seen) or 'none'}"
    else:
        return verdict
    return verdict._replace(outcome="undecided", unmeasured=printable(problem))


@final
class Check:
    """A window with its budgets. It is open from now until `close`.

    Where two `budgets` of a kind bound the same device, the first counts. `device` is that of the
    budgets that name none. With `children`, the same window is opened in each child process. The
    other keywords are those of `Window`.
    """

    measurement: Measurement  # It exists once the check is closed.
    profile: "Profile | None" = None
    profiles_only_the_call = False  # It was given the call phase's `profile`.
    _session: "DeviceProfilerSession | None" = None
    _room: room.Room | None = None
    _free_gaps: Callable[[], None] | None = None

    def __init__(
        self,
        policy: Policy,
        label: str,
        budgets: Sequence[Budget] = (),
        device: str | None = None,
        *,
        stacks: bool = True,
        curve: bool = False,
        costs: bool = True,
        samples: int = 0,
        children: bool = True,
    ) -> None:
        self._policy, self.budgets, self._device = policy, budgets, device
        if budgets:
            self._prepare_the_pools([each for each in budgets if not each.opts_out])
        self.children = parent.Watch(stacks=stacks, samples=samples) if children else None
        self.window = Window(
            label, curve=curve, charted=bool(budgets), stacks=stacks, costs=costs, samples=samples
        )

    def _prepare_the_pools(self, budgets: Sequence[Budget]) -> None:
        if fits := next((each for each in budgets if each.kind == "fits"), None):
            self._room = room.Room(fits)
        if any(each.kind == "max_reserved" for each in budgets):
            # Under `fits`, the gaps between older blocks are memory that the job may need.
            registry.empty_pools()
            self._free_gaps = None if room.is_limited() else registry.fill_pools()

    def pause(self, paused: bool) -> None:
        """What is allocated while the window is paused does not count in it."""
        (self.window.native.pause if paused else self.window.native.resume)()
        if self.children:
            self.children.pause(paused)
        if self._room:
            self._room.pause(paused)

    def start_profile(self, *, device_timing: bool = False) -> None:
        """Profiles the rest of the window, which advice needs."""
        self._session = start_profile(device_timing=device_timing)

    def breached(self) -> bool:
        """True if the open window is over a limit already. Only a leak can still shrink."""
        lasting = [budget for budget in self.budgets if budget.kind not in ("max_leak", "fits")]
        so_far = self.window.snapshot(self._device)
        return any(verdict.over_limit for verdict in judge_each(lasting, so_far))

    def may_be_leaking(self) -> bool:
        """True if the open window holds more than a `max_leak` allows, on any device."""
        limits = [each.limit or 0 for each in self.budgets if each.kind == "max_leak"]
        usages = self.window.snapshot().usages if limits else ()
        return any(usage.retained > limit for usage in usages for limit in limits)

    def stop(self) -> PlainFigures | None:
        """Ends the window of a check with no budget. If that gives figures, `close` can wait."""
        if self._session:
            self._session.stop()
        parent.stop_both(self.window, self.children, leaks=False)
        return None if self.children and self.children.saw_a_child else self.window.plain_figures

    def drop_profile(self) -> None:
        """Call it after `stop`. The check then has no `profile`."""
        self._session = None

    def close(
        self,
        also: Judge | None = None,
        *,
        raised: bool = False,
        error: BaseException | None = None,
        leaks: bool = False,
        detail: Detail = Detail.LINES,
    ) -> list[Verdict]:
        """Ends the window, and gives the verdicts of its budgets with their causes and advice.

        `also` adds verdicts whose limits depend on the figures, and `leaks` says that it needs
        those too. If the code `raised`, the traceback keeps everything alive, so no leak is judged.
        Its `error` tells a `fits` whether it ran out of memory.
        """
        if detail is not Detail.LINES:  # Only a check that has been stopped, and cannot fail.
            self.measurement = self.window.close(self._device, detail=detail)
            return [*also(self.measurement)] if also else []
        budgets = [each for each in self.budgets if not (raised and each.kind == "max_leak")]
        if self._room:
            budgets = [self._room.budget if each.kind == "fits" else each for each in budgets]
        leaks = leaks or any(each.kind == "max_leak" and not each.opts_out for each in budgets)
        with no_collection():
            if self._session:
                self.profile, self._session = self._session.collect_data(), None
            self.measurement = self._close_windows(error, leaks=leaks)
            verdicts = (
                [*map(_with_op_checked, judge_each(budgets, self.measurement))] if budgets else []
            )
            verdicts += also(self.measurement) if also else ()
            return [*map(self._advised, blame(verdicts, self.window))] if verdicts else []

    def _close_windows(self, error: BaseException | None, *, leaks: bool) -> Measurement:
        try:
            found = parent.close_both(self.window, self.children, self._device, leaks=leaks)
            if self._room:
                return dataclasses.replace(found, occupied=self._room.close(found, error))
            return found
        finally:
            if self._room:
                self._room.release()
            if self._free_gaps:
                self._free_gaps()

    def discard(self) -> None:
        """Ends the window with no verdict, after an exception that says all there is to say."""
        self.budgets = ()
        self.close()

    def _advised(self, verdict: Verdict) -> Verdict:
        if verdict.budget.kind != "max_peak" or not verdict.over_limit or verdict.measurement.child:
            return verdict
        if not self._policy.advise:
            hint = "--devmem-advise says what to change" if self._policy.in_test else ""
            return verdict._replace(advice=hint)
        if self.profile is None:
            return verdict._replace(advice="no advice: a test's setup is not profiled")
        found = [str(item) for item in self.profile.advice_for(verdict.device)]
        lines = found or self.profile.why_no_advice(verdict.device).splitlines()
        head = "advice:" if found else "no advice:"
        if self.profiles_only_the_call:
            head = f"{head[:-1]} on the call, without its fixtures:"
        return verdict._replace(advice="\n".join([head, *(f"  {line}" for line in lines)]))
