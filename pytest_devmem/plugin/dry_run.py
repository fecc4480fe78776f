"""Stops a test at its first read of a value that no kernel has computed."""

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, final

import pytest

from pytest_devmem import _native
from pytest_devmem.judge.messages import skip_reason
from pytest_devmem.measure import runtime
from pytest_devmem.model.caveats import Doubt
from pytest_devmem.plugin import collection_reads, outcomes
from pytest_devmem.plugin.internals import ABORTS, StoppedAtRead

if TYPE_CHECKING:
    from pytest_devmem.plugin.attempt import Attempt


def _stop(doubt: Doubt) -> BaseException:
    return StoppedAtRead(skip_reason((), doubt))


@final
class SimulatedPhases:
    """Reads stop only a test's own phases. Between them pytest is at work, and must go on."""

    def __init__(
        self, config: pytest.Config, attempt_at: Callable[[pytest.Item], "Attempt"]
    ) -> None:
        self._reads, self._attempt_at = config.stash[collection_reads.KEY], attempt_at
        self._in_call: Attempt | None = None

    def inherit_reads(self, attempt: "Attempt") -> None:
        """A value that was read on import may be in any global that the test can reach."""
        __tracebackhide__ = True
        attempt.scope.add_computed(self._reads.computed_before(attempt.item))
        if doubt := self._reads.doubt_of(attempt.item):
            attempt.scope.meet(doubt)

    def _stopping(self, attempt: "Attempt") -> Generator[None, None, None]:
        __tracebackhide__ = True
        attempt.scope.stop_at_read = _stop
        try:
            return (yield)
        finally:
            attempt.scope.stop_at_read = None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        attempt = self._attempt_at(item)
        scope, own = attempt.scope, None
        _native.take_deferred_error()  # An earlier test may have caught PyTorch's error for it.
        scope.doubt_listeners.append(self._reads.note_in_test)
        try:
            yield from self._stopping(attempt)
        except ABORTS:
            raise
        except BaseException as error:
            own = error
        runtime.current().poll()
        # A thread may have read, or a fixture may have caught its stop.
        if own is None and (scope.trusted or not scope.doubt):
            return
        try:
            if scope.doubt:
                attempt.close_setup()
            verdicts = [*attempt.verdicts, *scope.take_unanswered()]
            own = outcomes.conclude(own, verdicts, attempt.circumstances)
            if own is not None:
                raise own
        finally:
            own = None  # A cycle through this frame would keep the arrays.

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        self._in_call = self._attempt_at(item)
        try:
            return (yield from self._stopping(self._in_call))
        finally:
            self._in_call = None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        return (yield from self._stopping(self._attempt_at(item)))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: Any) -> None:
        """A subtest's failure is reported from inside the call, and never reaches its wrapper."""
        if self._in_call and call.excinfo:
            outcome = outcomes.conclude(call.excinfo.value, (), self._in_call.circumstances)
            if outcome is not call.excinfo.value and isinstance(outcome, pytest.skip.Exception):
                try:
                    raise outcome
                except pytest.skip.Exception:
                    call.excinfo = pytest.ExceptionInfo.from_current()
