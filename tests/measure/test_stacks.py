"""The callers of each site. Python's own frames say what they should be."""

import asyncio
import functools
import importlib
import itertools
import pickle
import sys
import threading
from importlib.util import spec_from_file_location

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_devmem.measure import groups, sites
from pytest_devmem.measure.window import Window


@pytest.fixture(autouse=True)
def started(dm):
    with dm.measure():
        pass


def measured(work, **options):
    window = Window(stacks=True)
    kept = work()
    measurement = window.close(**options)
    del kept
    return measurement


def chains(site):
    """The bytes of each stack, by the names of its functions inside `measured`."""
    assert sum(stack.bytes for stack in site.stacks) == site.bytes
    assert sum(stack.blocks for stack in site.stacks) == site.blocks
    found = {}
    for stack in site.stacks:
        assert stack.frames[0][:2] == (site.file, site.line)
        names = " ".join(frame.function for frame in stack.frames).partition(" measured")[0]
        found[names] = found.get(names, 0) + stack.bytes
    return found


def make(size, xp=np):
    return xp.ones(size, "u1")


def left(xp=np):
    return make(512, xp), make(512, xp)


def right(xp=np):
    return make(4096, xp)


@pytest.mark.parametrize("library", ["numpy", "cupy"])
def test_a_helpers_line_is_split_by_its_callers(library, cp):
    def work():
        return left(sys.modules[library]), right(sys.modules[library])

    measurement = measured(work)
    usage = measurement.on(measurement.device)
    site = usage.retained_sites[0]
    assert [(stack.bytes, stack.blocks) for stack in site.stacks] == [(4096, 1), (1024, 2)]
    assert chains(site) == {"make right work": 4096, "make left work": 1024}
    assert chains(usage.sites[0]).keys() == chains(site).keys()
    outermost = site.stacks[0].frames[-1]
    assert (outermost.text.strip(), outermost.installed) == ("measurement = measured(work)", False)
    assert pickle.loads(pickle.dumps(measurement)) == measurement


def test_only_a_window_that_asks_has_stacks():
    asks, plain = Window(stacks=True), Window()
    kept = make(100)
    without, with_stacks = plain.close().sites[0], asks.close().sites[0]
    assert (without.stacks, len(with_stacks.stacks), kept.nbytes) == ((), 1, 100)
    assert without[:4] == with_stacks[:4]


def test_leaks_have_stacks():
    def work():
        return left(), right()

    (leak,) = measured(work, leaks=True).leaks
    assert chains(leak.sites[0]) == {"make right work": 4096, "make left work": 1024}


# Each of these calls the next one of `rest`, and the last allocates.
def plain(rest, seen):
    return step(rest, seen)


def twice(rest, seen):
    first = step(rest, seen)
    return first, step(rest[1:], seen)


def generated(rest, seen):
    def endless():
        while True:
            yield step(rest[1:], seen), np.empty(note(seen), "u1")

    source = endless()
    first = next(source)
    return first, plain([lambda *_: next(source)], seen)


def awaited(rest, seen):
    async def inner():
        return step(rest, seen)

    async def outer():
        return await inner()

    with pytest.raises(StopIteration) as stop:
        outer().send(None)
    return stop.value.value


def called_back(rest, seen):
    found = []
    np.apply_along_axis(lambda _: found.append(step(rest, seen)) or 0, 0, ONE)
    return found


def untraced(rest, seen):
    sys._getframe().f_trace_lines = False
    return step(rest, seen)


def step(rest, seen):
    return rest[0](rest[1:], seen) if rest else np.empty(note(seen), "u1")


def note(seen):
    """Gives a size that no other block has, and keeps the caller's stack under it."""
    frame, lines = sys._getframe(1), []
    while frame.f_code.co_name != "measured":
        lines += [frame.f_lineno] * (frame.f_code.co_filename == __file__)
        frame = frame.f_back
    seen[1000 + len(seen)] = lines
    return 999 + len(seen)


ONE = np.ones(1)


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([plain, twice, generated, awaited, called_back, untraced]), max_size=6)
)
def test_a_stack_has_every_running_line_and_only_real_calls(calls):
    seen, compared = {}, 0
    for site in measured(lambda: step(calls, seen))["CPU:0"].retained_sites:
        for part in (part for part in site.parts if part.bytes in seen):
            (stack,) = part.stacks
            inside = stack.frames[: [frame.function for frame in stack.frames].index("measured")]
            ours, real = [frame.line for frame in inside], seen[part.bytes]
            assert set(ours) == set(real)
            assert set(itertools.pairwise(ours)) <= set(itertools.pairwise(real))
            assert ours == real or len(set(real)) < len(real)
            compared += 1
    assert compared == len(seen)


def test_recursion_gives_few_and_short_stacks():
    def deep(depth):
        one = make(8)  # Python 3.10 cannot tell two calls on one line apart.
        return one, deep(depth - 1) if depth else None

    def tree(depth):
        if not depth:
            return make(8)
        one = tree(depth - 1)
        return one, tree(depth - 1)

    site = measured(lambda: deep(500))["CPU:0"].retained_sites[0]
    assert chains(site) == {"make deep deep <lambda>": 8 * 500, "make deep <lambda>": 8}
    site = measured(lambda: tree(10))["CPU:0"].retained_sites[0]
    assert sum(chains(site).values()) == 8 * 1024
    assert len(site.stacks) <= 6


