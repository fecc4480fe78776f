"""One run of one test: its scope, its windows from setup to teardown, and their verdicts."""

import gc
import sys
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, NoReturn, final

import pytest

from pytest_devmem import _native
from pytest_devmem.api.handles import start_profile
from pytest_devmem.api.settling import Policy
from pytest_devmem.errors import is_out_of_memory
from pytest_devmem.judge.budgets import judge
from pytest_devmem.judge.endings import Circumstances
from pytest_devmem.measure import refusals, runtime, scope
from pytest_devmem.measure.backend import Settings
from pytest_devmem.measure.explain.blame import blame
from pytest_devmem.measure.registry import registry
from pytest_devmem.measure.window import Window
from pytest_devmem.model.budgets import Verdict
from pytest_devmem.model.caveats import Doubt
from pytest_devmem.model.devices import AbsentDevice
from pytest_devmem.model.measurement import Measurement
from pytest_devmem.model.refusals import Refusal
from pytest_devmem.model.results import Stop, TestResult
from pytest_devmem.plugin import marker_names, markers, out_of_memory, stops, thread_origins
from pytest_devmem.plugin.internals import skip_at_test
from pytest_devmem.plugin.item_scope import ItemCode, scope_of
from pytest_devmem.plugin.options import Options
from pytest_devmem.plugin.outcomes import SetupError
from pytest_devmem.plugin.short_way import PlainTest

if TYPE_CHECKING:
    from pytest_devmem.profiler.profile import Profile
    from pytest_devmem.profiler.session import DeviceProfilerSession


