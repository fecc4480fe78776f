"""What is said about a test apart from its budgets."""

from pytest_devmem.errors import Unmeasured
from pytest_devmem.measure import cuda_errors, scope
from pytest_devmem.measure.backend import Overwrite
from pytest_devmem.measure.registry import registry
from pytest_devmem.model.text import printable


def overwrites() -> str:
    """A line for each damaged guard, and for guards that could not be checked."""

    def describe(item: Overwrite) -> str:
        sides = [side for side, hit in (("before", item.before), ("after", item.after)) if hit]
        return printable(
            f"memory was overwritten {' and '.join(sides)} a block of {item.size:,} B "
            f"allocated at {item.location}  {item.location.text.strip()}"
        )

    if not scope.current().computes:
        return ""
    found: list[str] = []
    for backend in registry.active:
        try:
            found += map(describe, backend.overwrites())
        except Unmeasured as unchecked:
            found.append(str(unchecked))
    return "\n".join(dict.fromkeys(found))


def driver_and_pools() -> dict[str, int]:
    """Per real GPU: free bytes plus those in our pools. A fall means someone else allocated.

    It leaves out the GPUs for which CUDA gives no answer.
    """
    free: dict[str, int] = {}
    for backend in registry.active:
        with cuda_errors.Ignored():
            free |= backend.driver_free()
    return {device: size + (registry.reserved(device) or 0) for device, size in free.items()}
