"""Floating-point arithmetic, comparison and conversion, beside exact fractions and NumPy."""

import math
import operator

import exact_floats as exact
import numpy as np
import pytest
from exact_floats import FORMATS
from instruction_cases import Models, check, width
from ptx_kit import run

from pytest_devmem.compute.kernels.compiler import compiler_key

MODELS = Models()
model = MODELS.of
MODES, HALVES = "{rn,rz,rm,rp}", "{f16,bf16}{,x2}"
F32 = FORMATS["f32"]
# With one double in a module, the CPU cannot flush its subnormals, and generated code must.
A_DOUBLE = ".func unused() { .reg .f64 d; add.f64 d, d, d; ret; }"


def _mode(op):
    return op.has("rz", "rm", "rp") or "rn"


def _read(op, bits):
    """The one or two numbers in a source."""
    name = op.type.removesuffix("x2")
    form, parts = FORMATS[name], [bits & 0xFFFF, bits >> 16] if name != op.type else [bits]
    flushes = op.has("ftz") and (op.opcode != "cvt" or name == "f32")
    return [form.decode(form.flush(each) if flushes else each) for each in parts]


def _round(op, value):
    name = op.results[0].removesuffix("x2")
    form = FORMATS[name]
    if op.has("sat"):
        value = min(value, 1) if value > 0 else 0
    if op.has("relu") and value <= 0:
        value = 0
    bits = form.encode(value, _mode(op))
    if not op.has("ftz") or (op.opcode == "cvt" and name != "f32"):
        return bits
    if name == "f32" and bits % F32.sign == 1 << 23 and abs(value) < 2**-126:
        return {bits, bits & F32.sign}  # PTX does not say whether this counts as subnormal
    return form.flush(bits)


def _each(op, formula, *sources):
    results = [
        _round(op, formula(*row)) for row in zip(*(_read(op, s) for s in sources), strict=True)
    ]
    return results[0] if len(results) == 1 else results[0] | results[1] << 16


@model(f"{{add,sub,mul}}.{MODES}{{.f64,.f32,.ftz.f32}} {{add,sub,mul}}{{,.ftz}}{{,.sat}}.f32")
@model(f"{{add,sub,mul}}.rn.{HALVES} {{add,sub,mul}}.{{ftz,sat}}.f16 add.ftz.sat.f16x2")
@model(f"div.{MODES}{{.f64,.f32,.ftz.f32}} div.{{approx,full}}{{,.ftz}}.f32")
def binary(op, a, b):
    formulas = {
        "add": lambda x, y: exact.total(x, y, _mode(op)),
        "sub": lambda x, y: exact.total(x, -y, _mode(op)),
        "mul": exact.product,
        "div": exact.quotient,
    }
    return _each(op, formulas[op.opcode], a, b)


@model("mul.ftz.f32", code="mov.f32 %f0, 1.0; OP d, a, %f0;")
def times_a_literal_one(op, a):
    return F32.flush(a)


@model(f"fma.{MODES}{{.f64,.f32,.ftz.f32}} fma.rn{{,.ftz}}.sat.f32 mad.{{rn,rz}}{{.f64,.ftz.f32}}")
@model(f"fma.rn{{,.relu}}.{HALVES} fma.rn.{{ftz,sat}}.f16")
def fused_multiply_add(op, a, b, c):
    return _each(op, lambda x, y, z: exact.total(exact.product(x, y), z, _mode(op)), a, b, c)


@model(f"fma.{MODES}.f32", code="mul.rn.f32 %f0, a, b; neg.f32 %f0, %f0; OP d, a, b, %f0;")
def error_of_a_product(op, a, b):
    return fused_multiply_add(op, a, b, F32.encode(-exact.product(F32.decode(a), F32.decode(b))))


@model(f"{{sqrt,rcp}}.{MODES}{{.f64,.f32,.ftz.f32}} {{sqrt,rcp}}.approx{{,.ftz}}.f32")
@model(f"rcp.approx.ftz.f64 {{neg,abs}}.{HALVES} {{neg,abs}}{{.f64,.f32,.ftz.f32,.ftz.f16}}")
def unary(op, a):
    formulas = {"sqrt": exact.square_root, "rcp": lambda x: exact.quotient(1.0, x)}
    return _each(op, (formulas | {"neg": operator.neg, "abs": abs})[op.opcode], a)


@model("{rsqrt,lg2,sin,cos,ex2}.approx{,.ftz}.f32 tanh.approx.f32 rsqrt.approx{,.ftz}.f64")
@model(f"{{ex2,tanh}}.approx.{HALVES} ex2.approx.ftz.bf16")
def approximate(op, a):
    functions = {"rsqrt": lambda x: 1 / np.sqrt(x), "lg2": np.log2, "ex2": np.exp2}
    function = functions.get(op.opcode) or getattr(np, op.opcode)
    with np.errstate(all="ignore"):
        bits = _each(op, lambda x: float(function(x)), a)
    if op.type != "f32" or isinstance(bits, set) or not 0 < abs(F32.decode(bits)) < math.inf:
        return bits
    return set(range(bits - 2, bits + 3))


