"""Control flow, device functions, and what a module's description says of its pointers."""

import json

import numpy as np
import pytest
from ptx_kit import call, compile_ptx, module_text, run

from pytest_devmem.compute.ptx.interface import ModuleInfo, describe

FORMS = ["call", "call.uni"]


def _function(name, body):
    return f""".func (.param .b32 y) {name}(.param .b32 x) {{ .reg .b32 %r<8>; .reg .pred %p;
        ld.param.b32 %r0, [x]; {body} st.param.b32 [y], %r0; ret; }}"""


def _results(code, before, threads=32):
    out = np.zeros(threads, np.uint32)
    run(f"{code} st.global.u32 [%at], %r0;", out, before=before, block=threads)
    return out.tolist()


@pytest.mark.parametrize("form", FORMS)
def test_a_recursive_function_has_a_frame_for_each_call(form):
    fibonacci = f""".local .u32 kept; setp.lt.u32 %p, %r0, 2; @%p bra end; sub.u32 %r1, %r0, 1;
        {call("f", "%r1", result="%r2")} st.local.u32 [kept], %r2; sub.u32 %r1, %r0, 2;
        {call("f", "%r1", result="%r2")} ld.local.u32 %r3, [kept]; add.u32 %r0, %r2, %r3; end:"""
    before = _function("f", fibonacci).replace("call ", f"{form} ")
    assert _results(call("f", "%t", result="%r0"), before, 10) == [0, 1, 1, 2, 3, 5, 8, 13, 21, 34]


def test_a_call_goes_through_a_table_of_pointers():
    before = _function("twice", "add.u32 %r0, %r0, %r0;") + _function(
        "next", "add.u32 %r0, %r0, 1;"
    )
    code = f"""and.b32 %r1, %t, 1; mov.u64 %rd0, table; mad.wide.u32 %rd0, %r1, 8, %rd0;
        ld.global.u64 %rd1, [%rd0]; {call("%rd1", "%t", result="%r0")}"""
    assert _results(code, before + ".global .u64 table[2] = {twice, next};", 6) == [
        0,
        2,
        4,
        4,
        8,
        6,
    ]


def test_a_function_that_shuffles_may_be_called_from_several_places():
    before = _function("inner", "shfl.sync.down.b32 %r1, %r0, 1, 31, -1; add.u32 %r0, %r0, %r1;")
    before += _function("outer", call("inner", "%r0", result="%r0"))
    code = call("outer", "%t", result="%r0") + call("inner", "%r0", result="%r0")
    assert _results(code, before)[:30] == [4 * lane + 4 for lane in range(30)]


def test_a_function_may_end_its_thread():
    before = _function("leave", "setp.gt.u32 %p, %r0, 2; @%p exit; add.u32 %r0, %r0, 10;")
    assert _results(call("leave", "%t", result="%r0"), before, 5) == [10, 11, 12, 0, 0]


def test_nested_scopes_may_reuse_the_names_of_registers_and_labels():
    scope = """{ .reg .b32 %r1; mov.u32 %r1, 0; again: add.u32 %r0, %r0, 1; add.u32 %r1, %r1, 1;
        setp.lt.u32 %p0, %r1, 3; @%p0 bra again; }"""
    assert _results(f"mov.u32 %r1, 100; {scope} {scope} add.u32 %r0, %r0, %r1;", "", 1) == [106]


def test_a_loop_may_have_two_entries():
    code = """mov.u32 %r0, 0; setp.eq.u32 %p0, %t, 1; @%p0 bra middle;
        top: add.u32 %r0, %r0, 1; middle: add.u32 %r0, %r0, 10; bar.warp.sync 0;
        setp.lt.u32 %p0, %r0, 30; @%p0 bra top;"""
    assert (
        _results(code, "", 2) == _results(code.replace("bar.warp.sync 0;", ""), "", 2) == [33, 32]
    )


def test_a_register_that_is_set_once_may_be_read_on_a_later_turn():
    code = """mov.u32 %r0, 0; mov.u32 %r1, 0; top: setp.ne.u32 %p0, %r1, 0;
        @%p0 add.u32 %r0, %r0, %r2; mov.u32 %r2, %ntid.x; add.u32 %r1, %r1, 1;
        setp.lt.u32 %p0, %r1, 4; @%p0 bra top;"""
    assert _results(code, "", 2) == [6, 6]


def test_printf_formats_as_c_does(capfd):
    def text(name, value):
        return f".global .b8 {name}[] = {{{', '.join(map(str, value.encode()))}, 0}};"

    before = text("format", "%d|%5.2f|%s|%llx|%%|%n\n") + text("word", "hi")
    before += ".extern .func (.param .b32 y) vprintf(.param .b64 f, .param .b64 v);"
    code = """.local .align 8 .b8 v[32]; st.local.u32 [v], %t; st.local.f64 [v+8], 1.5;
        mov.u64 %rd0, word; st.local.u64 [v+16], %rd0; st.local.u64 [v+24], -1;
        .param .b64 p, q; .param .b32 y; mov.u64 %rd0, format; st.param.b64 [p], %rd0;
        mov.u64 %rd0, v; st.param.b64 [q], %rd0; call (y), vprintf, (p, q); ld.param.b32 %r0, [y];"""
    assert _results(code, before, 2) == [4, 4]
    assert capfd.readouterr().out == "".join(f"{n}| 1.50|hi|{'f' * 16}|%|%n\n" for n in (0, 1))


@pytest.mark.parametrize(
    ("body", "loads", "stores", "anywhere"),
    [
        ("ld.global.u32 %r0, [%at]; st.global.u32 [%ct], %r0;", [0], [2], False),
        ("selp.b64 %rd0, %a, %b, %p0; atom.add.u32 %r0, [%rd0], 1;", [0, 1], [0, 1], False),
        ("ld.global.u64 %rd0, [%b]; st.u32 [%rd0], 1;", [1], [], True),
        ("ld.global.u64 %rd0, [%b]; add.u64 %rd1, %rd0, %c; st.u32 [%rd1], 1;", [1], [2], False),
        ("shr.u64 %rd0, %a, 4; shl.b64 %rd0, %rd0, 4; st.u32 [%rd0], 1;", [], [], True),
    ],
)
def test_a_description_says_through_which_arguments_a_kernel_works(body, loads, stores, anywhere):
    kernel = describe(module_text(body)).kernels["k"]
    assert kernel.loads_through == tuple((index, 0) for index in loads)
    assert kernel.stores_through == tuple((index, 0) for index in stores)
    assert kernel.stores_anywhere == anywhere


def test_a_description_survives_json():
    info = compile_ptx(module_text("st.global.u32 [G], 1;", ".global .u32 G = 3;")).info
    assert info.writes_variables
    assert ModuleInfo.from_json(json.loads(json.dumps(info.to_json()))) == info
