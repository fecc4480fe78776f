"""A budget's result in words. Every report takes them from here, so that they all agree."""

from collections import Counter
from collections.abc import Iterable

from pytest_devmem.model.results import BudgetResult, DeviceResult, SiteResult, TestResult
from pytest_devmem.model.sizes import format_size

STATUSES = ("exceeded", "unmeasured", "undecided", "not judged", "held")  # worst first


def declared(test: TestResult) -> list[BudgetResult]:
    """The user's own budgets. Reports show the comparison with a baseline apart from these."""
    return [budget for budget in test.budgets if budget.kind != "baseline"]


def counts(tests: Iterable[TestResult]) -> dict[str, int]:
    """The number of budgets with each status that occurs, worst first."""
    found = Counter(budget.status for test in tests for budget in declared(test))
    return {status: found[status] for status in STATUSES if found[status]}


def severity(budget: BudgetResult) -> tuple[int, float]:
    """Sorts the worst verdict first, and among equals the one that is closest to its limit."""
    return 2 * STATUSES.index(budget.status) + (not needs_a_look(budget)), -budget.share


def caught(breaches: Iterable[BudgetResult]) -> list[str]:
    """A note for each kind of budget and block among a test's `caught_breaches`."""
    return [*dict.fromkeys(f"the test caught a breach of {b.kind} in {b.window}" for b in breaches)]


def window_index(test: TestResult, budget: BudgetResult) -> int | None:
    """The place in `test.windows` of the budget's window, or None if it has none there."""
    index = budget.window_index
    return index if index is not None and index < len(test.windows) else None


def window_label(test: TestResult, budget: BudgetResult) -> str | None:
    """None for the call phase."""
    index = window_index(test, budget)
    return budget.window if index is None else test.windows[index].label


def usage_of(test: TestResult, budget: BudgetResult) -> DeviceResult | None:
    """The figures of the budget's own window and device, if the result has them."""
    if (index := window_index(test, budget)) is not None:
        return test.windows[index].devices.get(budget.device)
    return None if budget.window else test.devices.get(budget.device)


def blamed(test: TestResult, budget: BudgetResult) -> tuple[SiteResult, ...]:
    """The lines that make up the budget's figure, for the kinds of budget that have such lines."""
    if budget.kind in ("max_peak", "scaling", "max_reserved", "fits") and not budget.op:
        usage = usage_of(test, budget)
        return usage.sites if usage else ()
    return budget.leaked or budget.lines


def verdict(budget: BudgetResult) -> str:
    """Its status, and what qualifies that."""
    return f"{budget.status} on trust" if budget.trusted and budget.has_figure else budget.status


def needs_a_look(budget: BudgetResult) -> bool:
    """False only for a budget that plainly held."""
    return bool(budget.status != "held" or budget.trusted or budget.caution)


def why(budget: BudgetResult) -> str:
    """What left it without a plain verdict, or ""."""
    because = budget.because and f"because of {budget.because}"
    return budget.unjudged or budget.unmeasured or because or budget.caution


def figure(budget: BudgetResult) -> str:
    """Its value, with "~" if that is an estimate."""
    if not budget.has_figure:
        return "?"
    is_estimate = budget.trusted or judged_range(budget)
    return ("~" if is_estimate else "") + amount(budget, budget.value)


def name(test: TestResult, budget: BudgetResult) -> str:
    """Such as "max_peak (matmul) (load)": the kind, then any op and any window."""
    # The marker `fits` always includes the setup, so that is no news.
    window = budget.window if budget.kind == "fits" else window_label(test, budget)
    parts = (budget.op or budget.card, window)
    return budget.kind + "".join(f" ({part})" for part in parts if part)


def amount(budget: BudgetResult, value: int) -> str:
    return f"{value:,}" if budget.kind == "max_allocations" else format_size(value)


def limits(budget: BudgetResult) -> str:
    """Such as "4.00 MiB", "at least 1.00 MiB" or "1.00 MiB to 4.00 MiB"."""
    floor = amount(budget, budget.at_least or 0)
    if budget.limit is None:  # With no floor either, its limit is a function that was never called.
        return f"at least {floor}" if budget.at_least is not None else "?"
    limit = amount(budget, budget.limit)
    return f"{floor} to {limit}" if budget.at_least else limit


def judged_range(budget: BudgetResult) -> str:
    """The range that a simulated run's figure was judged by, or "" if it is exact."""
    low, high = _bounds(budget)
    top = "no known bound" if high is None else amount(budget, high)
    return "" if low == high else f"from {amount(budget, low)} to {top}"


def _bounds(budget: BudgetResult) -> tuple[int, int | None]:
    return budget.bounds or (budget.value, budget.value)


def _breach(budget: BudgetResult) -> tuple[int, int]:
    """The end of the figure's range that broke the budget, and the bound that it broke."""
    low, high = _bounds(budget)
    if budget.limit is not None and low > budget.limit:
        return low, budget.limit
    return high or 0, budget.at_least or 0


def excess(budget: BudgetResult) -> str:
    """How far an exceeded budget is over its limit or under its floor. "" for any other."""
    if budget.status != "exceeded":
        return ""
    value, bound = _breach(budget)
    hedge = "at least " if judged_range(budget) else ""
    side = "over" if value > bound else "under at_least"
    certain, likely = (amount(budget, abs(each - bound)) for each in (value, budget.value))
    if certain != likely:
        return f"{side} by ~{likely}, and by at least {certain}"
    return f"{side} by {hedge}{certain}"


def headroom(budget: BudgetResult) -> str:
    """What a `fits` that held has left, such as "2.00 GiB of headroom". "" for any other budget."""
    if (budget.kind, budget.status) != ("fits", "held"):
        return ""
    return f"{format_size((budget.limit or 0) - budget.value)} of headroom"


def exactly(budget: BudgetResult) -> str:
    """The comparison with no rounding, such as "2,048 > 1,024 B"."""
    unit = "" if budget.kind == "max_allocations" else " B"
    if budget.status == "exceeded":
        value, bound = _breach(budget)
        return f"{value:,} {'>' if value > bound else '<'} {bound:,}{unit}"
    floor = [f"at_least {budget.at_least:,}{unit}"] if budget.at_least else []
    limit = [] if budget.limit is None else [f"limit {budget.limit:,}{unit}"]
    own = [f"{budget.value:,}{unit}"] if budget.has_figure else []
    return ", ".join([*own, *floor, *limit])


def against(budget: BudgetResult) -> str:
    """The figure beside its bounds, such as "3.00 MiB of 4.00 MiB"."""
    has_floor = budget.at_least or budget.limit is None
    return f"{figure(budget)} {'against' if has_floor else 'of'} {limits(budget)}"
