"""Advice is checked by taking it: the edit is applied, and the program is measured again."""

import importlib.util
import itertools
import linecache
import re
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="advice needs columns")
HELPERS = """
def load(x):
    data = x * 3
    return data
def total(a):
    return (a * a).sum()
def weighted(x):
    return x * xp.ones(512)
def keep(box, a):
    box.append(a)
    return a.sum()
"""
# Each is the body of work(x): x is 512 x 512 float32, and lines are split at "|".
IMPROVABLE = [
    (
        "free_earlier",
        "raw = x * 2|s = raw.sum()|big = xp.concatenate([x, x, x])|return big.sum() + s",
    ),
    ("free_earlier", "raw = load(x)|small = raw[::8].copy()|return xp.tile(small, 32).sum()"),
    ("free_earlier", "a = x + 1|b = a.astype('f8')|c = b.T.copy()|return c.sum(axis=0)"),
    ("free_earlier", "a = xp.roll(x, 1)|t = total(a)|b = xp.stack([x, x, x])|return b.max() + t"),
    (
        "free_earlier",
        "a = xp.ones(x.shape)|s = a.sum()|n = a.shape[0]|return xp.zeros((n, 2048)).sum() + s",
    ),
    ("free_earlier", "s = 0|for i in range(3):| a = x * i| s = s + a.sum()|return s"),
    (
        "free_earlier",
        "a = x * 2|s = 0|for i in range(3):| s = s + a[i].sum()|return xp.tile(x, 3).sum() + s",
    ),
    ("free_earlier", "a = x * 2|s = a.max()|b = xp.tile(x, 2)|del a|return b.sum() + s"),
    (
        "free_earlier",
        "a = x.copy()|a += 1|a[0] = 0|s = xp.mean(a)|return xp.repeat(x, 2).sum() + s",
    ),
    ("free_earlier", "a = x * 2|same = a|b = xp.tile(x, 2)|return b.sum()"),
    ("free_earlier", "a = x * 2|box = {}|box[0] = a|b = xp.tile(x, 2)|return b.sum()"),
    ("free_earlier", "a, b = x * 2, x * 3|s = a.sum()|return xp.tile(b, 2).sum() + s"),
    ("in_place", "return xp.sqrt(x * x)"),
    ("in_place", "e = xp.exp(x - 1)|return e / e.sum(axis=1, keepdims=True)"),
    ("in_place", "return xp.exp(xp.sin(x * x + 1))"),
    ("in_place", "a = x * 2|b = xp.tanh(a)|return b.sum(axis=0)"),
    ("in_place", "a = x + 1|b = a * a|return b.sum()"),
    ("in_place", "a = load(x)|b = 3 - a|return b.max()"),
    ("in_place", "y = xp.cos(x @ x)|return y.sum(axis=1)"),
    ("in_place", "s = 0|for i in range(3):| y = xp.abs(x - i)| s = s + y.sum()|return s"),
    ("in_place", "a = x.copy()|return xp.maximum(a, 0.5)"),
    ("promotion", "w = xp.ones(512)|return (x * w).sum(axis=0).max()"),
    ("promotion", "y = weighted(x)|return y.sum()"),
    ("promotion", "w = xp.arange(512)|y = x + w|z = y * y|return z.max() + y.min()"),
    ("promotion", "w = xp.linspace(1, 2, 512)|y = xp.divide(x, w)|return y.sum()"),
    ("hoist", "s = 0|for i in range(4):| k = xp.ones(x.shape, 'f4')| s = s + k[i].sum()|return s"),
    ("hoist", "parts = []|for i in range(4):| parts.append(xp.eye(400))|return parts[3][1].sum()"),
    (
        "hoist",
        "h = [1.0] * 99999|s = 0|for i in range(3):| t = xp.asarray(h)| s = s + t[i]|return s",
    ),
]
TIGHT = [
    "return x * 2",
    "y = x * x|y += 1|xp.sqrt(y, out=y)|return y",
    "a = x * 2|s = a.sum()|del a|return xp.tile(x, 2).sum() + s",
    "a = x * 2|b = xp.tile(x, 2)|return b.sum() + a.sum()",
    # It looks dead, but something else can still reach it.
    "a = x * 2|b = xp.tile(x, 2)|return b.sum(), a",
    "a = x * 2|b = xp.tile(x, 2)|return b.sum() + a.shape[0]",
    "a = x * 2|v = a[::2]|b = xp.tile(x, 2)|return b.sum() + len(v)",
    "a = x * 2|v = a.T|b = xp.tile(x, 2)|return b.sum() + len(v)",
    "a = x * 2|v = xp.reshape(a, -1)|b = xp.tile(x, 2)|return b.sum() + len(v)",
    "a = x * 2|same = a|b = xp.tile(x, 2)|return b.sum() + same.size",
    "a = x * 2|box = {}|box[0] = a|b = xp.tile(x, 2)|return b.sum() + len(box)",
    "a = x * 2|box = []|s = keep(box, a)|b = xp.tile(x, 2)|return b.sum() + s",
    "a = x * 2|f = lambda: a.size|s = a.sum()|b = xp.tile(x, 2)|return b.sum() + f()",
    "a = x * 2|p = a.data|s = a.sum()|b = xp.tile(x, 2)|return b.sum() + s",
    "a = x * 2|v = a[0]|b = xp.sqrt(a)|return b.sum() + v.sum()",
    "a = x * 2|s = 0|for i in range(2):| s = s + xp.sqrt(a).sum()|return s",
    # It is not a constant.
    "parts = []|for i in range(4):| parts.append(xp.full(99999, i))|return parts[0].sum()",
    "parts = []|for i in range(4):| parts.append(xp.zeros(99999))|parts[0] += 1|return parts[1].sum()",
]
REASONS = [
    ("a = x * 2|b = xp.tile(x, 2)|return b.sum() + a.sum()", "`a` is still needed at line 16"),
    ("return x * 2", "`x` cannot take the result, as it may be the caller's array"),
    ("a = x * 2|p = a.data|return xp.tile(x, 2).sum()", "its address was handed out"),
    ("a = x * 2|n = id(a)|return xp.tile(x, 2).sum()", "it is passed to `id` at line 15"),
    ("a = x * 2|n = len(locals())|return xp.tile(x, 2).sum()", "`work` uses `locals()`"),
    pytest.param("return x" + " + x" * 400, "nests too deeply", id="a long sum"),
    ("y = weighted(x)|n = id(y)|return y.sum()", "it is passed to `id` at line 15"),
    (
        "a = x * 2|xp.concatenate([x, x])|a = None|return xp.concatenate([x, x, x]).size",
        "it could be saved, but the peak would then be about as high at",
    ),
]
# What precedes work(), its parameters, and its first line.
MODULES = [
    ("wrapper = types.SimpleNamespace(cp=lib)\nxp = wrapper.cp", "x", "pass"),
    ("try:\n    import no_such_module as xp\nexcept ImportError:\n    xp = lib", "x", "pass"),
    ("", "x, xp=lib", "pass"),
    ("", "x", "xp = cupy.get_array_module(x)"),
    ("def namespace(x):\n    return lib, True", "x", "xp, _ = namespace(x)"),
]
_numbers = itertools.count()


