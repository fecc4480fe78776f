"""Each way of giving CuPy a kernel. These run under --devmem-emulate, and must all pass."""

import io

import cupy as cp
import cupyx.jit
import numpy as np
import pytest
from cupy.cuda.compiler import CompileException
from cupy_backends.cuda.api.driver import CUDADriverError

from pytest_devmem.compute.kernels.module import KernelError

SCALE = 'extern "C" __global__ void scale(float* x, float by) { x[threadIdx.x] *= by; }'
PTX = """
.version 8.0
.target sm_80
.address_size 64
.visible .entry seven(.param .u64 target) {
  .reg .b64 %rd<2>;
  .reg .b32 %r<2>;
  ld.param.u64 %rd1, [target];
  mov.u32 %r1, 7;
  st.global.u32 [%rd1], %r1;
  ret;
}
"""


@pytest.mark.parametrize("dtype", ["f2", "i4", "c8"])
def test_ufuncs(dtype):
    host = np.arange(24).reshape(4, 6).astype(dtype)
    x = cp.asarray(host)
    np.testing.assert_array_equal((x[::-1] * x[:, :1]).get(), host[::-1] * host[:, :1])


def test_a_block_reduction():
    host = np.random.default_rng(0).integers(0, 9, 5000).astype("f4")
    host[::7] = np.nan
    assert float(cp.nansum(cp.asarray(host))) == np.nansum(host)


def test_cub_beyond_the_short_headers():
    source = """#include <cub/block/block_reduce.cuh>
    extern "C" __global__ void total(int* x) {
        __shared__ cub::BlockReduce<int, 64>::TempStorage storage;
        int sum = cub::BlockReduce<int, 64>(storage).Sum(int(threadIdx.x));
        if (threadIdx.x == 0) *x = sum;
    }"""
    x = cp.zeros(1, "i4")
    cp.RawKernel(source, "total", options=("--std=c++17",))((1,), (64,), (x,))
    assert x.tolist() == [sum(range(64))]


def test_a_raw_kernel():
    x = cp.asarray([1, 2, 3], "f4")
    cp.RawKernel(SCALE, "scale")((1,), (3,), (x, np.float32(2.5)))
    assert x.tolist() == [2.5, 5, 7.5]


def test_a_modules_variables_and_templates():
    source = """
    __constant__ int step;
    __device__ int calls = 10;
    template <class T> __global__ void add(T* x) { *x += step; calls++; }"""
    module = cp.RawModule(code=source, name_expressions=["add<int>", "add<double>"])
    step, calls = (cp.ndarray((), "i4", module.get_global(name)) for name in ("step", "calls"))
    step[...] = 5
    whole, real = cp.asarray(1, "i4"), cp.asarray(0.5)
    module.get_function("add<int>")((1,), (1,), (whole,))
    module.get_function("add<double>")((1,), (1,), (real,))
    assert (int(whole), float(real), int(calls)) == (6, 5.5, 12)
    with pytest.raises(CUDADriverError, match="NOT_FOUND"):
        module.get_global("absent")


def test_a_file_of_ptx(tmp_path):
    (tmp_path / "seven.ptx").write_text(PTX)
    seven = cp.RawModule(path=str(tmp_path / "seven.ptx")).get_function("seven")
    x = cp.zeros(1, "i4")
    seven((1,), (1,), (x,))
    assert x.tolist() == [7]
    with pytest.raises(CUDADriverError, match="too few arguments"):
        seven((1,), (1,), ())


def test_a_header_that_changes(tmp_path):
    source = '#include "n.h"\nextern "C" __global__ void put(int* x) { *x = N; }'
    x = cp.zeros(1, "i4")
    for n in (1, 2):
        (tmp_path / "n.h").write_text(f"#define N {n}")
        cp.clear_memo()
        cp.RawKernel(source, "put", options=(f"-I{tmp_path}",))((1,), (1,), (x,))
        assert x.tolist() == [n]


