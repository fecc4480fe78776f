"""Random array programs that share, keep, freeze and change their arrays in awkward ways.

The oracle is NumPy itself: a program and its advised form are run on the same inputs, and all that
a caller could see is compared. `python tests/profiler/advice_programs.py FIRST STOP` checks more seeds.
"""

import collections
import contextlib
import functools
import itertools
import linecache
import random
import re
import sys
import warnings

import numpy as np

from pytest_devmem import Devmem
from pytest_devmem.profiler.advice.finding import Advice, Obstacle
from pytest_devmem.profiler.advice.flow import Flows
from pytest_devmem.profiler.advice.program import TracedRun
from pytest_devmem.profiler.advice.search import RULES

HEADER = """\
import contextlib, ctypes, weakref
import numpy as np
KEPT, CACHE, SHAPE = [], {}, [12, 12]
class Holder:
    pass
def same(a):
    return a
def doubled(a):
    return a * 2
def bump(a):
    a[0] = a[1]
def keep(a):
    KEPT.append(a)
def cached(a):
    if "it" not in CACHE:
        CACHE["it"] = a * 3
    return CACHE["it"]
def copy_if_single(a):
    return a.copy() if a.dtype == "f4" else a
def wipe(a):
    if a.dtype != object and a.flags.c_contiguous and a.flags.writeable and all(a.strides):
        ctypes.memset(a.ctypes.data, 0, a.itemsize)
def work(x, y, seen):
    box, holder, later, shape = [], Holder(), [], [12, 12]
"""
# In these templates A and B stand for arrays that exist.
FRESH = """
    A + B | A * B | A - B | A / B | A * A | A + 1 | 2 * A | 1 - A | A / 2 | A ** 2 | -A | A * 0.5
    A + 300 | A % 3 | 2 ** A | A * 1e6 | np.sqrt(A) | np.exp(A) | abs(A) | np.negative(A)
    np.maximum(A, B) | np.square(A) | np.floor(A) | np.hypot(A, 2) | A.copy() | doubled(A)
    A.astype('f8') | A.astype(B.dtype) | np.ones(shape) | np.ones(SHAPE) | np.zeros_like(A)
    np.ones((12, 12), 'f4') | np.full(A.shape, 2) | np.array(A) | np.where(A > 1, A, B)
    A - A.mean() | A / A.sum(axis=1, keepdims=True) | A + B[0] | A * B.T | A @ B | A * len(seen)
    np.cumsum(A, 0) | np.sort(A) | A * np.float64(2) | np.clip(A, 1, 2) | A - B[::-1]
    A[:, :] + 2 * B[::-1] - A[::-1] | np.exp(A - 1) | np.sqrt(A * A + 1) | A * np.ones(12)
    x * np.ones(12) | y - np.arange(12)"""
SHARED = """
    A | A.T | A[:] | A[::-1] | A.real | np.asarray(A) | np.asarray(A, dtype='f8') | same(A)
    A.astype('f8', copy=False) | A.ravel().reshape(A.shape) | np.ascontiguousarray(A) | A.conj()
    cached(A) | copy_if_single(A) | A if x.dtype == 'f4' else B | A.view() | [A, B][0]
    np.broadcast_to(A[0], A.shape) | np.array(A, copy=None) | np.nan_to_num(A, copy=False)
    box[-1] if box else A | np.add(A, 1, out=A) | np.squeeze(A) | A.round()
    (n := A) | (A, B)[len(seen) % 2] | {{'k': A}}['k'] | next(iter([A])) | max([A], key=len)
    [each for each in (A, B)][0] | (lambda: A)() | np.einsum('ij->ij', A) | np.split(A, 1)[0]"""
CONSTANTS = """
    np.ones((12, 12)) | np.zeros(shape) | np.ones(SHAPE) | np.eye(12) | np.full(x.shape, 2.5)
    np.zeros((12, 12)) | np.full((12, 12), 3) | np.ones(y.shape, y.dtype) | np.ones((12, 12), 'i4')
    np.array(y) | np.array(A) | np.asarray(A, dtype='f8') | np.full((12, 12), len(seen))"""