@pytest.fixture(params=["numpy", "cupy"])
def xp(request):
    return np if request.param == "numpy" else request.getfixturevalue("cp")


@pytest.fixture
def profile(dm, xp, tmp_path):
    def profile(source):
        path = tmp_path / f"program{next(_numbers)}.py"
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        x = xp.linspace(0, 1, 512 * 512, dtype="f4").reshape(512, 512)
        with dm.profile() as p:
            result = module.work(x)
        return p, result

    return profile


def program(xp, body):
    lines = textwrap.indent(body.replace("| ", "\n    ").replace("|", "\n"), "    ")
    return f"import {xp.__name__} as xp\n{HELPERS}def work(x):\n{lines}\n"


@pytest.mark.parametrize(("kind", "body"), IMPROVABLE)
def test_taking_the_advice_gives_the_predicted_peak(profile, xp, kind, body):
    source = program(xp, body)
    before, expected = profile(source)
    assert kind in [item.kind for item in before.advice]
    assert len(before.advice) <= 3
    for item in before.advice:
        after, result = profile(item.applied_to(source))
        # NumPy's two buffers for casting are not foreseen to come or go.
        buffers = 2 * 2**16 if xp is np and kind == "promotion" else 0
        assert after.peak == pytest.approx(item.peak_after, rel=0.01, abs=buffers), item
        assert after.peak < before.peak
        assert result.shape == expected.shape
        if xp is np:
            np.testing.assert_allclose(result, expected, rtol=1e-5 if kind == "promotion" else 0)


