"""What the plugin costs a test suite."""

import statistics
import subprocess
from pathlib import Path

from harness import FOLDER, beside_small, execute, overhead_row, peers, pytest, ratio, row, write

OURS = ["-pdevmem", "--devmem-report"]
TRACEMALLOC = ["-X", "tracemalloc"]
LOOP = """
    import time
    def cost(make, count):
        start = time.process_time()
        for _ in range(count):
            make(256)
        return time.process_time() - start
"""


def trivial(count):
    source = f"import pytest\n@pytest.mark.parametrize('n', range({count}))\ndef test_it(n): pass"
    return write(f"test_trivial_{count}.py", source)


def unused():
    tests = pytest(trivial(2000))
    execute([*tests, *OURS])  # compiles the bytecode
    beside = peers(tests, {"pytest-memray": [*tests, "-pmemray"]}, 3)
    row("installed, unused", ratio(tests, [*tests, "-pdevmem"], 7), 1.02, beside=beside)


def beside_peers(work, tests, target, rounds=5):
    overhead_row(work, tests, target, rounds, others={"tracemalloc": [*TRACEMALLOC, *tests]})


def report():
    beside_peers("2,000 trivial tests with `--devmem-report`", pytest(trivial(2000)), 1.10, 7)


def small_tests():
    source = """
        import numpy as np, pytest
        @pytest.mark.parametrize("n", range(2000))
        def test_it(n):
            x = np.arange(n + 10.0)
            y = np.sqrt(x * x + 1)
            assert np.concatenate([x, y]).max() >= n
    """
    tests = pytest(write("test_small.py", source))
    execute([*tests, "-pdevmem", "--devmem-save"])
    steps = {"report": 1.2, "compare": 1.25, "html": 1.5, "advise": 2}
    page = ["--devmem-compare", "--devmem-html=small.html"]
    flags = [["--devmem-report"], page[:1], page, [*page, "--devmem-advise"]]
    for (name, target), chosen in zip(steps.items(), flags, strict=True):
        found = ratio(tests, [*tests, "-pdevmem", *chosen])
        row(f"2,000 small NumPy tests, {name}: `{' '.join(chosen)}`", found, target)


def numpy_empty():
    write("loop.py", LOOP)
    source = "import loop, numpy\ndef test_it(): loop.cost(numpy.empty, 10**6)"
    tests = pytest(write("test_empty.py", source))
    beside_peers("10^6 `np.empty(256)`, sites and ops on: the pytest run", tests, 1.3)
    # Longer, so that the two processes' loops overlap whatever their start-up takes.
    source = "import loop, numpy\ndef test_it(): print('RESULT', loop.cost(numpy.empty, 5 * 10**6))"
    beside_peers("the same: the loop alone", pytest(write("test_loop.py", source), "-s"), 1.3, 7)


def cupy_empty():
    write("loop.py", LOOP)
    script = write(
        "cupy_empty.py",
        """
        import contextlib, sys, loop
        from pytest_devmem import Backend, Devmem
        from pytest_devmem.measure.backend import Settings
        from pytest_devmem.measure.registry import registry
        from pytest_devmem.card.start import start_dry_run
        if sys.argv[1] != "ours":
            registry.known["numpy"] = Backend()  # so that no backend starts, and the pool is bare
        start_dry_run()
        import cupy
        class Hook(cupy.cuda.MemoryHook):
            name, live = "peak", 0
            def malloc_postprocess(self, mem_size, **_): self.live += mem_size
            def free_postprocess(self, mem_size, **_): self.live -= mem_size
        registry.configure(Settings(bfc=True))
        with {"plain": contextlib.nullcontext, "ours": Devmem().measure, "MemoryHook": Hook}[sys.argv[1]]():
            print("RESULT", loop.cost(cupy.empty, 2 * 10**6))
        """,
    )
    plain = [script, "plain"]
    beside = peers(plain, {"MemoryHook": [script, "MemoryHook"]})
    work = "`cp.empty(256)` on the BFC, sites and ops on, against the bare pool"
    row(work, ratio(plain, [script, "ours"]), 1.0, beside=beside)


def flat():
    write("loop.py", LOOP)
    script = write(
        "flat.py",
        """
        import sys, loop, numpy, pytest_devmem
        def deep(frames):
            return deep(frames - 1) if frames else loop.cost(numpy.empty, 10**7)
        with pytest_devmem.Devmem().measure():
            live = [numpy.empty(1) for _ in range(int(sys.argv[1]))]
            print("RESULT", deep(int(sys.argv[2])))
        """,
    )
    plain, many, deep = [script, "1000", "0"], [script, "1000000", "0"], [script, "1000", "200"]
    row("an allocation with 10^6 live blocks, against 10^3", ratio(plain, many, 3), 1.1)
    row("an allocation 200 frames deep, against 0", ratio(plain, deep, 3), 1.1)


def bfc():
    here = Path(__file__).parent
    native = here.parent / "pytest_devmem" / "_native"
    sources = [here / "bfc.cpp", *(native / "pool").glob("*.cpp")]
    program = FOLDER / "bfc"
    subprocess.check_call(
        ["c++", "-std=c++17", "-O3", "-flto", f"-I{native}", *sources, "-o", program]
    )
    for live, target in ((1000, 1.5), (100_000, 0.5)):
        ours, glibc = map(float, subprocess.check_output([program, str(live)]).split())
        work = f"the BFC alone, {live:,} live chunks, against glibc's malloc"
        row(work, ours / glibc, target, beside=f"{ours:.0f} ns against {glibc:.0f} ns")


def many_tests():
    def suite(count):
        source = f"""
            import numpy as np, pytest
            @pytest.mark.parametrize("n", range({count}))
            @pytest.mark.max_peak("1 GiB")
            def test_it(n):
                x = np.ones(n + 1)
                np.concatenate([x * x, np.sqrt(x)]).sum()
        """
        flags = [f"--devmem-json={count}.json", f"--devmem-html={count}.html", "--devmem-save"]
        flags += [f"--devmem-baseline=baseline-{count}.json"]
        return pytest(write(f"test_many_{count}.py", source), *OURS, *flags)

    many, few = beside_small(suite(20_000), suite(2000))
    seconds = statistics.mean(run.cpu_seconds for run in few)
    row("20,000 tests with every report, against 2,000: time", many.cpu_seconds / seconds, 10)
    row("the same: memory", many.resident / few[0].resident, 10)


def baselines():
    def suite(count):
        source = f"""
            import cupy as cp, pytest
            @pytest.mark.parametrize("n", range({count}))
            def test_it(n): assert float((cp.ones(n + 1) * 2)[0]) == 2
        """
        flags = ["-pdevmem", "--devmem-dry-run", f"--devmem-baseline=guards-{count}.json"]
        return pytest(write(f"test_guarded_{count}.py", source), *flags)

    large = small = 0
    for flag in ("--devmem-save", "--devmem-strict-compare"):
        many, few = beside_small([*suite(20_000), flag], [*suite(2000), flag])
        large += many.cpu_seconds
        small += statistics.mean(run.cpu_seconds for run in few)
    row("saving and comparing 20,000 tests in a dry run, against 2,000", large / small, 11)
