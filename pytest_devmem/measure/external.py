"""Joins a library's own records with the ledger's figures for the same device."""

from collections import Counter
from collections.abc import Iterable

from pytest_devmem.measure.backend import External, ExternalBlock
from pytest_devmem.measure.sites import with_source
from pytest_devmem.model.composition import with_other
from pytest_devmem.model.measurement import Blocks, Figure, Leak, Site, Usage, by_line


def _joined(sites: Iterable[Site], blocks: Iterable[ExternalBlock]) -> tuple[Site, ...]:
    theirs = (
        Blocks(with_source(block.location), block.op, None, count * block.bytes, count)
        for block, count in Counter(blocks).items()
    )
    return by_line([*(part for site in sites for part in site.parts), *theirs])


def combine(ours: Usage | None, theirs: External) -> Usage:
    """The order of the two libraries' events is unknown, so their peaks may or may not meet."""
    ours = ours or Usage(theirs.device)
    retained = ours.retained + sum(block.bytes for block in theirs.retained)
    low = max(ours.peak_low, theirs.peak, retained)
    high = None if ours.peak_high is None else ours.peak_high + theirs.peak
    return ours._replace(
        basis=ours.basis if low == high else "estimated",
        peak=ours.peak + theirs.peak,
        unmodelled_peak=ours.unmodelled_peak + theirs.peak,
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
    others = tuple(leak for leak in leaks if leak.device != theirs.device)
    none = Leak(theirs.device, Figure(0, 0, 0))
    ours = next((leak for leak in leaks if leak.device == theirs.device), none)
    size = ours.size.value + sum(block.bytes for block in theirs.retained)
    sites = _joined(ours.sites, theirs.retained)
    return (*others, ours._replace(size=Figure(size, size, size), sites=sites))
