"""cuSPARSE's buffer sizes. Its queries take descriptors of real matrices, so the routines run."""

# A matrix is filled in after it is made, since the constructor would read its values to check them.
SETUP = """
import cupy as cp, numpy as np
from cupyx import cusparse
from cupyx.scipy import sparse

def band(n, width, dtype):
    columns = np.sort((np.arange(n)[:, None] + np.arange(width)) % n).astype("i4").ravel()
    parts = np.ones(n * width, dtype), columns, np.arange(n + 1, dtype="i4") * width
    matrix = sparse.csr_matrix((n, n), dtype=dtype)
    matrix.data, matrix.indices, matrix.indptr = map(cp.asarray, parts)
    matrix.has_canonical_format = True
    return matrix, cp.ones(n, dtype), cp.ones((n, 16), dtype, order="F")
"""
_CALLS = """
    a@x a.T@x a@b a.T@b a@a a+a a.tocsc() a.tocoo().tocsr() cusparse.csrsort(a)
    cusparse.spsm(a,b,lower=False)""".split()
_DENSE_CALLS = ["cusparse.sparseToDense(a)", "cusparse.denseToSparse(a.toarray())"]
QUERIES = [
    f"a, x, b = band({n}, {width}, {dtype!r}); {call}"
    for n, width in ((100, 3), (600, 600), (4000, 30), (100000, 1), (100000, 10), (1000000, 3))
    for dtype in ("f4", "f8", "c8", "c16")
    for call in (_CALLS + _DENSE_CALLS if n <= 4000 else _CALLS)
]
