"""One run of one test: its scope, its checks from setup to teardown, and its result."""

import contextlib
import functools
import gc
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, final

import pytest

from pytest_devmem import _native
from pytest_devmem.api.check import Check
from pytest_devmem.collector import no_collection
from pytest_devmem.errors import FileRefused, is_out_of_memory
from pytest_devmem.judge.budgets import applying
from pytest_devmem.judge.endings import Circumstances
from pytest_devmem.measure import room, runtime, scope, sites, steady, stops
from pytest_devmem.measure.backend import Settings
from pytest_devmem.measure.explain import out_of_memory
from pytest_devmem.measure.explain.leaks import release_frames
from pytest_devmem.measure.explain.out_of_memory import Refusal
from pytest_devmem.measure.registry import gpus_ever_used, registry
from pytest_devmem.measure.usages import Detail
from pytest_devmem.measure.window import PlainFigures
from pytest_devmem.model.budgets import Budget, Verdict
from pytest_devmem.model.caveats import Doubt
from pytest_devmem.model.devices import CPU
from pytest_devmem.model.measurement import Measurement
from pytest_devmem.model.results import (
    NO_MEMORY,
    AdviceResult,
    BaselineResult,
    BudgetResult,
    CallFigures,
    ProcessResult,
    Stop,
    TestResult,
    WindowResult,
)
from pytest_devmem.model.summaries import (
    budget_results,
    device_result,
    device_results,
    largest_children,
    listed_children,
    unjudged_result,
    window_results,
)
from pytest_devmem.model.text import printable
from pytest_devmem.plugin import markers
from pytest_devmem.plugin.markers import SetupError
from pytest_devmem.plugin.suite import ItemCode, Suite

if TYPE_CHECKING:
    from pytest_devmem.model.tolerance import Tolerance
    from pytest_devmem.profiler.profile import Profile

_DEFAULTS, _NOT_CALLED = Settings(), CallFigures({})
_LEAST_TO_ADVISE = 1 << 20  # for a test that has no budget, and has not grown


