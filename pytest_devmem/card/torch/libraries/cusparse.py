"""cuSPARSE. A call that counts the entries of a sparse result is left out, as it needs values."""

from pytest_devmem.card.torch.calls import Calls, set_word
from pytest_devmem.card.torch.libraries.sizes import for_next_call, size_query
from pytest_devmem.card.workspaces import models

_KERNELS = """
    cusparseSpMM cusparseSpMV cusparseSDDMM cusparseSDDMM_preprocess cusparseSpS[MV]_analysis
    cusparseSpS[MV]_solve cusparse[SDCZ]bsrm[mv] cusparseXcoo2csr cusparseXcoosortByRow
    cusparseXcsrsort cusparseCreateIdentityPermutation"""
_SETTINGS = """
    cusparseDestroy* cusparseSp*_destroyDescr cusparseSetMat* cusparseSetPointerMode
    cusparseSetStream cusparse*SetStridedBatch cusparseCsrSetPointers cusparseSpMatSetAttribute"""
_HANDLES = """
    cusparseCreate cusparseCreateCoo cusparseCreateCsr cusparseCreateDn* cusparseCreateMatDescr
    cusparseSpS[MV]_createDescr"""
# The index of the argument that gets the size of the workspace.
_SIZE_QUERIES = {
    "cusparseSpMM_bufferSize cusparseSDDMM_bufferSize cusparseSpSM_bufferSize": 10,
    "cusparseSpMV_bufferSize cusparseSpSV_bufferSize": 9,
    "cusparseXcoosort_bufferSizeExt cusparseXcsrsort_bufferSizeExt": 6,
}


def install(calls: Calls) -> None:
    """Adds the rules for this library."""
    calls.makes_handle(_HANDLES)
    calls.succeed(f"{_KERNELS} {_SETTINGS}")
    for names, index in _SIZE_QUERIES.items():
        calls.serve(names, size_query("_ " * index + "size", _write_size))


def _write_size(size: int) -> None:
    set_word(size, for_next_call(models.cusparse()))