EFFECTS = """
    A += 1 | A *= B | A[0] = 3 | A[1] = B[2] | A.flat[len(seen)] = 5 | A.real[0] = 2 | A.fill(2)
    A.sort() | bump(A) | wipe(A) | keep(A) | box.append(A) | holder.it = A | seen.append(A)
    A.flags.writeable = False | A.setflags(write=False) | np.copyto(A, B) | np.add(A, B, A)
    later.append(lambda: A.sum()) | later.append(lambda kept=A: kept.sum()) | A.ravel()[0] = 7
    later.append(weakref.ref(A)) | shape.reverse() | SHAPE[0] = 13 - SHAPE[0] | box += [A]
    shape[1] = 13 - shape[1] | seen.append(A is B) | seen.append(A.strides) | box = [A, B]
    cell = np.empty(1, object); cell[0] = A; box.append(cell) | np.fill_diagonal(A, 4)
    seen.append(sum(each.sum() for each in box[:1] if each.ndim > 1)) | A, B = B, A
    u = v = A; u[0] = 1 | u, *v = A, B; v[0][0] = 2 | A.T[0] += 1
    later.append((each.sum() for each in [A] * 2).__next__) | box.insert(0, A[0:]) | A -= A.T"""
LOOPS = "for i in range(3): | for i in range(2): | for i in range(x.itemsize // 4):"
BLOCKS = """
    if len(seen) % 2: | for i in A.shape[:1]:
    if x.dtype == 'f4': | if x.dtype != 'f4': | with contextlib.suppress(TypeError, ValueError):
    with np.errstate(all='ignore'): | for row in A[:2]: | while len(seen) < 3: | try:"""
# The first pair is the one that is profiled.
DTYPES = [
    *((each, each) for each in ("f4", "f8", "f2", "i8", "i1", "u1", "?", "c8", "O", "m8[s]")),
    *(("f4", "f8"), ("i4", "f4"), ("f4", "c16"), ("u1", "i8")),
]
LAYOUTS = [lambda x, y: (x.T, y), lambda x, y: (x, y.T), lambda x, y: (x[:1], y)]
_files = itertools.count()


def _choices(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(" | ")]


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.names = ["x", "y"]
        self.awkward = self.random.choice([0.1, 0.25, 0.4])

    def filled(self, templates):
        """Recent variables are the likeliest, so that values flow on."""
        weights = [2**place for place in range(len(self.names))]
        first, second = self.random.choices(self.names, weights, k=2)
        template = self.random.choice(_choices(templates))
        return re.sub(r"\bB\b", "{1}", re.sub(r"\bA\b", "{0}", template)), first, second

    def expression(self, depth=0):
        template, *parts = self.filled(SHARED if self.random.random() < self.awkward else FRESH)
        if depth < 2 and template.count("{0}") == 1 and self.random.random() < 0.35:
            parts[0] = f"({self.expression(depth + 1)})"
        return template.format(*parts)

    def statement(self, depth):
        draw = self.random.random()
        if draw < 0.22 and depth < 2:
            template, *parts = self.filled(self.random.choice([LOOPS, BLOCKS]))
            head, known = template.format(*parts), self.names.copy()
            body = []
            if head.startswith("for") and self.random.random() < 0.6:
                body.append(f"k = {self.filled(CONSTANTS)[0].format(*parts)}")
                self.names = [*(each for each in self.names if each != "k"), "k"]
            body += self.block(depth + 1, self.random.randint(1, 3))
            if head.startswith(("for", "while")) and self.random.random() < 0.2:
                jump = self.random.choice(["break", "continue"])
                body.insert(0, "seen.append(0)")
                body.append(f"if len(seen) % 2: {jump}")
            body.append(f"seen.append({self.names[-1]}.sum())")
            lines = [head, *(f"    {line}" for line in body)]
            if self.random.random() < 0.8:
                self.names = known
            if head == "try:":
                lines += ["except (TypeError, ValueError):", f"    seen.append({known[-1]}.sum())"]
            return lines
        if draw < 0.22 + self.awkward * 0.7:
            template, *parts = self.filled(EFFECTS)
            return template.format(*parts).split("; ")
        if draw > 0.9:
            return [f"seen.append(({self.expression()}).sum())"]
        value, name = self.expression(), self.random.choice("abcde")
        self.names = [*(each for each in self.names if each != name), name]
        return [f"{name} = {value}"]

    def block(self, depth, count):
        return [line for _ in range(count) for line in self.statement(depth)]


