"""Taking advice leaves a program's results as they were, for other inputs too."""

import collections
import contextlib
import itertools
import sys

import numpy as np
import pytest
from advice_programs import check, compiled

from pytest_devmem.profiler.advice import dtypes, vocabulary
from pytest_devmem.profiler.advice.dtypes import Other

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="advice needs columns")
HEADER = """\
import numpy as np
from scipy.linalg.blas import daxpy
N = 20_000
X = np.arange(N, dtype=float)
def work(x):
"""
LOOP = "t = 0|for i in range(3):| {}| t += z.sum()|return t"
KEPT = "a = x * 2|{}|b = a + 1|return b[0] + r[0][0]"
# Each body has a change that lowers the peak and looks right, but is not. Lines are split at "|".
TRAPS = {
    "operands that do not commute": "a = np.array(['a', 'b'] * N, dtype=object)|b = 'id_' + a|"
    "return b[0]",
    "written by C code": LOOP.format("z = np.zeros(N)| daxpy(X, z)"),
    "written through flat": LOOP.format("z = np.zeros(N)| z.flat[i] = 1"),
    "written through real": LOOP.format("z = np.zeros(N)| z.real[i] = 1"),
    "a shape that shrinks": "shape = [N]|" + LOOP.format("z = np.ones(shape)| shape[0] -= 1"),
    "read-only": "a = np.ones(N)|a.flags.writeable = False|b = a + 1|return b[0]",
    "stored": "box = np.empty(1, object)|a = np.ones(N)|box[0] = a|b = a + 1|"
    "return b[0] + box[0][0]",
    "the input, through asarray": "a = np.asarray(x, dtype='f8')|b = a * 2|return b[0]",
    "the input, through astype": "a = x.astype('f8', copy=False)|b = a * 2|return b[0]",
    "the input, through ravel": "a = x.T.ravel()|b = a * 2|return b[0]",
    "one of two variables": "a = x * 2|c = x * 3|b = -(a if x.ndim else c)|return b[0] + a[0]",
    "the output of another op": "a = x * 2|b = -np.add(a, 1, out=a)|return b[0] + a[0]",
    "an FFT over no axes": KEPT.format("r = [np.fft.fft2(a, axes=())]"),
    "a copy of an array of objects": KEPT.format("r = np.array([a, None], dtype=object).copy()"),
    "a fill value": KEPT.format("r = np.full(2, {0: a})[0]"),
    "the maximum of objects": KEPT.format("r = np.max([{0: a}])"),
    "a class's attribute": KEPT.format("r = type('K', (), {'v': [a]}).v"),
    "an assertion": KEPT.format("try:| assert 0, a|except AssertionError as e:| r = e.args"),
    "integers that become floats": "a = x * 2|b = a / 3|return b[0]",
    "a result in another order": "a = x * 2|b = a + np.ones_like(x, order='C')|return b.strides",
}


def outcome(source, dtype, order):
    module, x = {}, np.ones((200, 100), dtype, order)
    exec(compiled(source), module)
    return np.asarray(module["work"](x)).tolist(), x.tolist()


@pytest.mark.parametrize("body", TRAPS.values(), ids=TRAPS)
def test_advice_avoids_the_trap(dm, body):
    source = HEADER + "".join(f"    {line}\n" for line in body.replace("| ", "|    ").split("|"))
    module, x = {}, np.ones((200, 100), "f4")
    exec(compiled(source), module)
    with dm.profile() as p:
        module["work"](x)
    assert p.advice or p.why_no_advice()
    for item in p.advice:
        for inputs in (("f4", "C"), ("f8", "F"), ("i4", "C")):
            assert outcome(item.applied_to(source), *inputs) == outcome(source, *inputs), item


def test_advice_keeps_the_results_of_generated_programs():
    counts = collections.Counter()
    faults = [fault for seed in range(40) for fault in check(seed, counts)]
    assert not faults, "\n".join(faults)
    assert min(counts[kind] for kind in ("free_earlier", "in_place", "hoist", "promotion")) > 0
    assert counts["advised"] > counts["programs"] / 2


SAMPLES = {"b": "?", "i": "i1 u1 i8", "f": "f2 f4 f8", "c": "c8 c16", "x": "m8[s] M8[s] U2"}
SECOND = {Other.SMALL_INT: (0, 2, 127), Other.INT: (-1, 64_999), Other.FLOAT: (0.5, 64_999.0)}


def results(xp, name, other, dtype):
    """The dtypes that a ufunc gives for `dtype`, on either side of its other operand."""
    a = xp.ones(2, dtype)
    pairs = [pair for b in SECOND.get(other, [a]) for pair in ((a, b), (b, a))]
    for arguments in [(a,)] if other is Other.ABSENT else pairs:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            yield getattr(xp, name)(*arguments).dtype


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("library", ["numpy", "cupy"])
def test_the_dtype_rules_are_the_librarys(cp, library):
    xp, kinds = (np, "bifcx") if library == "numpy" else (cp, "bifc")
    samples = [(kind, dtype) for kind in kinds for dtype in SAMPLES[kind].split()]
    wrong = set()
    for name, (kind, dtype) in itertools.product(vocabulary.UFUNCS, samples):
        for other in [Other.ABSENT] if name in vocabulary.UNARY else [Other.SAME_DTYPE, *SECOND]:
            for result in results(xp, name, other, dtype):
                new_kind = {"u": "i", **dict.fromkeys("mMU", "x")}.get(result.kind, result.kind)
                changed = kind in dtypes.kept(name, other) and result != dtype
                if changed or new_kind not in dtypes.result(name, frozenset(kind), other):
                    wrong.add(f"{name} of {dtype} and {other.name} gives {result}")
    assert sorted(wrong) == []
