"""Reads inside CuPy whose answer cannot change the shape of any result."""

import math
import sys
from types import FrameType

from pytest_devmem import _native
from pytest_devmem.core.knowledge import knowledge
from pytest_devmem.core.locations import here

# Checks of arguments that raise or warn, by module and function, with the answer that passes.
_CHECKS = {
    "cupy.random._generator": {
        "choice": True,
        **dict.fromkeys(
            """exponential logseries negative_binomial noncentral_chisquare noncentral_f power
            rayleigh triangular weibull zipf""".split(),
            False,
        ),
    },
    "cupy._statistics.order": {"nanmin": False, "nanmax": False},
    "cupy._statistics.meanvar": {"average": False},
    "cupy._statistics.histogram": {"_get_bin_edges": False, "histogramdd": False},
}


def harmless_answer(kind: str) -> float | None:
    """The answer to a scalar read of this dtype kind, if the code that reads is known."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("pytest_devmem."):
        frame = frame.f_back
    if frame is None:
        return None
    module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
    if kind == "b" and function in _CHECKS.get(module, ()):
        knowledge.guessed_valid = here()
        return _CHECKS[module][function]
    if (module, function) == ("cupy.random._generator", "choice"):
        return 1  # the sum of the probabilities
    if (module, function) == ("cupy.random._generator", "_get_indices"):
        return _rejected_samples(frame)
    if (module, function) == ("cupy._statistics.histogram", "_get_outer_edges"):
        return 0  # the data's range places the bins, but does not count them
    return None


def _rejected_samples(frame: FrameType) -> int:
    """randint draws again for samples that would bias it. None is the low bound."""
    sample, limit = frame.f_locals["sample"], frame.f_locals["upper_limit"]
    items, itemsize = sample.size, sample.itemsize
    rejected = items
    if not hasattr(limit, "data") or not hasattr(limit.data, "ptr"):
        mean = items * (1 - (int(limit) + 1) / 256**itemsize)
        rejected = min(items, int(mean + 10 * math.sqrt(mean) + 30))
    # Per new sample: itself, a flag, two counters and an index; of two rounds at most.
    slack = 2 * max(2 * rejected, 1024) * (itemsize + 25) + rejected * (2 * itemsize + 8)
    _native.mark_estimated(_native.simulated_device() + 1, slack)
    if sys.version_info < (3, 13):
        frame.f_locals.clear()  # a snapshot, which would keep the arrays alive
    return 0
