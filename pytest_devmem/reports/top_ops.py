"""The ops that allocate the most over a whole run."""

from collections.abc import Iterable
from typing import NamedTuple

from pytest_devmem.model.results import TestResult


class OpTotal(NamedTuple):
    name: str
    device: str
    allocated: int = 0
    largest_call: int = 0
    calls: int = 0


def of_run(tests: Iterable[TestResult]) -> list[OpTotal]:
    """The ops that allocated on a judged or budgeted device, largest first."""
    totals: dict[tuple[str, str], tuple[int, int, int]] = {}
    for test in tests:
        for device in test.shown_devices:
            for op in test.devices[device].ops:
                allocated, largest, calls = totals.get((op.name, device), (0, 0, 0))
                totals[op.name, device] = (
                    allocated + op.bytes_allocated,
                    max(largest, op.peak_bytes),
                    calls + op.occurrences,
                )
    ops = (OpTotal(*key, *figures) for key, figures in totals.items() if figures[0])
    return sorted(ops, key=lambda op: (-op.allocated, op.name, op.device))
