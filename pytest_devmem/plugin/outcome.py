"""What each phase of a test raises, given its own exception and its verdicts."""

import ast
import builtins
import linecache
import re
import sys
import traceback
from collections.abc import Sequence

import pytest

from pytest_devmem import _native
from pytest_devmem.card import foreign
from pytest_devmem.errors import (
    BudgetExceeded,
    EndlessRead,
    NotSimulated,
    Undecided,
    Unmeasured,
    never_entered,
)
from pytest_devmem.judge import guesses, messages
from pytest_devmem.judge.endings import Circumstances, Raised, ending
from pytest_devmem.measure import runtime, sites
from pytest_devmem.measure.backend import Overwrite
from pytest_devmem.measure.registry import registry
from pytest_devmem.measure.usages import guess_of
from pytest_devmem.model.budgets import Verdict
from pytest_devmem.model.text import printable
from pytest_devmem.plugin.internals import ABORTS, StoppedAtRead, skip_at_test
from pytest_devmem.plugin.markers import SetupError
from pytest_devmem.plugin.run import Attempt

_OTHER_NUMBERS = (
    "A card draws other random numbers than the emulator did at {}. "
    "If the test expects particular ones, it may pass there."
)


# What a test calls, or looks at, to learn how much memory something takes.
_READS_A_SIZE = re.compile(
    r"work_area|workspace|\.mem\.size|(used|total|free)_bytes|memsize|MemoryHook|mem_info|memGetInfo"
    r"|mem_get_info|memory_(allocated|reserved|stats|info|snapshot)|\.(peak|reserved|total)\b"
)


def _classify(error: BaseException | None) -> Raised:
    if error is None:
        return Raised.NOTHING
    if isinstance(error, (StoppedAtRead, Undecided)):
        return Raised.UNDECIDED
    if isinstance(error, EndlessRead):
        return Raised.ENDLESS_READ
    if isinstance(error, (BudgetExceeded, Unmeasured, SetupError, *ABORTS)):
        return Raised.FINAL
    of_unittest = getattr(sys.modules.get("unittest"), "SkipTest", pytest.skip.Exception)
    if isinstance(error, (pytest.skip.Exception, pytest.xfail.Exception, of_unittest)):
        return Raised.SKIP
    # Several finalizers or tasks may have raised. A breach among them must not become a skip.
    is_group = isinstance(error, getattr(builtins, "BaseExceptionGroup", ()))
    if is_group and Raised.FINAL in map(_classify, error.exceptions):  # type: ignore[attr-defined]
        return Raised.FINAL
    failed_check = isinstance(error, (AssertionError, pytest.fail.Exception))
    return Raised.ASSERTION if failed_check else Raised.ERROR


def _interrupted_breach(error: BaseException | None) -> BaseException | None:
    """A breach that was on its way out of the test when a `finally` block read a value."""
    while isinstance(error, StoppedAtRead):
        error = error.__context__
    return error if isinstance(error, (BudgetExceeded, Unmeasured)) else None


def _behind_pytorchs(error: RuntimeError) -> BaseException:
    """PyTorch reports an exception of a stand-in's as an error of its own, or wraps it in one."""
    if deferred := _native.take_deferred_error():
        return deferred.with_traceback(error.__traceback__)
    inner = getattr(error, "inner_exception", None)
    return inner if isinstance(inner, NotSimulated) else error


def conclude(
    own: BaseException | None, verdicts: Sequence[Verdict], known: Circumstances
) -> BaseException | None:
    """What a phase raises, given what the test's code raised in it and the verdicts so far."""
    if known.simulated and isinstance(own, RuntimeError):
        own = _behind_pytorchs(own)
    if known.simulated and own is not None:
        own = foreign.as_not_simulated(own) or own
    own = _interrupted_breach(own) or own
    raised = _classify(own)
    # Printing another exception could read the arrays that it holds.
    may_hold_arrays = raised in (Raised.ERROR, Raised.ASSERTION)
    has_text = not may_hold_arrays or (known.guessed_valid and not known.doubt)
    end = ending(raised, str(own) if has_text else "", verdicts, known)
    if end.action == "fail":
        return messages.failure_of([verdict for verdict in verdicts if verdict.fails])
    return skip_at_test(end.reason) if end.action == "skip" else own


def raise_at(item: pytest.Item, error: BaseException) -> None:
    """Raises as if from the test's first line, so that the report shows the test and not us."""
    __tracebackhide__ = True
    path, line, _ = item.reportinfo()
    statement = ast.parse("raise error")
    statement.body[0].end_col_offset = 0  # so that no part of the line is underlined
    code = compile(statement, path, "exec").replace(co_firstlineno=(line or 0) + 1)
    exec(code.replace(co_name=item.name), {"error": error})


