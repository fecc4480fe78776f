"""What a test's call phase and its teardown raise, once their verdicts are in."""

import pytest

from pytest_devmem.api.settling import inform, warn
from pytest_devmem.errors import Unmeasured
from pytest_devmem.judge import cautions, messages
from pytest_devmem.measure import runtime
from pytest_devmem.model.budgets import Verdict
from pytest_devmem.model.devices import CPU
from pytest_devmem.plugin import diagnostics, outcomes
from pytest_devmem.plugin.attempt import Attempt
from pytest_devmem.plugin.options import Options


def of_call(
    attempt: Attempt, own: BaseException | None, verdicts: list[Verdict], options: Options
) -> BaseException | None:
    """`own` is what the test raised."""
    __tracebackhide__ = True
    item, scope = attempt.item, attempt.scope
    if options.dry_run:
        runtime.current().poll()
    has_blocks = scope.verdicts or scope.open_budgets or scope.unentered
    if own is None and not (verdicts or attempt.debug or scope.doubt or has_blocks):
        return None
    verdicts = [*verdicts, *scope.take_unanswered()]
    # A finalizer may still leave a block that is open, but it cannot undo a breach.
    for block in [block for block in scope.open_budgets if block not in attempt.blocks_of_fixtures]:
        verdicts += block.abandon() if block.already_breached() else []
    outcome = outcomes.conclude(own, verdicts, attempt.circumstances)
    if outcome is own and (failed := [verdict for verdict in verdicts if verdict.fails]):
        item.add_report_section("call", "devmem", str(messages.failure_of(failed)))
    if attempt.debug and (damage := diagnostics.overwrites()):
        if outcome is None or isinstance(outcome, pytest.skip.Exception):
            return AssertionError(damage)
        item.add_report_section("call", "devmem", damage)
    if outcome is None and scope.unentered:
        where = next(iter(scope.unentered.values()))
        return Unmeasured(f"the budget at {where} measured nothing: use it in a `with` statement")
    if outcome is None and attempt.verdicts:
        _caution(attempt, options)
    return outcome


def _caution(attempt: Attempt, options: Options) -> None:
    __tracebackhide__ = True
    verdicts, where = attempt.verdicts, attempt.code.first_line
    written = {id(d.budget) for d in attempt.declared if d.from_marker}
    warn(cautions.saw_nothing, [v for v in verdicts if id(v.budget) in written], where)
    if not options.device:
        for_host = {d.budget.kind for d in attempt.declared if d.budget.device == CPU}
        others = [verdict for verdict in verdicts if verdict.budget.kind not in for_host]
        warn(cautions.missed_the_host, others, where)
    inform(cautions.missed_other_memory, verdicts, where)


def of_teardown(attempt: Attempt, own: BaseException | None) -> BaseException | None:
    """A block in a fixture or on another thread can end as late as this."""
    scope = attempt.scope
    if own is None and not (scope.open_budgets or scope.verdicts or attempt.debug):
        return None
    never_left = [verdict for block in [*scope.open_budgets] for verdict in block.abandon()]
    # A test that ended early had no chance to leave its blocks.
    verdicts = [v for v in never_left if attempt.passed or not attempt.called or v.over_limit]
    verdicts += scope.take_unanswered()
    if attempt.debug and own is None and (damage := diagnostics.overwrites()):
        return AssertionError(damage)
    if own is None and all(verdict.outcome == "held" for verdict in verdicts):
        return None
    outcome = outcomes.conclude(own, verdicts, attempt.circumstances)
    skips_again = outcome is not own and isinstance(outcome, pytest.skip.Exception)
    return None if skips_again and not attempt.passed else outcome
