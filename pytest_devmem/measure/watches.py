"""What backends report from a library's own records, and how that joins the ledger's figures."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import final

from pytest_devmem.measure.backend import Backend, External, ExternalBlock
from pytest_devmem.measure.registry import registry, unseen_by
from pytest_devmem.measure.sites import with_source
from pytest_devmem.model.caveats import Unseen
from pytest_devmem.model.composition import with_other
from pytest_devmem.model.devices import NAMES, parse_device
from pytest_devmem.model.measurement import Blocks, Figure, Leak, Site, Usage, by_line


@final
class Watches:
    """One `Backend.watch` of each backend. They are open from now until `stop`."""

    def __init__(self) -> None:
        self._open: list[tuple[Backend, Callable[[], Iterable[External | Unseen]]]] = []
        for backend in registry.active:
            self.watch(backend)
        registry.watchers.add(self)

    def watch(self, backend: Backend) -> None:
        """Opens one more. The registry calls this for a library that is imported meanwhile."""
        try:
            watch = backend.watch()
        except Exception as error:
            watch = unseen_by(backend, f"failed: {error!r}").copy
        if watch:
            self._open.append((backend, watch))

    def stop(self) -> list[External | Unseen]:
        """Gives what the backends have to add to the ledger's figures."""
        registry.watchers.discard(self)
        reports: list[External | Unseen] = []
        for backend, watch in self._open:
            try:
                reports += [*map(_checked, watch())]
            except Exception as error:
                reports += unseen_by(backend, f"failed: {error!r}")
        return reports


def _checked(report: External | Unseen) -> External | Unseen:
    report = report._replace(device=parse_device(report.device))
    if isinstance(report, External) and report.device not in NAMES:
        raise ValueError("an External names one device, such as 'GPU:0'")
    return report


def _joined(sites: Iterable[Site], blocks: Iterable[ExternalBlock]) -> tuple[Site, ...]:
    theirs = (
        Blocks(with_source(block.location), block.op, None, count * block.bytes, count)
        for block, count in Counter(blocks).items()
    )
    return by_line([*(part for site in sites for part in site.parts), *theirs])


def combine(ours: Usage | None, theirs: External) -> Usage:
    """Adds a library's own records to the ledger's figures for the same device.

    The order of the two sides' events is unknown, so their peaks may or may not meet.
    """
    ours = ours or Usage(theirs.device)
    retained = ours.retained + sum(block.bytes for block in theirs.retained)
    low = max(ours.peak_low, theirs.peak, retained)
    high = None if ours.peak_high is None else ours.peak_high + theirs.peak
    return ours._replace(
        basis=ours.basis if low == high else "estimated",
        peak=ours.peak + theirs.peak,
        unmodelled_peak=ours.unmodelled_peak + theirs.peak,
        arrays_peak=ours.arrays_peak + theirs.peak,
        composition=with_other(ours.composition, theirs.peak),
        peak_low=low,
        peak_high=high,
        retained=retained,
        total=ours.total + theirs.total,
        allocations=ours.allocations + theirs.allocations,
        allocations_low=ours.allocations_low + theirs.allocations,
        sites=_joined(ours.sites, theirs.at_peak),
        retained_sites=_joined(ours.retained_sites, theirs.retained),
    )


def add_leak(leaks: tuple[Leak, ...], theirs: External) -> tuple[Leak, ...]:
    """Adds the blocks that the library still holds to the leak on their device."""
    others = tuple(leak for leak in leaks if leak.device != theirs.device)
    none = Leak(theirs.device, Figure(0, 0, 0))
    ours = next((leak for leak in leaks if leak.device == theirs.device), none)
    size = ours.size.value + sum(block.bytes for block in theirs.retained)
    sites = _joined(ours.sites, theirs.retained)
    return (*others, ours._replace(size=Figure(size, size, size), sites=sites))
