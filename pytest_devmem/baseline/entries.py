"""What a baseline keeps of a test, and how that is made from the test's result."""

import re
from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from pytest_devmem.model.devices import CPU
from pytest_devmem.model.results import (
    FAILED,
    NO_MEMORY,
    CallFigures,
    Count,
    DeviceResult,
    Record,
    SiteResult,
    Stop,
    StopPlace,
    TestResult,
)

UNKNOWN_MODELS = "unknown"  # A peak with these `models` holds workspaces of an unknown size.


class Guard(Record, frozen=True):
    """A test's figures on one device, and how far they reach. The fields are the file's keys."""

    peak: Count
    sites: dict[str, Count] = {}  # bytes at the peak, by `site_key`  # noqa: RUF012
    ops: dict[str, Count] = {}  # bytes allocated  # noqa: RUF012
    until: StopPlace | None = None  # None for the whole test
    trusted: bool = False  # The test ran on past a read, with zeros.
    models: str | None = None  # identifies the workspace models that `peak` includes
    unmodelled_peak: Count | None = None  # only where a modelled workspace raised the peak
    recorded: bool = True  # If not, the device has no figure, and is not compared.
    warm_caches: bool = False  # The test could use arrays that earlier tests left in caches.
    by_node_id: bool = False  # Its key may be relative to pytest's root, and not to the project.
    # It was measured as any test is: the collector ran at will, function caches stayed full, and
    # its fixtures have no figures.
    plain: bool = False
    fixtures: "Guard | None" = None  # of function scope, if they held anything
    thread_peaks: Count | None = None  # the sum of each thread's own peak, if several allocated
    total: Count | None = None  # of all allocations, if several threads made them
    children: "Guard | None" = None  # the largest child process, if one held anything
    arrays_only: bool = False  # It counts neither native memory nor child processes.
    roles: dict[str, Count] = {}  # what the peak is made of  # noqa: RUF012
    layers: dict[str, Count] = {}  # bytes at the peak, by `layer_key`  # noqa: RUF012
    never_used: Count = 0  # as in `Usage`


Entry = dict[str, Guard]  # by device; one that is not listed held nothing


def site_key(site: SiteResult) -> str:
    """A site goes by its text and not its number, so that an edit above it changes nothing."""
    return f"{site.file}: {site.source or site.line}"


def site_sizes(usage: DeviceResult) -> dict[str, int]:
    sizes = Counter[str]()
    for site in usage.sites:
        sizes[site_key(site)] += site.bytes
    return dict(sizes)


def layer_key(path: str) -> str:
    """Every index is folded, since which repeats stand out can change from run to run."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", path)


def layer_sizes(usage: DeviceResult) -> dict[str, int]:
    sizes = Counter[str]()
    for path, roles in usage.modules.items():
        sizes[layer_key(path)] += sum(roles.values())
    return dict(sizes)


def figures_up_to(
    result: TestResult | CallFigures, stop: Stop | None
) -> Mapping[str, DeviceResult]:
    return result.devices if stop is None or stop.devices is None else stop.devices


def why_unseen(result: TestResult | CallFigures, *, arrays_only: bool = False) -> tuple[str, ...]:
    """Why memory that a guard would count was not seen."""
    return result.unmeasured if arrays_only else (*result.unmeasured, *result.unfollowed)


def why_no_figure(result: TestResult | CallFigures, *, arrays_only: bool = False) -> str:
    """Why the result has no figure that the same code would give again, or ""."""
    if result.exempt:
        return "exempt by a marker"
    if why_unseen(result, arrays_only=arrays_only):
        return "unmeasured"
    if not result.devices:
        return "stopped by a read before they began" if result.until else "did not run"
    if result.until and result.until.kind == "late":
        return "used device values at an unknown point"
    if result.until and result.until.kind == "exit" and result.is_idle:
        return "ended before they allocated"
    return ""


def why_unguarded(result: TestResult) -> str:
    """Why a baseline cannot keep this result, or "". It fits after a number of tests."""
    return "failed" if result.outcome in FAILED else why_no_figure(result)


def entry_of(result: TestResult, models: str | None) -> Entry:
    """`models` identifies the workspace models of a simulated card.

    The host is always there, so that work that moves to it shows as growth.
    """
    until = result.until.place if result.until else None
    trusted = result.trusted_read is not None
    called, fixtures = figures_up_to(result, result.until), result.fixtures or {}
    entry, children = {}, result.children
    for device in dict.fromkeys([CPU, *called, *fixtures, *children]):
        its_models = None if device == CPU else models
        entry[device] = replace(
            _guard(called.get(device, NO_MEMORY), its_models),
            until=until,
            trusted=trusted,
            plain=result.fixtures is None,
            fixtures=_guard(fixtures[device], its_models) if device in fixtures else None,
            children=_guard(children[device], its_models) if device in children else None,
            arrays_only=result.arrays_only,
        )
    return entry


def _guard(usage: DeviceResult, models: str | None) -> Guard:
    return Guard(
        usage.peak,
        site_sizes(usage),
        {op.name: op.bytes_allocated for op in usage.ops if op.bytes_allocated},
        models=models,
        unmodelled_peak=usage.unmodelled_peak,
        thread_peaks=usage.thread_peaks,
        total=None if usage.thread_peaks is None else usage.total,
        roles=usage.composition,
        layers=layer_sizes(usage),
        never_used=usage.never_used,
    )
