"""The workspace models, beside figures that other people's cards gave and cuSOLVER's answers."""

import importlib
import itertools
import math

import numpy as np
import pytest

from pytest_devmem import NotSimulated
from pytest_devmem.card.workspaces import cufft, cusolver, cusolver_queries, models
from pytest_devmem.card.workspaces.cusolver import Problem
from pytest_devmem.card.workspaces.fingerprint import fingerprint
from pytest_devmem.measure.registry import registry
from pytest_devmem.model.cards import CARDS

MiB = 2**20
PRIME = 100_000_007


def assert_close(estimate, low, high, figure):
    assert low <= figure <= (math.inf if high is None else high)
    assert figure / 1.5 <= estimate <= figure * 1.5


@pytest.fixture
def workspace_of(cp, dm):
    """The estimate and the bounds of what a call takes beyond its certain bytes."""

    def workspace_of(function, *args, **kwargs):
        registry.settle()
        with dm.measure(device="GPU:0") as m:
            function(*args, **kwargs)
        assert m.doubt is None
        return m.peak - m.peak_low, 0, m.peak_high and m.peak_high - m.peak_low

    return workspace_of


@pytest.fixture(params=["cupy.fft", "cupyx.scipy.fft"])
def fft(request, cp):
    """From CuPy 14.3 the first goes through nvmath. The second always has CuPy's own plans."""
    return importlib.import_module(request.param)


# cuFFT

# The shape, the axes, the type, and the bytes of the plan. The sources are on github.com.
FFT_FIGURES = [
    # arrayfire/arrayfire issue 1443
    *(((100, 100 * k), (0, 1), "c8", 80_000 * k) for k in (1, 7, 11, 13)),
    ((512, 512), (0, 1), "c8", 2 * MiB),  # JuliaGPU/CUDA.jl issue 894
    ((32, 512, 512), (0, 1, 2), "c8", 64 * MiB),
    ((32, 512, 512), (1, 2), "c8", 64 * MiB),
    ((1000,), (0,), "c16", 16_000),  # cupy/cupy issue 4282
    ((PRIME,), (0,), "c8", 3 * 10**9),  # cupy/cupy issue 1063 and pull 5811 say "over"
]


@pytest.mark.parametrize(("shape", "axes", "dtype", "figure"), FFT_FIGURES)
def test_fft_figures_from_cards(cp, fft, workspace_of, shape, axes, dtype, figure):
    assert_close(*workspace_of(fft.fftn, cp.empty(shape, dtype), axes=axes), figure)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "estimate", "high"),
    [
        ("fft", (2**20,), "c8", 8 * MiB, 17 * MiB),
        ("fft", (127 * 2**13,), "c8", 127 * 2**16, 127 * 2**19),
        ("fft", (4, 2**16 + 1), "c16", 4 * 2**19 * 16, 4 * (2**16 + 1) * 128),
        ("fft2", (131, 1024), "c8", 1024 * 1024 * 8, 131 * 1024 * 64),
        ("fft", (4096, 1024), "c8", 1024 * 8, 65 * MiB),
        ("rfft", (4096, 1024), "f4", 16 * MiB, 65 * MiB),
        ("rfft", (3**12,), "f8", 3**12 * 16, 3**12 * 32 + MiB),
        ("rfft2", (1024, 1024), "f8", 8 * MiB, 33 * MiB),
    ],
)
def test_a_plan_follows_its_arguments(cp, fft, workspace_of, name, shape, dtype, estimate, high):
    found = workspace_of(getattr(fft, name), cp.empty(shape, dtype))
    assert found == pytest.approx((estimate, 0, high), abs=512)  # CuPy's pool rounds up


