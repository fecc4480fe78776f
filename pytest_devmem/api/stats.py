"""Absolute figures over all tracked blocks. They never affect an open window."""

from pytest_devmem import _native
from pytest_devmem.backends import ensure_tracking
from pytest_devmem.measure.registry import registry
from pytest_devmem.model.devices import NAMES


def _number(device: object) -> int:
    ensure_tracking()
    return NAMES.index(registry.find_device(device))


def get_memory_info(device: object) -> dict[str, int]:
    """`current`, `peak`, `num_allocs` and `largest_alloc_size` of one device.

    They cover all tracked blocks, fixtures included, since tracking began or the last reset.
    Raises ValueError if there is no such device, or several that match.
    """
    return _native.memory_info(_number(device))._asdict()


def reset_memory_stats(device: object) -> None:
    """Sets `peak` to `current`, and `num_allocs` and `largest_alloc_size` to 0.

    It changes only what `get_memory_info` gives, and never a window or a budget.
    """
    _native.reset_stats(_number(device))
