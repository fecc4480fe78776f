"""cuSOLVER's buffer sizes: asked for directly, and as CuPy's linear algebra asks for them."""

from collections.abc import Iterator

# A direct query passes null for each matrix, since a size depends on no value. It then allocates
# the answer, which is how a dry run tells its bounds.
SETUP = """
import cupy as cp, numpy as np
from cupy_backends.cuda.libs import cusolver as dn
handle = cp.cuda.device.get_cusolver_handle()
svdj, evj, params = dn.createGesvdjInfo(), dn.createSyevjInfo(), dn.createParams()

def matrices(shape, dtype):
    one = (np.eye(*shape[-2:]) + 1 / max(shape[-2:])).astype(dtype)  # positive definite if square
    return cp.asarray(np.ascontiguousarray(np.broadcast_to(one, shape)))
"""
# By dtype: the routines' prefix, and the cudaDataType of an item and of its real part.
_TYPES = {"f4": ("s", 0, 0), "f8": ("d", 1, 1), "c8": ("c", 4, 0), "c16": ("z", 5, 1)}
_SIDES = (4, 32, 33, 100, 512, 1000, 3328, 8192, 16384)
_TALL = ((1000, 10), (4096, 512), (100000, 100))


def _size_queries(dtype: str) -> Iterator[str]:
    prefix, item, real = _TYPES[dtype]
    sy, orthogonal = ("sy", "or") if item == real else ("he", "un")

    def ask(routine: str, *arguments: object) -> str:
        listed = ", ".join(map(str, arguments))
        return f"cp.empty(dn.{prefix}{routine}_bufferSize(handle, {listed}), {dtype!r})"

    for m, n in [*((n, n) for n in _SIDES), *_TALL]:
        yield ask("getrf", m, n, 0, m)
        yield ask("geqrf", m, n, 0, m)
        yield ask(f"{orthogonal}gqr", m, n, n, 0, m, 0)
        yield ask("gesvd", m, n)
        yield ask("gesvdj", 1, 1, m, n, 0, m, 0, 0, m, 0, n, "svdj")
    for n in _SIDES:
        yield ask("potrf", 0, n, 0, n)
        yield ask("sytrf", n, 0, n)
    for vectors in (0, 1):
        for n in _SIDES:
            yield ask(f"{sy}evd", vectors, 0, n, 0, n, 0)
            yield ask(f"{sy}evj", vectors, 0, n, 0, n, 0, "evj")
            generic = f"handle, params, {vectors}, 0, {n}, {item}, 0, {n}, {real}, 0, {item}"
            yield f"cp.empty(dn.xsyevd_bufferSize({generic})[0], 'u1')"
        for n, batch in ((4, 1), (4, 1000), (4, 100000), (16, 1000), (32, 10), (32, 1000)):
            yield ask(f"{sy}evjBatched", vectors, 0, n, 0, n, 0, "evj", batch)
            yield ask("gesvdjBatched", vectors, n, n, 0, n, 0, 0, n, 0, n, "svdj", batch)


QUERIES = [
    *(query for dtype in _TYPES for query in _size_queries(dtype)),
    *(
        f"a = matrices({shape}, {dtype!r}); cp.linalg.{call}"
        for dtype in _TYPES
        for shape in ((64, 64), (1000, 1000), (1000, 4, 4), (10, 64, 64))
        for call in "eigh(a) eigvalsh(a) svd(a) qr(a) cholesky(a) inv(a) solve(a,a) pinv(a)".split()
    ),
]
