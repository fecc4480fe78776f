"""What the plugin costs a test suite."""

import shutil
import subprocess
from pathlib import Path

from harness import FOLDER, best, execute, pytest, ratios, row, write

OURS, MEMRAY = ["-pdevmem", "--devmem-report"], ["-pmemray", "--memray"]
TRACEMALLOC = ["-X", "tracemalloc"]
LOOP = """
    import time
    def fastest(make, count, rounds=3):
        def once():
            start = time.perf_counter()
            for _ in range(count):
                make(256)
            return time.perf_counter() - start
        return min(once() for _ in range(rounds))
"""


def trivial(count):
    source = f"import pytest\n@pytest.mark.parametrize('n', range({count}))\ndef test_it(n): pass"
    return write(f"test_trivial_{count}.py", source)


def unused():
    tests = trivial(2000)
    variants = {"plain": [], "ours": ["-pdevmem"], "pytest-memray": ["-pmemray"]}
    times = best({name: pytest(tests, *flags) for name, flags in variants.items()}, 9)
    row(
        "installed, unused",
        times["ours"] / times["plain"],
        1.02,
        peers=ratios(times, "pytest-memray"),
    )


def report():
    tests = trivial(2000)
    times = best({"plain": pytest(tests), "ours": pytest(tests, *OURS)}, 9)
    times |= best({"pytest-memray": pytest(tests, *MEMRAY)}, 1)
    work = "2,000 trivial tests with `--devmem-report`"
    row(work, times["ours"] / times["plain"], 1.10, peers=ratios(times, "pytest-memray"))


def numpy_empty():
    write("loop.py", LOOP)
    source = "import loop, numpy\ndef test_it(): print('RESULT', loop.fastest(numpy.empty, 10**6))"
    tests = pytest(write("test_empty.py", source), "-s")
    times = best({"plain": tests, "ours": [*tests, *OURS]}, 4)
    times |= best({"pytest-memray": [*tests, *MEMRAY], "tracemalloc": [*TRACEMALLOC, *tests]}, 1)
    work = "10^6 `np.empty(256)`, sites and ops on, the loop alone"
    row(
        work,
        times["ours"] / times["plain"],
        1.3,
        peers=ratios(times, "pytest-memray", "tracemalloc"),
    )

    source = "import loop, numpy\ndef test_it(): loop.fastest(numpy.empty, 10**6, 1)"
    tests = pytest(write("test_empty_once.py", source))
    variants = {"plain": tests, "ours": [*tests, *OURS], "pytest-memray": [*tests, *MEMRAY]}
    times = best(variants, 5) | best({"tracemalloc": [*TRACEMALLOC, *tests]}, 1)
    work = "the same, as a whole pytest run"
    row(
        work,
        times["ours"] / times["plain"],
        1.3,
        peers=ratios(times, "pytest-memray", "tracemalloc"),
    )


def cupy_empty():
    write("loop.py", LOOP)
    script = write(
        "cupy_empty.py",
        """
        import contextlib, sys, loop
        from pytest_devmem import Backend, Devmem
        from pytest_devmem.core.backend import Settings
        from pytest_devmem.core.tracking import tracker
        from pytest_devmem.dry_run.start import start_dry_run
        if sys.argv[1] != "ours":
            tracker.known["numpy"] = Backend()  # so that no backend starts, and the pool is bare
        start_dry_run()
        import cupy
        class Hook(cupy.cuda.MemoryHook):
            name, live = "peak", 0
            def malloc_postprocess(self, mem_size, **_): self.live += mem_size
            def free_postprocess(self, mem_size, **_): self.live -= mem_size
        tracker.configure(Settings(bfc=True))
        with {"plain": contextlib.nullcontext, "ours": Devmem().measure, "MemoryHook": Hook}[sys.argv[1]]():
            print("RESULT", loop.fastest(cupy.empty, 200_000))
        """,
    )
    times = best({name: [script, name] for name in ("plain", "ours", "MemoryHook")}, 3)
    work = "`cp.empty(256)` on the BFC, sites and ops on, against the bare pool"
    row(work, times["ours"] / times["plain"], 1.0, peers=ratios(times, "MemoryHook"))


def flat():
    write("loop.py", LOOP)
    script = write(
        "flat.py",
        """
        import sys, loop, numpy, pytest_devmem
        def deep(frames):
            return deep(frames - 1) if frames else loop.fastest(numpy.empty, 300_000)
        with pytest_devmem.Devmem().measure():
            live = [numpy.empty(1) for _ in range(int(sys.argv[1]))]
            print("RESULT", deep(int(sys.argv[2])))
        """,
    )
    sizes = {"plain": ("1000", "0"), "many": ("1000000", "0"), "deep": ("1000", "200")}
    times = best({name: [script, *arguments] for name, arguments in sizes.items()}, 3)
    row("an allocation with 10^6 live blocks, against 10^3", times["many"] / times["plain"], 1.1)
    row("an allocation 200 frames deep, against 0", times["deep"] / times["plain"], 1.1)


def bfc():
    here = Path(__file__).parent
    native = here.parent / "pytest_devmem" / "_native"
    sources = [
        here / "bfc.cpp",
        *(native / f"{n}.cpp" for n in ("bfc", "chunk_pool", "pool_report")),
    ]
    program = FOLDER / "bfc"
    subprocess.check_call(
        ["c++", "-std=c++17", "-O3", "-flto", f"-I{native}", *sources, "-o", program]
    )
    for live, target in ((1000, 1.5), (100_000, 0.5)):
        ours, glibc = map(float, subprocess.check_output([program, str(live)]).split())
        work = f"the BFC alone, {live:,} live chunks, against glibc's malloc"
        row(work, ours / glibc, target, peers=f"{ours:.0f} ns against {glibc:.0f} ns")


def real_suite():
    tests = pytest("--pyargs", "pywt")
    times = best({"plain": tests, "ours": [*tests, *OURS]}, 3)
    times |= best({"pytest-memray": [*tests, *MEMRAY]}, 1)
    work = "`pytest --pyargs pywt --devmem-report`"
    row(work, times["ours"] / times["plain"], 1.05, peers=ratios(times, "pytest-memray"))


def many_tests():
    from playwright.sync_api import sync_playwright

    def cost(count):
        source = f"""
            import numpy as np, pytest
            @pytest.mark.parametrize("n", range({count}))
            @pytest.mark.max_peak("1 GiB")
            def test_it(n):
                x = np.ones(n + 1)
                np.concatenate([x * x, np.sqrt(x)]).sum()
        """
        flags = ["--devmem-json=r.json", "--devmem-html=r.html", "--devmem-save"]
        return execute(pytest(write(f"test_many_{count}.py", source), *OURS, *flags))[:2]

    few, many = cost(2000), cost(20_000)
    row("20,000 tests with every report, against 2,000: time", many[0] / few[0], 10)
    row("the same: memory", many[1] / few[1], 10)
    row("their HTML page", (FOLDER / "r.html").stat().st_size / 1e6, 15, " MB")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto((FOLDER / "r.html").as_uri())
        page.fill("#filter", "19999")
        page.wait_for_selector("text=1 of 1 shown")
        row("that page loaded and filtered", page.evaluate("performance.now()") / 1000, 2, " s")
