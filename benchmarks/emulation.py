"""What the emulator costs: its speed beside NumPy and SciPy, its compile times and its memory."""

import statistics

from harness import ENVIRONMENT, FOLDER, execute, row, write

from pytest_devmem.compute.cache import FOLDER_VARIABLE

START = """
    from pytest_devmem.compute.start import start_emulation
    start_emulation(limit=1 << 30)
    import statistics, time, numpy as np, cupy as cp, cupyx.scipy.ndimage
    def seconds(work, *arguments):
        start = time.thread_time()
        work(*arguments)
        return time.thread_time() - start
"""

# The work, on the arrays `a` and `b` of 2**20 items, and the most times its peer's time it may take.
# The add has a given output, since NumPy would otherwise spend most of its time on page faults.
WORK = {
    "an add, against NumPy": ("np.add(a, b, out=out)", 8),
    "a boolean mask, against NumPy": ("a[a > 0.5]", 5),
    "a Gaussian filter of sigma 2, against SciPy": ("ndimage.gaussian_filter(a, 2)", 5),
}

# The kinds of kernel that a suite of array code compiles. Each is timed from its source to loaded
# code, through the same calls whether or not the cache has it.
KERNELS = """
    from pytest_devmem.compute.builder import Builder
    from pytest_devmem.compute.kernels.compiler import Compiled
    from pytest_devmem.compute.kernels.module import Module
    times, compile_source = [], Builder.compile
    def timed(builder, source):
        def load():
            translation = builder.translate(compile_source(builder, source).text)
            Module(Compiled(translation.code, translation.info))
        times.append(seconds(load))
        return compile_source(builder, source)
    Builder.compile = timed
    ndimage = cupyx.scipy.ndimage
    for dtype in "float32", "float64", "int32":
        a = cp.arange(4096, dtype=dtype).reshape(64, 64)
        a + a, a.T * a, cp.exp(a), cp.where(a > 9, a, 0), a.astype("float16"), a * 1j
        a.sum(0), a.argmax(1), a.var(), a.cumsum(1), a[a > 5], a[cp.arange(3)], cp.pad(a, 1)
        ndimage.gaussian_filter(a, 1), ndimage.maximum_filter(a, 3), ndimage.label(a > 5)
    print("RESULT", *times)
"""


def _run(source, cache):
    ENVIRONMENT[FOLDER_VARIABLE] = str(FOLDER / cache)
    return execute([write("script.py", START + source)])


def speed():
    """The two take turns, so that both meet the same load on the machine."""
    for work, (expression, target) in WORK.items():
        for dtype in "float32", "float64":
            ratio, ours = _run(
                f"""
    import scipy.ndimage
    work = lambda ndimage, a, b, out: {expression}
    host = np.random.default_rng(0).random((3, 1024, 1024), "{dtype}")
    ways = (scipy.ndimage, *host), (cupyx.scipy.ndimage, *map(cp.asarray, host))
    np.testing.assert_allclose(work(*ways[1]).get(), work(*ways[0]), rtol=1e-5)
    turns = [[min(seconds(work, *way) for _ in range(3)) for way in ways] for _ in range(7)]
    print("RESULT", statistics.median(b / a for a, b in turns), statistics.median(b for _, b in turns))
            """,
                "speed",
            ).results
            row(f"emulator: {work}, {dtype}", ratio, target, beside=f"{ours * 1000:.0f} ms")


def launches():
    """Real tests launch many small kernels, so the cost of a launch matters most."""
    tiny, rows = _run(
        """
    import pytest_devmem
    def adds(a):
        for _ in range(5000):
            a + a
    def copies(count):
        batch, row = cp.zeros((300_000, 1024), "f4"), cp.ones(100, "f4")
        for index in range(count):
            batch[index, :100] = row
    host, ours = np.ones(16, "f4"), cp.ones(16, "f4")
    adds(ours), copies(1)
    plain = min(seconds(adds, host) for _ in range(9))
    with pytest_devmem.Devmem().measure():
        tiny = min(seconds(adds, ours) for _ in range(9)) / plain
        rows = statistics.median(seconds(copies, 8000) / seconds(copies, 2000) for _ in range(5))
    print("RESULT", tiny, rows)
        """,
        "speed",
    ).results
    row("emulator: a tiny add, against NumPy", tiny, 25)
    row("emulator: 8,000 row copies into an array over the limit, against 2,000", rows, 4.5)


def compilation():
    cold, warm = (_run(KERNELS, "compilation").results for _ in range(2))
    beside = f"{len(cold)} kernels, mean {statistics.mean(cold):.2f} s, slowest {max(cold):.2f} s"
    row("emulator: a median kernel, compiled", statistics.median(cold), 0.15, " s", beside)
    row("emulator: a median kernel, from the disk cache", statistics.median(warm) * 1000, 5, " ms")


def memory():
    """Three arrays are alive at the peak. A first run fills the cache, so the compiler is left out."""
    _, small, large = (
        _run(
            f"""
    a = cp.ones({size} // 4, "float32")
    b = a + a
    for _ in range(3):
        assert (a * b).max() == 2
        """,
            "memory",
        ).resident
        for size in (1 << 20, 1 << 20, 129 << 20)
    )
    beside = f"and {(small >> 20) - 3} MiB for Python, CuPy and LLVM"
    row(
        "emulator: resident memory, against its arrays",
        (large - small) / (3 << 27),
        1.2,
        beside=beside,
    )
