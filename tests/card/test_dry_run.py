"""What the simulation knows, and each way in which it could go silently wrong."""

import ctypes
import gc
import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pytest_devmem import NotSimulated, Undecided
from pytest_devmem.card.workspaces import models
from pytest_devmem.errors import EndlessRead
from pytest_devmem.measure.registry import registry
from pytest_devmem.model.cards import CARDS

MiB, GiB = 2**20, 2**30
ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
KERNEL = 'extern "C" __global__ void twice(const float* x, float* y) { y[0] = 2 * x[0]; }'
POKE = "__device__ void poke(size_t at) { *(float*) at = 0; }"


@pytest.fixture
def measure(cp, dm):
    def measure(code):
        names = {"cp": cp, "np": np, "KERNEL": KERNEL, "POKE": POKE, "x": cp.ones((256, 256), "f4")}
        for name in ("ndimage", "signal", "fft", "interpolate", "sparse"):
            names[name] = importlib.import_module(f"cupyx.scipy.{name}")
        names["cublas"] = importlib.import_module("cupy.cublas")
        registry.settle()
        with dm.measure(device="GPU:0") as m:
            exec(code, names)
        return m

    return measure


@pytest.mark.parametrize(
    "code",
    [
        "x @ x; x[::2, [1, 2]]; cp.linalg.norm(x)",
        "cp.fft.irfftn(cp.fft.rfftn(x)); fft.dct(x); signal.fftconvolve(x, x)",
        "cp.sort(x); cp.argsort(x[0]); cp.lexsort(x); cp.median(x)",
        "cp.random.rand(9); cp.random.default_rng(1).standard_normal(9); cp.random.permutation(9)",
        "cp.fuse(lambda a: (a * a).sum())(x)",
        "cp.ElementwiseKernel('T a', 'T b', 'b = a', 'same')(x)",
        "cp.RawKernel(KERNEL, 'twice')((1,), (1,), (x, x))",
        "cp.RawModule(code='not C', name_expressions=['f<int>']).get_function('f<int>')((1,), (1,), ())",
        "ndimage.gaussian_filter(x, 2); ndimage.zoom(x, 2); ndimage.median_filter(x, 3)",
        "ndimage.binary_dilation(x > 0)",
        "s = cp.cuda.Stream(); e = s.record(); s.wait_event(e); e.synchronize(); s.synchronize()",
        "cp.asarray(type('A', (), {'__cuda_array_interface__': x.__cuda_array_interface__})())",
        # Reads inside CuPy that change no shape
        "cp.random.randint(0, 10, 999); cp.random.choice(9, 5, p=cp.ones(9) / 9)",
        "cp.random.exponential(2.0, 9); cp.nanmax(x); cp.histogram(x, 50); cp.argpartition(x, 2)",
        "x[x > 0] = 1; x[:, x[0] > 0] = 2",
    ],
)
def test_runs_with_a_bounded_peak(measure, code):
    m = measure(code)
    assert m.doubt is None
    assert m.peak_low <= m.peak <= m.peak_high


@pytest.mark.parametrize("call", ["solve(x, x)", "svd(x)", "qr(x)", "eigh(x)", "cholesky(x)"])
def test_a_solver_has_a_sane_estimate_and_a_high_bound(measure, call):
    m = measure(f"cp.linalg.{call}")
    assert (m.basis, m.doubt) == ("estimated", None)
    assert m.peak < m.peak_high < 20 * MiB
    assert 256 * 256 * 4 <= m.peak_low < m.peak < 10 * 256 * 256 * 4 + 3 * MiB  # QR's least


def test_sparse_and_interpolation_run(measure):
    m = measure("y = sparse.eye(256, dtype='f4', format='csr') @ x")
    assert m.retained >= 256 * 256 * 4
    code = "interpolate.PPoly.construct_fast(x[:3].astype('f8'), cp.arange(257.0))(x[0])"
    assert measure(code).allocations


