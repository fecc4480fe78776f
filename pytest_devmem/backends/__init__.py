"""One backend per array library. None imports its library until the user has."""

from pytest_devmem.backends.cupy import CupyBackend
from pytest_devmem.backends.native import NativeBackend
from pytest_devmem.backends.numpy import NumpyBackend
from pytest_devmem.backends.torch import TorchBackend
from pytest_devmem.measure.backend import Backend
from pytest_devmem.measure.registry import registry


def builtin_backends() -> list[Backend]:
    return [NativeBackend(), NumpyBackend(), CupyBackend(), TorchBackend()]


def ensure_tracking() -> None:
    """For callers outside pytest, where no hook has registered the backends."""
    if "numpy" not in registry.known:
        registry.add(builtin_backends())