def generate(seed):
    """The source of a module with a function `work(x, y, seen)`."""
    writer = _Writer(seed)
    lines = writer.block(0, writer.random.randint(2, 7))
    lines.append(f"return {writer.expression()}, box, holder.__dict__, [f() for f in later]")
    return HEADER + "".join(f"    {line}\n" for line in lines)


def _arrays(dtypes, arrange=lambda x, y: (x, y)):
    numbers = np.arange(12 * 12).reshape(12, 12)
    x, y = (
        (numbers % period * (0.75 if dtype[0] in "fcO" else 1) + 1).astype(dtype)
        for dtype, period in zip(dtypes, (7, 5), strict=True)
    )
    return arrange(x, y)


INPUTS = [
    *(functools.partial(_arrays, dtypes) for dtypes in DTYPES),
    *(functools.partial(_arrays, DTYPES[0], layout) for layout in LAYOUTS),
]


def compiled(source):
    """Advice reads source through linecache, which spares each program a file."""
    name = f"/generated/program{next(_files)}.py"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    return compile(source, name, "exec")


def _described(value):
    if isinstance(value, (list, tuple, dict)):
        return [_described(each) for each in (value.values() if type(value) is dict else value)]
    if not isinstance(value, (np.ndarray, np.generic)):
        return repr(value)
    if value.dtype == object:
        content = repr(value.tolist())
    else:  # The sign of a NaN depends on the order of an instruction's operands.
        content = np.where(value != value, value.dtype.type(77), value).tobytes()
    return value.dtype, value.shape, value.flags.c_contiguous, value.flags.writeable, content


def behaviour(code, x, y):
    """All that the caller can see after two calls, or None if the program raises."""
    module, seen = {}, []
    exec(code, module)
    try:
        results = [module["work"](x, y, seen) for _ in range(2)]
    except Exception:
        return None
    return _described([results, x, y, seen, module["KEPT"], module["CACHE"]])


def _profiled(code):
    module, (x, y) = {}, INPUTS[0]()
    exec(code, module)
    with Devmem().profile() as profile:
        module["work"](x, y, [])
    return profile


@contextlib.contextmanager
def _quiet():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


def _every_proposal(trace):
    """All that the rules hold to be safe, whether or not it would lower this program's peak."""
    flows, found = Flows(TracedRun(trace)), {}
    for buffer in {buffer.location: buffer for buffer in trace.buffers}.values():
        for rule in RULES:
            with contextlib.suppress(Obstacle):
                for each in rule(flows, buffer, trace.moment(buffer.end - 1)):
                    found[each.edits] = Advice(*each[:3], 0, each.text, each.edits)
    return found


def _first_difference(changed, advice, expected):
    for number, make in enumerate(INPUTS):
        x, y = make()
        if advice.changes_results and "f4" in (x.dtype, y.dtype):
            continue
        if behaviour(changed, x, y) != expected[number]:
            return f"{x.dtype} {x.strides} and {y.dtype} {y.strides}"
    return None


@_quiet()
def check(seed, counts):
    """Describes each change that is proposed for this seed's program, and alters what it does."""
    source = generate(seed)
    code = compiled(source)
    expected = [behaviour(code, *make()) for make in INPUTS]
    if expected[0] is None:
        return []
    profile = _profiled(code)
    assert bool(profile.advice) != bool(profile.why_no_advice())
    counts.update(programs=1, advised=bool(profile.advice), advice=len(profile.advice))
    faults = []
    changes = _every_proposal(profile.trace()) | {each.edits: each for each in profile.advice}
    for advice in changes.values():
        if advice.changes_results and "12), 'f4')" in source:
            continue  # It makes float32 of its own, whatever its inputs are.
        counts[advice.kind] += 1
        changed = compiled(advice.applied_to(source))
        if inputs := _first_difference(changed, advice, expected):
            faults.append(f"seed {seed}, {inputs}: {advice}\n{source.removeprefix(HEADER)}")
        elif advice in profile.advice:
            error = _profiled(changed).peak - advice.peak_after
            counts["mispredicted"] += abs(error) > 0.05 * profile.peak
    return faults


if __name__ == "__main__":
    totals = collections.Counter()
    for each_seed in range(*map(int, sys.argv[1:])):
        for fault in check(each_seed, totals):
            totals["faults"] += 1
            print(fault)
    print(dict(totals))
    sys.exit(bool(totals["faults"]))