@pytest.mark.parametrize(
    "code",
    [
        "float(x.sum())",
        "bool((x > 0).any())",
        "x[x > 0]",
        "x[x > 0] = x.ravel()",
        "str(x)",
        "h = np.ones(1); cp.cuda.runtime.memcpy(h.ctypes.data, x.data.ptr, 8, 4); assert not h[0]",
        "h = np.ones(1); cp.cuda.runtime.memcpy(h.ctypes.data, x.data.ptr, 8, 3)",
        "h = np.ones(4); cp.cuda.runtime.memcpy2D(h.ctypes.data, 16, x.data.ptr, 16, 8, 2, 4)",
        "import cupyx; x.get(out=cupyx.empty_like_pinned(x))",
        "cublas.nrm2(x[0], out=np.empty((), 'f4'))",
        "sparse.csr_matrix(x)",
        "a, b = cp.cuda.Event(), cp.cuda.Event(); cp.cuda.get_elapsed_time(a, b)",
        "import cupyx; h = cupyx.empty_pinned(4); m = cp.cuda.UnownedMemory(h.ctypes.data, 32, h, 0)\n"
        "cp.ndarray(4, 'f8', cp.cuda.MemoryPointer(m, 0)).fill(1)",
    ],
)
def test_a_read_is_noticed(measure, code):
    m = measure(code)
    assert m.doubt is not None
    assert (m.peak_high, m.basis) == (None, "estimated")


def test_dlpack_to_the_host_is_a_read(cp, measure):
    if cp.__version__.startswith("13") or np.__version__.startswith("1"):
        pytest.skip("these cannot ask for a copy on the host")
    assert measure("np.from_dlpack(x, device='cpu')").doubt


def test_the_low_bound_stops_at_the_first_read(measure):
    m = measure("a = x + x; x.get(); b = cp.empty(2**30, 'u1')")
    assert (m.peak_low, m.peak) == (256 * 256 * 4, 256 * 256 * 4 + GiB)


def test_the_host_can_read_managed_memory_and_it_is_noticed(cp, dm):
    with dm.measure() as m, cp.cuda.using_allocator(cp.cuda.malloc_managed):
        x = cp.ones(10_000)
        assert ctypes.c_double.from_address(x.data.ptr).value == 0
    assert "managed memory" in m.doubt.cause
    assert (m.peak_low, m.peak_high) == (0, None)


@pytest.mark.parametrize(
    ("code", "call"),
    [
        ("t = cp.cuda.texture; t.CUDAarray(t.ChannelFormatDescriptor(32, 0, 0, 0, 2), 4)", "Array"),
        ("cp.cuda.runtime.ipcGetMemHandle(x.data.ptr)", "ipcGetMemHandle"),
        ("cp.cuda.Device().attributes['ClockRate']", "ClockRate"),
        ("cp.cuda.runtime.deviceGetAttribute(13, 0)", "the device attribute 13"),
        ("cp.cuda.compiler.compile_using_nvrtc(KERNEL)", "nvrtc"),
    ],
)
def test_an_unknown_call_is_named_and_gives_no_zero(measure, code, call):
    with pytest.raises(NotSimulated, match=call):
        measure(code)


def test_a_kernel_has_the_default_attributes_unless_its_source_sets_them(cp):
    plain = cp.RawKernel(KERNEL, "twice")
    assert (plain.max_threads_per_block, plain.shared_size_bytes) == (1024, 0)
    bounded = cp.RawKernel(KERNEL.replace("void", "void __launch_bounds__(64)"), "twice")
    sharing = cp.RawKernel(KERNEL.replace("{", "{ __shared__ int s[9];"), "twice")
    assert (sharing.max_threads_per_block, bounded.shared_size_bytes) == (1024, 0)
    for kernel, name in ((bounded, "max_threads_per_block"), (sharing, "shared_size_bytes")):
        with pytest.raises(NotSimulated, match=name):
            getattr(kernel, name)


def test_a_loop_that_waits_on_a_value_is_stopped(measure):
    with pytest.raises(EndlessRead):
        measure("while True:\n try:\n  if x.sum() > 0: break\n except Exception: pass")


def test_host_callbacks_fire(cp):
    calls, stream = [], cp.cuda.Stream()
    stream.launch_host_func(calls.append, 7)
    assert calls == [7]


def test_small_uploads_read_back(cp, dm):
    with dm.measure() as m:
        x = cp.asarray([3, 1, 2])
        x * 2, x.sum(), cp.sort(x)
        assert (x.get().tolist(), int(x[1])) == ([3, 1, 2], 1)
    assert m.doubt is None


@pytest.mark.parametrize(
    "write",
    [
        "k += 1",
        "k[1:] = 5",
        "k[::-1].fill(0)",
        "k.sort()",
        "k.data.memset(0, 4)",
        "cp.cumsum(k, out=k)",
        "k[cp.asarray([0])] = 9",
        "cp.dot(x[:3, :3], x[0, :3], out=k)",
        "cp.RawKernel(KERNEL, 'twice')((1,), (1,), (x, k))",
        "cp.RawKernel(KERNEL, 'twice')((1,), (1,), (k, x))",
        "cp.ElementwiseKernel('raw T a', 'T b', 'b = 0', 'k')(k, x)",
        "cp.ElementwiseKernel('uint64 at', 'T b', 'poke(at)', 'k', preamble=POKE)(k.data.ptr, x)",
        "cp.random.default_rng(0).random(dtype='f4', out=k)",
        "cublas.scal(2.0, k)",
        "del k; k = cp.empty(3, 'f4')",
    ],
)
def test_a_written_upload_is_unknown_again(measure, write):
    assert measure(f"k = cp.asarray([3, 1, 2], 'f4'); {write}; k.get()").doubt


