"""What follows from a block's verdicts: an exception, a warning, or a debt for the test's end."""

import threading
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from pytest_devmem.errors import DevmemWarning, Undecided
from pytest_devmem.judge import cautions, messages
from pytest_devmem.measure.registry import registry
from pytest_devmem.measure.scope import Scope
from pytest_devmem.model.budgets import Verdict
from pytest_devmem.model.devices import AbsentDevice
from pytest_devmem.model.locations import Location

if TYPE_CHECKING:
    from pytest_devmem.profiler.profile import Profile

Caution = Callable[[Verdict], str | None]


def _reraise(error: AbsentDevice) -> NoReturn:
    raise error


class Policy(NamedTuple):
    """How budgets are applied. The defaults are those of a script; the fixture has the suite's."""

    device: str | None = None  # for budgets that name none
    advise: bool = False
    in_test: bool = False  # An undecided verdict then waits for the test's end.
    on_absent: Callable[[AbsentDevice], NoReturn] = _reraise

    def require(self, device: str | None) -> None:
        """Calls `on_absent` unless the device, by default the suite's, exists."""
        __tracebackhide__ = True
        try:
            if name := device or self.device:
                registry.expand(name)
            return
        except AbsentDevice as error:
            absent = error
        self.on_absent(absent)

    def with_advice(self, verdict: Verdict, profile: "Profile | None") -> Verdict:
        if verdict.budget.kind != "max_peak" or not verdict.over_limit:
            return verdict
        if self.advise and profile is None:
            return verdict._replace(advice="no advice: a test's setup is not profiled")
        if profile is None or not self.advise:
            hint = "--devmem-advise says what to change"
            return verdict._replace(advice=hint if self.in_test else "")
        found = [str(item) for item in profile.advice_for(verdict.device)]
        lines = found or profile.why_no_advice(verdict.device).splitlines()
        head = "advice:" if found else "no advice:"
        return verdict._replace(advice="\n".join([head, *(f"  {line}" for line in lines)]))

    def settle(
        self, scope: Scope, verdicts: list[Verdict], where: Location, *, raising: bool = False
    ) -> None:
        """Ends a block. If it is `raising` an exception of its own, that one goes first."""
        __tracebackhide__ = True
        scope.verdicts += verdicts
        failed = [verdict for verdict in verdicts if verdict.fails]
        undecided = any(verdict.outcome == "undecided" for verdict in verdicts)
        if failed and not raising:
            raise scope.follow(messages.failure_of(failed), failed)
        if self.in_test or failed or threading.get_ident() != scope.thread:
            scope.unanswered += verdicts
        if raising:
            return
        if undecided and not self.in_test:
            raise Undecided(messages.skip_reason(verdicts, scope.doubt))
        warn(cautions.saw_nothing, verdicts, where)
        if not self.device:
            warn(cautions.missed_the_host, verdicts, where)
        inform(cautions.missed_other_memory, verdicts, where)


def warn(caution: Caution, verdicts: Iterable[Verdict], where: Location) -> None:
    __tracebackhide__ = True
    for message in dict.fromkeys(filter(None, map(caution, verdicts))):
        warnings.warn_explicit(message, DevmemWarning, where.file, where.line)


def inform(caution: Caution, verdicts: Iterable[Verdict], where: Location) -> None:
    """As `warn`, for figures too rough to fail a test, even where warnings are errors."""
    try:
        warn(caution, verdicts, where)
    except DevmemWarning as warning:
        warnings.showwarning(warning.with_traceback(None), DevmemWarning, where.file, where.line)
