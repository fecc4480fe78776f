"""What is not served is refused by name, and all that is served is tested."""

import contextlib
import inspect
import random
import re
import sys

import pytest
import test_ptx_calls
import test_ptx_faults
import test_ptx_floats
import test_ptx_integers
import test_ptx_memory
import test_ptx_warps
from ptx_kit import HEADER, call, compile_ptx, module_text

from pytest_devmem.compute.ptx.instructions.table import TABLE, find_entry
from pytest_devmem.compute.ptx.syntax import TYPES, Instruction, PtxSyntaxError, UnsupportedPtx

MODELLED = [
    form
    for module in (test_ptx_integers, test_ptx_floats, test_ptx_memory)
    for forms in module.MODELS.values()
    for form in forms
]


def test_each_entry_of_the_table_is_tested_with_each_of_its_types_and_operations():
    names = [form.name for form in MODELLED]
    names += [*test_ptx_warps.FORMS, *test_ptx_calls.FORMS, *test_ptx_faults.FORMS]
    opcodes, suffixes = set(), set()
    for name in names:
        op = Instruction(name, (), None, 0)
        entry = find_entry(op)
        opcodes.add((op.opcode, entry))
        suffixes.update((entry, each) for each in name.split("."))
    untested = []
    for opcode, entries in TABLE.items():
        for entry in entries:
            untested += [f"{opcode} {sorted(entry.types)}"] * ((opcode, entry) not in opcodes)
            needed = entry.types | entry.required
            untested += [f"{opcode}.{each}" for each in needed if (entry, each) not in suffixes]
    assert not untested


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("tex.1d.v4.f32.s32 {%f0, %f1, %f2, %f3}, [%a, {%t}];", "tex.1d.v4.f32.s32"),
        ("vadd.u32.u32.u32 %r0, %r1.b0, %r2;", "vadd.u32.u32.u32"),
        ("min.xorsign.abs.f32 %f0, %f1, %f2;", "min.xorsign.abs.f32"),
        ("cvt.rna.tf32.f32 %r0, %f0;", "cvt.rna.tf32.f32"),
        ("cvt.rn.satfinite.f16.f32 %h0, %f0;", "cvt.rn.satfinite.f16.f32"),
        ("mad.hi.sat.s32 %r0, %r0, %r0, %r0;", "mad.hi.sat.s32"),
        ("mul.lo.hi.s32 %r0, %r0, %r0;", "mul.lo.hi.s32"),
        ("ld.shared::cluster.u32 %r0, [%r1];", "ld.shared::cluster.u32"),
        ("bra.far end; end:", "bra.far"),
        ("mov.u32 %r0, %clusterid.x;", "%clusterid.x"),
        ("ld.local.u32 %r0, [%r1];", "32-bit address"),
        (call("malloc", 8, result="%r0"), "malloc"),
        (call("recursive", 0), "barrier or warp operation in a function that is recursive"),
        (".local .b8 L[600000]; st.local.b8 [L], 0;", "more local memory"),
    ],
)
def test_what_is_not_served_is_named(body, named):
    before = f""".extern .func (.param .b32 y) malloc(.param .b32 x);
        .func recursive(.param .b32 x) {{ bar.sync 0; {call("recursive", 0)} ret; }}"""
    with pytest.raises(UnsupportedPtx, match=re.escape(named)):
        compile_ptx(module_text(body, before))


@pytest.mark.parametrize(
    "line",
    [
        "add.u32 %r0, %r1;",
        "add.u32 %r0, %r1, %h0;",
        "add.u32 1, 1, 1;",
        "bra nowhere;",
        "#",
        "mov.b32 %r0, {};",
        "@%r0 ret;",
    ],
)
def test_a_syntax_error_gives_its_line(line):
    text = module_text(f"\n{line}\n")
    with pytest.raises(PtxSyntaxError) as caught:
        compile_ptx(text)
    assert caught.value.line == text.splitlines().index(line) + 1


def test_loops_that_nest_too_deeply_are_refused():
    body = "".join(f"L{n}: add.u32 %r0, %r0, 1;" for n in range(250))
    body += "".join(f"@%p0 bra L{n};" for n in reversed(range(250)))
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 200)
    try:
        with pytest.raises(UnsupportedPtx, match="nested"):
            compile_ptx(module_text(body))
    finally:
        sys.setrecursionlimit(limit)


DECLARATIONS = """.file 1 "a.cu"
    .global .align 16 .u64 G[2][2] = {{1, 2}, {3}}; .shared .v2 .u32 S[4]; .const .f32 C = 1.5;
    .global .u64 P = generic(G)+8; .extern .shared .b8 D[];
    .func (.param .b32 y) f(.param .b32 x) { .reg .b32 r; ld.param.b32 r, [x]; st.param.b32 [y], r; ret; }"""
