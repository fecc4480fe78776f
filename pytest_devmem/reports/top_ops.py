"""The ops that allocate the most over a whole run."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from pytest_devmem.model.results import OpResult, TestResult


class OpTotal(NamedTuple):
    name: str
    device: str
    allocated: int
    largest_call: int
    calls: int


def of_run(tests: Iterable[TestResult]) -> list[OpTotal]:
    """The ops that allocated on a judged or budgeted device, largest first."""
    uses = defaultdict[tuple[str, str], list[OpResult]](list)
    for test in tests:
        for device in test.shown_devices:
            for op in test.devices[device].ops:
                uses[op.name, device].append(op)
    totals = []
    for (name, device), ops in uses.items():
        if allocated := sum(op.bytes_allocated for op in ops):
            largest, calls = max(op.peak_bytes for op in ops), sum(op.occurrences for op in ops)
            totals.append(OpTotal(name, device, allocated, largest, calls))
    return sorted(totals, key=lambda op: (-op.allocated, op.name, op.device))
