"""Stand-ins for cuBLAS, cuDNN, cuFFT, cuSOLVER, cuSPARSE and MAGMA. They only size workspaces."""

import ctypes
import struct
from functools import partial

from pytest_devmem import _native
from pytest_devmem.card.simulated import SimulatedCard
from pytest_devmem.card.torch.calls import Calls, set_int, set_word
from pytest_devmem.card.torch.libraries import cudnn_backend, cudnn_layers
from pytest_devmem.card.torch.libraries.sizes import for_next_call, for_plan, size_query
from pytest_devmem.card.workspaces import models, operands
from pytest_devmem.card.workspaces.cufft import xt_plan
from pytest_devmem.card.workspaces.cusolver import Problem
from pytest_devmem.card.workspaces.cusolver_queries import Query, queries


def install(calls: Calls, card: SimulatedCard) -> None:
    """Adds the rules for these libraries."""
    calls.keep("cudnnGetVersion cudnnGetCudartVersion cudnnGetProperty")
    calls.makes_handle("cudnnCreate")
    calls.succeed("cudnnDestroy cudnnSetStream")
    calls.writes("cudnnGetStream", 1, bytes(8))
    cudnn_backend.install(calls, card)
    cudnn_layers.install(calls, card.model)
    _install_cublas(calls)
    _install_cufft(calls)
    _install_cusolver(calls)
    _install_cusparse(calls)
    _install_magma(calls)


# With PyTorch's pointer mode, all of these leave their results on the device.
_PRODUCTS = """
    cublas[SDCZ]gemm_v2 cublas[SDCZH]gemmStridedBatched cublas[SDCZ]gemv_v2 cublasSgemmEx
    cublasGemmEx cublasGemmStridedBatchedEx cublas[SD]dot_v2 cublas[CZ]dot[cu]_v2 cublasDotEx
    cublas[SDCZ]trsm_v2 cublas[SDCZ]trsmBatched cublas[SDCZ]getrfBatched cublasLtMatmul"""
_BLAS_SETTINGS = """
    cublasDestroy_v2 cublasSetStream_v2 cublasSetWorkspace_v2 cublasSetMathMode
    cublasSetPointerMode_v2 cublasSetSmCountTarget cublasLtDestroy cublasLt*DescDestroy
    cublasLt*PreferenceDestroy cublasLtMatrixLayoutDestroy cublasLt*SetAttribute"""
_BLAS_HANDLES = """
    cublasCreate_v2 cublasLtCreate cublasLtMatmulDescCreate cublasLtMatmulPreferenceCreate
    cublasLtMatrixLayoutCreate"""
# These tell the host whether their arguments were valid: each name, with the index of `info`.
_BATCHED = {
    "cublas[SDCZ]getrsBatched": 9,
    "cublas[SDCZ]geqrfBatched": 6,
    "cublas[SDCZ]gelsBatched": 9,
}
_ZERO = struct.pack("i", 0)


def _install_cublas(calls: Calls) -> None:
    """PyTorch chooses the workspaces of cuBLAS and cuBLASLt, so none is modelled."""
    calls.keep("cublasLtGetVersion cublasGetStatus* cublasLtGetStatus*")
    calls.launches(_PRODUCTS)
    calls.succeed(_BLAS_SETTINGS)
    calls.makes_handle(_BLAS_HANDLES)
    calls.writes("cublasGetMathMode cublasGetPointerMode_v2", 1, _ZERO)
    calls.writes("cublasLtMatmulAlgoGetHeuristic", 9, struct.pack("i", 1))  # One was found.
    for names, index in _BATCHED.items():
        calls.serve(names, size_query("_ " * index + "info", _launch_batch))


def _launch_batch(info: int) -> None:
    set_int(info, 0)
    _native.note_launch()


def _make_plan(
    rank: int, shape: int, source: int, target: int, batch: int, size: int, kind: int
) -> None:
    lengths = list((ctypes.c_int64 * rank).from_address(shape))
    set_word(size, for_plan(xt_plan(batch, lengths, source, target, kind)))


def _install_cufft(calls: Calls) -> None:
    """PyTorch caches its plans, and allocates a plan's workspace for each transform."""
    calls.writes("cufftCreate", 0, struct.pack("i", 1))  # Plans need not be told apart.
    arguments = "_ rank shape _ _ _ source _ _ _ target batch size kind"
    narrow = ("rank", "source", "target", "kind")
    calls.serve("cufftXtMakePlanMany", size_query(arguments, _make_plan, narrow))
    calls.succeed("cufftDestroy cufftSetAutoAllocation cufftSetStream cufftSetWorkArea")
    calls.launches("cufftXtExec")


