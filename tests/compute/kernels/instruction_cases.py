"""Runs forms of an instruction on edge values and random ones, beside a model in Python."""

import functools
import inspect
import itertools
import math
import random
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from exact_floats import FORMATS
from ptx_kit import build, expand, launch

_ROWS = 450


class Form(NamedTuple):
    """An instruction's name, with the types of its results `d`, `e` and its sources `a` to `x`."""

    name: str
    results: list[str]
    sources: list[str]
    code: str
    model: Callable

    def has(self, *suffixes):
        """Returns the first of these that the name has."""
        return _first_of(self.name, suffixes)

    @property
    def opcode(self):
        return self.name.partition(".")[0]

    @property
    def type(self):
        return _types(self.name)[-1]

    @property
    def bits(self):
        return width(self.type)


@functools.cache
def _first_of(name, suffixes):
    return next((each for each in name.split(".")[1:] if each in suffixes), None)


@functools.cache
def _types(name):
    return [each for each in name.split(".") if re.fullmatch(r"pred|(bf|[bsuf])\d+(x2)?", each)]


@functools.cache
def width(type_):
    if type_ in ("pred", "count"):
        return 1 if type_ == "pred" else 32
    return math.prod(map(int, re.findall(r"\d+", type_)))


def signed(value, bits):
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


class Models(dict):
    """Lists of forms, by the name of their model."""

    def of(self, patterns, results="first", sources=None, code=None):
        """Enters `model(form, *sources)`. It takes signed integers as such, and the rest as bits.

        A type may be `first` or `same`, for the name's first or last type, `wide` for twice that,
        or `count` for a number of bits. `code` may stand OP, the instruction, among others. A model
        may return a set of results, of which any will do.
        """

        def enter(model):
            count = len(inspect.signature(model).parameters) - 1
            for name in expand(patterns):
                types = _types(name) or ["b32"]
                wide = f"{types[-1][0]}{2 * width(types[-1])}"
                aliases = {"first": types[0], "same": types[-1], "wide": wide}
                outputs, inputs = (
                    [aliases.get(each, each) for each in listed.split()]
                    for listed in (results, sources or "same " * count)
                )
                text = code or f"OP d, {', '.join('abcx'[:count])};"
                form = Form(name, outputs, inputs, text.replace("OP", name), model)
                self.setdefault(model.__name__, []).append(form)
            return model

        return enter


