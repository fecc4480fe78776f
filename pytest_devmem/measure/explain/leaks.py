"""What a window has left behind after a collection, and what keeps each block alive."""

import bisect
import contextlib
import functools
import gc
import inspect
import re
import sys
import traceback
import types
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pytest_devmem import _native
from pytest_devmem.measure.groups import leaked_sites
from pytest_devmem.measure.registry import registry
from pytest_devmem.measure.sites import is_installed, variables_of
from pytest_devmem.model.devices import NAMES
from pytest_devmem.model.measurement import Cache, Figure, Leak

_MAX_OBJECTS = 400_000  # about a second's search
_ATOMS = {int, float, bool, type(None), types.CodeType, types.BuiltinFunctionType}
_LRU_CACHE = type(functools.lru_cache(len))
_NOT_HOLDERS = ("pytest_devmem", "_pytest", "pytest", "pluggy")
_CACHE_WORDS = {"cache", "caches", "cached", "memo", "memos", "memoized", "lru"}

BlockFinder = Callable[[object], int | None]


class Holder(NamedTuple):
    """The name through which a block is reached."""

    kind: str  # "module global", "class attribute" or "variable"; "" if there is no name
    name: str
    memoizes: bool = False  # It names a function that keeps its results, the block among them.
    by_graph: bool = False  # It names a tensor whose autograd graph keeps the block.

    @property
    def text(self) -> str:
        """The holder, as it follows "held by" in a message."""
        if self.by_graph:
            return f"the autograd graph of {self.kind} {self.name}"
        return f"the cache of {self.name}" if self.memoizes else f"{self.kind} {self.name}".strip()

    @property
    def may_be_cache(self) -> bool:
        """True for a memoizing function, and for a variable that is named like a cache."""
        return self.memoizes or _is_named_like_a_cache(
            self.name.split(" of ")[0].rpartition(".")[2]
        )


_HIDDEN_CYCLE = Holder("", "a reference cycle that the collector cannot free")


def block_finder(sizes: Mapping[int, int]) -> BlockFinder:
    """`sizes` go by address. The result gives the address of the block that an array uses."""
    starts = sorted(sizes)

    def block_of(candidate: object) -> int | None:
        for backend in registry.active:
            if address := backend.address_of(candidate):
                start = starts[bisect.bisect_right(starts, address) - 1]
                return start if 0 <= address - start < sizes[start] else None
        return None

    return block_of


def find_holders(extents: Iterable[tuple[int, int]]) -> dict[int, Holder]:
    """For each (address, size), what holds it, where that can be found."""
    sizes = dict(extents)
    block_of = block_finder(sizes)
    found: dict[int, Holder] = {}

    # Breadth first, so that the shortest path names the holder. Later modules are the user's.
    modules = list(sys.modules.items())[::-1]
    seen = {id(module) for _, module in modules} | {id(sys.modules)}
    queue: deque[tuple[object, Holder]] = deque()
    for name, module in modules:
        if isinstance(module, types.ModuleType):
            namespace = object.__getattribute__(module, "__dict__")  # wakes no lazy module
            seen.add(id(namespace))
            if name.partition(".")[0] not in _NOT_HOLDERS:
                queue += _attributes(namespace, "module global", name)
    queue += _running_variables()
    made: list[object] = []  # Their addresses are in `seen`, and so must not be used again.
    while queue and len(found) < len(sizes) and len(seen) < _MAX_OBJECTS:
        item, holder = queue.popleft()
        is_short = type(item) in (str, bytes) and sys.getsizeof(item) < _native.LEAST_NATIVE_BYTES
        if is_short or type(item) in _ATOMS or id(item) in seen:
            continue
        seen.add(id(item))
        if (start := block_of(item)) is not None:
            found.setdefault(start, holder)
        if issubclass(type(item), type):
            queue += _attributes(vars(item), "class attribute", holder.name)
        elif str(type(item).__module__).partition(".")[0] not in _NOT_HOLDERS:
            queue += [(memo, holder._replace(memoizes=True)) for memo in _memos(item)]
            queue += [(child, holder) for child in _children(item)]
            for parts, graph in (backend.kept_by(item) for backend in registry.active):
                made += parts + graph
                queue += [(each, holder) for each in parts]
                queue += [(each, holder._replace(by_graph=True)) for each in graph]

    if len(found) < len(sizes):
        for item in _hidden_cycles():
            for member in _members(item):
                if (start := block_of(member)) is not None:
                    found.setdefault(start, _HIDDEN_CYCLE)
    return found


