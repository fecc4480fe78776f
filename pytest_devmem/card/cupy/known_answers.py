"""Reads inside CuPy whose answer is known, or cannot change the shape of any result.

Each is matched by its function and the text of its line, so a line that a later CuPy rewrites
goes back to being an ordinary read.
"""

import linecache
import math
from collections.abc import Callable
from types import FrameType

from pytest_devmem import _native
from pytest_devmem.card.frames import reading_frame, variables_of
from pytest_devmem.measure import scope
from pytest_devmem.measure.sites import here

_RANDOM = "cupy.random._generator"
_ALLOCATIONS_A_ROUND = 16  # of randint's retries: samples, flags, their running sum and indices
_DISTRIBUTIONS = """
    exponential logseries negative_binomial noncentral_chisquare noncentral_f power rayleigh
    triangular weibull zipf"""
# Checks of values that only raise or warn: a part of the line, and the answer that passes.
_CHECKS: dict[tuple[str, str], dict[str, float]] = {
    **{(_RANDOM, name): {"any(": False} for name in _DISTRIBUTIONS.split()},
    (_RANDOM, "choice"): {"(p >= 0).all()": True, "p_sum = ": 1},
    ("cupy._statistics.order", "nanmin"): {"isnan(res)": False},
    ("cupy._statistics.order", "nanmax"): {"isnan(res)": False},
    ("cupy._statistics.order", "_quantile_is_valid"): {"count_nonzero(q": 0},
    ("cupy._statistics.meanvar", "average"): {"scl == 0": False},
    ("cupy._statistics.histogram", "_get_bin_edges"): {"> bin_edges[1:]": False},
    # The data's range places the bins, but does not count them.
    ("cupy._statistics.histogram", "_get_outer_edges"): {
        "isfinite(": True,
        "== last_edge": False,
        "float(a.min())": 0,
        "float(a.max())": 1,
    },
    ("cupy._creation.ranges", "linspace"): {"any(step == 0)": False},
    ("cupy._indexing.generate", "unravel_index"): {"0).any()": False},
    ("cupy._indexing.indexing", "choose"): {"a.choose(": True},
    ("cupy._indexing.insert", "diag_indices_from"): {"diff(arr.shape)": True},
    ("cupy._manipulation.kind", "asarray_chkfinite"): {"isfinite(a)": True},
    ("cupyx.scipy.ndimage._filters_core", "_check_size_footprint_structure"): {".any()": True},
    ("cupy._math.misc", "_check_nan_inf"): {"cupy.isnan(x)": False, "cupy.isinf(x)": False},
}


def _rejected_samples(frame: FrameType) -> int:
    """randint draws again for samples that would bias it. The answer 0 gives the low bound."""
    variables = variables_of(frame)
    sample, limit = variables["sample"], variables["upper_limit"]
    items, itemsize = sample.size, sample.itemsize
    rejected = items
    if type(limit) is not type(sample):
        mean = items * (1 - (int(limit) + 1) / 256**itemsize)
        rejected = min(items, int(mean + 10 * math.sqrt(mean) + 30))
    # Per new sample: itself, a flag, two counters and an index; of two rounds at most.
    slack = 2 * max(2 * rejected, 1024) * (itemsize + 25) + rejected * (2 * itemsize + 8)
    # With one limit, a round draws twice what is missing, and leaves at most about its root. With
    # a limit for each sample, a round leaves each with a chance of at most a half.
    rounds = 8 if type(limit) is not type(sample) else items.bit_length() + 40
    allocations, count_size = rounds * _ALLOCATIONS_A_ROUND, 4 if 2 * items < 2**32 else 8
    device = _native.simulated_device() + 1
    _native.may_repeat(device, "randint", slack, allocations, rounds * count_size)
    return 0


def _triangle(frame: FrameType) -> int | None:
    """The number of indices follows from the arguments."""
    caller = frame.f_back
    if caller is None or caller.f_code.co_name not in ("tril_indices", "triu_indices"):
        return None
    variables = variables_of(caller)
    rows, columns = variables["tri_"].shape
    upper, k = caller.f_code.co_name == "triu_indices", variables["k"]
    lower = sum(min(max(row + k + 1 - upper, 0), columns) for row in range(rows))
    return int(rows * columns - lower if upper else lower)


def _structure_size(frame: FrameType) -> int | None:
    """Zeros in a structuring element only pick another kernel.

    With several iterations and no brute force, its centre also decides whether CuPy raises.
    """
    variables = variables_of(frame)
    harmless = variables["iterations"] == 1 or variables["brute_force"]
    return int(variables["structure"].size) if harmless else None


def _window_size(frame: FrameType) -> int | None:
    """CuPy 13 builds a footprint of ones from `size`, and then counts them."""
    variables = variables_of(frame)
    return None if variables["size"] is None else int(variables["footprint"].size)


_COUNTS: dict[tuple[str, str], tuple[str, Callable[[FrameType], int | None]]] = {
    (_RANDOM, "_get_indices"): ("int(csum[-1])", _rejected_samples),
    ("cupy._indexing.generate", "<genexpr>"): ("[tri_]", _triangle),
    ("cupyx.scipy.ndimage._morphology", "_binary_erosion"): ("nnz = int(", _structure_size),
    ("cupyx.scipy.ndimage._filters", "_rank_filter"): ("footprint.sum()", _window_size),
}


def known_answer() -> float | None:
    """The answer to the scalar read that is under way, if the code that reads is known."""
    frame = reading_frame()
    key = (frame.f_globals.get("__name__", ""), frame.f_code.co_name) if frame else ("", "")
    if frame is None or (key not in _CHECKS and key not in _COUNTS):
        return None
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    if key in _COUNTS:
        text, count = _COUNTS[key]
        return count(frame) if text in line else None
    answer = next((answer for text, answer in _CHECKS[key].items() if text in line), None)
    if answer is not None:
        scope.current().guessed_valid = here()
    return answer
