"""Converts a JSON report of version 1, which commits 3a9bb09 and c0b42b2 both wrote.

Each step fills in something that 3a9bb09 left out, and leaves it alone where it is there.
"""

import operator

from msgspec.structs import replace

from pytest_devmem.baseline.entries import UNKNOWN_MODELS
from pytest_devmem.baseline.migration import environment_name
from pytest_devmem.model.results import (
    NO_MEMORY,
    BaselineResult,
    BaselineRun,
    BudgetResult,
    ChangeResult,
    DeviceResult,
    Report,
    TestResult,
)


def from_version_1(report: Report) -> Report:
    """The same results, with what the current version says outright."""
    environment = report.environment.copy()
    environment["name"] = environment_name(environment.get("name", ""))
    if environment.get("dry_run"):
        environment.setdefault("models", UNKNOWN_MODELS)
    compared = BaselineRun(True) if any(test.baseline for test in report.tests) else None
    return Report(environment, tuple(map(_test, report.tests)), report.baseline or compared)


def _test(test: TestResult) -> TestResult:
    if test.unmeasured and not any(map(test.is_unmeasured, test.devices)):
        windows = tuple(replace(w, devices=_unmeasured(w.devices)) for w in test.windows)
        test = replace(test, devices=_unmeasured(test.devices), windows=windows)
    # Advice was only for the judged device with the largest peak.
    main = max(test.judged, key=lambda name: test.devices.get(name, NO_MEMORY).peak, default="")
    return replace(
        test,
        budgets=tuple(replace(b, window_index=_window_index(test, b)) for b in test.budgets),
        advice=tuple(replace(item, device=item.device or main) for item in test.advice),
        baseline=test.baseline and _with_changes(test, test.baseline),
        arrays_only=True,
        ran_past_doubt=bool(test.doubt) and not (test.until or test.trusted_read),
    )


def _unmeasured(devices: dict[str, DeviceResult]) -> dict[str, DeviceResult]:
    """The report does not say which device's memory was not seen, so it may be any."""
    return {name: replace(usage, basis="unmeasured") for name, usage in devices.items()}


def _window_index(test: TestResult, budget: BudgetResult) -> int | None:
    """The blocks of a loop share their label, so the budget's figure must match too."""

    def fits(usage: DeviceResult | None) -> bool:
        if usage is None:
            return False
        peaks = {None: usage.peak} | {op.name: op.peak_bytes for op in usage.ops}
        figures = {
            "max_peak": peaks.get(budget.op, 0),
            "max_allocations": usage.allocations,
            "max_transfer": usage.transferred,
        }
        return figures.get(budget.kind, budget.value) == budget.value

    is_of_call = not budget.window and fits(test.devices.get(budget.device))
    if budget.window_index is not None or is_of_call:
        return budget.window_index
    label = budget.window or "setup and call"
    for index, window in enumerate(test.windows):
        if window.label == label and fits(window.devices.get(budget.device)):
            return index
    return None


def _with_changes(test: TestResult, found: BaselineResult) -> BaselineResult:
    """There were only the stored peaks, and one status for all devices."""
    if found.changes or found.reason:
        return found
    moved = {"grew": operator.lt, "improved": operator.gt}.get(found.status, operator.ne)
    changes = []
    for device, before in found.peaks.items():
        after = test.devices.get(device, NO_MEMORY).peak
        status = found.status if moved(before, after) else "same"
        changes.append(ChangeResult(device, status, before, after, None))
    return replace(found, changes=tuple(changes))