def test_a_decorator_that_wraps_several_functions_hides_none():
    def decorated(function):
        @functools.wraps(function)
        def wrapper(*arguments):
            return function(*arguments)

        return wrapper

    def middle():
        return decorated(decorated(make))(64)

    (names,) = chains(measured(decorated(decorated(middle)))["CPU:0"].retained_sites[0])
    assert names == "make wrapper middle wrapper"


def test_tasks_and_threads_keep_their_own_stacks():
    kept = []

    async def task(function):
        await asyncio.sleep(0)
        kept.append(function())

    async def both():
        await asyncio.gather(task(left), task(right))

    def target():
        kept.append(make(7))

    def work():
        asyncio.run(both())
        thread = threading.Thread(target=target)
        thread.start()
        thread.join()

    site = measured(work)["CPU:0"].retained_sites[0]
    own = {
        " ".join(frame.function for frame in stack.frames[:-2] if not frame.installed): stack.bytes
        for stack in site.stacks[:2]
    }
    assert own == {"make right task work": 4096, "make left task work": 1024}
    assert chains(site)["make target"] == 7


def test_a_site_in_pytests_helpers_has_its_callers():
    expected = pytest.approx(np.zeros(100))

    def work():
        assert expected == [0.0] * 100  # It makes an array of the list.

    assert chains(measured(work).sites[0]) == {"__eq__ work": 800}


def test_all_live_blocks_include_those_from_before_the_window(cp):
    def sizes():
        return {site.source: site.bytes for site in groups.live_sites("GPU:1")}

    with cp.cuda.Device(1):
        before = sizes().get("", 0)
        unseen = cp.empty(512, "u1")
        window = Window()
        older = cp.empty(1024, "u1")
        window.close()
    live = sizes()
    assert live[""] - before == unseen.nbytes
    assert live['older = cp.empty(1024, "u1")'] == older.nbytes


SOURCE = "import numpy\ndef make(): return numpy.ones(1000, 'u1') + 1\n"


class EditableFinder:
    """As the editable installs of setuptools: it maps a dotted name to a folder anywhere."""

    def __init__(self, name, file):
        self.name, self.file = name, file

    def find_spec(self, name, path=None, target=None):
        return spec_from_file_location(name, self.file) if name == self.name else None


@pytest.mark.parametrize(
    ("skipped", "module", "is_skipped"),
    [
        ("pkg", "pkg.sub.inner", True),
        ("pkg.sub", "pkg.sub.inner", True),
        ("pkg.sub.inner", "pkg.sub.inner", True),
        ("pkg.sub", "pkg.subtle", False),
        ("pkg", "pkg.tests.test_it", False),
        ("single", "single", True),
        ("space", "space.there.inner", True),
        ("space.there", "space.there.inner", True),
        ("space.there", "space.here", False),
        ("editable", "editable", True),
        ("space.editable", "space.editable", True),
    ],
)
def test_skipped_packages(skipped, module, is_skipped, tmp_path, monkeypatch):
    files = """a/pkg/__init__ a/pkg/sub/__init__ a/pkg/sub/inner a/pkg/subtle a/pkg/tests/test_it
        a/single a/space/here b/space/there/inner checkout/__init__"""
    for name in files.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.py").write_text(SOURCE)
    for folder in "ab":
        monkeypatch.syspath_prepend(tmp_path / folder)
    checkout = tmp_path / "checkout/__init__.py"
    finders = [EditableFinder(name, checkout) for name in ("editable", "space.editable")]
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, *finders])
    loaded = set(sys.modules)
    undo = sites.skip_packages([skipped])
    try:
        assert set(sys.modules) == loaded
        function = importlib.import_module(module).make
        during = measured(function)
    finally:
        undo()
        for name in set(sys.modules) - loaded:
            del sys.modules[name]
    after = measured(function)
    assert (during.sites[0].file == __file__) == is_skipped
    assert after.sites[0].file == function.__code__.co_filename
    totals = [[op._replace(where=None) for op in m["CPU:0"].ops] for m in (during, after)]
    assert (during.peak, totals[0]) == (after.peak, totals[1])


@pytest.mark.parametrize("name", ["no_such_package", "json.nothing", "scikit-learn", "", "sys"])
def test_an_unknown_package_cannot_be_skipped(name):
    with pytest.raises(ValueError, match=repr(name)):
        sites.skip_packages(["json", name])


def test_a_librarys_decorator_is_blamed_on_the_test(run):
    source = """
        import unittest
        from cupy import testing

        pytestmark = pytest.mark.max_peak(0, "CPU")
        ZEROS = {np: np.zeros(1000), cp: cp.zeros(1000)}

        class TestIt(unittest.TestCase):
            @testing.numpy_cupy_array_equal()
            def test_method(self, xp):
                return ZEROS[xp]

        class TestPlain:
            @testing.numpy_cupy_array_equal()
            def test_plain(self, xp):
                return ZEROS[xp]
        """
    messages = run(source, "--devmem-trust-estimates", cupy=True).messages
    for name in ("test_method", "test_plain"):
        assert f"def {name}(self, xp):" in messages[name]