def test_a_kernel_spoils_just_the_array_that_it_writes(measure):
    """This fails if an array argument no longer starts with its address."""
    code = "a, b, c = (cp.asarray([1.0, 2.0]) for _ in range(3)); cp.negative(a[:1], b[1:])"
    assert measure(f"{code}; assert a.tolist() == c.tolist() == [1, 2]").doubt is None
    assert "device values were read" in measure(f"{code}; b.get()").doubt.cause


def test_a_graphs_kernel_spoils_what_the_graph_has_uploaded(cp, dm, no_collections):
    x, host = cp.empty(4), np.ones(4)
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        cp.cuda.runtime.memcpyAsync(x.data.ptr, host.ctypes.data, x.nbytes, 1, stream.ptr)
        x += 1
        graph = stream.end_capture()
    with dm.measure() as m:
        graph.launch()
        x.get()
    assert "device values were read" in m.doubt.cause


def test_a_copy_must_stay_in_its_allocation(cp):
    x = cp.empty(8)
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError, match="InvalidValue"):
        x.data.memset(0, 2**50)


@pytest.mark.parametrize(
    ("line", "known"), [("if cupy.any(a < 0):  # a note", True), ("if cupy.any(a > 9):", False)]
)
def test_a_known_answer_is_for_one_exact_line(cp, dm, tmp_path, line, known):
    """As if a later CuPy had given `power` a branch on its values."""
    file = tmp_path / "generator.py"
    file.write_text(f"def power(a):\n    {line}\n        pass\n")
    names = {"__name__": "cupy.random._generator", "cupy": cp}
    exec(compile(file.read_text(), file, "exec"), names)
    with dm.measure() as m:
        names["power"](cp.ones(4))
    assert (m.doubt is None) == known


def test_assumed_values_answer_scalar_reads(cp, dm):
    x = cp.ones(1000, "f4")
    with dm.measure() as m, dm.assume_values(0.0, 255.0, 300):
        assert (float(x.min()), x.max().item(), x[x > 0].size) == (0.0, 255.0, 300)
    assert m.doubt is None
    assert [item.value for item in m.assumptions] == ["0.0", "255.0", "300"]
    with dm.measure() as m, dm.assume_values(1):
        x.get()
    assert m.doubt


@pytest.mark.parametrize("name", ["tril_indices", "triu_indices"])
@pytest.mark.parametrize("arguments", [(5,), (5, 2), (4, -1, 7), (6, 9, 3)])
def test_triangles_have_numpys_size(cp, name, arguments):
    assert getattr(cp, name)(*arguments)[0].size == getattr(np, name)(*arguments)[0].size


@pytest.mark.parametrize("code", ["sum()", "max()", "argmax()", "sum(axis=1)", "cumsum()"])
def test_cub_gets_a_workspace_and_not_zero_bytes(measure, code):
    m = measure(f"y = x.{code}")
    assert m.basis == "estimated"
    assert m.peak_low >= m.retained + 512


def test_accelerators_stay_on(measure):
    assert measure("x.T.sum()").peak > 256 * 256 * 4


def test_block_reductions_keep_their_buffers(cp, dm):
    flags = cp.ones(2**24, bool)
    with dm.measure() as m:
        flags.any()
    assert m.peak == 262_656


def test_a_generator_is_sized_by_the_card(measure):
    assert measure("g = cp.random.default_rng(0)").retained == 98_304 * 132


def test_sort_matches_the_figure_from_a_real_gpu(cp, dm):
    """cupy/cupy pull 6392: 5.00 GiB in all, of which 96.03 MiB is scratch."""
    with dm.measure() as m:
        x = cp.empty((300, 22, 201, 201), "f4")
        y = cp.sort(x, axis=1)
    assert m.peak_low <= 3 * x.nbytes + 96.03 * MiB <= m.peak_high
    assert (m.peak - 3 * y.nbytes) / MiB == pytest.approx(96.03, abs=0.05)


