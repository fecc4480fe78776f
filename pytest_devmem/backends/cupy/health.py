"""Whether the GPUs still work."""

from cupy import cuda

from pytest_devmem.backends.cupy import captures
from pytest_devmem.measure import cuda_errors
from pytest_devmem.measure.registry import gpus_ever_used


def wait_for(gpu: int) -> None:
    """Waits for the GPU's work, and raises CUDA's error if any of it has faulted."""
    with cuda.Device(gpu):
        # `Device.synchronize` is refused wherever the test has forbidden its own code to wait.
        cuda.runtime.deviceSynchronize()


def has_faulted() -> bool:
    """Waits for each GPU that has been used, since a kernel that still runs may yet fault."""
    if captures.under_way():  # Waiting would invalidate it.
        return False
    with cuda_errors.Ignored() as failure:
        for gpu in gpus_ever_used():
            wait_for(gpu)
    return bool(failure.message)