def test_plans_of_one_size_keep_their_own_bounds(cp, dm, fft):
    large, small = cp.empty((4096, 1024), "c8"), cp.empty((2, 1024), "c8")
    registry.settle()
    with dm.measure(device="GPU:0") as m:
        fft.fft(large), fft.fft(small)
        with dm.measure(device="GPU:0") as again:
            fft.fft(large)
    # CuPy's own plan holds its workspace. nvmath allocates it for each call.
    assert again.peak_high in (large.nbytes, 3 * large.nbytes + MiB)
    assert m.peak_high >= 3 * large.nbytes


def test_a_plan_lies_within_nvidias_worst_case():
    lengths = [1, 2, 6, 17, 127, 131, 257, 262, 1000, 4096, 2**20 + 1, PRIME]
    shapes = [*itertools.product(lengths), *itertools.product(lengths, lengths)]
    for shape, real in itertools.product(shapes, (False, True)):
        plan = cufft.plan(3, shape, 8, real)
        assert plan.low < plan.estimate <= plan.high <= 8 * 3 * math.prod(shape) * 8


def test_a_prime_length_fails_a_baseline(run):
    source = "def test_spectrum(): cp.fft.fft(cp.empty({}, 'f4'))"
    assert run(source.format(10**8), "--devmem-save", cupy=True).ret == 0
    result = run(source.format(PRIME), "--devmem-compare", cupy=True)
    assert result.outcomes == {"test_spectrum": "failed"}
    assert "GPU:0 peak grew" in result.messages["test_spectrum"]


# cuSOLVER


@pytest.mark.parametrize("batch", [1, 1000, 2_047_171])
def test_batched_eigh_on_a_card(cp, workspace_of, batch):
    """cupy/cupy issue 7261."""
    items = 1049 * batch + 1028
    assert cusolver.workspace("syevjBatched", Problem("C", 4, 4, batch=batch)).estimate == 8 * items
    assert_close(*workspace_of(cp.linalg.eigh, cp.empty((batch, 4, 4), "c8")), 8 * items)


@pytest.mark.parametrize("n", [3328, 18_304])
def test_eigh_on_a_card(cp, workspace_of, n):
    """An A100, in the documents of jackmcarthur/lorrax."""
    assert_close(*workspace_of(cp.linalg.eigh, cp.empty((n, n), "c16")), 4 * n**2 * 16)


# The items that cuSOLVER 12.0 asks for, with no card.
SOLVER_ANSWERS = [
    ("potrf", Problem("D", 16000, 16000), 125_016),
    ("sytrf", Problem("Z", 4000, 4000), 256_064),
    ("geqrf", Problem("S", 10000, 1000), 1_548_288),
    ("orgqr", Problem("D", 10000, 1000), 1_552_640),
    ("ormqr", Problem("C", 4000, 1000, k=1000), 6_602_816),
    ("gebrd", Problem("D", 10000, 100), 666_464),
    ("gesvd", Problem("S", 4000, 4000), 49_105_792),
    ("gesvd", Problem("D", 10000, 5000), 227_650_880),
    ("gesvd", Problem("Z", 43, 2), 819_776),
    ("gesvdj", Problem("D", 2000, 2000), 8_148_000),
    ("gesvdj", Problem("C", 1000, 10000), 24_139_840),
    ("gesvdjBatched", Problem("S", 16, 16, batch=1001), 992),
    ("gesvdaStridedBatched", Problem("S", 100, 100, batch=1001), 385_665_406),
    ("gesvdaStridedBatched", Problem("Z", 16, 16, batch=1001), 1_867_893),
    ("syevd", Problem("S", 100, 100), 172_411),
    ("syevd", Problem("D", 4000, 4000), 64_540_963),
    ("syevBatched", Problem("D", 32, 32, batch=1001), 93_249_227),
    ("syevj", Problem("Z", 1000, 1000), 1_038_920),
    ("syevjBatched", Problem("S", 512, 512, batch=1001), 279_834_601),
    ("gesv", Problem("D", 4000, 4000, nrhs=100), 17_204_064),
    ("gels", Problem("D", 10000, 1000, nrhs=1), 13_986_944),
    ("getrf", Problem("Z", 16000, 16000), 256_020_528),
]