@final
class Attempt:
    """Its scope is current from the moment that it is made until `end`.

    Most tests have no marker, so each step does nothing until something asks for it.
    """

    declared: list[markers.Declaration] = []  # noqa: RUF012
    debug: frozenset[str] = frozenset()
    blocks_of_fixtures: tuple[scope.OpenBudget, ...] = ()  # those that were open as the call began
    called = False
    passed = False  # of the call phase
    setup_check: Check | None = None  # for `include_setup`; it stays open until the call ends
    fixtures_check: Check | None = None  # for the baseline; it ends as the call begins
    call_check: Check | None = None
    notes: tuple[str, ...] = ()  # for the end of the run
    waiting: PlainFigures | None = None  # It is set until `result` has closed the call's check.
    _stopped: Check | None = None  # that check
    _fixtures: Check | None = None  # It has been stopped.
    _fixtures_peak: int | None = 0  # None if their check could not wait, and so is closed
    _fixtures_began = False
    _tolerance: "Tolerance | None" = None
    _exempt = False
    _release_collector: Callable[[], None] | None = None
    _marks_seen = 0
    _refusal: Refusal | None = None  # the last one
    _failure: BaseException | None = None
    _first_doubt: Stop | None = None
    _before_doubt: Measurement | None = None  # the call phase's figures at that moment
    _call: Measurement | None = None
    _figures = _NOT_CALLED
    _comparison: BaselineResult | None = None

    def __init__(self, item: pytest.Item, suite: Suite) -> None:
        options = suite.options
        self.item, self.code, self._suite, self._options = item, ItemCode(item), suite, options
        self.verdicts: list[Verdict] = []  # of the markers and of the baseline
        self.measured = options.measures_all
        self._uses_fixture = "devmem" in getattr(item, "fixturenames", ())
        self._extras: dict[str, Any] = {}  # fields of the result that few tests have
        self._cache_marks: list[Callable[[], None]] | None = None
        self._guarded: list[_native.Window] = []  # the windows whose figures a baseline keeps
        self._free_before: dict[str, int] = {}
        self.scope = scope.Scope(trusted=options.trust_estimates, test=self.code)
        self.scope.threads_left_by = suite.note_threads("")
        if options.dry_run:
            self.scope.doubt_listeners.append(self._note_doubt)
        scope.enter(self.scope)

    def end(self) -> None:
        """Undoes what the attempt has set up, however far it came."""
        self.abandon()
        if self._failure is not None:  # A plugin may keep it, and its arrays would fill the card.
            release_frames(self._failure)
            self._failure = None
        for drop_new_arrays in reversed(self._cache_marks or ()):
            drop_new_arrays()
        if self._guarded:
            self._suite.function_caches.empty(self._guarded)
        self._suite.note_threads(self.item.nodeid)
        self.scope.doubt_listeners.clear()
        scope.leave(self.scope)
        if registry.settings != _DEFAULTS:
            registry.configure(_DEFAULTS)

    def abandon(self) -> None:
        """Closes what a failed setup or an interrupt left open."""
        if self.call_check or self.fixtures_check or self.setup_check:
            for check in filter(None, (self.call_check, self.fixtures_check, self.setup_check)):
                check.discard()
            self.call_check = self.fixtures_check = self.setup_check = None
        if self._release_collector:
            self._end_guard()

    @property
    def circumstances(self) -> Circumstances:
        """What the judge needs to know of the simulation."""
        current = self.scope
        simulated = runtime.current().simulated
        return Circumstances(simulated, current.trusted, current.doubt, current.guessed_valid)

    @property
    def has_budget(self) -> bool:
        """True if a marker or the suite's setting bounds the test."""
        return bool(self.declared) and not all(each.budget.opts_out for each in self.declared)

    def count_unjudged(self, *, skipped_by_us: bool) -> int:
        """How many of the test's budgets have no verdict, now that it is being skipped."""
        blocks = sum(verdict.outcome == "undecided" for verdict in self.scope.verdicts)
        if not skipped_by_us:  # The suite's default is no reason to overrule a test's own skip.
            return blocks + markers.count_budgets(self.item)
        ran_whole = self._call is not None and self._figures.until is None
        if ran_whole:
            return blocks + sum(
                verdict.outcome == "undecided" and verdict.budget.kind != "baseline"
                for verdict in self.verdicts
            )
        declared = sum(not declaration.budget.opts_out for declaration in self.declared)
        # The test may not have come to its blocks, so the fixture stands for one.
        return declared + max(blocks, self._uses_fixture)

    @property
    def wants_setup(self) -> bool:
        """True if a budget includes the test's function-scoped fixtures."""
        return any(declaration.include_setup for declaration in self.declared)

    @property
    def has_new_markers(self) -> bool:
        """True if something has added a marker since they were read."""
        return self._count_marks() != self._marks_seen

    def _count_marks(self) -> int:
        return sum(mark.name in markers.HELP for mark in self.item.iter_markers())

    def before_setup(self) -> None:
        """Reads the markers, if anything asks for more than the defaults."""
        __tracebackhide__ = True
        if registry.may_see_gpus:
            self._suite.garbage.sweep()
        if self._options.declares_for_all or self._uses_fixture or markers.has_marker(self.item):
            self._declare()
        if self.measured and registry.may_see_gpus:
            # A fixture's array could otherwise pin a large segment that an earlier test has cached.
            registry.empty_pools()

    def after_setup(self) -> None:
        """Reads the markers that fixtures have added, and calls the callable limits."""
        __tracebackhide__ = True
        if self.has_new_markers:
            wanted = self.wants_setup
            self._declare()
            if self.wants_setup and not wanted:
                raise SetupError("include_setup: a fixture added this marker too late")
        try:
            self.declared = [markers.with_values(self.item, each) for each in self.declared]
        except markers.BadMarker as error:
            if self.scope.doubt and not self.scope.trusted:
                raise  # It may have divided by a zero that a thread read.
            raise SetupError(str(error)) from None

    def use_fixture(self) -> None:
        """The `devmem` fixture is being made, perhaps by name while the test runs."""
        if not self._uses_fixture:
            self._uses_fixture = True
            self._choose_allocator()

    def _declare(self) -> None:
        __tracebackhide__ = True
        self._marks_seen = self._count_marks()
        try:
            self.declared = markers.declarations(self.item, self._options)
            self.debug = markers.debug_modes(self.item, self._options)
            self._tolerance = markers.tolerance(self.item)
            self._exempt = markers.is_exempt(self.item)
            self.scope.trusted = markers.trusts_estimates(self.item, self._options)
            self.scope.emulates = markers.emulates(self.item) or not self._options.emulate
        except markers.BadMarker as error:
            raise SetupError(str(error)) from None
        for declaration in self.declared:
            if not declaration.budget.opts_out:
                self._suite.policy.require(declaration.budget.device, [declaration.budget])
        self._choose_allocator()

    def _choose_allocator(self) -> None:
        self.measured = bool(self.measured or self.declared or self._uses_fixture or self.debug)
        if not self.measured:
            return
        budgets = (declaration.budget for declaration in self.declared)
        has_marker = any(not (budget.suite_wide or budget.opts_out) for budget in budgets)
        chosen = self._options.allocator
        bfc = chosen == "bfc" if chosen else self._uses_fixture or has_marker
        debug = self.debug if self.scope.computes else frozenset()
        if bfc or debug:
            registry.configure(Settings(bfc, "guard" in debug, "nan" in debug))

    def _budgets(self, *, of_setup: bool) -> list[Budget]:
        """The budgets of one window. The others bound nothing there, but keep their precedence."""
        budgets = []
        for declaration in self.declared:
            in_setup = declaration.include_setup and (of_setup or self.setup_check is not None)
            budget = declaration.budget
            applies = in_setup == of_setup
            budgets.append(budget if applies else budget._replace(limit=None, at_least=None))
        return budgets

    def _settle(self) -> None:
        """Removes what earlier tests could add to a figure that is judged or stored."""
        if self.declared or self._uses_fixture or self._suite.baselines:
            # pytest drops the last failure, and so its arrays, only once our window is open.
            if steady.forget_last_failure():
                gc.collect()
            registry.settle()
        if registry.may_see_gpus:
            registry.empty_pools()

    def _mark_caches(self) -> None:
        """What the libraries cache from now on is dropped when the attempt ends."""
        baselines = self._suite.baselines
        if self._cache_marks is None and baselines and baselines.isolates_caches:
            self._cache_marks = [*filter(None, [each.mark_caches() for each in registry.active])]

    def _begin_guard(self, check: Check) -> None:
        """A budget bounds what the program takes by itself, so its collector is left alone."""
        if self._suite.steadies and not self._exempt:
            self._guarded.append(check.window.native)
            if not (self.has_budget or self._uses_fixture):
                self._release_collector = steady.hold_collector(check.window.native)

    def _end_guard(self) -> None:
        if release := self._release_collector:
            self._release_collector = None
            release()

    def open_setup(self) -> None:
        """Begins the windows that cover the function-scoped fixtures, before the first of them."""
        suite, device = self._suite, self._suite.default_device()
        if self._fixtures_began or not (suite.steadies or self.wants_setup):
            return
        self._fixtures_began = True
        self._settle()
        if self.wants_setup:
            budgets = self._budgets(of_setup=True)
            self.setup_check = Check(suite.policy, "setup and call", budgets, device)
        if suite.steadies:
            self._mark_caches()
            stacks = self._options.records_all_stacks
            self.fixtures_check = Check(
                suite.policy, "fixtures", stacks=stacks, costs=False, children=False
            )
            self._begin_guard(self.fixtures_check)

    def close_setup(self, own: BaseException | None = None) -> None:
        """Judges the budgets that include the setup, save those whose limit was never called."""
        if check := self.setup_check:
            self.declared = [each for each in self.declared if not each.pending]
            check.budgets, self.setup_check = self._budgets(of_setup=True), None
            self.verdicts += check.close(raised=own is not None, error=own)
            self.scope.windows.append(check.measurement)

    def open_call(self, *, has_listeners: bool) -> None:
        """Begins the call phase. With `has_listeners`, a hook is given its whole measurement."""
        suite, options = self._suite, self._options
        self.called, self.blocks_of_fixtures = True, (*self.scope.open_budgets,)
        if check := self.fixtures_check:
            self._fixtures, self.fixtures_check = check, None
            plain = check.stop()
            self._fixtures_peak = plain.peak if plain else None
            if plain is None:
                check.close()
            self._end_guard()
        self._mark_caches()
        if not self.measured:
            return
        if options.shows_figures and registry.may_see_gpus and not options.dry_run:
            self._free_before = registry.free_outside_pools()
        if self.setup_check is None:
            self._settle()
        _native.reset_all_stats()
        self.call_check = Check(
            suite.policy,
            "call",
            self._budgets(of_setup=False) if self.declared else (),
            suite.default_device(),
            stacks=options.records_all_stacks or self.has_budget,
            curve=options.keeps_curves,
            costs=options.keeps_curves or has_listeners,
        )
        self._begin_guard(self.call_check)
        if options.profile or options.advise:
            self.call_check.start_profile(device_timing=bool(options.profile))

    def note_refusal(self, request: _native.GuessRow, library: str) -> None:
        """Keeps what was live as an allocator refused a request, in case the test fails of it."""
        if self.call_check or self.setup_check:
            self._refusal = out_of_memory.describe(request, library)

    def _note_doubt(self, doubt: Doubt) -> None:
        """The test may catch its stop, or run on. What it allocates then guards nothing."""
        if self._first_doubt is None and self.measured and not self._call:
            self._first_doubt = stops.at_doubt(doubt)
            if check := self.call_check:
                self._before_doubt = check.window.snapshot()

    def _can_wait(self, check: Check) -> bool:
        """Stops the check of a passing test with no marker. True if nothing can come of closing it.

        That work is then done for many tests in a row, which is several times as fast.
        """
        plain, options, baselines = check.stop(), self._options, self._suite.baselines
        if plain is None or self._fixtures_peak is None or self.scope.windows:
            return False
        if options.profile or (options.advise and plain.peak >= _LEAST_TO_ADVISE):
            return False
        peaks = plain.peak, self._fixtures_peak
        if options.compare and baselines and not baselines.cannot_fail(self.item, *peaks):
            return False
        if options.advise and options.keeps_curves and plain.peak:
            self._extras["no_advice"] = {CPU: "the peak is under 1 MiB, and has no budget"}
        check.drop_profile()
        self.waiting, self._stopped = plain, check
        return True

    def close_call(self, own: BaseException | None, *, has_listeners: bool) -> Measurement | None:
        """Ends the call phase, in which the test raised `own`. None if it has no figures yet."""
        self._failure = own if isinstance(own, Exception) and gpus_ever_used() else None
        if (check := self.call_check) is None:
            return None
        self.call_check = None
        is_unmarked = not (self._marks_seen or self.declared or self._uses_fixture or self.debug)
        if own is None and is_unmarked and not has_listeners:
            with no_collection():  # It could free the evidence of a cycle.
                if self._can_wait(check):
                    self._end_guard()
                    return None
                return self._close_call(check, None)
        return self._close_call(check, own)

    def _close_call(self, check: Check, own: BaseException | None) -> Measurement:
        histories = out_of_memory.histories(check.window) if is_out_of_memory(own) else None
        compare = functools.partial(self._compare, own)
        self.verdicts += check.close(compare, raised=own is not None, error=own)
        if self.setup_check:
            self.setup_check.profile, self.setup_check.profiles_only_the_call = check.profile, True
            self.close_setup(own)
        if self.declared:
            self.verdicts = self._suite.policy.cautioned(self.verdicts)
        self._end_guard()
        self._call = call = check.measurement
        if own is not None and histories is not None:
            self.diagnose(out_of_memory.note(own, self._refusal, call, histories))
        if self._free_before:
            free, before = registry.free_outside_pools(), self._free_before
            self._extras["outside"] = {d: max(0, before[d] - free[d]) for d in before if d in free}
        if check.profile:
            self._keep(check.profile, call)
        return call

    def diagnose(self, note: str | None, phase: str = "call") -> None:
        """Adds an explanation, if there is one, to the test's own failure."""
        if note:
            self._extras["diagnosis"] = note
            self.item.add_report_section(phase, "devmem", note)

    def setup_failed(self, error: BaseException) -> None:
        """A fixture that runs out of the memory of a `fits` has broken that budget."""
        if (check := self.setup_check) and room.ran_out(error):
            histories = out_of_memory.histories(check.window)
            self.close_setup(error)
            self.verdicts = [verdict for verdict in self.verdicts if verdict.outcome != "held"]
            note = out_of_memory.note(error, self._refusal, check.measurement, histories)
            self.diagnose(note, "setup")

    def _compare(self, own: BaseException | None, call: Measurement) -> list[Verdict]:
        """Works out the figures that a baseline keeps, and compares them."""
        declared = [declaration.budget for declaration in self.declared]
        named = [device for _, device in applying(declared, call)]
        children = largest_children(call)
        devices = device_results(call, [*named, *children])
        unseen = (each for child in call.children for each in child.unmeasured if not each.only)
        unfollowed = tuple(sorted({each.reason for each in unseen}))
        unmeasured = tuple(sorted({each.reason for each in call.unmeasured if not each.only}))
        allocated = any(usage.total for usage in devices.values())
        is_idle = not (named or unmeasured or allocated or call.children)
        read = self._first_read({name: usage.total for name, usage in devices.items()})
        until, trusted_read = (None, read) if self.scope.trusted else (read, None)
        if own is not None and until is None:
            until = stops.at_exception(own, self.code.place())
        fixtures = None
        if self._suite.steadies:
            if self._fixtures and self._fixtures_peak:
                self._fixtures.close()
            check = None if self._fixtures_peak == 0 else self._fixtures
            usages = check.measurement.usages if check else ()
            fixtures = {usage.device: device_result(usage) for usage in usages if usage.peak}
        self._figures = CallFigures(
            devices,
            unmeasured,
            until,
            trusted_read,
            is_idle,
            fixtures,
            self._exempt,
            children,
            unfollowed,
        )
        return self._against_baseline(call)

    def _against_baseline(self, call: Measurement | None) -> list[Verdict]:
        if not (self._options.compare and self._suite.baselines):
            return []
        self._comparison, verdicts = self._suite.baselines.compare(
            self.item, self._figures, call, self._tolerance
        )
        return verdicts

    def _first_read(self, totals: dict[str, int]) -> Stop | None:
        """It carries figures of its own only where the call phase's `totals` rose after it."""
        stop, before = self._first_doubt, self._before_doubt
        if stop is None:
            return None
        earlier = {usage.device: usage.total for usage in before.usages} if before else {}
        if all(total == earlier.get(device, 0) for device, total in totals.items()):
            return stop
        devices = device_results(before) if before else {CPU: NO_MEMORY}
        return Stop(stop.kind, stop.line, stop.place, devices)

    def _keep(self, profile: "Profile", call: Measurement) -> None:
        """Takes what is wanted of a profile, which is too large to be kept."""
        from pytest_devmem.profiler.files import save_profile

        options = self._options
        if options.advise and options.keeps_curves:
            shown = dict.fromkeys([*call.judged, *(verdict.device for verdict in self.verdicts)])
            used = [device for device in shown if call.on(device).peak]
            self._extras["advice"] = tuple(
                AdviceResult(
                    kind=item.kind,
                    file=sites.short_path(item.file),
                    line=item.line,
                    peak_after=item.peak_after,
                    text=str(item),
                    device=device,
                )
                for device in used
                for item in profile.advice_for(device)
            )
            self._extras["no_advice"] = {d: why for d in used if (why := profile.why_no_advice(d))}
        if options.profile:
            try:
                save_profile(profile, options.profile, self.item.nodeid)
            except FileRefused as error:
                self.notes += (str(error),)

    def result(self, detail: Detail = Detail.LINES) -> TestResult:
        """The test's result, but for pytest's own outcome. Blocks can end as late as teardown.

        `detail` applies only to an attempt that is `waiting`.
        """
        if check := self._stopped:
            self.waiting = self._stopped = None
            self.verdicts += check.close(functools.partial(self._compare, None), detail=detail)
            self._call = check.measurement
            assert not any(verdict.fails for verdict in self.verdicts), self.item.nodeid
        current, call = self.scope, self._call
        doubt = call.doubt if call else None
        if call is None:
            if self._first_doubt and not current.trusted:
                self._figures, doubt = CallFigures({}, until=self._first_doubt), current.doubt
            self._against_baseline(None)
        budgets: tuple[BudgetResult, ...] = ()
        windows: tuple[WindowResult, ...] = ()
        if self.verdicts or current.windows or (call and call.children):
            verdicts, own = [*self.verdicts, *current.verdicts], current.windows
            listed = [*own, *listed_children([call, *own] if call else own, verdicts)]
            budgets = budget_results(self.verdicts, listed)
            budgets += budget_results(current.verdicts, listed, of_blocks=True)
            windows = window_results(listed, verdicts)
        if self.declared or not self.called:
            budgets += self._unjudged()
        figures = self._figures
        return TestResult(
            nodeid=self.item.nodeid,
            outcome="passed",
            budgets=budgets,
            devices=figures.devices,
            windows=windows,
            judged=call.judged if call else (),
            doubt=printable(str(doubt)) if doubt else None,
            assumptions=tuple([printable(str(each)) for each in call.assumptions]) if call else (),
            unmeasured=figures.unmeasured,
            baseline=self._comparison,
            notes=(*self.notes, *self._blind_spots(has_budgets=bool(budgets))),
            until=figures.until,
            trusted_read=figures.trusted_read,
            process=_process(os.getpid()),
            fixtures=figures.fixtures,
            exempt=self._exempt,
            children=figures.children,
            unfollowed=figures.unfollowed,
            **self._extras,
        )

    def _unjudged(self) -> tuple[BudgetResult, ...]:
        """The declared budgets that have no verdict, which a report must not pass over."""
        declared, current = self.declared, self.scope
        if not declared and markers.has_marker(self.item):  # A mark skipped it before it began.
            with contextlib.suppress(markers.BadMarker):
                declared = markers.declarations(self.item, self._options)
        judged = {(verdict.budget.kind, verdict.budget.op) for verdict in self.verdicts}
        doubt = None if current.trusted else current.doubt
        why = "the test raised an exception" if self.called else "the test did not run"
        return tuple(
            unjudged_result(budget._replace(limit=None) if pending else budget, doubt, why)
            for budget, _, _, pending in declared
            if not (budget.opts_out or (budget.kind, budget.op) in judged)
            if doubt or not budget.suite_wide
        )

    def _blind_spots(self, *, has_budgets: bool) -> list[str]:
        notes = [
            f"{name} is loaded, and the memory that it allocates is not counted in any budget"
            for name in (registry.untracked_libraries() if has_budgets else ())
        ]
        if self.debug and not self.scope.computes:
            notes.append("the debug allocators cannot check anything in a dry run")
        elif self.debug and self.scope.computed.left_out:
            notes.append("the debug allocators did not check kernels past --devmem-emulate-limit")
        return notes


@functools.cache
def _process(pid: int) -> ProcessResult:
    return ProcessResult(os.environ.get("PYTEST_XDIST_WORKER", "main"), pid)
