"""A result straight from the ledger's totals, for a test that only fills a row of the table."""

from pytest_devmem import _native
from pytest_devmem.measure.bare_window import BareWindow
from pytest_devmem.measure.registry import registry
from pytest_devmem.measure.scope import blamed
from pytest_devmem.measure.sites import CALLERS_OF_TESTS, op_name, short_path
from pytest_devmem.model.results import NO_MEMORY, DeviceResult, OpResult, SiteResult
from pytest_devmem.model.text import printable


def _line(site: int, size: int, blocks: int) -> tuple[SiteResult]:
    """It reads no source, as a `Location` would."""
    file, line, function = _native.site(site)[:3]
    if function in CALLERS_OF_TESTS:
        file, line = blamed(site)[:2]
    return (SiteResult(printable(short_path(file)), line, size, blocks),)


def brief_result(window: BareWindow) -> DeviceResult | None:
    """Stops the window. None if there is more to say than this, such as a GPU's figures.

    Its figures are those of the full result. Its lists of sites end after the first. Its ops are
    only good for adding up: they come in no order, and a name can occur twice.
    """
    if window.stop() or registry.unseen or _native.touched() > 1:
        return None
    if (row := window.native.brief(op_name, OpResult)) is None:
        return None
    if not row.total:
        return NO_MEMORY
    return DeviceResult(
        peak=row.peak,
        peak_low=row.peak,
        peak_high=row.peak,
        retained=row.live,
        total=row.total,
        allocations=row.allocations,
        basis="measured",
        sites=_line(*row.top_line) if row.top_line else (),
        retained_sites=_line(*row.top_retained) if row.top_retained else (),
        ops=row.ops,
    )
