"""What a window saw, as frozen plain data."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, final, get_args

from pytest_devmem.model import devices
from pytest_devmem.model.caveats import Assumption, Child, Doubt, Unseen
from pytest_devmem.model.composition import Composition, Modules
from pytest_devmem.model.devices import CPU
from pytest_devmem.model.locations import ArrayType, Location


class Timeline(NamedTuple):
    """What a curve is made of, with the fields of `TimelineResult`.

    It has at most 96 points. Each is the fullest moment of a stretch of events, so one of them is
    the window's first peak.
    """

    length: int = 0
    lines: tuple[Location, ...] = ()
    by_line: tuple[tuple[int, ...], ...] = ()
    events: tuple[int, ...] = ()
    origins: tuple[tuple[Location, str], ...] = ()
    origin_of: tuple[int, ...] = ()
    freed: tuple[bool, ...] = ()


class Span(NamedTuple):
    """Where a window lies on the timeline of the one around it: `begin < event <= end`."""

    device: str
    begin: int
    end: int


Basis = Literal["measured", "traced", "emulated", "estimated", "unmeasured"]
# Code for a GPU makes a host array of each scalar, and small tables the first time that it meets an
# op's types. Beside a GPU, this much on the host is therefore no sign of work there.
HOST_SLACK, _SCALAR = 4096, 16


class Figure(NamedTuple):
    """A value, and the range that a real run's would lie in."""

    value: int
    low: int
    high: int | None  # None where no bound is known

    @classmethod
    def exactly(cls, value: int) -> "Figure":
        return cls(value, value, value)


class Stack(NamedTuple):
    """The blocks that were allocated under one chain of callers.

    `frames` are whole lines, innermost first, and the first is the site's own. They leave out the
    array libraries, the packages that the user skips, and the test runner. Recursion is folded:
    every line that was running is there, but not every repetition of it.
    """

    bytes: int
    blocks: int
    frames: tuple[Location, ...]


class Blocks(NamedTuple):
    """The blocks of one expression, op and array type."""

    location: Location
    op: str
    array: ArrayType | None
    bytes: int
    blocks: int
    holder: str = ""  # of a leak, where it was found
    stacks: tuple[Stack, ...] = ()  # as `Site.stacks`

    @property
    def label(self) -> str:
        return f"{self.op} {self.array or 'buffer'}"


class Site(NamedTuple):
    """The blocks that one line of the user's code allocated.

    `bytes` is their size together and `blocks` their number. `parts` splits them by expression,
    op and array type, and `stacks` by chain of callers. Both are sorted, largest first, and add up
    to `bytes`. `stacks` is empty if none were recorded.
    """

    file: str
    line: int
    bytes: int
    blocks: int
    parts: tuple[Blocks, ...]
    stacks: tuple[Stack, ...] = ()

    @property
    def source(self) -> str:
        """The text of the line."""
        return self.parts[0].location.text.strip()


class OpUsage(NamedTuple):
    """The totals of all calls of one op. `peak` is the most that a single call held."""

    name: str
    category: str
    occurrences: int
    flops: int
    bytes_accessed: int
    bytes_allocated: int
    workspace_bytes: int
    peak: Figure
    where: Location  # the first call that reached `peak`


class Guess(NamedTuple):
    """One reason why a simulated run's figures have a range.

    A "workspace" is a block that a model sized. A "retry" is work that a card may repeat, and
    that was left out. A "lingering" block is freed, but another stream may still be using it.
    After a look at "free memory", a size may have been derived from it, and has its range. If it
    has decided a branch, that range has no bound. Nor has that of the "zeros" that an earlier test
    was given, and could have kept. The "context" and NCCL's "communicators" only bear on
    whether a card is full. Inductor would have "timed" two plans, of which one was taken.
    """

    kind: Literal[
        "workspace",
        "retry",
        "lingering",
        "free memory",
        "zeros",
        "context",
        "communicators",
        "timed",
    ]
    name: str
    where: Location
    size: Figure
    op: str = ""
    at_high: bool = True  # It counts towards the high bound of the peak.
    allocations: int = 0  # the most that retries may add
    transferred: int = 0  # likewise

    @property
    def steers(self) -> bool:
        """Whether it may have changed what the program did, and so bears on every figure."""
        return self.kind in ("free memory", "zeros")


class ThreadUsage(NamedTuple):
    """What one thread allocated of the blocks that were live at the peak."""

    native_id: int  # as `threading.Thread.native_id`
    name: str  # "" if the thread lived only inside the window, or Python does not know it
    older: bool  # It was running when the window opened.
    bytes: int
    sites: tuple[Site, ...]
    left_by: str = ""  # the node id of the earlier test during which it was started


