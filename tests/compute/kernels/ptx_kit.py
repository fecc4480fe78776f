"""Builds and runs small kernels of PTX in this process, on NumPy arrays."""

import itertools
import re

import pytest

pytest.importorskip("llvmlite")

from pytest_devmem.compute.kernels.compiler import compile_ptx
from pytest_devmem.compute.kernels.module import Module

HEADER = ".version 8.0\n.target sm_80\n.address_size 64\n"


def module_text(body, before=""):
    """A module with the kernel `k`, which takes three pointers.

    The body finds them in %a, %b and %c, its `threadIdx.x` in %t, and the addresses of its own
    32-bit items of the three arrays in %at, %bt and %ct.
    """
    pointers = "".join(
        f"ld.param.u64 %{n}, [{n}]; cvta.to.global.u64 %{n}, %{n}; mad.wide.u32 %{n}t, %g, 4, %{n};\n"
        for n in "abc"
    )
    return f"""{HEADER}{before}
        .visible .entry k(.param .u64 a, .param .u64 b, .param .u64 c) {{
        .reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<32>, %t, %g; .reg .f32 %f<8>;
        .reg .b64 %rd<16>, %a, %b, %c, %at, %bt, %ct;
        mov.u32 %t, %tid.x; mov.u32 %r30, %ctaid.x; mov.u32 %r31, %ntid.x;
        mad.lo.u32 %g, %r30, %r31, %t;
        {pointers}{body}
        ret;
        }}"""


def build(body, before=""):
    return Module(compile_ptx(module_text(body, before))).kernel("k")


def launch(kernel, *arrays, grid=1, block=32, shared=0):
    """Each of `arrays` may also be an address."""
    addresses = [each if isinstance(each, int) else each.ctypes.data for each in arrays]
    arguments = [each.to_bytes(8, "little") for each in [*addresses, 0, 0, 0][:3]]
    grid, block = ((n, 1, 1) if isinstance(n, int) else n for n in (grid, block))
    kernel.launch(grid, block, shared, arguments)


def run(body, *arrays, before="", **shape):
    launch(build(body, before), *arrays, **shape)


def expand(patterns):
    """Expands as a shell does: "a{,.b} c" gives a, a.b and c."""
    names = []
    for pattern in patterns.split():
        pieces = [piece.split(",") for piece in re.split(r"[{}]", pattern)]
        names += map("".join, itertools.product(*pieces))
    return names


def call(function, *arguments, result=None):
    """The PTX that passes 32-bit values to a function, as NVRTC writes it."""
    names = [f"x{index}" for index in range(len(arguments))]
    lines = [
        f".param .b32 {n}; st.param.b32 [{n}], {a};" for n, a in zip(names, arguments, strict=True)
    ]
    passed = f"{function}, ({', '.join(names)})"
    if result is None:
        return f"{{ {' '.join(lines)} call.uni {passed}; }}"
    return f"{{ {' '.join(lines)} .param .b32 y; call (y), {passed}; ld.param.b32 {result}, [y]; }}"