def test_fusion():
    @cp.fuse()
    def squared_distance(a, b):
        return cp.sum((a - b) * (a - b))

    assert float(squared_distance(cp.asarray([4.0, 6.0]), cp.asarray([1.0, 2.0]))) == 25


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_jit():
    @cupyx.jit.rawkernel()
    def square(x):
        x[cupyx.jit.threadIdx.x] *= x[cupyx.jit.threadIdx.x]

    x = cp.asarray([1, 2, 3])
    square[1, 3](x)
    assert x.tolist() == [1, 4, 9]


def test_a_graph_runs_only_when_launched_and_takes_in_joined_streams():
    x, copy = cp.ones(4, "f4"), cp.zeros(4, "f4")
    scale, side = cp.RawKernel(SCALE, "scale"), cp.cuda.Stream()
    with cp.cuda.Stream() as stream:
        stream.begin_capture()
        scale((1,), (4,), (x, np.float32(2)))
        side.wait_event(stream.record())
        copy.data.copy_from_device_async(x.data, x.nbytes, side)
        copy.data.memset_async(0, 4, side)
        stream.wait_event(side.record())
        graph = stream.end_capture()
    assert (x.tolist(), copy.tolist()) == ([1] * 4, [0] * 4)
    for _ in range(3):
        graph.launch()
    assert (x.tolist(), copy.tolist()) == ([8] * 4, [0, 8, 8, 8])


def test_copies_in_two_dimensions_and_between_gpus():
    host, runtime = np.arange(12, dtype="u1").reshape(3, 4), cp.cuda.runtime
    x = cp.zeros((3, 2), "u1")
    runtime.memcpy2D(x.data.ptr, 2, host.ctypes.data + 1, 4, 2, 3, runtime.memcpyHostToDevice)
    with cp.cuda.Device(1):
        assert x.copy().tolist() == host[:, 1:3].tolist()
    with pytest.raises(runtime.CUDARuntimeError, match="InvalidValue"):
        runtime.memset(x.data.ptr, 0, 2**40)


def test_attributes():
    source = """extern "C" __global__ void __launch_bounds__(64) flip(int* x) {
        __shared__ int tile[64];
        tile[threadIdx.x] = x[threadIdx.x];
        __syncthreads();
        x[threadIdx.x] = tile[63 - threadIdx.x];
    }"""
    kernel, x = cp.RawKernel(source, "flip"), cp.zeros(64, "i4")
    attributes = kernel.attributes
    assert (attributes["max_threads_per_block"], attributes["shared_size_bytes"]) == (64, 256)
    assert 0 < attributes["num_regs"] < 256
    with pytest.raises(CUDADriverError, match="INVALID_VALUE"):
        kernel((1,), (65,), (x,))
    with pytest.raises(CUDADriverError, match="INVALID_VALUE"):
        kernel((1,), (64,), (x,), shared_mem=60_000)
    kernel.max_dynamic_shared_size_bytes = 60_000
    kernel((1,), (64,), (x,), shared_mem=60_000)


def test_shared_memory_that_a_card_would_not_give():
    source = """extern "C" __global__ void flip(float* x) {
        DECLARATION;
        s[threadIdx.x] = threadIdx.x; __syncthreads(); x[threadIdx.x] = s[1023 - threadIdx.x];
    }"""
    dynamic, static = (
        cp.RawKernel(source.replace("DECLARATION", text), "flip")
        for text in ("extern __shared__ float s[]", "__shared__ float s[20000]")
    )
    x = cp.zeros(1024, "f4")
    with pytest.raises(CUDADriverError, match="80000 B of static shared memory, of at most 49152"):
        static((1,), (1024,), (x,))
    dynamic((1,), (1024,), (x,), shared_mem=4096)
    assert x.tolist() == list(range(1024))[::-1]
    with pytest.raises(KernelError, match="of shared memory"):
        dynamic((1,), (1024,), (x,))