@pytest.mark.parametrize(("routine", "problem", "items"), SOLVER_ANSWERS)
def test_cusolvers_own_answers(routine, problem, items):
    assert cusolver.ITEMS[routine](problem) == pytest.approx(items, rel=0.1)
    assert cusolver.workspace(routine, problem).high > items * cusolver.ITEM_SIZES[problem.letter]


# Arguments in the order of cuSOLVER's manual. P is a pointer, small enough to pass for a side.
P = 77_777


@pytest.mark.parametrize(
    ("name", "arguments", "routine", "problem"),
    [
        ("sgetrf", (900, 70, P, 901), "getrf", Problem("S", 900, 70)),
        ("dpotrf", (1, 900, P, 901), "potrf", Problem("D", 900, 900)),
        ("zsytrf", (900, P, 901), "sytrf", Problem("Z", 900, 900)),
        ("cgeqrf", (900, 700, P, 901), "geqrf", Problem("C", 900, 700)),
        ("zungqr", (900, 70, 60, P, 901, P), "orgqr", Problem("Z", 900, 70)),
        (
            "dormqr",
            (1, 0, 900, 70, 6, P, 901, P, P, 902),
            "ormqr",
            Problem("D", 900, 70, 6, side=1),
        ),
        ("sgebrd", (900, 70), "gebrd", Problem("S", 900, 70)),
        ("dgesvd", (900, 700), "gesvd", Problem("D", 900, 700)),
        ("dgesvdj", (1, 0, 9000, 70, *[P] * 8), "gesvdj", Problem("D", 9000, 70, econ=0)),
        ("sgesvdjBatched", (1, 9, 7, *[P] * 8, 5), "gesvdjBatched", Problem("S", 9, 7)),
        (
            "cgesvdaStridedBatched",
            (1, 6, 900, 70, *[P] * 11, 5),
            "gesvdaStridedBatched",
            Problem("C", 900, 70, batch=5),
        ),
        ("cheevd", (1, 0, 900, P, 901, P), "syevd", Problem("C", 900, 900)),
        ("dsyevj", (1, 0, 900, P, 901, P, P), "syevj", Problem("D", 900, 900)),
        ("xsyevd", (P, 1, 0, 900, 5, P, 901, 1, P, 5), "syevd", Problem("Z", 900, 900)),
        ("dsgesv", (900, 70, *[P] * 8), "gesv", Problem("D", 900, 900, nrhs=70)),
        ("zzgels", (900, 70, 6, *[P] * 7), "gels", Problem("Z", 900, 70, nrhs=6)),
    ],
)
def test_a_query_is_read_by_its_signature(cp, dm, name, arguments, routine, problem):
    wrappers = importlib.import_module("cupy_backends.cuda.libs.cusolver")
    size = cusolver.workspace(routine, problem).estimate
    items = size // cusolver.ITEM_SIZES[problem.letter]
    expected = {"xsyevd": (size, 0), "dsgesv": size, "zzgels": size}.get(name, items)
    with dm.measure(device="GPU:0") as m:
        assert getattr(wrappers, f"{name}_bufferSize")(P, *arguments) == expected
        cp.empty(size, "u1")
    assert (m.peak_low, m.peak_high) == (
        0,
        pytest.approx(cusolver.workspace(routine, problem).high, abs=2048),
    )


def test_every_query_of_cupys_has_a_model(cp):
    wrappers = importlib.import_module("cupy_backends.cuda.libs.cusolver")
    modelled = {f"{query.name}_bufferSize".lower() for query in cusolver_queries.queries()}
    wrapped = {name.lower() for name in vars(wrappers) if name.endswith("_bufferSize")}
    assert wrapped
    assert not wrapped - modelled


