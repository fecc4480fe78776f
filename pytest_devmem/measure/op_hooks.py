"""Whether the functions of NumPy and CuPy are patched, which is how their ops are seen.

PyTorch's always are. It gives up the GIL before it allocates, so only a hook can note the site.
"""

from pytest_devmem.errors import Unsupported

OFF = "op hooks are turned off (devmem_op_hooks)"
_enabled = True


def enabled() -> bool:
    """False if ops go unseen. Peaks, sites, leaks and transfers are measured either way."""
    return _enabled


def turn_off() -> None:
    """Lasts for the life of the process, since a backend that has started adds no hook later."""
    global _enabled
    _enabled = False


def require(what: str) -> None:
    """Raises `Unsupported` unless ops are seen. `what` names the feature that needs them."""
    if not _enabled:
        raise Unsupported(f"{what} needs ops, but {OFF}")