def _running_variables() -> Iterator[tuple[object, Holder]]:
    """Those of the user's functions that this thread is in."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        is_ours = str(frame.f_globals.get("__name__")).partition(".")[0] in _NOT_HOLDERS
        if code.co_flags & inspect.CO_OPTIMIZED and not (is_ours or is_installed(code.co_filename)):
            for name, value in variables_of(frame).items():
                if name.isidentifier():  # pytest's `assert` adds some of its own.
                    yield value, Holder("variable", f"{name} of {code.co_name}")


def _attributes(namespace: Mapping[str, object], kind: str, owner: str) -> list[tuple[Any, Holder]]:
    return [(value, Holder(kind, f"{owner}.{key}")) for key, value in list(namespace.items())]


def _is_named_like_a_cache(name: str) -> bool:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return any(word.lower() in _CACHE_WORDS for word in words)


def _memos(item: Any) -> list[Any]:
    """Where a memoizing function keeps its results. It is empty for anything else."""
    # The second is the closure of a compiled wrapper that `cupy.memoize` made.
    if type(item) is _LRU_CACHE or type(item).__module__ == "cupy._util":
        return gc.get_referents(item)
    if type(item) is types.FunctionType:
        cells = zip(item.__code__.co_freevars, item.__closure__ or (), strict=True)
        return [cell for name, cell in cells if _is_named_like_a_cache(name)]
    return []


def _children(item: Any) -> list[Any]:
    if type(item) is types.FrameType:
        return []
    # The collector cannot see into NumPy's object arrays.
    if type(item).__module__ == "numpy" and type(item).__name__ == "ndarray":
        return list(item.flat[:10_000]) if item.dtype.kind == "O" else []
    return gc.get_referents(item)


def _members(root: object, limit: int = 200) -> list[object]:
    """What `root` leads to nearby."""
    members = _children(root)[:limit]
    seen = {id(member) for member in members}
    for member in members:
        if not isinstance(member, (type, types.ModuleType, types.FunctionType)):
            fresh = [c for c in _children(member)[:limit] if id(c) not in seen]
            seen.update(map(id, fresh))
            members += fresh[: max(0, limit - len(members))]
    return members


def _hidden_cycles() -> Iterator[object]:
    """Object arrays that lead back to themselves, and what the collector has given up on."""
    yield from gc.garbage
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
    for item in gc.get_referents(*gc.get_objects()):
        is_container = type(item) is ndarray and item.dtype.kind == "O"
        if is_container and any(member is item for member in _members(item)):
            yield item


def find_leaks(window: _native.Window, *, explain: bool = True) -> tuple[Leak, ...]:
    """With `explain`, it also searches for what holds each block, which can take a second."""
    gc.collect()
    cached: dict[int, str] = {}
    for backend in registry.active:
        cached |= backend.cached_blocks()
    caches: defaultdict[int, Counter[str]] = defaultdict(Counter)
    leaked: defaultdict[int, list[_native.LiveRow]] = defaultdict(list)
    for row in window.survivors():
        if label := "imported modules" if row.imported else cached.get(row.address):
            caches[row.device][label] += row.size.bytes
        else:
            leaked[row.device].append(row)
    extents = [(row.address, row.size.bytes) for rows in leaked.values() for row in rows]
    holders = find_holders(extents) if explain and extents else {}
    return tuple(
        _leak(NAMES[device], leaked[device], holders, caches[device], window.with_stacks)
        for device in sorted({*leaked, *caches})
    )


def release_frames(error: BaseException) -> None:
    """Drops the variables of the calls that an exception has ended, which are no leak."""
    # Clearing the frame of a generator that is only suspended would end that generator.
    kinds = {
        types.GeneratorType: "gi_frame",
        types.CoroutineType: "cr_frame",
        types.AsyncGeneratorType: "ag_frame",
    }
    suspended = {
        getattr(each, kinds[type(each)]) for each in gc.get_objects() if type(each) in kinds
    }
    errors = [error]
    for each in errors:
        linked = (each.__cause__, each.__context__, *_grouped(each))
        known = {id(other) for other in errors}
        errors += [e for e in linked if isinstance(e, BaseException) and id(e) not in known]
        for frame, _ in traceback.walk_tb(each.__traceback__):
            if frame not in suspended:
                with contextlib.suppress(RuntimeError):  # It is still running.
                    frame.clear()


def _grouped(error: BaseException) -> tuple[BaseException, ...]:
    """The exceptions in a group. Python 3.10 has no class for those."""
    members = getattr(error, "exceptions", ())
    return members if isinstance(members, tuple) else ()


def _leak(
    device: str,
    rows: list[_native.LiveRow],
    holders: dict[int, Holder],
    caches: Counter[str],
    stacks: bool,
) -> Leak:
    size = Figure(
        sum(row.size.bytes for row in rows),
        sum(row.size.low for row in rows),
        sum(row.size.high for row in rows),
    )
    texts = {address: holder.text for address, holder in holders.items()}
    sites = leaked_sites(rows, texts, stacks=stacks)
    return Leak(device, size, sites, tuple(caches.items()), _in_caches(rows, holders))


def _in_caches(rows: list[_native.LiveRow], holders: dict[int, Holder]) -> tuple[Cache, ...]:
    sizes = Counter[Holder]()
    for row in rows:
        if (holder := holders.get(row.address)) and holder.may_be_cache:
            sizes[holder] += row.size.bytes
    return tuple(Cache(holder.name, size, holder.memoizes) for holder, size in sizes.most_common())