@pytest.mark.parametrize("body", TIGHT)
def test_no_advice(profile, xp, body):
    p, _ = profile(program(xp, body))
    assert p.advice == ()
    assert re.match(r".*program\d+\.py:\d+: .* from \w+: \S", p.why_no_advice())


@pytest.mark.parametrize(("body", "reason"), REASONS)
def test_the_reason_for_no_advice_is_given(profile, xp, body, reason):
    p, _ = profile(program(xp, body))
    assert p.advice == ()
    assert reason in p.why_no_advice()


@pytest.mark.parametrize(("start", "signature", "first"), MODULES)
def test_the_array_module_may_have_any_name(profile, xp, start, signature, first):
    start = f"import cupy, types\nimport {xp.__name__} as lib\n{start}"
    source = f"{start}\ndef work({signature}):\n    {first}\n    return -xp.log(x + 2)\n"
    before, _ = profile(source)
    (item,) = before.advice
    assert "xp.log(result, out=result); xp.negative(result, out=result)" in item.message
    assert profile(item.applied_to(source))[0].peak == pytest.approx(2**20, rel=0.01)
    assert (item.peak_after, item.device) == (pytest.approx(2**20, 0.01), before.measurement.device)


def test_an_array_that_a_kernel_has_read_can_be_freed(dm, cp):
    halve = cp.ElementwiseKernel("T a", "T b", "b = a / 2", "halve")

    def work():
        raw = cp.ones(2**20, "f4")
        half = halve(raw)
        return cp.concatenate([half, half]).size

    with dm.profile() as p:
        work()
    assert [(item.kind, item.peak_after) for item in p.advice] == [("free_earlier", 12 * 2**20)]


def test_a_constant_stays_in_a_loop_over_devices(profile, xp):
    body = "t = []|for i in range(4):| cupy.cuda.Device(0).use()| t.append(xp.eye(400))|return 0"
    p, _ = profile(f"import cupy\n{program(xp, body)}")
    assert "hoist" not in [item.kind for item in p.advice]


def test_an_edited_file_is_read_again(dm):
    kinds = []
    for last in ("0", "a[0]"):
        source = program(np, f"a = xp.ones(9999)|b = xp.ones(9999)|return {last}")
        linecache.cache["/edited.py"] = 0, None, source.splitlines(keepends=True), "/edited.py"
        module = {}
        exec(compile(source, "/edited.py", "exec"), module)
        with dm.profile() as p:
            module["work"](None)
        kinds.append([item.kind for item in p.advice])
    assert kinds == [["free_earlier"], []]


def test_no_advice_after_a_read(dm, cp):
    with dm.profile() as p:
        x = cp.ones(9999)
        float(cp.sqrt(x * x).sum())
    assert p.advice == ()
    assert "a real run may use its buffers differently" in p.why_no_advice()


