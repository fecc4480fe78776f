"""The properties of a test case in pytest's own JUnit report."""

from collections.abc import Iterator

from pytest_devmem.model.results import TestResult
from pytest_devmem.reports import budgets

PREFIX = "devmem."


def properties(result: TestResult) -> Iterator[tuple[str, object]]:
    """Budgets of one kind on one device share their names. Each one begins with its `limit`."""
    for device in result.shown_devices:
        usage = result.largest(device)
        if not result.is_unmeasured(device):
            yield f"{PREFIX}{device}.peak", usage.peak
            yield f"{PREFIX}{device}.retained", usage.retained
            yield f"{PREFIX}{device}.allocations", usage.allocations
            if usage.reserved is not None:
                yield f"{PREFIX}{device}.reserved", usage.reserved
        yield f"{PREFIX}{device}.basis", usage.basis
    for budget in result.budgets:
        name = f"{PREFIX}{budget.device}.{budget.kind}"
        yield f"{name}.limit", budget.limit
        yield f"{name}.verdict", budget.verdict
        optional = {
            "value": budget.value if budget.has_figure else None,
            "at_least": budget.at_least,
            "op": budget.op,
            "card": budget.card,
            "window": budgets.window_label(result, budget),
            "because": budget.because,
            "unmeasured": budget.unmeasured,
            "unjudged": budget.unjudged,
            "trusted": budget.trusted or None,
            "caution": budget.caution or None,
            "next_step": budget.next_step or None,
        }
        yield from ((f"{name}.{key}", item) for key, item in optional.items() if item is not None)
    if result.baseline:
        yield f"{PREFIX}baseline", result.baseline.status
        if result.baseline.next_step:
            yield f"{PREFIX}baseline.next_step", result.baseline.next_step
    for reason in result.unseen:
        yield f"{PREFIX}unmeasured", reason
