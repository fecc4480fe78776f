"""How close our peak on the host comes to memray's, which counts every call of malloc."""

from harness import execute, row, write

CALLS = {
    "`np.fft.rfft` of 2,000,003 points": "np.fft.rfft(v)",
    "`ndimage.median_filter`, size 37": "ndimage.median_filter(M[:60, :60], size=37)",
    "unpickling an array": "pickle.loads(blob)",
    "`np.linalg.solve`": "np.linalg.solve(M, M[0])",
    "`np.linalg.svd`": "np.linalg.svd(M[:500])",
    "a stable `np.argsort`": "np.argsort(v, kind='stable')",
    "`np.unique` of integers": "np.unique(frame.k.values)",
    "`splu`": "linalg.splu(S)",
    "`Delaunay`": "spatial.Delaunay(X[:, :2])",
    "`cKDTree`": "spatial.cKDTree(X).query(X[:2000], 5)",
    "pandas: a grouped median": "frame.groupby('k').v.median()",
    "pandas: `merge`": "frame.merge(frame[:50_000], on='k')",
    "pandas: `read_csv`": "pd.read_csv(io.BytesIO(csv))",
    "pandas: `nunique`": "frame.v.nunique()",
    "scikit-learn: `KMeans`": "cluster.KMeans(8, max_iter=5, random_state=0).fit(X)",
    "scikit-learn: a decision tree": "tree.DecisionTreeRegressor().fit(X, X[:, 3])",
    "scikit-learn: liblinear": "linear_model.LogisticRegression(solver='liblinear').fit(X, y)",
    "scikit-learn: `SVC`": "svm.SVC().fit(X[:3000], y[:3000])",
}
DATA = f"""
import io, pickle, numpy as np, pandas as pd
from scipy import ndimage, sparse, spatial
from scipy.sparse import linalg
from sklearn import cluster, linear_model, svm, tree

random = np.random.default_rng(0)
M, v, X = random.random((1000, 1000)), random.random(2_000_003), random.random((20_000, 16))
y, blob = X[:, 0] > X[:, 1], pickle.dumps(np.ones(2**20))
S = sparse.diags([1.0, -4, 1, 1, 1], [-1, 0, 1, -150, 150], shape=(22_500, 22_500)).tocsc()
frame = pd.DataFrame({{"k": random.integers(0, 10**5, 10**6), "v": random.random(10**6)}})
csv = frame[:200_000].to_csv().encode()
peaks = []
calls = [{", ".join(f"lambda: {call}" for call in CALLS.values())}]
"""
OURS = """
from pytest_devmem import Devmem
for call in calls:
    with Devmem().measure() as m:
        call()
    peaks.append(m.peak)
"""
# memray gets a first call that does not count, since it would see what libraries set up once.
THEIRS = """
import memray
for call in calls:
    call()
    with memray.Tracker(destination=memray.FileDestination("memray.bin", overwrite=True)):
        call()
    records = memray.FileReader("memray.bin").get_high_watermark_allocation_records()
    peaks.append(sum(each.size for each in records))
"""


def native_memory():
    scripts = (DATA + text + "print('RESULT', *peaks)" for text in (OURS, THEIRS))
    ours, theirs = (execute([write("peaks.py", script)]).results for script in scripts)
    for work, found, expected in zip(CALLS, ours, theirs, strict=True):
        beside = f"{found / 2**20:.1f} MiB against {expected / 2**20:.1f} MiB"
        row(work, 100 * abs(found / expected - 1), 5, "%", beside)