@pytest.mark.parametrize("name", ["eigh", "eigvalsh", "svd", "pinv", "cholesky", "qr"])
@pytest.mark.parametrize("side", [4, 40])  # The batched Jacobi SVD stops at 32.
def test_batches_of_matrices(cp, dm, name, side):
    a = cp.empty((8, side, side))
    with dm.measure(device="GPU:0") as m:
        result = getattr(cp.linalg, name)(a)
    assert (result[0] if isinstance(result, tuple) else result).shape[:2] == (8, side)
    assert m.doubt is None
    assert m.peak_low >= a.nbytes


def test_a_batched_solve_reports_success_to_the_host(cp):
    """CuPy leaves the status uninitialised, and raises unless it is 0."""
    status = np.full(1, 7, "i4")
    wrappers = importlib.import_module("cupy_backends.cuda.libs.cublas")
    wrappers.dgetrsBatched(P, 0, 4, 1, P, 4, P, P, 4, status.ctypes.data, 10)
    assert status[0] == 0


def test_a_count_of_items_stays_within_a_c_int():
    (query,) = (each for each in cusolver_queries.queries() if each.name == "Dsyevd")
    workspace, items = query.answer({"n": 30_000})
    assert (items, workspace.estimate) == (2**31 - 1, 8 * items)


# cuSPARSE and CUB


def test_a_sparse_product_on_a_card():
    """cupy/cupy issue 7044: a full 600 x 600 matrix of float64, times itself."""
    assert_close(*models.sparse_product(600**3, 8)[:3], 6 * 10**9)


def test_a_dry_run_does_not_simulate_a_sparse_product(cp):
    sparse = importlib.import_module("cupyx.scipy.sparse")
    a = sparse.eye(600, format="csr")
    a.has_canonical_format = True
    with pytest.raises(NotSimulated, match="spGEMM"):
        a @ a


def test_a_histogram_of_bytes_keeps_256_private_bins(cp, workspace_of):
    """As in dispatch_histogram.cuh, of NVIDIA/cccl."""
    card, items = CARDS["h100"], 2**26
    of_bytes = models.cub_histogram(card, items, 1, 4)
    assert of_bytes == models.cub_histogram(card, items, 4, 256)
    assert of_bytes.high >= card.multiprocessors * card.blocks_per_multiprocessor * 256 * 8
    x, counts, edges = cp.empty(items, "u1"), cp.empty(4, "i8"), cp.empty(5)
    found = workspace_of(cp.cuda.cub.device_histogram, x, counts, edges)
    assert found == pytest.approx(of_bytes[:3], abs=512)


# Baselines


def test_a_changed_model_changes_the_fingerprint(monkeypatch):
    seen = ["c0e08515", fingerprint(), fingerprint()]
    for routine in cusolver.ITEMS:
        monkeypatch.setitem(cusolver.ITEMS, routine, lambda problem: 7)
        seen.append(fingerprint())
    monkeypatch.setattr(cufft, "_LARGEST_RADIX", 131)
    seen.append(fingerprint())
    assert seen[1] == seen[2]
    assert len(set(seen)) == len(seen) - 1


def test_a_sparse_workspace_is_bounded_by_its_operands(cp, workspace_of):
    """cuSPARSE 12.6 asks for 200,079,104 B to sort these indices."""
    from cupyx import cusparse
    from cupyx.scipy import sparse

    rows, entries = 10**6, 10**7
    matrix = sparse.csr_matrix((rows, rows), dtype="f4")
    matrix.data, matrix.indices = cp.empty(entries, "f4"), cp.empty(entries, "i4")
    unrelated = cp.empty(2**36, "u1")
    assert 200_079_104 < workspace_of(cusparse.csrsort, matrix)[2] < 10**9 < unrelated.size
    matrix.has_canonical_format = True
    assert workspace_of(cusparse.spmv, matrix, cp.empty(rows, "f4"))[2] < 10**9
