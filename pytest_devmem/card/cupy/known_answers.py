"""Reads inside CuPy whose answer is known, or cannot change the shape of any result.

Each is matched by its function and the whole of its line, but for a comment. So a line that a later
CuPy adds or rewrites is an ordinary read.
"""

import linecache
import math
from collections.abc import Callable
from types import FrameType

from pytest_devmem import _native
from pytest_devmem.card.reads import reading_frame
from pytest_devmem.measure import scope
from pytest_devmem.measure.sites import here, variables_of

_RANDOM = "cupy.random._generator"
_ALLOCATIONS_A_ROUND = 16  # of randint's retries: samples, flags, their running sum and indices
# The conditions under which each distribution raises.
_BAD_PARAMETERS = {
    "logseries": ["p <= 0", "p >= 1"],
    "negative_binomial": ["n <= 0", "p < 0", "p > 1"],
    "noncentral_chisquare": ["df <= 0", "nonc < 0"],
    "noncentral_f": ["dfnum <= 0", "dfden <= 0", "nonc < 0"],
    "power": ["a < 0"],
    "rayleigh": ["scale < 0"],
    "triangular": ["left > mode", "mode > right", "left == right"],
    "weibull": ["a < 0"],
    "zipf": ["a <= 1.0"],
}
# Checks of values that only raise or warn: the line, and the answer that passes.
_CHECKS: dict[tuple[str, str], dict[str, float]] = {
    **{
        (_RANDOM, name): {f"if cupy.any({condition}):": False for condition in conditions}
        for name, conditions in _BAD_PARAMETERS.items()
    },
    (_RANDOM, "exponential"): {"if (scale < 0).any():": False},
    (_RANDOM, "choice"): {"if not (p >= 0).all():": True, "p_sum = cupy.sum(p).get()": 1},
    ("cupy._statistics.order", "nanmin"): {"if content.isnan(res).any():": False},
    ("cupy._statistics.order", "nanmax"): {"if content.isnan(res).any():": False},
    ("cupy._statistics.order", "_quantile_is_valid"): {
        "if cupy.count_nonzero(q < 0.0) or cupy.count_nonzero(q > 1.0):": 0
    },
    ("cupy._statistics.meanvar", "average"): {"if cupy.any(scl == 0.0):": False},
    ("cupy._statistics.histogram", "_get_bin_edges"): {
        "if (bin_edges[:-1] > bin_edges[1:]).any():": False
    },
    # The data's range places the bins, but does not count them.
    ("cupy._statistics.histogram", "_get_outer_edges"): {
        "if not (numpy.isfinite(first_edge) and numpy.isfinite(last_edge)):": True,
        "if not (cupy.isfinite(first_edge) and cupy.isfinite(last_edge)):": True,
        "if first_edge == last_edge:": False,
        "first_edge = float(a.min())": 0,
        "last_edge = float(a.max())": 1,
    },
    ("cupy._creation.ranges", "linspace"): {"if cupy.any(step == 0):": False},
    ("cupy._indexing.generate", "unravel_index"): {
        "if (indices < 0).any():": False,
        "if (indices > 0).any():": False,
    },
    ("cupy._indexing.indexing", "choose"): {"return a.choose(choices, out, mode)": True},
    ("cupy._indexing.insert", "diag_indices_from"): {
        "if not cupy.all(cupy.diff(arr.shape) == 0):": True
    },
    ("cupy._manipulation.kind", "asarray_chkfinite"): {"if not cupy.isfinite(a).all():": True},
    ("cupyx.scipy.ndimage._filters_core", "_check_size_footprint_structure"): {
        "if not footprint.any():": True
    },
    ("cupy._math.misc", "_check_nan_inf"): {
        "elif cupy.isnan(x):": False,
        "elif cupy.isinf(x):": False,
    },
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


# Counts that follow from other things: the function and the line, and what works the count out.
_COUNTS: dict[tuple[str, str], Callable[[FrameType], int | None]] = {
    ("_get_indices", "indices = cupy.empty((int(csum[-1]),), dtype=dtype)"): _rejected_samples,
    ("<genexpr>", "return tuple(cupy.broadcast_to(inds, tri_.shape)[tri_]"): _triangle,
    ("_binary_erosion", "nnz = int(cupy.count_nonzero(structure))"): _structure_size,
    ("_rank_filter", "filter_size = int(footprint.sum())"): _window_size,
}


def known_answer() -> float | None:
    """The answer to the scalar read that is under way, if the code that reads is known."""
    frame = reading_frame()
    module = frame.f_globals.get("__name__", "") if frame else ""
    if frame is None or not module.startswith(("cupy.", "cupyx.")):
        return None
    function = frame.f_code.co_name
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).partition("#")[0].strip()
    if count := _COUNTS.get((function, line)):
        return count(frame)
    answer = _CHECKS.get((module, function), {}).get(line)
    if answer is not None:
        scope.current().guessed_valid = here()
    return answer
