"""The ops that allocate the most over a whole run."""

from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from pytest_devmem.model.results import OpResult, TestResult

_ALLOCATED, _PEAK, _CALLS = map(attrgetter, ("bytes_allocated", "peak_bytes", "occurrences"))


class OpTotal(NamedTuple):
    name: str
    device: str
    allocated: int = 0
    largest_call: int = 0
    calls: int = 0


def of_run(tests: Iterable[TestResult]) -> list[OpTotal]:
    """The ops that allocated on a judged or budgeted device, largest first."""
    by_device = defaultdict[str, defaultdict[str, list[OpResult]]](lambda: defaultdict(list))
    for test in tests:
        for device in test.shown_devices:
            by_name = by_device[device]
            for op in test.devices[device].ops:
                by_name[op.name].append(op)
    totals = [
        OpTotal(name, device, allocated, max(map(_PEAK, ops)), sum(map(_CALLS, ops)))
        for device, by_name in by_device.items()
        for name, ops in by_name.items()
        if (allocated := sum(map(_ALLOCATED, ops)))
    ]
    return sorted(totals, key=lambda op: (-op.allocated, op.name, op.device))
