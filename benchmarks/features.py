"""What the dry run, the profiler and the analyses cost."""

import statistics

from harness import beside_small, costs, execute, row, write

TIMER = """
    import contextlib, time
    def fastest(work, count, around=contextlib.nullcontext, rounds=5):
        def once():
            with around():
                start = time.perf_counter()
                for _ in range(count):
                    work()
                return (time.perf_counter() - start) / count
        return min(once() for _ in range(rounds))
"""


def results(source):
    write("timer.py", TIMER)
    return execute([write("script.py", source)])


def dry_run():
    start = "from pytest_devmem.card.start import start_dry_run; start_dry_run()"
    pairs = (
        costs({"plain": ["-c", "import cupy"], "ours": ["-c", f"{start}; import cupy"]})
        for _ in range(5)
    )
    added = statistics.median(pair["ours"] - pair["plain"] for pair in pairs)
    row("dry run: start-up, beyond importing CuPy", added, 0.3, " s")
    small, large, profiled, huge = results(f"""
        {start}
        import cupy as cp, pytest_devmem, time
        from timer import fastest
        dm, x, y = pytest_devmem.Devmem(), cp.ones(256, "f4"), cp.ones(8 << 30, "f4")
        ways = ((x, dm.measure), (y, dm.measure), (x, dm.profile))
        turns = [[fastest(lambda: a + a, 5000, way, 1) for a, way in ways] for _ in range(15)]
        huge = fastest(lambda: cp.ones(8 << 30, "f4") * 2, 1, dm.measure, rounds=1)
        print("RESULT", *map(min, zip(*turns)), huge)
    """).results
    row("dry run: ops a second", 1 / small, 30_000, "", at_least=True)
    row("dry run: an op on 32 GiB, against 1 KiB", large / small, 1.1)
    row("dry run: a peak of 64 GiB", huge, 1, " s")
    row("profiler: a simulated CuPy op, against a plain window", profiled / small, 1.25)


def profiler():
    plain, profiled = results("""
        import contextlib, numpy as np, pytest_devmem
        from timer import fastest
        x = np.ones(16)
        def turns(around):
            return fastest(lambda: x + x, 50_000, around, 40)
        print("RESULT", turns(contextlib.nullcontext), turns(pytest_devmem.Devmem().profile))
    """).results
    row(
        "profiler: added to a small NumPy op",
        (profiled - plain) * 1e6,
        1,
        " µs",
        f"the op takes {plain * 1e6:.2f} µs",
    )
    resident = results("""
        import numpy as np, pytest_devmem
        x = np.ones(16)
        with pytest_devmem.Devmem().profile() as p:
            for _ in range(10**7):
                x + x
        assert p.thinned and p.ops["add"].occurrences == 10**7 and p.peak == x.nbytes
    """).resident
    row("profiler: ten million ops, the whole process", resident / 1e6, 200, " MB")


def analysis():
    script = write(
        "analysis.py",
        """
        import numpy as np, pytest_devmem, random, sys, time
        def work(count):
            live = [np.zeros(9) for _ in range(50)]
            for _ in range(count // 2):
                index, other = random.randrange(50), random.choice(live)
                raw = np.zeros(random.randrange(2, 2000))
                live[index] = np.concatenate([raw, other[:1]])
        random.seed(0)
        with pytest_devmem.Devmem().profile(max_events=10**7) as p:
            work(int(sys.argv[1]))
        times = []
        for analyse in (p.trace, lambda: p.advice, lambda: p.plan(p.peak // 2), p.floor):
            start = time.process_time()
            analyse()
            times.append(time.process_time() - start)
        print("RESULT", *times)
        """,
    )
    runs = [execute([script, "100000"]).results for _ in range(5)]
    intervals, *each = map(statistics.median, zip(*runs, strict=True))
    for name, taken in zip(("advice", "a plan", "the floor"), each, strict=True):
        row(f"{name} for 100,000 buffers, with their intervals", intervals + taken, 2, " s")
    row("all three", intervals + sum(each), 2, " s")
    many, few = beside_small([script, "1000000"], [script, "100000"])
    seconds = statistics.mean(sum(run.results) for run in few)
    row("all three for ten times as many", sum(many.results) / seconds, 13)
