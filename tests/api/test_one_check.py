"""Markers, blocks, growth checks and baselines see the same memory, and give the same cautions."""

RECORDS = """
    from pytest_devmem import Backend, External, ExternalBlock, Location
    LIVE, ALL = set(), []

    def allocate(size):
        ALL.append(ExternalBlock(Location(__file__, 1), "allocate", size))
        LIVE.add(len(ALL) - 1)
        return len(ALL) - 1

    class Records(Backend):
        module = "json"
        def start(self): pass
        def watch(self):
            first = len(ALL)
            def report():
                kept = tuple(ALL[number] for number in LIVE if number >= first)
                size = sum(block.bytes for block in kept)
                return [External("CPU:0", size, size, len(kept), kept, kept)]
            return report

    def pytest_devmem_backends(): return [Records()]
"""


def test_a_growth_check_sees_a_backends_own_records(run, pytester):
    pytester.makeconftest(RECORDS)
    run("""
        import conftest
        def test_failed_every_call_keeps(devmem):  # says: grew by 500 MiB over 5 calls
            devmem.assert_no_growth(lambda: conftest.allocate(100 * MiB))
        def test_passed_each_call_frees_the_last(devmem):
            def step():
                conftest.LIVE.clear()
                conftest.allocate(100 * MiB)
            devmem.assert_no_growth(step)
    """).assert_named_outcomes()


def test_every_kind_of_check_warns_that_it_saw_nothing(run):
    source = """
        @pytest.mark.max_peak(9)
        def test_failed_marker(): pass  # says: max_peak saw no allocation
        def test_failed_block(devmem):  # says: max_peak saw no allocation
            with devmem.max_peak(9): pass
        def test_failed_law(devmem):  # says: scaling saw no allocation
            devmem.assert_scaling(lambda n: None, [1, 2])
        def test_failed_fit(devmem):  # says: largest_fit saw no allocation
            devmem.largest_fit(lambda n: None, within=9, high=4)
    """
    run(source, "-Werror::pytest_devmem.DevmemWarning").assert_named_outcomes()


def test_a_broken_law_names_the_cycle_that_holds_its_memory(run):
    run("""
        def square(n):
            cycle = [np.empty(n * n, "u1")]
            cycle.append(cycle)
        def test_failed_it(devmem):  # says: was held by a reference cycle
            devmem.assert_scaling(square, [100, 1000])
    """).assert_named_outcomes()