@model(f"{{min,max}}{{,.NaN}}.{HALVES} {{min,max}}{{.f64,.f32,.ftz.f32,.NaN.f32,.ftz.f16}}")
def extreme(op, a, b):
    def formula(*pair):
        numbers = [each for each in pair if each == each]
        if len(numbers) < (2 if op.has("NaN") else 1):
            return math.nan
        return {"min": min, "max": max}[op.opcode](numbers, key=lambda x: (x, math.copysign(1, x)))

    return _each(op, formula, a, b)


@model("copysign.f{32,64}")
def copy_sign(op, a, b):
    sign = FORMATS[op.type].sign
    return a & sign | b % sign


@model("testp.{finite,infinite,number,notanumber,normal,subnormal}.f{32,64}", results="pred")
def classify(op, a):
    (x,) = _read(op, a)
    subnormal = 0 < abs(x) < np.finfo(f"float{op.bits}").tiny.item()
    classes = {"finite": math.isfinite(x), "infinite": math.isinf(x), "number": x == x}
    classes |= {"notanumber": x != x, "subnormal": subnormal}
    return classes.get(op.has(*classes), math.isfinite(x) and not subnormal)


def _outcomes(op, a, b):
    def outcome(x, y):
        name, unordered = op.name.split(".")[1], x != x or y != y
        if name in ("num", "nan"):
            return unordered == (name == "nan")
        relation = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(name, name[:2])
        return name.endswith("u") if unordered else getattr(operator, relation)(x, y)

    return [*map(outcome, _read(op, a), _read(op, b))] if "f" in op.type else [outcome(a, b)]


ORDERS = "{eq,ne,lt,le,gt,ge}"


@model(f"setp.{ORDERS}{{,u}}.{{f32,ftz.f32,f64}} setp.{{num,nan,lt,geu}}.{{f32,f16,bf16}}", "pred")
@model(f"setp.{ORDERS}.{{s32,u32}} setp.lt.{{s,u}}{{16,64}} setp.{{lo,ls,hi,hs}}.u32", "pred")
@model("setp.ne.b{16,32,64} setp.gt.ftz.f16", "pred")
def compare(op, a, b):
    return _outcomes(op, a, b)[0]


@model(
    "setp.lt.{and,or,xor}.{s32,f16x2,bf16x2}", "pred pred", "same same pred", "OP d|e, a, b, !c;"
)
def compare_and_combine(op, a, b, c):
    outcomes = _outcomes(op, a, b)
    combine = getattr(operator, f"__{op.has('and', 'or', 'xor')}__")
    return tuple(combine(each, not c) for each in [*outcomes, not outcomes[0]][:2])


@model("set.lt.{u32,s32,f32}.{s16,u16,s32,u32,s64,u64,f32,f64} set.eq.u32.b{16,32,64}")
@model(
    "set.gtu.{f16,u16,bf16}.f16 set.le.{f16x2,u32}.f16x2 set.ne.bf16x2.bf16x2 set.lt.ftz.u32.f32"
)
@model(f"set.{ORDERS}{{,u}}.f32.f32 set.{{num,nan}}.u32.f32 set.{{lo,ls,hi,hs}}.u32.u32")
@model("set.lt.bf16.bf16")
def compare_to_number(op, a, b):
    outcomes, form = _outcomes(op, a, b), FORMATS.get(op.results[0].removesuffix("x2"))
    bits = width(op.results[0]) // len(outcomes)
    true = form.encode(1) if form else 2**bits - 1
    return sum(true * each << bits * index for index, each in enumerate(outcomes))


@model("selp.{b,s,u}{16,32,64} selp.f{32,64}", sources="same same pred")
def select(op, a, b, condition):
    return a if condition else b


@model("slct.{b,s,u}{16,32,64}.s32 slct{,.ftz}.f{32,64}.f32", sources="first first same")
def select_by_sign(op, a, b, c):
    return a if (_read(op, c)[0] if op.type == "f32" else c) >= 0 else b


@model(f"cvt.{MODES}.{{f16,f32,f64}}.{{s,u}}{{32,64}} cvt.{MODES}.bf16.s64 cvt.rn.sat.f32.s32")
@model("cvt.rn.{f16,bf16,f32}.{s,u}{8,16} cvt.rz.{f16,f32}.u16")
def from_integer(op, a):
    return _round(op, a)


_TO_WHOLE = {"rni": round, "rzi": math.trunc, "rmi": math.floor, "rpi": math.ceil}


