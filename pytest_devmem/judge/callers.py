"""The callers of sites, in as few lines as tell their blocks apart.

A stack can be a hundred frames deep, and most of them are the same for all of a site's blocks. So
a stack is shown by the frames at which it parts from the others, and then by one frame of the
project's own code, which is where the reader can act. A site with one stack has nothing to be told
apart from, and is shown with the project's frames that lead to it.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_devmem.model.measurement import Site, Stack
from pytest_devmem.model.results import SiteResult
from pytest_devmem.model.sizes import format_size
from pytest_devmem.model.text import counted, printable

_ROUTES, _STEPS, _SOURCE_LENGTH = 5, 3, 100


class _Frame(NamedTuple):
    place: str
    source: str
    installed: bool


_Frames = tuple[_Frame, ...]


class _Routes(NamedTuple):
    """A site's bytes by the frames that are worth showing, largest first."""

    sizes: list[tuple[_Frames, int]]
    end: _Frame | None  # the last frame, if all routes share it; they then leave it out
    merged: tuple[int, int]  # the number and the bytes of the stacks that a result did not keep


def _stacks(site: Site | SiteResult) -> Counter[_Frames]:
    sizes = Counter[_Frames]()
    for stack in site.stacks:
        if isinstance(stack, Stack):
            frames = [_Frame(str(p), p.text.strip(), p.installed) for p in stack.frames]
        elif not stack.merged:
            frames = [_Frame(f.place, f.source, f.installed) for f in stack.frames]
        else:
            continue
        # A comprehension or a lambda has a frame of its own, on the line that calls it.
        sizes[tuple(frame for frame, _ in itertools.groupby(frames))] += stack.bytes
    return sizes


def _partings(stacks: Sequence[_Frames]) -> dict[_Frames, list[int]]:
    """For each stack, the depths at which it leaves others that it had matched so far."""
    depths: dict[_Frames, list[int]] = {stack: [] for stack in stacks}
    groups = [(1, list(stacks))]
    while groups:
        depth, group = groups.pop()
        by_frame: dict[_Frame, list[_Frames]] = {}
        for stack in (stack for stack in group if depth < len(stack)):
            by_frame.setdefault(stack[depth], []).append(stack)
        for branch in by_frame.values():
            for stack in branch if len(branch) < len(group) else ():
                depths[stack].append(depth)
            groups += [(depth + 1, branch)] if len(branch) > 1 else []
    return depths


def _route(stack: _Frames, partings: list[int]) -> _Frames:
    callers = range(max(partings, default=1), len(stack))
    # An installed suite has no code of the project's, and its test is then the outermost frame.
    own = [depth for depth in callers if not stack[depth].installed] or callers[-1:]
    end = own[:1] if partings else own
    return tuple(stack[depth] for depth in dict.fromkeys([*partings, *end]))


def _routes(site: Site | SiteResult) -> _Routes:
    stacks, sizes = _stacks(site), Counter[_Frames]()
    for stack, partings in _partings(list(stacks)).items():
        sizes[_route(stack, partings)] += stacks[stack]
    rest = [s for s in site.stacks if s.merged] if isinstance(site, SiteResult) else []
    merged = sum(stack.merged for stack in rest), sum(stack.bytes for stack in rest)
    ends = {route[-1] if route else None for route in sizes}
    end = ends.pop() if len(ends) == 1 and not rest else None
    routes = [(route[:-1] if end else route, size) for route, size in sizes.most_common()]
    return _Routes(routes if len(routes) > 1 or (routes and routes[0][0]) else [], end, merged)


def _quote(frame: _Frame, quoted: set[_Frame]) -> str:
    """The frame's place, and its text unless that has been shown."""
    text = "" if frame in quoted else frame.source
    quoted.add(frame)
    cut = f"{text[:_SOURCE_LENGTH]}..." if len(text) > _SOURCE_LENGTH else text
    return printable(f"{frame.place}  {cut}".rstrip())


def _lines(routes: _Routes, quoted: set[_Frame]) -> Iterator[str]:
    shown, rest = routes.sizes[:_ROUTES], routes.sizes[_ROUTES:]
    alone = len(shown) == 1 and not routes.merged[0]
    column = max((len(format_size(size)) for _, size in shown), default=0)
    for route, size in shown:
        steps = [printable(frame.place) for frame in route[:-1]]
        if len(steps) > _STEPS:
            steps[1:-1] = [f"({len(steps) - 2} more)"]
        path = f"from {' < '.join([*steps, _quote(route[-1], quoted)])}" if route else "directly"
        yield f"called {path}" if alone else f"{format_size(size):>{column}} {path}"
    if count := len(rest) + routes.merged[0]:
        size = sum(size for _, size in rest) + routes.merged[1]
        yield f"and {format_size(size)} from {counted(count, 'more caller')}"
    if routes.end:
        subject = "which is " if alone else "all " if shown else ""
        yield f"{subject}called from {_quote(routes.end, quoted)}"


def caller_lines(sites: Sequence[Site | SiteResult]) -> tuple[list[list[str]], list[str]]:
    """The lines to put under each site, and those to put under the list, which hold for all."""
    routes = [_routes(site) for site in sites]
    ends = {each.end for each in routes}
    shared = ends.pop() if len(ends) == 1 and len(sites) > 1 else None
    quoted: set[_Frame] = set()
    under = [list(_lines(each._replace(end=None) if shared else each, quoted)) for each in routes]
    return under, [f"each site above is called from {_quote(shared, quoted)}"] if shared else []
