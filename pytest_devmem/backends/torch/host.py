"""CPU tensors."""

import os

from pytest_devmem import _native
from pytest_devmem.backends.torch.private import symbol
from pytest_devmem.measure.sites import package_folder
from pytest_devmem.model.caveats import Unseen
from pytest_devmem.model.devices import CPU

_ALLOC, _FREE = "_ZN3c109alloc_cpuEm", "_ZN3c108free_cpuEPv"  # c10::alloc_cpu and free_cpu


def track() -> list[Unseen]:
    """Memory that a tensor shares with NumPy never comes from these two, so it counts once."""
    alloc, free = symbol("libc10.so", _ALLOC), symbol("libc10.so", _FREE)
    if not (alloc and free):
        return [Unseen(CPU, "PyTorch's CPU allocator was not found")]
    tracked_alloc, tracked_free = _native.wrap_host_allocator(alloc, free)
    prefix = os.fsencode(package_folder("torch"))
    if not (
        _native.rebind(prefix, free, tracked_free) and _native.rebind(prefix, alloc, tracked_alloc)
    ):
        return [Unseen(CPU, "PyTorch's CPU allocator cannot be observed in this build")]
    return []