def test_fft_matches_the_figure_from_a_real_gpu(measure):
    """cupy/cupy issue 5199: 56,000,000 B live, and 16,000,000 B kept by the plan."""
    # That was CuPy's own FFT path, which cupyx.scipy.fft takes in every version.
    code = "a = cp.random.randn(1000, 1000); f = fft.fftn(a)\n"
    code += "b = fft.ifftn(ndimage.fourier_shift(f, [1, 1]))\n"
    assert measure(code).retained == 56_000_000
    assert measure(code + "del a, f, b").retained == 16_000_000


@pytest.fixture
def nvmath(cp):
    if not hasattr(cp.fft._fft, "_try_use_nvmath"):
        pytest.skip("cupy.fft uses nvmath from CuPy 14.3")
    return importlib.import_module("cupy.fft._fft_nvmath")


@pytest.mark.parametrize(
    ("call", "scale"),
    [
        ("fft(z.ravel())", 0),
        ("ifft2(z)", 512),
        ("fft(z.ravel().real)", 0),  # the complex copy is transformed in place
        ("fftn(z.reshape(16, 16, 16, 16))", 0),
    ],
)
def test_fft_through_nvmath_holds_its_workspace_only_for_the_call(nvmath, cp, dm, call, scale):
    z = cp.ones((256, 256), "c8")
    registry.settle()
    for kept in (scale, 0):  # a new plan, then the cached one
        with dm.measure() as m:
            result = eval(f"cp.fft.{call}")
        assert (m.basis, m.doubt) == ("estimated", None)
        assert (m.peak_low, m.peak, m.peak_high) == (
            z.nbytes,
            2 * z.nbytes + kept,
            3 * z.nbytes + MiB + kept,
        )
        assert m.retained == result.nbytes + kept
        del result


def test_nvmath_copies_the_input_of_a_real_inverse_fft(nvmath, cp, dm):
    z = cp.ones((256, 257), "c8")
    with dm.measure() as m:
        result = cp.fft.irfft(z, norm="forward")
    assert m.peak_low == z.nbytes + result.nbytes == 256 * 257 * 8 + 256 * 512 * 4


def test_an_nvmath_plans_scale_factor_is_cache_and_no_leak(nvmath, cp, dm):
    registry.settle()
    with dm.max_leak(0) as m:
        cp.fft.ifft(cp.ones(64, "c8"))
    assert m.retained == 512


def test_an_fft_that_nvmath_refuses_is_not_simulated(nvmath, cp, dm, monkeypatch):
    monkeypatch.delattr(sys.modules["nvmath.fft.fft"], "Workspace")
    with dm.measure() as m:
        assert cp.fft.fft(cp.ones(77, "c8")).shape == (77,)
    assert "nvmath-python" in m.doubt.cause
    assert m.peak_high is None


def test_settling_runs_no_full_collection(cp):
    """CuPy 14.3 runs one whenever a plan cache is cleared, even an empty one."""
    cp.fft.fft(cp.ones(64, "c8"))
    registry.settle()
    gc.collect()
    before = gc.get_stats()[2]["collections"]
    registry.settle()
    assert gc.get_stats()[2]["collections"] == before


@pytest.mark.parametrize("items", [1, 4096, 4097, 10**6, 2**31])
@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_every_model_lies_within_its_own_bounds(card, items):
    for estimate, low, high, _ in (
        models.cub_reduce(card, items, 8),
        models.cub_scan(items, 16),
        models.cub_histogram(card, items, 4, 1000),
        models.cub_histogram(card, items, 1, 10),
        models.thrust_radix_sort(items, 4, 8),
        models.thrust_merge_sort(items, 16, 0),
    ):
        assert low <= estimate <= high


def test_largest_fit(cp, dm):
    assert dm.largest_fit(lambda n: np.empty(n), within=8000, device="cpu") == 1000
    assert dm.largest_fit(lambda n: cp.empty(n), within="9 GiB", high=77) == 77
    with pytest.raises(ValueError, match="even n=1 does not fit"):
        dm.largest_fit(lambda n: cp.empty(1000), within=1)
    with pytest.raises(Undecided, match="n=1 "):
        dm.largest_fit(lambda n: float(cp.ones(n).sum()), within="9 GiB")


def test_the_sweep_bounds_85_percent_and_matches_the_docs(cp):
    command = [sys.executable, ROOT / "tools" / "sweep.py"]
    page = subprocess.check_output(command, text=True)
    bounded, valid = map(int, page.replace("\n", " ").split(" functions with")[0].split()[-4::3])
    assert valid > 450
    assert bounded / valid >= 0.85
    published = (ROOT / "docs" / "evidence.md").read_text()
    if cp.__version__ == "14.3.0" and np.__version__.startswith("2.4"):
        assert f"on 14.3, {bounded} of {valid} get a bounded peak" in published
