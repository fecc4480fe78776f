"""CuPy's everyday functions."""

# No line may read a device value. A dry run would get zeros, and build other inputs than a card.
SETUP = """
import cupy as cp, numpy as np
from cupyx.scipy import fft as sfft, ndimage as ndi, signal, sparse
v = cp.random.rand(1 << 22, dtype="f4"); d = v.astype("f8"); h = v.astype("f2")
i = (v * 1000).astype("i4"); c = v.astype("c8"); m = v.reshape(2048, 2048)
t = v.reshape(64, 256, 256); s = m[:512, :512] + 512 * cp.eye(512, dtype="f4"); p = s @ s.T
k = m[:5, :5].copy(); host = np.ones(1 << 20, "f4")
csr = sparse.csr_matrix((2048, 2048), dtype="f4"); csr.data = cp.ones(2048, "f4")
csr.indices, csr.indptr = cp.arange(2048, dtype="i4"), cp.arange(2049, dtype="i4")
csr.has_canonical_format = True
"""
QUERIES = [
    line.strip()
    for line in """
    cp.zeros(1000); cp.ones((999, 1001), "f4"); cp.arange(10**6); cp.linspace(0, 1, 10**6)
    cp.eye(1000); cp.full(12345, 2.0); cp.asarray(host); cp.meshgrid(v[:999], v[:999]); cp.tri(700)
    v + 1; cp.sqrt(v * v + 1); v * d; cp.where(v > 0.5, v, 0); cp.clip(v, 0, 1); h * h; cp.abs(c)
    cp.exp(m - m.max(1, keepdims=True)); i // 3; v.astype("f8"); cp.around(v, 2); cp.diff(v)
    v.sum(); d.sum(); i.sum(); h.sum(); v.max(); v.argmax(); m.sum(0); m.sum(1); m.T.sum()
    v.mean(); v.std(); m.var(1); (v > 0.5).any(); (v > 0.5).all(); t.max((1, 2)); cp.nanmax(v)
    cp.cumsum(v); cp.cumsum(m, 0); cp.cumprod(d); cp.count_nonzero(i); cp.linalg.norm(m); cp.ptp(v)
    cp.histogram(v, 1000); cp.median(m, 0); cp.percentile(v, 50); cp.cov(s)
    cp.average(v, weights=v)
    cp.sort(v); cp.sort(d); cp.sort(i); cp.sort(h); cp.sort(c); cp.sort(m); cp.sort(m, 0)
    cp.argsort(v); cp.argsort(m); cp.lexsort(v.reshape(4, -1)); cp.partition(v, 10)
    m @ m; t @ t; m @ v[:2048]; cp.outer(v[:2000], v[:2000]); cp.einsum("bij,bkj->bik", t, t)
    cp.tensordot(t, t, ((1, 2), (1, 2))); cp.kron(k, s); m.T @ m; cp.vdot(v, v)
    cp.linalg.inv(s); cp.linalg.solve(s, s); cp.linalg.cholesky(p); cp.linalg.qr(s)
    cp.linalg.det(s); cp.linalg.svd(s); cp.linalg.eigh(p); cp.linalg.matrix_power(s, 3)
    cp.fft.fft(c); cp.fft.rfft(v); cp.fft.fft2(m); cp.fft.fftn(t); cp.fft.fft(c[:1000003])
    cp.fft.irfft(c); cp.fft.fft(m, axis=0); cp.fft.fft(c[:1024]); cp.fft.fft(d); sfft.dct(m)
    cp.concatenate([v, v]); cp.stack([m, m], 2); cp.pad(m, 8); cp.tile(v, 3); cp.roll(m, 5, 1)
    m.T.copy(); v[i]; m[i[:100]]; cp.repeat(v, 2); cp.flip(m).copy(); cp.triu(m)
    cp.take(m, i[:9], 1); m.copy().__setitem__(m > 0.5, 0); cp.fuse(lambda x: x * x + 1)(v)
    cp.random.rand(10**6); cp.random.randn(10**6); cp.random.randint(0, 1000, 10**6)
    cp.random.default_rng(0).random(10**6); cp.random.permutation(10**6)
    ndi.gaussian_filter(m, 2); ndi.sobel(m); ndi.uniform_filter(t, 3); ndi.zoom(s, 2)
    ndi.rotate(s, 30)
    ndi.convolve(m, k); ndi.median_filter(s, 3); signal.fftconvolve(s, s); csr @ m; csr.T.tocsr()
    """.replace("\n", ";").split(";")
    if line.strip()
]