@functools.cache
def _edges(type_):
    bits = width(type_)
    if type_ == "pred":
        return [0, 1]
    if type_ == "count":
        return [0, 1, 2, 7, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 255, 256, 259, 2**31, 2**32 - 1]
    if type_.endswith("x2"):
        halves = _edges(type_[:-2])
        return [low | high << 16 for low, high in zip(halves, halves[7:] + halves[:7], strict=True)]
    if form := FORMATS.get(type_):
        one, least = form.encode(1), 1 << form.fraction_bits
        sizes = [0, 1, least - 1, least, one, form.infinity - 1, form.infinity]
        others = [one - 1, one + 1, form.encode(0.5), form.encode(-3), form.sign - 1]
        return [*sizes, *(form.sign | each for each in sizes), *others]
    top = 1 << bits - 1
    return [
        n % (2 * top) for n in (0, 1, 2, 3, 7, -1, -2, -7, top, top - 1, top + 1, 1 << bits // 2)
    ]


def _random(type_, source):
    bits = width(type_)
    if type_ == "count":
        return source.randrange(70)
    if type_.endswith("x2"):
        return _random(type_[:-2], source) | _random(type_[:-2], source) << 16
    # Clearing low bits makes ties, and a step to either side makes near ties.
    value = source.getrandbits(bits) & -(1 << source.choice([0, source.randrange(bits)]))
    value += source.choice([0, 0, 1, -1])
    if (form := FORMATS.get(type_)) and source.random() < 0.8:
        exponent = source.choice([source.randint(-2, 9), source.choice(_TELLING_EXPONENTS)])
        value = value & ~form.infinity | form.encode(2.0**exponent) & form.infinity
    elif not form:
        value = signed(value, bits) >> source.choice([0, source.randrange(bits)])
    return value % (1 << bits)


# Where the narrower floats and the integers overflow, and where floats become subnormal.
_TELLING_EXPONENTS = (-150, -140, -127, -126, -63, -25, -24, -15, -14, 15, 16, 31, 32, 63, 64, 127)


@functools.cache
def _rows(*types):
    source = random.Random(" ".join(types))
    edges = list(itertools.product(*map(_edges, types)))
    rows = source.sample(edges, min(len(edges), _ROWS - 89))
    return rows + [tuple(_random(each, source) for each in types) for _ in range(_ROWS - len(rows))]


def _register(type_):
    bits = max(width(type_), 16)
    return "pred" if type_ == "pred" else type_ if type_ in ("f32", "f64") else f"b{bits}"


def _branch(index, form):
    """Moves the sources from %rd0 on into registers of their types, and the results to %rd4 on."""
    lines = [f"form{index}: {{"]
    for number, (name, type_) in enumerate(zip("abcx", form.sources, strict=False)):
        bits = max(width(type_), 16)
        lines.append(f".reg .{_register(type_)} {name};")
        if type_ == "pred":
            lines.append(f"setp.ne.b64 {name}, %rd{number}, 0;")
        else:
            lines.append(
                f"{{ .reg .b{bits} t; cvt.u{bits}.u64 t, %rd{number}; mov.b{bits} {name}, t; }}"
            )
    results = list(zip("de", form.results, strict=False))
    lines += [*(f".reg .{_register(type_)} {name};" for name, type_ in results), form.code]
    for number, (name, type_) in enumerate(results, 4):
        bits = max(width(type_), 16)
        if type_ == "pred":
            lines.append(f"selp.b64 %rd{number}, 1, 0, {name};")
        else:
            lines.append(
                f"{{ .reg .b{bits} t; mov.b{bits} t, {name}; cvt.u64.u{bits} %rd{number}, t; }}"
            )
    return "\n".join([*lines, "bra finish; }"])


def _run(forms, before):
    """One kernel runs all the forms, since compiling one for each would take far longer."""
    inputs = np.zeros((len(forms), _ROWS, 4), np.uint64)
    for table, form in zip(inputs, forms, strict=True):
        table[:, : len(form.sources)] = np.array(_rows(*form.sources), np.uint64)
    outputs = np.zeros((len(forms), _ROWS, 2), np.uint64)
    assert inputs.ctypes.data % 16 == outputs.ctypes.data % 16 == 0
    body = f"""
        mad.wide.u32 %rd6, %g, 32, %a;
        ld.global.v2.u64 {{%rd0, %rd1}}, [%rd6]; ld.global.v2.u64 {{%rd2, %rd3}}, [%rd6+16];
        div.u32 %r0, %g, {_ROWS};
        forms: .branchtargets {", ".join(f"form{index}" for index in range(len(forms)))};
        brx.idx %r0, forms;
        {"".join(map(_branch, itertools.count(), forms))}
        finish: mad.wide.u32 %rd7, %g, 16, %b; st.global.v2.u64 [%rd7], {{%rd4, %rd5}};"""
    launch(build(body, before), inputs, outputs, grid=len(forms) * _ROWS, block=1)
    return outputs.tolist()


def _agrees(type_, got, wanted):
    if isinstance(wanted, set):
        return any(_agrees(type_, got, each) for each in wanted)
    if type_.endswith("x2"):
        return all(_agrees(type_[:-2], got >> n & 0xFFFF, wanted >> n & 0xFFFF) for n in (0, 16))
    if (form := FORMATS.get(type_)) and form.is_nan(wanted):
        return form.is_nan(got)
    return got == wanted % (1 << (1 if type_ == "pred" else max(width(type_), 16)))


def check(forms, before=""):
    """Fails with the first wrong row of each form that has one."""
    wrong = []
    for form, results in zip(forms, _run(forms, before), strict=True):
        widths = [width(each) * (each[0] == "s") for each in form.sources]
        for row, got in zip(_rows(*form.sources), results, strict=True):
            values = [signed(v, n) if n else v for v, n in zip(row, widths, strict=True)]
            wanted = form.model(form, *values)
            wanted = wanted if isinstance(wanted, tuple) else (wanted,)
            assert len(wanted) == len(form.results)
            if not all(map(_agrees, form.results, got, wanted)):
                wrong.append(f"{form.name} of {[*map(hex, row)]}: {[*map(hex, got)]}, not {wanted}")
                break
    assert not wrong, "\n".join(wrong)