def test_no_advice_on_a_thinned_timeline_or_several_threads(dm):
    with dm.profile(max_events=100) as thinned:
        for _ in range(500):
            np.ones(99)
    with dm.profile() as threaded, ThreadPoolExecutor(1) as pool:
        pool.submit(np.sqrt, np.ones(9999)).result()
    assert thinned.advice == threaded.advice == ()
    assert "the timeline was thinned" in thinned.why_no_advice()
    assert "several threads" in threaded.why_no_advice()


def test_a_failure_carries_its_advice(run):
    source = """
        @pytest.mark.max_peak("2.5 MiB")
        def test_it():
            raw = np.ones(MiB, "u1")
            raw.sum()
            np.ones(2 * MiB, "u1")

        def test_block(devmem):
            x = np.ones(MiB)
            with devmem.max_peak(x.nbytes):
                y = np.sqrt(x * x)
    """
    result = run(source, "--devmem-advise", "--devmem-json=report.json")
    assert (
        "test_it.py:8: `raw` is not used after this line: `del raw` lowers the peak to 2.00 MiB"
        in result.out
    )
    assert "`y = x * x; np.sqrt(y, out=y)` lowers the peak to 8.00 MiB" in result.out
    assert result.report()["test_it"]["advice"][0]["kind"] == "free_earlier"


def test_helpers_wrappers_and_loops_get_advice(run, pytester):
    pytester.makepyfile(
        wrapper="import cupy as cp",
        wrapped_lib="import wrapper\ncp = wrapper.cp\ndef minus_log(a):\n    return -cp.log(a)",
    )
    source = """
        import wrapped_lib
        @pytest.fixture
        def x(): return cp.ones(2**28, "f4")
        def output_like(a): return cp.empty_like(a)
        def blur(a): return output_like(a)
        def derivatives(a): return [blur(a) for _ in range(3)]
        def ridges(a):
            for _ in range(2):
                h = derivatives(a)
                best = h[0] + 1
            return best
        def direct(a):
            return -cp.log(a)
        def second_difference(a):
            y = cp.zeros_like(a)
            y[1:-1] = a[2:] - 2 * a[1:-1] + a[:-2]
            return y
        def tight(a):
            return a * 2

        @pytest.mark.max_peak("0.5 GiB")
        @pytest.mark.parametrize(
            "f", [ridges, direct, wrapped_lib.minus_log, second_difference, tight]
        )
        def test_it(x, f): f(x)
    """
    sections = re.split(r"_+ test_it\[(\w+)\] _+", run(source, "--devmem-advise", cupy=True).out)
    said = dict(zip(sections[1::2], sections[2::2], strict=True))
    # One round holds three derivatives and their best.
    assert (
        "`h`, `best` are kept from the previous round of the loop: `h = best = None` before this "
        "line lowers the peak to 4.00 GiB" in said["ridges"]
    )
    in_place = "cp.negative(result, out=result); return result` lowers the peak to 1.00 GiB"
    assert in_place in said["direct"]
    assert in_place in said["minus_log"]
    assert "`del result` lowers the peak to 2.00 GiB" in said["second_difference"]
    assert re.search(r"no advice:\n.*1.00 GiB from multiply: .* the caller's array", said["tight"])


def updates_in_place_and_keeps_an_array(rounds):
    for _ in range(2):
        counter = np.zeros(8)
        for _ in range(rounds):
            counter += 1
    spent = np.ones(10**6)
    first = spent.sum()
    later = np.ones(10**6)
    return first, later.sum()


def test_a_long_loop_of_updates_in_place_does_not_hide_advice(dm):
    with dm.profile() as profile:
        updates_in_place_and_keeps_an_array(3000)
    (advice,) = profile.advice_for("CPU:0")
    assert "`del spent`" in str(advice)
    assert 8 * 10**6 <= advice.peak_after < 8 * 10**6 + 2**17
