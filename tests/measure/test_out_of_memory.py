"""The note on a test that runs out of memory describes the moment of the refused request."""

import random

import pytest

from pytest_devmem.measure.explain import out_of_memory
from pytest_devmem.measure.registry import registry

SOURCE = """
    pytestmark = pytest.mark.max_peak("8 GiB")

    @pytest.fixture
    def x():
        cp.get_default_memory_pool().set_limit(size=6 * GiB)
        yield cp.empty(GiB, "u1")
        cp.get_default_memory_pool().set_limit(size=0)

    def test_temporaries(x):
        [cp.empty(4 * GiB, "u1"), cp.empty(2 * GiB, "u1")]

    def test_split_block():
        gone = cp.empty(5 * GiB, "u1")
        del gone
        kept = cp.empty(2 * GiB, "u1")
        cp.empty(4 * GiB, "u1")

    def test_host():
        with pytest.raises(MemoryError):
            cp.empty(9 * GiB, "u1")
        kept = np.empty(MiB, "u1")
        np.empty(2**60, "u1")
    """


def test_the_note(run):
    flags = "--devmem-gpu-memory=8GiB", "--devmem-allocator=native", "--tb=short"
    result = run(SOURCE, *flags, "--devmem-json=report.json", cupy=True)
    notes = {name: test["diagnosis"] for name, test in result.report().items()}
    assert all(note in result.out for note in notes.values())

    request, pool, card, cause, live, site, *_ = notes["test_split_block"].splitlines()
    assert request.startswith("a request for 4.00 GiB on GPU:0 failed at test_it.py:21  cp.empty(")
    assert pool == (
        "the pool held 5.00 GiB, of which 3.00 GiB was free; its largest free block was 3.00 GiB"
    )
    assert card == "the card had 3.00 GiB free outside the pool"
    assert cause.startswith("cause: fragmentation. 6.00 GiB was free in all")
    assert live == "2.00 GiB was live on GPU:0 at that moment:"
    assert "test_it.py:20  kept = " in site
    assert "gone" not in notes["test_split_block"]

    note = notes["test_temporaries"]
    assert "the pool's limit is 6.00 GiB" in note
    assert "5.00 GiB was live on GPU:0 at that moment:\n  4.00 GiB  80%  1 block" in note
    assert "1.00 GiB was allocated outside all windows" in note
    assert "fragmentation" not in note

    assert "was live on CPU:0 when the test ended:\n  1.00 MiB" in notes["test_host"]
    assert "request" not in notes["test_host"]


@pytest.mark.parametrize("seed", range(3))
def test_the_largest_free_block_is_the_largest_hole(cp, allocator, seed):
    generator, pool, before = random.Random(seed), cp.cuda.MemoryPool(), cp.cuda.get_allocator()
    sizes = [512 * generator.randint(1, 50_000) for _ in range(9)]
    pool.set_limit(size=sum(sizes))
    seen = []
    stop = out_of_memory.listen(lambda *news: seen.append(out_of_memory.describe(*news)))
    cp.cuda.set_allocator(pool.malloc)
    try:
        registry.configure(registry.settings)
        cp.empty(sum(sizes), "u1")
        blocks = [cp.empty(size, "u1") for size in sizes]
        del blocks[::2]
        with pytest.raises(MemoryError):
            cp.empty(max(sizes[::2]) + 1, "u1")
        # The trials have left every hole as it was.
        blocks += [cp.empty(size, "u1") for size in sizes[::2]]
    finally:
        stop()
        cp.cuda.set_allocator(before)
    (refusal,) = seen
    assert (refusal.free.in_pool, refusal.free.largest_in_pool) == (
        sum(sizes[::2]),
        max(sizes[::2]),
    )


def test_a_memory_hook_sees_no_trial(cp):
    class Counter(cp.cuda.MemoryHook):
        name, requests = "counter", 0

        def malloc_preprocess(self, **request):
            self.requests += 1

    pool, seen = cp.cuda.MemoryPool(), []
    pool.set_limit(size=4096)
    stop = out_of_memory.listen(lambda *news: seen.append(out_of_memory.describe(*news)))
    with cp.cuda.using_allocator(pool.malloc), Counter() as hook, pytest.raises(MemoryError):
        cp.empty(8192, "u1")
    stop()
    assert (hook.requests, seen[0].free.largest_in_pool) == (1, None)