class Usage(NamedTuple):
    """The figures of one device, in bytes. `Measurement` describes those that it shares.

    `transferred` counts copies between the host and this GPU. Each `_low` field is the part of
    its figure that a run on a card is certain to reach.
    """

    device: str
    basis: Basis = "measured"
    peak: int = 0
    peak_low: int = 0
    peak_high: int | None = 0
    retained: int = 0
    total: int = 0
    allocations: int = 0
    allocations_low: int = 0
    transferred: int = 0
    transferred_low: int = 0
    sites: tuple[Site, ...] = ()
    retained_sites: tuple[Site, ...] = ()
    ops: tuple[OpUsage, ...] = ()
    curve: tuple[int, ...] = ()
    unmodelled_peak: int = 0  # the peak as it would be with no modelled workspace
    composition: Composition = ()  # as `Measurement.composition`, in pairs
    guesses: tuple[Guess, ...] = ()  # what gives the figures a range
    may_overflow: bool = False  # The card holds the estimates, but not their high bounds.
    timeline: Timeline = Timeline()  # `curve`, with the lines that it is made of
    threads: tuple[ThreadUsage, ...] = ()  # all but the one that opened the window, largest first
    # The blocks at the peak that only the cycle collector freed. A cycle held each when it died,
    # but the program may still have been using it at the peak.
    collected: tuple[Site, ...] = ()
    thread_peaks: int | None = None  # the sum of each thread's own peak, if others allocated
    arrays_peak: int = 0  # the peak as it would be with nothing but arrays
    reserved: int = 0
    pooled: int = 0  # the most that the pools had taken from the card, for older blocks too
    optional: int = 0  # the part of the peak that is a convolution's workspace
    modules: Modules = ()  # as `Measurement.modules`, in pairs
    never_used: int = 0  # the part that autograd recorded, if no backward pass ran
    copies: tuple[Site, ...] = ()  # `transferred` by line, where a block stands for one transfer

    @property
    def peak_range(self) -> Figure:
        """The peak with its bounds."""
        return Figure(self.peak, self.peak_low, self.peak_high)

    @property
    def is_only_scalars(self) -> bool:
        """True if it is no more than what libraries put on the host as they drive a GPU."""
        return self.peak <= HOST_SLACK and self.total <= HOST_SLACK + _SCALAR * self.allocations


IDLE = Usage(CPU)


class Occupied(NamedTuple):
    """The most that a GPU held under a `fits` budget: every process's pools, and their contexts."""

    device: str
    figure: Figure  # If it `ran_out`, this includes the request that was refused.
    context: Figure  # of one process
    ran_out: bool = False
    child_ran_out: bool = False  # and yet the window ended without an error


class Cache(NamedTuple):
    """A cache that holds part of a leak."""

    name: str
    bytes: int
    certain: bool  # It is a memoizing function's. Otherwise only a name suggests a cache.


class Leak(NamedTuple):
    """What a window left behind on one device after a collection."""

    device: str
    size: Figure
    sites: tuple[Site, ...] = ()
    cached: tuple[tuple[str, int], ...] = ()  # label and bytes of caches that do not count
    in_caches: tuple[Cache, ...] = ()  # the program's own, which do count; largest first


