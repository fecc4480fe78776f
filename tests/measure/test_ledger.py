import gc
import os
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from pytest_devmem import Devmem, _native, track_block

MiB = 2**20


def line():
    return sys._getframe(1).f_lineno


def test_nested_windows_count_only_their_own_blocks(dm):
    old = np.empty(8 * MiB, "u1")
    with dm.measure() as outer:
        first = np.empty(1000, "u1")
        with dm.measure() as inner:
            del old, first
            kept = np.empty(300, "u1")
    assert (outer.peak, outer.retained, outer.total, outer.allocations) == (1000, 300, 1300, 2)
    assert (inner.peak, inner.retained, inner.basis) == (kept.nbytes, 300, "measured")


def test_sites_are_those_of_the_first_peak(dm):
    with dm.measure() as m:
        a, first = np.empty(100, "u1"), line()
        b, second = [np.empty(200, "u1"), np.empty(200, "u1")], line()
        del a, b
        np.empty(500, "u1")
    assert [(s.line, s.bytes, s.blocks) for s in m.sites] == [(second, 400, 2), (first, 100, 1)]
    assert m.sites[0].file == __file__


def test_a_handle_has_no_figures_until_its_block_ends(dm):
    with dm.measure() as m, pytest.raises(RuntimeError, match="not ended"):
        m.peak  # noqa: B018
    with pytest.raises(AttributeError):
        m.result.usages = ()


def test_new_code_at_the_address_of_dead_code_has_its_own_site(dm):
    for number in range(50):
        with dm.measure() as window:
            exec(compile("np.empty(8)", f"generated{number}.py", "exec"), {"np": np})
        assert [site.file for site in window.sites] == [f"generated{number}.py"]


def test_a_librarys_generator_is_charged_to_the_line_that_resumes_it(dm):
    library = {"np": np}
    source = "def blocks():\n    yield np.empty(1)\n    yield np.empty(2)"
    exec(compile(source, f"{np.__path__[0]}/generated.py", "exec"), library)
    blocks = library["blocks"]()
    with dm.measure() as window:
        kept = [next(blocks)]
        kept += [next(blocks)]
    assert [(site.bytes, site.source) for site in window.sites] == [
        (16, "kept += [next(blocks)]"),
        (8, "kept = [next(blocks)]"),
    ]


def test_it_keeps_no_frame_array_or_code_alive(dm):
    namespace = {"np": np}
    exec("def make():\n    array = np.ones(9)\n    return array", namespace)
    with dm.measure() as m:
        array = namespace["make"]()
        references = weakref.ref(array), weakref.ref(namespace.pop("make").__code__)
        del array
        assert [reference() for reference in references] == [None, None]
    assert m.peak >= 72


@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="the sanitizer keeps freed memory")
def test_its_memory_does_not_grow_with_allocations(dm):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    with dm.measure() as m:
        before = resident()
        for n in range(500_000):
            np.empty((n % 700, n // 700 % 7))
        assert resident() - before < 8 * MiB
    assert m.allocations == 500_000


def test_sixteen_threads_while_windows_open_and_close(dm):
    barrier = threading.Barrier(16)

    def work():
        held = np.empty(MiB, "u1")
        barrier.wait()
        for _ in range(2000):
            np.empty(10, "u1")
        barrier.wait()
        del held

    threads = [threading.Thread(target=work) for _ in range(16)]
    with dm.measure() as m:
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            with dm.profile(), dm.measure() as inner:
                pass
            assert inner.retained <= inner.peak <= inner.total
    assert (m.allocations, m.total, m.retained) == (16 * 2001, 16 * (MiB + 20_000), 0)
    assert 16 * MiB + 10 <= m.peak <= 16 * (MiB + 10)


def test_the_collector_may_free_inside_an_allocation(dm):
    thresholds = gc.get_threshold()
    gc.set_threshold(1)
    try:
        with dm.measure() as m:
            for _ in range(500):
                cycle = [np.zeros_like([1.0] * 10)]
                cycle.append(cycle)
            del cycle
            gc.collect()
    finally:
        gc.set_threshold(*thresholds)
    assert m.retained == 0
    assert m.allocations >= 500


def test_nesting_has_a_limit(dm):
    windows = [dm.measure().__enter__() for _ in range(1000)]
    try:
        with pytest.raises(ValueError, match="1,000 windows"):
            dm.measure().__enter__()
    finally:
        for window in windows:
            window.__exit__(None, None, None)


class AgainstAModel(RuleBasedStateMachine):
    """The model copies the live set at every new peak."""

    def __init__(self):
        super().__init__()
        self.blocks, self.windows, self.count = {}, [], 0

    @rule(size=st.integers(1, 2000), gpu=st.booleans(), site=st.booleans())
    def allocate(self, size, gpu, site):
        device = "GPU:1" if gpu else "CPU:0"
        if site:
            block, at = track_block(size, device), line()
        else:
            block, at = track_block(size, device), line()
        self.count += 1
        self.blocks[self.count] = block
        for _, model in self.windows:
            usage = model.setdefault(device, {"live": {}, "at_peak": [], "total": 0})
            usage["live"][self.count] = (at, -(-size // 512) * 512 if gpu else size)
            usage["total"] += usage["live"][self.count][1]
            if sum(s for _, s in usage["live"].values()) > sum(s for _, s in usage["at_peak"]):
                usage["at_peak"] = list(usage["live"].values())

    @precondition(lambda self: self.blocks)
    @rule(index=st.integers(0, 99))
    def free(self, index):
        key = list(self.blocks)[index % len(self.blocks)]
        self.blocks.pop(key).release()
        for _, model in self.windows:
            for usage in model.values():
                usage["live"].pop(key, None)

    @rule()
    def open(self):
        self.windows.append((Devmem().measure().__enter__(), {}))

    @precondition(lambda self: self.windows)
    @rule(index=st.integers(0, 99))
    def close(self, index):
        window, model = self.windows.pop(index % len(self.windows))
        window.__exit__(None, None, None)
        for device, usage in model.items():
            found, sites = window.on(device), {}
            for at, size in usage["at_peak"]:
                sites[at] = sites.get(at, 0) + size
            assert {site.line: site.bytes for site in found.sites} == sites
            assert (found.peak, found.total) == (sum(sites.values()), usage["total"])
            assert found.retained == sum(size for _, size in usage["live"].values())

    def teardown(self):
        while self.windows:
            self.close(0)
        self.blocks.clear()


TestAgainstAModel = AgainstAModel.TestCase
TestAgainstAModel.settings = settings(max_examples=40, stateful_step_count=60)


def test_a_gpu_address_leads_to_the_newest_live_block_that_holds_it():
    def owner():
        found = _native.gpu_block_at(2**50 + 600)
        return found and found[1:]

    outer = _native.Booking(1, 2**50, 4096)
    assert owner() == owner() == (2**50, 4096)
    inner, other = (_native.Booking(1, 2**50 + at, 512) for at in (512, 8192))
    assert owner() == (2**50 + 512, 512)
    inner.release()
    assert owner() == (2**50, 4096)
    outer.release()
    assert owner() is None
    other.release()