@model("cvt.rzi.{s,u}{8,16,32,64}.{f16,f32,f64} cvt.{rni,rmi,rpi}.{s32,u64}.{bf16,f32,f64}")
@model("cvt.{rni,rzi,rmi,rpi}.ftz.s32.f32 cvt.rzi.sat.u8.f32")
def to_integer(op, a):
    (x,) = _read(op, a)
    bits, is_signed = width(op.results[0]), op.results[0][0] == "s"
    if x != x:
        return (-1 if is_signed else 1) << bits - 1 if 64 in (bits, op.bits) else 0
    whole = _TO_WHOLE[op.has(*_TO_WHOLE)](x) if math.isfinite(x) else x
    return max(-is_signed << bits - 1, min(whole, 2 ** (bits - is_signed) - 1))


@model(
    f"cvt.{MODES}.{{f16,bf16}}.f{{32,64}} cvt.{MODES}{{,.ftz}}.f32.f64 cvt.rn.{{relu,sat,ftz}}.f16.f32"
)
@model("cvt.{f32,f64}.{f16,bf16} cvt{,.ftz}.f64.f32 cvt{,.ftz}.sat.f32.f32 cvt.ftz.f32.f32")
@model("cvt.{rni,rzi,rmi,rpi}.{f16.f16,f32.f32,ftz.f32.f32,f64.f64} cvt.rn.{bf16.f16,f16.bf16}")
def between_floats(op, a):
    (x,) = _read(op, a)
    if (whole := op.has(*_TO_WHOLE)) and math.isfinite(x):
        x = math.copysign(_TO_WHOLE[whole](x), x)
    return _round(op, x)


@model("cvt.{rn,rz}{,.relu}.{f16x2,bf16x2}.f32")
def to_pair(op, high, low):
    return between_floats(op, high) << 16 | between_floats(op, low)


def _flushes_floats(form):
    return bool(form.has("ftz")) and {*form.sources, *form.results} <= {"f32", "s32", "u32", "pred"}


@pytest.mark.parametrize("name", MODELS)
def test_a_float_instruction_agrees_with_its_model(name):
    check(MODELS[name], A_DOUBLE)


def test_the_results_are_the_same_where_the_cpu_flushes_subnormals():
    forms = [form for forms in MODELS.values() for form in forms if _flushes_floats(form)]
    check([form for form in forms if not form.has("f64")])
    assert np.float32(2**-126) / 2 > 0


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_exact_model_rounds_as_numpy_does(dtype):
    size = np.dtype(dtype).itemsize
    form = FORMATS[f"f{8 * size}"]
    a, b = np.frombuffer(np.random.default_rng(0).bytes(2000 * size), dtype).reshape(2, -1)
    with np.errstate(all="ignore"):
        pairs = [(exact.product, a * b), (exact.quotient, a / b)]
        pairs += [(lambda x, y: exact.total(x, y, "rn"), a + b)]
        pairs += [(lambda x, y: exact.square_root(x), np.sqrt(a))]
        for formula, wanted in pairs:
            got = [form.decode(form.encode(each)) for each in map(formula, a.tolist(), b.tolist())]
            np.testing.assert_array_equal(np.array(got, dtype), wanted)


def test_every_float16_widens_and_comes_back():
    halves = np.arange(2**16, dtype=np.uint32)
    wide, back = np.zeros(2**16, np.float32), np.zeros_like(halves)
    body = """ld.global.b16 %h0, [%at]; cvt.f32.f16 %f0, %h0; st.global.f32 [%bt], %f0;
        cvt.rn.f16.f32 %h1, %f0; st.global.b16 [%ct], %h1;"""
    run(body, halves, wide, back, grid=256, block=256)
    np.testing.assert_array_equal(wide, halves.astype(np.uint16).view(np.float16))
    np.testing.assert_array_equal(back, np.where(np.isnan(wide), 0x7FFF, halves))


@pytest.mark.parametrize(("rounding", "wanted"), [("", 2**-60), (".rn", 0)])
def test_a_product_and_a_difference_are_fused_unless_they_name_a_rounding(rounding, wanted):
    """(1 + e)**2 - (1 + 2e) is e**2, which a rounded product loses."""
    if " x86-64 " in compiler_key():
        pytest.skip("this CPU has no fused multiply-add")
    a, b = np.array([1 + 2**-30]), np.array([1 + 2**-29])
    body = f"""ld.global.f64 %rd0, [%a]; ld.global.f64 %rd1, [%b];
        mul{rounding}.f64 %rd2, %rd0, %rd0; sub{rounding}.f64 %rd3, %rd2, %rd1;
        st.global.f64 [%b], %rd3;"""
    run(body, a, b, block=1)
    assert b.tolist() == [wanted]
