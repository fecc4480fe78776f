import json
import lzma
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from pytest_devmem import AddressSpace, BFCAllocator

MiB = 2**20
TRACES = sorted((Path(__file__).parents[1] / "data" / "bfc-traces").iterdir())
OPTIONS = ("memory_limit", "allow_growth", "garbage_collection", "fragmentation_fraction")


@pytest.mark.parametrize("path", TRACES, ids=lambda path: path.name.split(".")[0])
def test_repeats_every_step_of_tensorflow(path):
    head, *steps = map(json.loads, lzma.decompress(path.read_bytes()).splitlines())
    assert len(steps) == head["steps"]
    bfc = BFCAllocator(AddressSpace(head["device_capacity"]), **{k: head[k] for k in OPTIONS})
    live = {}
    for step in steps:
        if step["op"] == "free":
            bfc.deallocate(live.pop(step["id"]))
        elif step["op"] == "clear_stats":
            bfc.clear_stats()
        elif step.get("oom"):
            with pytest.raises(MemoryError):
                bfc.allocate(step["bytes"])
        elif step.get("null"):
            assert bfc.allocate(step["bytes"]) is None
        else:
            chunk = live[step["id"]] = bfc.allocate(step["bytes"])
            found = chunk.region, chunk.offset, chunk.size
            assert found == (step["region"], step["offset"], step["size"])
        stats = bfc.stats()
        assert [getattr(stats, name) for name in head["stats"]] == step["stats"]
    bfc.check_integrity()


def test_double_and_foreign_frees_are_errors():
    bfc, other = BFCAllocator(AddressSpace()), BFCAllocator(AddressSpace())
    stale = bfc.allocate(1000)
    bfc.deallocate(stale)
    same_place = bfc.allocate(1000)
    assert same_place.address == stale.address
    with pytest.raises(ValueError, match="double free"):
        bfc.deallocate(stale)
    with pytest.raises(ValueError, match="foreign free"):
        bfc.deallocate(other.allocate(1000))
    assert bfc.stats().bytes_in_use == 1024
    bfc.check_integrity()


def test_out_of_memory_shows_the_fragmentation():
    bfc = BFCAllocator(AddressSpace(), memory_limit=4 * MiB, allow_growth=False)
    chunks = [bfc.allocate(MiB) for _ in range(4)]
    bfc.deallocate(chunks[0])
    bfc.deallocate(chunks[2])
    assert bfc.stats().fragmentation == 0.5
    with pytest.raises(MemoryError) as caught:
        bfc.allocate(MiB + 1)
    message = str(caught.value)
    assert "1048577 B (rounded to 1048832 B): the largest free chunk is 1048576 B" in message
    assert "free in the pool: 2097152 B" in message
    assert message.endswith(("_" * 25 + "*" * 25) * 2)


@pytest.mark.parametrize("size", [2**62 + 1, 2**63, 2**64 - 1, 2**200])
def test_absurd_sizes_are_out_of_memory(size):
    with pytest.raises(MemoryError):
        BFCAllocator(AddressSpace()).allocate(size)


def test_bad_arguments():
    with pytest.raises(ValueError, match="negative"):
        BFCAllocator(AddressSpace()).allocate(-1)
    with pytest.raises(ValueError, match="fragmentation_fraction"):
        BFCAllocator(AddressSpace(), fragmentation_fraction=float("nan"))


def test_free_regions_go_back_to_the_address_space():
    space = AddressSpace(8 * MiB)
    bfc = BFCAllocator(space)
    bfc.deallocate(bfc.allocate(1))
    assert (space.used, bfc.release_free_regions(), space.used) == (2 * MiB, 2 * MiB, 0)


class AgainstAList(RuleBasedStateMachine):
    """The model keeps only the chunks in use, and finds the holes by looking at them all."""

    LIMIT = 8 * MiB

    def __init__(self):
        super().__init__()
        self.bfc = BFCAllocator(AddressSpace(), memory_limit=self.LIMIT, allow_growth=False)
        self.live = []

    def holes(self):
        edges = sorted((chunk.offset, chunk.offset + chunk.size) for chunk in self.live)
        starts = [0] + [end for _, end in edges]
        ends = [start for start, _ in edges] + [self.LIMIT]
        return [(end - start, start) for start, end in zip(starts, ends, strict=True)]

    @rule(size=st.sampled_from([256, 512]) | st.integers(1, 3000) | st.integers(1, 3 * MiB))
    def allocate(self, size):
        rounded = -(-size // 256) * 256
        best = min((hole for hole in self.holes() if hole[0] >= rounded), default=None)
        if best is None:
            with pytest.raises(MemoryError):
                self.bfc.allocate(size)
            return
        self.live.append(self.bfc.allocate(size))
        charged = rounded if best[0] >= 2 * rounded else best[0]
        assert (self.live[-1].offset, self.live[-1].size) == (best[1], charged)

    @precondition(lambda self: self.live)
    @rule(index=st.integers(0, 1000))
    def free(self, index):
        self.bfc.deallocate(self.live.pop(index % len(self.live)))

    @invariant()
    def is_whole(self):
        self.bfc.check_integrity()
        assert self.bfc.stats().bytes_in_use == sum(chunk.size for chunk in self.live)


TestAgainstAList = AgainstAList.TestCase
TestAgainstAList.settings = settings(max_examples=30, stateful_step_count=100)
