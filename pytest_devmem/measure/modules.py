"""The tree of a model's modules. It outlives them, so that their blocks can still be named."""

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import final

from pytest_devmem import _native
from pytest_devmem.model.composition import Modules, role_of

_ALIKE = 1.1  # A repeat that holds more than this times the usual one keeps its own name.
_numbers = itertools.count(1)
nodes: dict[int, "Node"] = {}  # by number


@final
class Node:
    """One module. It has no reference to that, and knows its parent but not its children."""

    parent: "Node | None" = None
    name = ""
    is_alive = True

    def __init__(self, kind: str) -> None:
        self.number, self.kind = next(_numbers), kind
        self._kinds_by_index: dict[str, str] = {}  # of the children that are numbered
        nodes[self.number] = self

    def lineage(self) -> list["Node"]:
        """From the whole model down to this one."""
        line = [self]
        while line[-1].parent:
            line.append(line[-1].parent)
        return line[::-1]

    def adopt(self, name: str, child: "Node") -> None:
        """A child keeps its first parent while that lives. A slice of a list is another."""
        if (child.parent and child.parent.is_alive) or child in self.lineage():
            return
        child.parent, child.name = self, name
        if name.isdecimal():
            self._kinds_by_index[name] = child.kind

    @property
    def is_a_repeat(self) -> bool:
        """True for one of a list of modules that are all of one class."""
        kinds = self.parent._kinds_by_index if self.parent else {}
        return self.name in kinds and len(kinds) > 1 and len({*kinds.values()}) == 1


def forget_the_dead() -> None:
    """Call it while no window could still ask for them."""
    for number in [number for number, node in list(nodes.items()) if not node.is_alive]:
        del nodes[number]


def by_path(rows: Iterable[tuple[int, _native.Purpose, int]]) -> Modules:
    """The bytes of each module by role, largest first. Repeats are folded, as `layers.*.mlp`."""
    groups = defaultdict[str, defaultdict[str, Counter[str]]](lambda: defaultdict(Counter))
    for number, purpose, size in rows:
        # A library's own workspace only happens to be made in some module.
        if number in nodes and purpose is not _native.Purpose.cache:
            root, *line = nodes[number].lineage()
            start = [] if line and not line[0].name.isdecimal() else [root.kind]
            path = ".".join([*start, *(node.name for node in line)])
            pattern = ".".join([*start, *("*" if n.is_a_repeat else n.name for n in line)])
            groups[pattern][path][role_of(purpose.name)] += size
    found = defaultdict[str, Counter[str]](Counter)
    for pattern, members in groups.items():
        roles = {role for sizes in members.values() for role in sizes}
        usual = {r: statistics.median_low(s[r] for s in members.values() if s[r]) for r in roles}
        alike = {p for p, s in members.items() if all(s[r] <= _ALIKE * usual[r] for r in s)}
        for path, sizes in members.items():
            found[pattern if path in alike and len(alike) > 1 else path] += sizes
    ranked = sorted(found.items(), key=lambda item: (-item[1].total(), item[0]))
    return tuple((path, tuple(sizes.most_common())) for path, sizes in ranked)
