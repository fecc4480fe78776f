"""The cheaper ways to measure must give the figures of the full one."""

SUITE = """
    import threading
    kept = []

    def test_nothing(): pass
    def test_views_only(shared): shared[::2].T
    @pytest.fixture
    def shared(): return np.ones(1000)

    def test_temporaries():
        x = np.ones(MiB, "u1")
        (x + x).sum()
    def test_small_blocks_outweigh_a_large_one():
        large = np.empty(3 * MiB, "u1")
        small = [np.empty(MiB, "u1") for _ in range(2)], np.zeros(2 * MiB, "u1")
    def test_tie():
        def later(): return np.empty(4 * MiB, "u1")
        first = np.empty(4 * MiB, "u1")
        second = later()
    def test_leak():
        scratch = np.empty(8 * MiB, "u1")
        kept.append(np.empty(MiB, "u1"))
    def test_thread():
        thread = threading.Thread(target=np.ones, args=(10 * MiB, "u1"))
        thread.start(), thread.join()
    def test_library_function(): np.pad(np.empty(5 * MiB, "u1"), MiB)
    def test_block(devmem):
        with devmem.max_peak("20 MiB"):
            np.empty(13 * MiB, "u1")
"""


def table(result):
    assert result.ret == 0, result.out
    return result.out.partition(" devmem report ")[2].partition("\ndevmem: wrote")[0].splitlines()


def test_the_table_alone_and_without_op_hooks(run):
    full = table(run(SUITE, "--devmem-report", "--devmem-json=report.json"))
    alone = table(run(None, "--devmem-report"))
    assert alone[: len(full)] == full
    assert any(line.startswith("top ops") for line in full)
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in full if line}
    assert rows["test_leak"].startswith("9.00 MiB - - 1.00 MiB 2 ")

    unhooked = table(run(None, "--devmem-report", "--no-devmem-op-hooks"))
    assert not any(line.startswith("top ops") for line in unhooked)
    of_tests = [line for line in full if "test_" in line]
    assert [line for line in unhooked if "test_" in line] == of_tests
