"""The scratch of CUB's reductions, scans and histograms, and of Thrust's sorts."""

SETUP = "import cupy as cp"
_CALLS = """
    x.sum() x.max() x.argmax() x.reshape(8,-1).sum(1) cp.cumsum(x)
    cp.sort(x) cp.argsort(x) cp.sort(x.reshape(8,-1)) cp.lexsort(x.reshape(2,-1))""".split()
_HISTOGRAMS = [f"cp.histogram(x, {bins}, (0, 2))" for bins in (4, 256, 10000)]
QUERIES = [
    f"x = cp.ones({items}, {dtype!r}); {call}"
    for items in (1000, 8192, 10**5, 2**22, 10**8)
    for dtype in ("u1", "i4", "f2", "f4", "f8", "c16")
    for call in (_CALLS if dtype == "c16" else _CALLS + _HISTOGRAMS)
]