_WITHOUT_WORKSPACE = "cusolverDn?getrs cusolverDn?potrs cusolverDn?potr[fs]Batched"
_SOLVER_SETTINGS = (
    "cusolverDnDestroy* cusolverDnSetStream cusolverDnXgesvdjSet* cusolverDnXsyevjSet*"
)


def _answer(query: Query, size: int, host_size: int | None = None, **values: int) -> None:
    workspace, number = query.answer(values)
    for_next_call(workspace)
    (set_int if query.in_items else set_word)(size, number)
    if host_size is not None:
        set_word(host_size, 0)


def _install_cusolver(calls: Calls) -> None:
    """The dense routines leave their results and their status on the device."""
    calls.makes_handle("cusolverDnCreate cusolverDnCreateParams cusolverDnCreate*Info")
    calls.launches(_WITHOUT_WORKSPACE)
    calls.succeed(_SOLVER_SETTINGS)
    for query in queries():
        if query.routine in ("gesv", "gels"):  # These give a count of iterations to the host.
            continue
        narrow = Problem._fields if query.letter else ("kind",)
        stand_in = size_query(f"_ {query.arguments}", partial(_answer, query), narrow)
        calls.launches(f"cusolverDn{query.name}")
        calls.serve(f"cusolverDn{query.name}_bufferSize", stand_in)


_SPARSE_KERNELS = """
    cusparseSpMM cusparseSpMV cusparseSDDMM cusparseSDDMM_preprocess cusparseSpS[MV]_analysis
    cusparseSpS[MV]_solve cusparse[SDCZ]bsrm[mv] cusparseXcoo2csr cusparseXcoosortByRow
    cusparseXcsrsort cusparseCreateIdentityPermutation"""
_SPARSE_SETTINGS = """
    cusparseDestroy* cusparseSp*_destroyDescr cusparseSetMat* cusparseSetPointerMode
    cusparseSetStream cusparse*SetStridedBatch cusparseCsrSetPointers cusparseSpMatSetAttribute"""
_SPARSE_HANDLES = "cusparseCreate cusparseCreateMatDescr cusparseSpS[MV]_createDescr"
# How many of the first arguments it takes to include each pointer to an array.
_DESCRIPTORS = {
    "cusparseCreateCoo cusparseCreateCsr": 7,
    "cusparseCreateDnMat": 5,
    "cusparseCreateDnVec": 3,
}
# The index of the argument that gets the size of the workspace.
_SIZE_QUERIES = {
    "cusparseSpMM_bufferSize cusparseSDDMM_bufferSize cusparseSpSM_bufferSize": 10,
    "cusparseSpMV_bufferSize cusparseSpSV_bufferSize": 9,
    "cusparseXcoosort_bufferSizeExt cusparseXcsrsort_bufferSizeExt": 6,
}


def _install_cusparse(calls: Calls) -> None:
    """A call that counts the entries of a sparse result has no stand-in, as it needs values."""
    calls.makes_handle(_SPARSE_HANDLES)
    calls.launches(_SPARSE_KERNELS)
    calls.succeed(_SPARSE_SETTINGS)
    for names, count in _DESCRIPTORS.items():
        calls.serve(names, size_query(_numbered(count), _describe))
    for names, index in _SIZE_QUERIES.items():
        calls.serve(names, size_query(f"{_numbered(index)} size", _write_size))


def _numbered(count: int) -> str:
    return " ".join(f"argument{index}" for index in range(count))


def _describe(**arguments: int) -> None:
    result, *rest = arguments.values()
    set_word(result, operands.describe(_native.new_handle(), rest))


def _write_size(size: int, **arguments: int) -> None:
    set_word(size, for_next_call(models.cusparse(operands.size(arguments.values()))))


# These only launch kernels. Their scratch memory does not come from PyTorch's allocator.
_MAGMA_BATCHED = "magma_?getrf_batched magma_?getrf_nopiv_batched magma_?[gp][eo]trs_batched"


def _install_magma(calls: Calls) -> None:
    """MAGMA is linked into PyTorch. Most of its routines work partly on the host, on values."""
    calls.leave_unsimulated("magma_?*_gpu magma_?*_batched magma_?geev")
    calls.launches(_MAGMA_BATCHED)