def test_a_compile_error_names_its_line():
    for _ in range(3):  # from the second time on, the headers are precompiled
        with pytest.raises(CompileException, match=r'\(\d+\): error: identifier "oops"'):
            cp.ElementwiseKernel("T x", "T y", "y = oops")(cp.ones(1))


def test_the_compilers_warnings():
    log = io.StringIO()
    cp.RawKernel('extern "C" __global__ void k() { int unused; }', "k").compile(log)
    assert "unused" in log.getvalue()


def test_too_few_arguments():
    with pytest.raises(TypeError, match="takes 2 arguments, not 1"):
        cp.RawKernel(SCALE, "scale")((1,), (1,), (cp.ones(1, "f4"),))


@pytest.mark.parametrize("offset", [None, 2**40, -(2**40)])
def test_a_bad_address(offset):
    x = cp.ones(1, "f4")
    address = np.uint64(0 if offset is None else x.data.ptr + offset)
    with pytest.raises(KernelError):
        cp.RawKernel(SCALE, "scale")((1,), (1,), (address, np.float32(2)))
    assert x.tolist() == [1]


def test_programs_have_sizes_and_times(devmem):
    x = cp.ones(1, "f4")
    with devmem.profile() as profile:
        cp.RawKernel(SCALE + "// unlike any other", "scale")((1,), (1,), (x, np.float32(2)))
    assert profile.programs.total_size > 0
    assert [program.compile_time_ps > 0 for program in profile.programs] == [True]


def one_function(parameters, body):
    return cp.RawKernel(f'extern "C" __global__ void k({parameters}) {{ {body} }}', "k")


@pytest.mark.parametrize("offset", [0, 1])
def test_a_warp_in_step_on_one_array_given_twice(offset):
    x = cp.arange(33, dtype="i4")
    reverse = one_function("const int* a, int* b", "b[threadIdx.x] = a[31 - threadIdx.x];")
    reverse((1,), (32,), (x, x[offset:]))
    assert x[offset : offset + 32].tolist() == list(range(32))[::-1]


@pytest.mark.parametrize(("asked", "threads"), [(0, 1), (0, 1024), (256, 128)])
def test_dynamic_shared_memory_that_was_not_asked_for(asked, threads):
    body = "extern __shared__ int s[]; s[threadIdx.x] = 1; __syncthreads(); *out = s[0];"
    with pytest.raises(RuntimeError, match="shared memory"):
        one_function("int* out", body)((1,), (threads,), (cp.empty(1, "i4"),), shared_mem=asked)


@pytest.mark.parametrize("dtype", ["?", "i1", "i4", "u4", "i8", "u8"])
@pytest.mark.parametrize("size", [511, 32 * 512, 100_001])
def test_prefix_sums_of_few_and_of_many_integers(dtype, size):
    host = np.random.default_rng(0).integers(-(2**62), 2**62, 2 * size).astype(dtype)[::-2]
    x = cp.asarray(host[::-1].repeat(2))[::-2]
    np.testing.assert_array_equal(cp.cumsum(x).get(), np.cumsum(host))
    np.testing.assert_array_equal(cp.cumprod(x | True).get(), np.cumprod(host | True))
    np.testing.assert_array_equal(x[x > 0].get(), host[host > 0])


def test_a_later_launch_is_checked_as_the_first_was():
    source = 'extern "C" __global__ void put(int* x, long long at) { x[at] = 1; }'
    put, x = cp.RawKernel(source, "put"), cp.zeros(2, "i4")
    for at in range(2):
        put((1,), (1,), (x, np.int64(at)))
    assert x.tolist() == [1, 1]
    with pytest.raises(CUDADriverError, match="cannot be launched"):
        put((1,), (2048,), (x, np.int64(0)))
    with pytest.raises(KernelError, match=r"put failed .* illegal address"):
        put((1,), (1,), (x, np.int64(2**39)))