@final
@dataclass(frozen=True)
class Measurement:
    """What one window saw: a test's call phase, or a `with` block.

    Index it by device, as in `measurement["GPU:0"]`, for that device's `Usage`. Its own figures
    are the largest among the `judged` devices, which are those that a budget with no device
    applies to. Both take the process with the highest figure, among this one and its `children`.
    It is plain data: it can be pickled, and reading it imports nothing.
    """

    usages: tuple[Usage, ...]
    judged: tuple[str, ...]
    blank: Usage  # stands for a device that was not used
    label: str = ""
    doubt: Doubt | None = None
    assumptions: tuple[Assumption, ...] = ()
    unmeasured: tuple[Unseen, ...] = ()
    leaks: tuple[Leak, ...] = ()
    gpus: int = 0  # how many the machine had
    trusted: bool = False  # The user asked for estimates to be judged as if they were real.
    device_named: bool = False  # The user chose `judged`, which otherwise follows from use.
    spans: tuple[Span, ...] = ()  # its place in the window around it, if that keeps a timeline
    children: tuple["Measurement", ...] = ()  # one for each child process that allocated
    child: Child | None = None  # the process that this one is of, if that is a child
    occupied: tuple[Occupied, ...] = ()
    context: Figure | None = None  # what a simulated card that can run out gives CUDA

    def __getitem__(self, device: object) -> Usage:
        """Raises ValueError if the machine had no such device, or several that match."""
        name = devices.parse_device(device)
        if name not in self.devices:
            name = devices.only(name, devices.expand(name, self.gpus))
        return max((each.on(name) for each in self.processes), key=lambda usage: usage.peak)

    def on(self, name: str) -> Usage:
        """This process's usage of the device with exactly this name, or a blank one."""
        for usage in self.usages:
            if usage.device == name:
                return usage
        return self.blank._replace(device=name)

    @property
    def devices(self) -> dict[str, Usage]:
        """The devices that were used or judged, by name."""
        return {usage.device: usage for usage in self.usages}

    @property
    def processes(self) -> tuple["Measurement", ...]:
        """This measurement, and then those of the children."""
        return (self, *self.children)

    @property
    def _each(self) -> list[Usage]:
        return [each.on(name) for each in self.processes for name in each.judged]

    @property
    def _largest(self) -> Usage:
        return max(self._each, key=lambda usage: usage.peak)

    @property
    def device(self) -> str:
        """The judged device with the largest peak."""
        return self._largest.device

    @property
    def peak(self) -> int:
        """The most bytes that were live at once, of the blocks allocated in the window."""
        return self._largest.peak

    @property
    def peak_low(self) -> int:
        """The peak that a run on a card is certain to reach."""
        return max(usage.peak_low for usage in self._each)

    @property
    def peak_high(self) -> int | None:
        """The peak that a run on a card cannot pass, or None if no bound is known."""
        highs = [usage.peak_high for usage in self._each]
        return None if None in highs else max(high or 0 for high in highs)

    @property
    def reserved(self) -> int:
        """The most that the pools took from the card for the window, with their free blocks.

        It is never below `peak`, and on the host, which has no pool, the two are equal.
        """
        return max(max(usage.reserved, usage.peak) for usage in self._each)

    @property
    def retained(self) -> int:
        """The bytes that were allocated in the window and still live at its end."""
        return max(usage.retained for usage in self._each)

    @property
    def total(self) -> int:
        """The sum of all allocations."""
        return max(usage.total for usage in self._each)

    @property
    def allocations(self) -> int:
        """The number of allocations."""
        return max(usage.allocations for usage in self._each)

    @property
    def sites(self) -> tuple[Site, ...]:
        """The lines whose blocks were live at the first peak, largest first."""
        return self._largest.sites

    @property
    def composition(self) -> dict[str, int]:
        """What the peak is made of, largest first. The parts add up to `peak`.

        They are "parameters", "buffers", "gradients", "optimiser_state", "activations" (with the
        inputs), "backward_temporaries", "optimiser_temporaries", "workspace" and "other". Empty
        parts are left out, and so is everything if nearly all of the peak is "other".
        """
        return dict(self._largest.composition)

    @property
    def modules(self) -> dict[str, dict[str, int]]:
        """The peak's bytes by the path of a `torch.nn.Module` and by role, largest first.

        Each has only its own, and not its children's. Repeats that are alike are added up under a
        path such as "layers.*.mlp", and a whole model goes by its class.
        """
        return {path: dict(roles) for path, roles in self._largest.modules}

    @property
    def basis(self) -> Basis:
        """How the figures are known. With several devices, it is the weakest of theirs."""
        bases = [usage.basis for usage in self._each]
        unmeasured = (unseen for each in self.processes for unseen in each.unmeasured)
        if any(not unseen.only and unseen.device != CPU for unseen in unmeasured):
            return "unmeasured"  # We cannot even tell which device should be judged.
        return max(bases, key=get_args(Basis).index)

    def renamed(self, names: Mapping[str, str]) -> "Measurement":
        """The same figures, with other names for some devices."""

        def moved(items: Iterable[Any]) -> tuple[Any, ...]:
            return tuple(
                each._replace(device=names.get(each.device, each.device)) for each in items
            )

        judged = tuple(names.get(name, name) for name in self.judged)
        return replace(self, usages=moved(self.usages), leaks=moved(self.leaks), judged=judged)

    def occupied_on(self, device: str) -> Occupied | None:
        """What a GPU held in all. It is known only under `fits`, and only if the GPU was used."""
        return next((each for each in self.occupied if each.device == device), None)

    def leak_on(self, device: str) -> Leak:
        """What survived a collection. It is looked for only under `max_leak`."""
        found = (leak for leak in self.leaks if leak.device == device)
        return next(found, Leak(device, Figure.exactly(0)))


_BYTES, _BLOCKS = operator.attrgetter("bytes"), operator.attrgetter("blocks")


def by_callers(stacks: Iterable[Stack]) -> tuple[Stack, ...]:
    """Adds up the stacks that have the same frames, largest first."""
    totals: dict[tuple[Location, ...], Stack] = {}
    for stack in stacks:
        if before := totals.get(stack.frames):
            stack = Stack(before.bytes + stack.bytes, before.blocks + stack.blocks, stack.frames)
        totals[stack.frames] = stack
    return tuple(sorted(totals.values(), key=lambda stack: (-stack.bytes, stack.frames)))


def _stacks_of(parts: list[Blocks]) -> tuple[Stack, ...]:
    """A part whose callers are unknown gets a stack of one frame, so that the sum is right."""
    if len(parts) == 1:
        return parts[0].stacks
    own_line = next((part.stacks[0].frames[:1] for part in parts if part.stacks), None)
    if own_line is None:
        return ()
    return by_callers(
        stack
        for part in parts
        for stack in part.stacks or (Stack(part.bytes, part.blocks, own_line),)
    )


def by_line(parts: Iterable[Blocks]) -> tuple[Site, ...]:
    """Groups blocks into sites, largest first."""
    lines: dict[tuple[str, int], list[Blocks]] = {}
    for part in sorted(parts, key=_BYTES, reverse=True):
        lines.setdefault(part.location[:2], []).append(part)
    sites = []
    for place, group in sorted(lines.items()):
        sizes = sum(map(_BYTES, group)), sum(map(_BLOCKS, group))
        sites.append(Site(*place, *sizes, tuple(group), _stacks_of(group)))
    return tuple(sorted(sites, key=_BYTES, reverse=True))
