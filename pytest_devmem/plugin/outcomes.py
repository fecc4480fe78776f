"""Puts pytest's exceptions to the judge, and turns its answer into the exception to raise."""

import ast
import builtins
import sys
from collections.abc import Sequence

import pytest

from pytest_devmem.errors import (
    BudgetExceeded,
    EndlessRead,
    NotSimulated,
    Undecided,
    Unmeasured,
)
from pytest_devmem.judge import messages
from pytest_devmem.judge.endings import Circumstances, Raised, ending
from pytest_devmem.model.budgets import Verdict
from pytest_devmem.plugin.internals import ABORTS, StoppedAtRead, skip_at_test


class SetupError(pytest.fail.Exception):  # type: ignore[misc,name-defined]
    """A mistake in a test's declarations. It never depends on values."""

    def __init__(self, message: str) -> None:
        super().__init__(message, pytrace=False)


def classify(error: BaseException | None) -> Raised:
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
    if is_group and Raised.FINAL in map(classify, error.exceptions):  # type: ignore[attr-defined]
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
    from pytest_devmem import _native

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
    own = _interrupted_breach(own) or own
    raised = classify(own)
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
