"""Libraries that look for a card by themselves, past CuPy and PyTorch.

They find none, since a real one is hidden. That is no fault of the test's, so it is skipped.
"""

import re

from pytest_devmem.errors import NotSimulated

# How the driver's absence is put by Numba, by NVIDIA's packages for Python, and by CUDA itself.
_ERRORS = ("CudaSupportError", "NVMLError_LibraryNotFound", "NVMLError_DriverNotLoaded")
_MESSAGES = re.compile(
    r"libcuda\.so|libnvidia-ml\.so|CUDA_ERROR_NO_DEVICE|cudaError(NoDevice|InsufficientDriver)"
    r"|no CUDA-capable device|CUDA driver version is insufficient|is an NVIDIA driver library"
)


def as_not_simulated(error: BaseException) -> NotSimulated | None:
    """What to raise in place of an error that says that there is no driver, or else None."""
    kind, trace = type(error), error.__traceback__
    may_say_so = isinstance(error, RuntimeError | OSError) or kind.__module__.startswith("cuda.")
    if trace is None or not (
        kind.__name__ in _ERRORS or (may_say_so and _MESSAGES.search(str(error)))
    ):
        return None
    while trace.tb_next:
        trace = trace.tb_next
    module = str(trace.tb_frame.f_globals.get("__name__"))
    if module.startswith(("cupy", "torch")):  # They have the card, unless the test has hidden it.
        return None
    name = "cuda.core or cuda.bindings" if module.startswith("cuda.") else module.partition(".")[0]
    return NotSimulated(f"{name} calls the CUDA driver by itself, which is not simulated")
