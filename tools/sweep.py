"""Calls every public function of CuPy in a dry run, and says how far each is known.

python tools/sweep.py            lists the functions of each class
python tools/sweep.py --json     prints each function's class
"""

import inspect
import json
import sys
import textwrap
import warnings
from collections import Counter

from pytest_devmem import Devmem
from pytest_devmem.card.start import start_dry_run
from pytest_devmem.errors import EndlessRead
from pytest_devmem.measure.registry import registry

MODULES = ("cupy", "cupy.linalg", "cupy.fft", "cupy.random", "cupyx.scipy.ndimage")
CLASSES = {
    "traced": "CuPy's own code decides every byte.",
    "modelled": "A workspace comes from a model with a low and a high bound.",
    "modelled, no high bound": "A budget can fail, but passes only with `--devmem-trust-estimates`.",
    "value-dependent": "It reads device values. `devmem.assume_values` can answer scalar reads.",
    "not simulated": "The test is skipped, and the call is named.",
    "no valid call": "None of the sweep's generic arguments fit.",
}
# These take or return no device array, or act on the process or on files.
SKIPPED = """clear_memo show_config who get_array_module load save savez savez_compressed savetxt
loadtxt genfromtxt fromfile memoize fuse is_available seed get_random_state set_random_state
reset_states get_default_memory_pool get_default_pinned_memory_pool set_printoptions printoptions
get_printoptions disp""".split()
# A function that makes arrays from numbers gets numbers. Any other gets device arrays.
MAKERS = ("cupy._creation.basic", "cupy._creation.ranges", "cupy._math.window", "cupy.random")
FROM_NUMBERS = """8; 8, 8; 0, 9, 64; 0.5, (8, 8); 0.5, 0.6, (8, 8); 3, 0.5, (8, 8); 2, 1; (8, 8)
1, 2, 3, (8, 8); 3, [0.5, 0.5], 8; 8, cp.triu"""
FROM_ARRAYS = """m; v; i; u; t; m, 2; v, 3; m, m; v, v; i, i; v, i; m, v; m, k; w, w; m, m, m; v, v, v
b, m, m; [m, m]; m, 0, 1; m, (32, 128); m, w; m, w, 0; m, 3, 3; "ij,jk", m, m; m, j, 0; m, j, m, 0
v, i, v; m, b, v; b, m; m, [2, 9]; [b], [m]; m, float; i, (64, 64); (i, i), (64, 64); t, 2; m, 3, 2
v[:2], m[:2, :2], 8; m, m[:2, :2]; m, m[:2]; cp.sum, 0, m; cp.sum, m, 0; v, [b[0]], [1]; m, 1, 1.0"""
SETUP = """
import cupy as cp
m = cp.ones((64, 64), "f4"); v = m[0].copy(); i = v.astype("i4"); j = m.astype("i4"); b = m > 0
u = v.astype("u1"); k = m[:3, :3].copy(); w = v[:3].copy(); t = m.reshape(16, 16, 16)
"""


def try_call(devmem, function, arguments):
    """The call's class, and whether it raised."""
    names = {"function": function}
    exec(SETUP, names)
    registry.settle()
    raised = False
    with devmem.measure(device="GPU:0") as window:
        try:
            eval(f"function({arguments})", names)
        except EndlessRead:
            pass  # The arguments fit, and the call waits on a value.
        except Exception:
            raised = True
    if window.doubt:
        return "not simulated" if "simulated" in window.doubt.cause else "value-dependent", raised
    if window.peak_high is None:
        return "modelled, no high bound", raised
    return "modelled" if window.basis == "estimated" else "traced", raised


def classify(devmem, function, home):
    makes = home.startswith(MAKERS) or getattr(function, "__name__", "").endswith(
        ("freq", "_indices")
    )
    groups = (FROM_NUMBERS, FROM_ARRAYS) if makes else (FROM_ARRAYS, FROM_NUMBERS)
    for group in groups:
        stopped = None  # zeros can make a valid call raise
        for arguments in group.replace("\n", ";").split(";"):
            kind, raised = try_call(devmem, function, arguments)
            if not raised:
                return kind
            if kind in ("value-dependent", "not simulated"):
                stopped = stopped or kind
        if stopped:
            return stopped
    return "no valid call"


def sweep():
    start_dry_run()
    warnings.simplefilter("ignore")
    devmem, found = Devmem(), {}
    for name in MODULES:
        module = __import__(name, fromlist=["_"])
        for attribute, function in sorted(vars(module).items()):
            home = getattr(function, "__module__", None) or type(function).__module__
            public = not attribute.startswith("_") and attribute not in SKIPPED
            is_function = callable(function) and not inspect.isclass(function)
            if public and is_function and home.startswith("cupy"):
                found[f"{name}.{attribute}"] = classify(devmem, function, home)
    return found


def page(found):
    counts = Counter(found.values())
    valid = len(found) - counts["no valid call"]
    bounded = counts["traced"] + counts["modelled"]
    yield "# What the dry run covers\n"
    yield textwrap.fill(
        f"On CuPy {sys.modules['cupy'].__version__}, "
        f"{bounded} of the {valid} functions with a valid call ({bounded / valid:.0%}) get a "
        "bounded peak. Each function is listed by the first generic call that it accepts, so other "
        "arguments can give another class: `where(c)` depends on values, and `where(c, a, b)` is "
        "traced.",
        100,
    )
    for kind, meaning in CLASSES.items():
        if counts[kind]:
            yield f"\n## {kind.capitalize()} ({counts[kind]})\n\n{meaning}\n"
        for module in MODULES:
            names = [
                n.rpartition(".")[2]
                for n, k in found.items()
                if k == kind and n.rpartition(".")[0] == module
            ]
            if names:
                yield textwrap.fill(
                    f"- **{module}**: {', '.join(names)}", 100, subsequent_indent="  "
                )


if __name__ == "__main__":
    results = sweep()
    print(json.dumps(results) if "--json" in sys.argv else "\n".join(page(results)))
