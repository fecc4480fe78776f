"""cuBLAS and cuBLASLt. PyTorch chooses the size of their workspaces, so none is modelled."""

import struct

from pytest_devmem.card.torch.calls import Calls

# With PyTorch's pointer mode, all of these leave their results on the device.
_PRODUCTS = """
    cublas[SDCZ]gemm_v2 cublas[SDCZH]gemmStridedBatched cublas[SDCZ]gemv_v2 cublasSgemmEx
    cublasGemmEx cublasGemmStridedBatchedEx cublas[SD]dot_v2 cublas[CZ]dot[cu]_v2 cublasDotEx
    cublas[SDCZ]trsm_v2 cublas[SDCZ]trsmBatched cublas[SDCZ]getrfBatched cublasLtMatmul"""
_SETTINGS = """
    cublasDestroy_v2 cublasSetStream_v2 cublasSetWorkspace_v2 cublasSetMathMode
    cublasSetPointerMode_v2 cublasSetSmCountTarget cublasLtDestroy cublasLt*DescDestroy
    cublasLt*PreferenceDestroy cublasLtMatrixLayoutDestroy cublasLt*SetAttribute"""
_HANDLES = """
    cublasCreate_v2 cublasLtCreate cublasLtMatmulDescCreate cublasLtMatmulPreferenceCreate
    cublasLtMatrixLayoutCreate"""
# These tell the host whether their arguments were valid: each name, with the index of `info`.
_BATCHED = {
    "cublas[SDCZ]getrsBatched": 9,
    "cublas[SDCZ]geqrfBatched": 6,
    "cublas[SDCZ]gelsBatched": 9,
}
_ZERO = struct.pack("i", 0)


def install(calls: Calls) -> None:
    """Adds the rules for both libraries."""
    calls.keep("cublasLtGetVersion cublasGetStatus* cublasLtGetStatus*")
    calls.succeed(f"{_PRODUCTS} {_SETTINGS}")
    calls.makes_handle(_HANDLES)
    calls.writes("cublasGetMathMode cublasGetPointerMode_v2", 1, _ZERO)
    calls.writes("cublasLtMatmulAlgoGetHeuristic", 9, struct.pack("i", 1))  # One was found.
    for names, index in _BATCHED.items():
        calls.writes(names, index, _ZERO)