def _describe(damage: Overwrite) -> str:
    sides = [side for side, hit in (("before", damage.before), ("after", damage.after)) if hit]
    return printable(
        f"memory was overwritten {' and '.join(sides)} a block of {damage.size:,} B "
        f"allocated at {damage.location}  {damage.location.text.strip()}"
    )


def _overwrites(attempt: Attempt) -> str:
    """A line for each block whose padding was damaged, or could not be checked."""
    if not (attempt.debug and attempt.scope.computes):
        return ""
    found: list[str] = []
    for backend in registry.active:
        try:
            found += map(_describe, backend.overwrites())
        except Unmeasured as unchecked:
            found.append(str(unchecked))
    return "\n".join(dict.fromkeys(found))


def _modelled_size(attempt: Attempt, error: BaseException) -> str | None:
    """A note for a failed assertion that may have compared a size which a model chose.

    Reading a size is no call that could be watched, so the source of the failing code is searched.
    """
    if not (guess := _native.guess_since(attempt.scope.first_serial)):
        return None
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    files = {frame.f_code.co_filename for frame in frames} | {str(attempt.item.path)}
    own = (name for name in files if name == str(attempt.item.path) or not sites.is_installed(name))
    ours = sites.package_folder("pytest_devmem")
    sources = ("".join(linecache.getlines(name)) for name in own if not name.startswith(ours))
    if not any(map(_READS_A_SIZE.search, sources)):
        return None
    return (
        f"With no card, a model chose {guesses.describe([guess_of(guess)])}. "
        "If the assertion compares sizes of memory, it may hold on a card."
    )


def of_call(attempt: Attempt, own: BaseException | None) -> BaseException | None:
    """What the call phase raises, given that the test raised `own`."""
    __tracebackhide__ = True
    item, scope = attempt.item, attempt.scope
    runtime.poll()
    # A baseline that cannot be compared loses its guard, but does not skip the test.
    verdicts = [v for v in attempt.verdicts if v.budget.kind != "baseline" or v.fails]
    has_blocks = scope.verdicts or scope.open_budgets or scope.unentered
    if own is None and not (verdicts or attempt.debug or scope.doubt or has_blocks):
        return None
    verdicts += scope.take_unanswered()
    # A finalizer may still leave a block that is open, but it cannot undo a breach.
    for block in [block for block in scope.open_budgets if block not in attempt.blocks_of_fixtures]:
        verdicts += block.abandon() if block.already_breached() else []
    outcome = conclude(own, verdicts, attempt.circumstances)
    if outcome is own and (failed := [verdict for verdict in verdicts if verdict.fails]):
        item.add_report_section("call", "devmem", str(messages.failure_of(failed)))
    drawn_at = scope.computed.random
    if drawn_at and outcome is own and _classify(own) in (Raised.ASSERTION, Raised.ERROR):
        item.add_report_section("call", "devmem", printable(_OTHER_NUMBERS.format(drawn_at)))
    if own is not None and outcome is own and _classify(own) is Raised.ASSERTION:
        attempt.diagnose(_modelled_size(attempt, own))
    if damage := _overwrites(attempt):
        if outcome is None or isinstance(outcome, pytest.skip.Exception):
            return AssertionError(damage)
        item.add_report_section("call", "devmem", damage)
    if outcome is None and scope.unentered:
        return never_entered(next(iter(scope.unentered.values())))
    return outcome


def of_teardown(attempt: Attempt, own: BaseException | None) -> BaseException | None:
    """What the teardown raises. A block in a fixture or on a thread can end as late as this."""
    scope = attempt.scope
    if own is None and not (scope.open_budgets or scope.verdicts or attempt.debug):
        return None
    never_left = [verdict for block in [*scope.open_budgets] for verdict in block.abandon()]
    # A test that ended early had no chance to leave its blocks.
    verdicts = [v for v in never_left if attempt.passed or not attempt.called or v.over_limit]
    verdicts += scope.take_unanswered()
    if own is None and (damage := _overwrites(attempt)):
        return AssertionError(damage)
    if own is None and all(verdict.outcome == "held" for verdict in verdicts):
        return None
    outcome = conclude(own, verdicts, attempt.circumstances)
    skips_again = outcome is not own and isinstance(outcome, pytest.skip.Exception)
    return None if skips_again and not attempt.passed else outcome