STATEMENTS = [
    *(call("f", "%t", result="%r0"), f"mov.u64 %rd0, f; {call('%rd0', 1, result='%r0')}"),
    *("@!%p0 bra top;", "@%p0 bra end;", "{ list: .branchtargets top, end; brx.idx %t, list; }"),
    *("shfl.sync.up.b32 %r0|%p0, %t, 1, 0, -1;", "vote.sync.ballot.b32 %r0, !%p0, %r1;"),
    *("bar.red.popc.u32 %r0, 0, 64, %p0;", "match.all.sync.b32 %r0|%p0, %t, -1;", "bar.sync 0;"),
    *("activemask.b32 %r0;", "ld.const.f32 %f0, [C];", "mov.u32 %r0, D+4;", "@%p1 exit;", "trap;"),
    *("mov.u64 %rd0, %clock64;", "ld.param.v2.u32 {%r5, %r6}, [c];", "mov.pred %p3, 1;"),
]
_TOKEN = re.compile(r"[\w%$]+|\.\w+|\s+|.")
_ODD_TOKENS = """_ 0 -1 0f7FC00000 0d0000000000000001 1e999 99999999999999999999 {%r0,%r1} {} () [%a] [0]
    !%p0 %p0 %h0 %f0 %rd0 %tid.x G S f k a top .b128 .pred .f16 .b8 .f64 .v4 .ftz .sat .rz .cc .shared""".split()


def _sample(source):
    pieces = source.sample(STATEMENTS, 2)
    for form in source.sample(MODELLED, 2):
        types = zip("abcx", form.sources, strict=False), zip("de", form.results, strict=False)
        registers = [f".reg .{t.replace('count', 'u32')} {n};" for each in types for n, t in each]
        pieces.append(f"{{ {' '.join(registers)} {form.code} }}")
    source.shuffle(pieces)
    return f"""{HEADER}{DECLARATIONS} .entry k(.param .u64 a, .param .align 8 .b8 c[8]) .maxntid 64 {{
        .reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %r<8>, %t; .reg .f32 %f<2>; .reg .b64 %rd<10>, %a;
        top: {" ".join(pieces)} end: ret; }}"""


def mutated(seed):
    """A small module with a few of its tokens dropped, repeated or replaced."""
    source = random.Random(seed)
    tokens = _TOKEN.findall(_sample(source))
    # Most changes go to the instructions, since one to a declaration seldom gets past the parser.
    start = tokens.index("top") if source.random() < 0.75 else 0
    for _ in range(source.choice([1, 1, 2, 3])):
        places = [n for n in range(start, len(tokens)) if tokens[n].strip()]
        names = [n for n in places if len(tokens[n]) > 1 or tokens[n].isalnum()]
        place = source.choice(source.choice([places, names, names]))
        is_suffix = tokens[place][0] == "."
        alike = [
            t for t in [*_ODD_TOKENS * 3, *(tokens[n] for n in names)] if (t[0] == ".") == is_suffix
        ]
        other = source.choice(alike)
        tokens[place] = source.choice(
            ["", other, other, other, f"{tokens[place]}{'' if is_suffix else ','}{other}"]
        )
    return "".join(tokens)


def jumbled(seed):
    """One instruction with any suffixes that its entry lists, whether or not they go together."""
    source = random.Random(seed)
    opcode, entry = source.choice([(name, each) for name in sorted(TABLE) for each in TABLE[name]])
    types = source.choices(sorted(entry.types), k=entry.type_count) if entry.types else []
    optional, required = sorted(entry.modifiers - entry.required), sorted(entry.required)
    modifiers = source.sample(optional, min(len(optional), source.randrange(3)))
    name = ".".join([opcode, *source.sample(required, len(required[:1])), *modifiers, *types])
    usual = [{1: "%p0", 8: "%h0", 16: "%h0", 32: "%r0"}.get(TYPES[t].bits, "%rd0") for t in types]
    choices = [*usual * 12, *["%r1", "%rd1", "%p1", "[%a]"] * 2, *_ODD_TOKENS[:10], "%p1|%p2"]
    operands = source.choices(choices, k=source.choice(entry.operand_counts[:4]))
    return module_text(f"{name} {', '.join(operands)}; st.global.v2.b32 [%a], {{%r0, %r1}};")


@pytest.mark.parametrize(("generate", "count"), [(mutated, 400), (jumbled, 150)])
def test_odd_ptx_is_compiled_or_refused(generate, count):
    compiled = 0
    for seed in range(count):
        with contextlib.suppress(PtxSyntaxError, UnsupportedPtx):
            compile_ptx(generate(seed))
            compiled += 1
    assert count // 20 < compiled < count