@final
class Attempt:
    """Its scope is current from the moment that it is made until `end`."""

    declared: list[markers.Declaration] = []  # noqa: RUF012
    debug: frozenset[str] = frozenset()
    marks_seen = 0
    blocks_of_fixtures: tuple[scope.OpenBudget, ...] = ()  # those that were open as the call began
    called = False
    passed = False  # of the call phase
    result: TestResult | None = None  # of the call phase
    profile: "Profile | None" = None
    diagnosis: str | None = None  # the note on running out of memory
    first_doubt: Stop | None = None
    before_doubt: Measurement | None = None  # the call phase's figures at that moment
    setup_window: Window | None = None
    window: Window | None = None
    _refusal: Refusal | None = None  # the last one
    _session: "DeviceProfilerSession | None" = None

    def __init__(self, item: pytest.Item, options: Options, plain: PlainTest | None = None) -> None:
        """With `plain`, it goes on from where that has come to."""
        self.item, self._options, self.code = item, options, ItemCode(item)
        self.verdicts: list[Verdict] = []  # of markers
        self._at_end: list[Callable[[], None]] = []
        self.measured = options.measures_all
        self.uses_fixture = "devmem" in getattr(item, "fixturenames", ())
        self._threads = thread_origins.of(item.config)
        if plain:
            self._take_over(plain)
            return
        self.scope = scope_of(item, options, self._threads.note(""))
        if options.dry_run:
            self.scope.doubt_listeners.append(self._note_doubt)
        scope.enter(self.scope)

    def _take_over(self, plain: PlainTest) -> None:
        self.scope = plain.scope.get()
        self.called, self.passed = plain.called, plain.passed
        self.result, self._refusal = plain.result, plain.refusal
        if plain.window:
            self.window = Window("call", bare=plain.window)
            self._at_end.append(refusals.listen(self._note_refusal))

    def end(self) -> None:
        if self.window or self.setup_window:
            self.abandon()
        while self._at_end:
            self._at_end.pop()()
        self._threads.note(self.item.nodeid)
        self.scope.doubt_listeners.clear()
        scope.leave(self.scope)

    @property
    def policy(self) -> Policy:
        return Policy(self._options.device, self._options.advise, True, self._absent)

    @property
    def circumstances(self) -> Circumstances:
        current = self.scope
        simulated = runtime.current().simulated
        return Circumstances(
            simulated, current.trusted, current.doubt, current.guessed_valid, current.computed
        )

    def _absent(self, error: AbsentDevice) -> NoReturn:
        __tracebackhide__ = True
        if self._options.require_gpu:
            raise SetupError(f"--devmem-require-gpu: {error}")
        raise skip_at_test(str(error))

    def _note_doubt(self, doubt: Doubt) -> None:
        """The test may catch its stop, or run on. What it allocates then guards nothing."""
        if self.first_doubt is None and self.measured and not self.result:
            self.first_doubt = stops.at_doubt(doubt)
            if window := self.window:
                self.before_doubt = window.snapshot()

    @property
    def wants_setup(self) -> bool:
        return any(declaration.include_setup for declaration in self.declared)

    def count_marks(self) -> int:
        return sum(mark.name in marker_names.HELP for mark in self.item.iter_markers())

    def declare(self) -> None:
        """Reads the markers, and chooses the allocator."""
        __tracebackhide__ = True
        self.marks_seen = self.count_marks()
        try:
            self.declared = markers.declarations(self.item, self._options)
            self.debug = markers.debug_modes(self.item, self._options)
            self.scope.trusted = markers.trusts_estimates(self.item, self._options)
            self.scope.emulates = markers.emulates(self.item) or not self._options.emulate
        except markers.BadMarker as error:
            raise SetupError(str(error)) from None
        for declaration in self.declared:
            if not declaration.budget.opts_out:
                self.policy.require(declaration.budget.device)
        self.choose_allocator()

    def choose_allocator(self) -> None:
        if self.declared or self.uses_fixture or self.debug:
            self.measured = True
        elif not (self.measured and self._options.allocator):
            return
        asked = self.uses_fixture or any(
            d.from_marker and not d.budget.opts_out for d in self.declared
        )
        bfc = asked if self._options.allocator is None else self._options.allocator == "bfc"
        debug = self.debug if self.scope.computes else frozenset()
        if bfc or debug:
            registry.configure(Settings(bfc, "guard" in debug, "nan" in debug))

    def resolve_limits(self) -> None:
        __tracebackhide__ = True
        try:
            self.declared = [markers.with_values(self.item, item) for item in self.declared]
        except markers.BadMarker as error:
            if self.scope.doubt and not self.scope.trusted:
                raise  # It may have divided by a zero that a thread read.
            raise SetupError(str(error)) from None

    def _settle(self) -> None:
        if self.declared or self.uses_fixture or self._options.save or self._options.compare:
            # pytest drops the last failure, and so its arrays, only once our window is open.
            held = [vars(sys).pop(f"last_{n}", None) for n in ("type", "value", "traceback", "exc")]
            if any(item is not None for item in held):
                held.clear()
                gc.collect()
            registry.settle()

    def _watches_process(self, *, include_setup: bool) -> bool:
        return any(
            item.budget.may_bound_the_host and item.include_setup == include_setup
            for item in self.declared
        )

    def open_setup(self) -> None:
        self._settle()
        process = self._watches_process(include_setup=True)
        self.setup_window = Window("setup and call", stacks=True, process=process)

    def mark_caches(self) -> None:
        """What the libraries cache from now on is dropped when the attempt ends."""
        self._at_end += filter(None, (backend.mark_caches() for backend in registry.active))

    def open(self) -> None:
        options = self._options
        if self.setup_window is None:
            self._settle()
        _native.reset_all_stats()
        process = bool(self.declared) and self._watches_process(include_setup=False)
        stacks = options.records_all_stacks or (
            bool(self.declared) and not all(item.budget.opts_out for item in self.declared)
        )
        self.window = Window("call", curve=options.keeps_curves, stacks=stacks, process=process)
        self._at_end.append(refusals.listen(self._note_refusal))
        if options.profile or options.advise:
            self._session = start_profile(device_timing=bool(options.profile))

    def _note_refusal(self, request: _native.GuessRow, library: str) -> None:
        self._refusal = refusals.describe(request, library)

    def close(self, raised: BaseException | None) -> Measurement:
        """Ends the call phase, in which the test `raised` this, and judges the markers."""
        if not (raised is not None and is_out_of_memory(raised) and self.window):
            return self._close(failed=raised is not None)
        histories = out_of_memory.histories(self.window)
        call = self._close(failed=True)
        self.diagnosis = out_of_memory.note(raised, self._refusal, call, histories)
        self.item.add_report_section("call", "devmem", self.diagnosis)
        return call

    def _close(self, *, failed: bool) -> Measurement:
        window, outer, self.window = self.window, self.setup_window, None
        assert window is not None
        if self._session:
            self.profile, self._session = self._session.collect_data(), None
        device = self._options.device and self._default_device()
        if not self.declared:
            return window.close(device)
        # A failure's traceback keeps everything alive, so its leaks are not judged.
        declared = [d for d in self.declared if not (failed and d.budget.kind == "max_leak")]
        leaky = {d.include_setup for d in declared if d.budget.kind == "max_leak"}
        call = window.close(device, leaks=False in leaky if outer else bool(leaky))
        chosen = markers.winners(declared, call)
        own = [judge(d.budget, call, name) for d, name in chosen if not (outer and d.include_setup)]
        # This may run a collection, which the outer window sees only while it is open.
        self.verdicts += [self.policy.with_advice(v, self.profile) for v in blame(own, window)]
        if outer:
            self.setup_window = None
            whole = outer.close(device, leaks=True in leaky)
            self.scope.windows.append(whole)
            wider = [judge(d.budget, whole, name) for d, name in chosen if d.include_setup]
            self.verdicts += [self.policy.with_advice(v, None) for v in blame(wider, outer)]
        return call

    def close_setup(self) -> None:
        """Judges the budgets that include the setup, in a test that a read has stopped there."""
        outer, self.setup_window = self.setup_window, None
        if outer:
            whole = outer.close(self._default_device())
            self.scope.windows.append(whole)
            self.verdicts += [
                judge(declaration.budget, whole, name)
                for declaration, name in markers.winners(self.declared, whole)
                if declaration.include_setup and not declaration.pending
            ]

    def _default_device(self) -> str | None:
        """A test with no budget runs on, even if the suite's device is absent."""
        device = self._options.device
        try:
            return device if device and registry.expand(device) else None
        except AbsentDevice:
            return None

    def abandon(self) -> None:
        """Closes what a failed setup or an interrupt left open."""
        if self._session:
            self._session.collect_data()
        for window in (self.window, self.setup_window):
            if window:
                window.close()
        self._session = self.window = self.setup_window = None


@final
class SetupWindow:
    """Opens the window of `include_setup`. It is a plugin only while such a test runs."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        __tracebackhide__ = True
        attempt = self._attempt
        if fixturedef.scope == "function" and not (attempt.setup_window or attempt.called):
            attempt.open_setup()
        window = attempt.setup_window
        if fixturedef.scope == "function" or window is None or attempt.called:
            return (yield)
        window.native.pause()  # Only the first test to use a wider fixture would pay for it.
        try:
            return (yield)
        finally:
            window.native.resume()
