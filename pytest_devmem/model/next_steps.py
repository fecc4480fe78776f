"""What to do about each result that is not a plain pass. Every report uses these words."""

from pytest_devmem.model.budgets import Verdict
from pytest_devmem.model.caveats import Doubt

RECORD = "if that is intended, record it with --devmem-save"
RESTORE = "make the test run again, or drop its guard with --devmem-save --devmem-prune"
REACH_THE_END = "make the test run to its end, or remove the budget"
TRUST = "move the limit out of that range, or judge the estimate with --devmem-trust-estimates"
_MEASURE = "remove that cause, since memory that is not seen cannot pass"
BY_STATUS = {
    "grew": RECORD,
    "undecided": RECORD,
    "unmeasured": _MEASURE,
    "lost": "restore what the test covered, or accept the new guard with --devmem-save",
    "improved": "keep the gain with --devmem-save",
    "new": "record an entry with --devmem-save",
    "gone": "remove the entry with --devmem-save --devmem-prune",
}


def after_doubt(doubt: Doubt) -> str:
    """How to get a simulated run past the point where it stops being certain."""
    if doubt.cause.startswith("device values were read"):  # Only a dry run says so.
        return "compute the values with --devmem-emulate, or supply them with devmem.assume_values"
    if doubt.trust_would_help:
        return (
            "supply the values with devmem.assume_values, or add the marker "
            "devmem_trust_estimates if no size depends on them"
        )
    if "estimate" in doubt.cause:
        return "give the card more memory, or judge the estimate with --devmem-trust-estimates"
    return "" if "--devmem-" in doubt.detail else "run this test on a card"


def after_verdict(verdict: Verdict) -> str:
    """It is "" for a budget that held."""
    if verdict.outcome == "held":
        return ""
    if verdict.unmeasured:
        return _MEASURE
    if verdict.outcome == "undecided":
        doubt = verdict.measurement.doubt
        return (doubt and after_doubt(doubt)) or TRUST
    if verdict.budget.kind == "baseline":
        return RECORD
    if verdict.budget.kind == "fits":
        return "use less memory or a larger card; largest_fit finds the size that fits"
    if verdict.over_limit:
        return "use less at the lines named, or raise the limit"
    return "check that the work runs in this window, or lower at_least"
