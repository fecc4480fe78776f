"""A test's result. Every report is made from these, and their fields are the JSON report's keys."""

from typing import Annotated, Any, Literal, TypedDict, TypeVar

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0)]  # of bytes, or of anything else
Part = Literal["fixtures", "child processes"]  # of a test, beside its own call phase
Value = TypeVar("Value")
FAILED = ("failed", "error")  # the outcomes that fail a run


class Record(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """Frozen plain data. A field that has its default value is left out of the JSON."""


def to_json(value: object) -> Any:
    """Records as the dicts and lists that `json` writes, and that xdist can send."""
    return msgspec.to_builtins(value)


def from_json(data: object, kind: type[Value]) -> Value:
    """The reverse of `to_json`. Raises ValueError, which names the place, if the data is wrong."""
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


class ArrayResult(Record, frozen=True):
    op: str
    type: str | None  # such as "float32[2,3]"; None for memory that is no array
    bytes: Count
    holder: str = ""  # of a leak, where it was found


class FrameResult(Record, frozen=True):
    """A line of code."""

    file: str
    line: Count
    function: str
    source: str = ""
    installed: bool = False  # It is not the project's own code.

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


class StackResult(Record, frozen=True):
    """The bytes of a site under one chain of callers, innermost first."""

    bytes: Count
    frames: tuple[FrameResult, ...]
    merged: Count = 0  # It stands for this many small stacks, and has only the site's own frame.


class SiteResult(Record, frozen=True, omit_defaults=False):
    """The blocks of one line."""

    file: str
    line: Count
    bytes: Count
    blocks: Count
    source: str = ""
    arrays: tuple[ArrayResult, ...] = ()  # the largest few
    stacks: tuple[StackResult, ...] = ()

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


class OpResult(Record, frozen=True, omit_defaults=False, kw_only=True):
    name: str
    category: str = "kernel"
    occurrences: Count
    flops: Count = 0
    bytes_accessed: Count = 0
    bytes_allocated: Count
    workspace_bytes: Count = 0
    peak_bytes: Count


class TimelineResult(Record, frozen=True):
    """What a curve is made of. Time is counted in events: a device's allocations and frees.

    `events`, `origin_of`, `freed` and each row of `by_line` have an item for each point of the
    curve. These are columns because a record for each point would take many times the room.
    """

    length: Count  # the number of events in all
    lines: tuple[FrameResult, ...]  # the few that held the most
    by_line: tuple[tuple[Count, ...], ...]  # the live bytes of each of `lines`
    events: tuple[Count, ...]
    origins: tuple[tuple[FrameResult, str], ...]  # a line and an op
    origin_of: tuple[Count, ...]  # what changed most since the point before, as an index of those
    freed: tuple[bool, ...]  # That change was a fall.

    def __post_init__(self) -> None:
        columns = (self.origin_of, self.freed, *self.by_line)
        even = all(len(column) == len(self.events) for column in columns)
        known = max(self.origin_of, default=-1) < len(self.origins)
        if not (even and known and len(self.lines) == len(self.by_line)):
            raise ValueError("the columns of a timeline do not match")


class DeviceResult(Record, frozen=True):
    """One window's figures on one device, as in `Usage`."""

    peak: Count
    peak_low: Count
    peak_high: Count | None
    retained: Count
    total: Count
    allocations: Count
    basis: str
    sites: tuple[SiteResult, ...]
    transferred: Count = 0
    retained_sites: tuple[SiteResult, ...] = ()
    ops: tuple[OpResult, ...] = ()
    curve: tuple[Count, ...] = ()
    unmodelled_peak: Count | None = None  # only where a modelled workspace raised the peak
    composition: dict[str, Count] = {}  # what the peak is made of, where that is known
    timeline: TimelineResult | None = None
    thread_peaks: Count | None = None  # the sum of each thread's own peak, if others allocated
    arrays_peak: Count | None = None  # only where memory outside arrays raised the peak
    reserved: Count | None = None  # only on a GPU
    modules: dict[str, dict[str, Count]] = {}  # the largest, by path and role
    never_used: Count = 0


NO_MEMORY = DeviceResult(0, 0, 0, 0, 0, 0, "measured", ())  # Most tests allocate no array.


class StopPlace(Record, frozen=True):
    """A line at which a test's figures end, in terms that an edit above it does not change."""

    cause: str
    file: str
    function: str
    source: str
    line_in_function: Count
    callers: str = ""  # a checksum of the user's lines that led there

    def __str__(self) -> str:
        return f"`{self.source}` in {self.file}"


class Stop(Record, frozen=True):
    """Where a test's figures end, if that is before the test's own end.

    At a "read" the simulated card could not go on for certain. A "late" read was noticed only
    afterwards, and at an "exit" the test raised an exception of its own, such as a skip.
    """

    kind: Literal["read", "late", "exit"]
    line: Count
    place: StopPlace
    devices: dict[str, DeviceResult] | None = None  # the figures up to it, if they rose later

    def __str__(self) -> str:
        return f"{self.place.file}:{self.line}, where {self.place.cause}"


class BudgetResult(Record, frozen=True):
    kind: str
    device: str
    limit: Count | None
    value: Count
    verdict: str  # held, exceeded or undecided
    at_least: Count | None = None
    op: str | None = None
    window: str | None = None  # the label of its `with` block; None for the whole test
    unmeasured: str | None = None
    because: str | None = None  # the workspaces, or other guesses, that left it undecided
    bounds: tuple[Count, Count | None] | None = None  # the range that was judged, if not `value`
    window_index: Count | None = None  # its place in the test's `windows`; None for the call phase
    text: str = ""  # the explanation, for a check that has one of its own
    causes: tuple[str, ...] = ()  # why the figure is so high, in sentences
    advice: str = ""
    leaked: tuple[SiteResult, ...] = ()  # what survived a collection, if that broke the budget
    child: str | None = None  # the child process that it was judged in, if it was
    card: str | None = None  # the one whose memory is the limit of a `fits`
    lines: tuple[SiteResult, ...] = ()  # those that made the transfers, or the op's largest call
    unjudged: str | None = None  # why it has no figure at all
    trusted: bool = False  # The verdict rests on an estimate, or on made-up values.
    caution: str = ""  # It held, but may not check what its author meant.
    next_step: str = ""

    @property
    def share(self) -> float:
        """The part of the limit that was used."""
        if self.limit:
            return self.value / self.limit
        return float("inf") if self.value else 0.0

    @property
    def status(self) -> str:
        """The verdict, with the two kinds of "undecided" that have no figure told apart."""
        if self.unjudged:
            return "not judged"
        return "unmeasured" if self.unmeasured else self.verdict

    @property
    def has_figure(self) -> bool:
        """False if `value` means nothing."""
        return not (self.unmeasured or self.unjudged)


class ProcessResult(Record, frozen=True):
    """The process that measured a result."""

    name: str  # "main", an xdist worker's such as "gw0", or a child's
    pid: Count


class WindowResult(Record, frozen=True):
    label: str
    devices: dict[str, DeviceResult]
    spans: dict[str, tuple[Count, Count]] = {}  # on the test's timeline: begin < event <= end
    process: ProcessResult | None = None  # the child that it is of, if it is of one


class AdviceResult(Record, frozen=True, omit_defaults=False, kw_only=True):
    kind: str = ""
    file: str = ""
    line: Count = 0
    peak_after: Count = 0
    text: str
    device: str = ""


class GrowthResult(Record, frozen=True):
    """A line that holds more than in the baseline, or an op that allocates more."""

    bytes: Count  # how much more
    name: str  # the line's place, or the op
    source: str = ""


class ChangeResult(Record, frozen=True):
    """One device's peak against the baseline's, as the two were compared."""

    device: str
    status: str
    before: Count
    after: Count
    limit: Count | None  # `before` and the tolerance, if that is known
    headline: str = ""  # These three are for growth only.
    sites: tuple[GrowthResult, ...] = ()
    ops: tuple[GrowthResult, ...] = ()
    # The peaks are not the call phase's own, but those of this part of the test.
    part: Part | None = None
    notes: tuple[str, ...] = ()  # sentences on the growth, such as the roles and layers that grew
    moved: Count = 0  # how much of what `sites` gained was allocated before too, if most of it was

    @property
    def subject(self) -> str:
        return f"{self.device} in {self.part}" if self.part else self.device


class BaselineResult(Record, frozen=True):
    """How a test compared with its entry in the baseline."""

    status: str  # same, grew, improved, new, lost, undecided or unmeasured
    peaks: dict[str, Count]  # as stored
    reason: str | None = None
    without_workspaces: bool = False  # Our models have changed since, so they were left out.
    changes: tuple[ChangeResult, ...] = ()
    next_step: str = ""


class CallFigures(Record, frozen=True):
    """What a test's call phase measured. A baseline compares these before there is a `TestResult`.

    The fields mean what they do there. `devices` is empty if the call phase never ran.
    """

    devices: dict[str, DeviceResult]
    unmeasured: tuple[str, ...] = ()
    until: Stop | None = None
    trusted_read: Stop | None = None
    is_idle: bool = False
    fixtures: dict[str, DeviceResult] | None = None
    exempt: bool = False
    children: dict[str, DeviceResult] = {}
    unfollowed: tuple[str, ...] = ()


class TestResult(Record, frozen=True):
    """One test, from its last attempt. `devices` is empty if its call phase never ran."""

    __test__ = False  # Despite its name, pytest must not collect it.

    nodeid: str
    outcome: str  # passed, failed, error, skipped, xfailed or xpassed
    budgets: tuple[BudgetResult, ...]
    devices: dict[str, DeviceResult]
    windows: tuple[WindowResult, ...]
    judged: tuple[str, ...] = ()
    doubt: str | None = None
    assumptions: tuple[str, ...] = ()
    unmeasured: tuple[str, ...] = ()  # why some of its memory was not seen
    baseline: BaselineResult | None = None
    advice: tuple[AdviceResult, ...] = ()
    outside: dict[str, Count] = {}  # how far each GPU's free memory fell outside all pools
    notes: tuple[str, ...] = ()
    until: Stop | None = None
    trusted_read: Stop | None = None  # the first read, in a test that ran on with zeros
    no_advice: dict[str, str] = {}  # by device, why there is none though it was asked for
    reason: str | None = None  # the first line of what pytest says of a test that did not pass
    diagnosis: str | None = None  # what we added to that, such as the note on running out of memory
    process: ProcessResult | None = None
    fixtures: dict[str, DeviceResult] | None = None  # of function scope; None if not measured
    exempt: bool = False  # Its marker leaves it out of the baseline.
    ran_past_doubt: bool = False  # Its figures go past `doubt`, and it has none up to there.
    children: dict[str, DeviceResult] = {}  # the call phase's largest child process on each device
    unfollowed: tuple[str, ...] = ()  # why some memory of its children was not seen
    arrays_only: bool = False  # It counts neither native memory nor child processes.

    @property
    def is_idle(self) -> bool:
        """True if it has no budget, and is known to have allocated nothing."""
        allocated = any(usage.total for usage in self.devices.values()) or self.children
        return not (self.budgets or self.unseen or allocated)

    @property
    def shown_devices(self) -> list[str]:
        """The devices that get a row in a table: the judged, the budgeted and the unmeasured."""
        named = [*(self.judged or self.devices), *(budget.device for budget in self.budgets)]
        named += [*filter(self.is_unmeasured, self.devices), *self.children]
        return [name for name in dict.fromkeys(named) if name in self.devices]

    @property
    def unseen(self) -> tuple[str, ...]:
        """Why some memory of the test or of its children was not seen."""
        return (*self.unmeasured, *self.unfollowed)

    def largest(self, device: str) -> DeviceResult:
        """The call phase's figures on a device, of whichever process held the most."""
        own, child = self.devices[device], self.children.get(device, NO_MEMORY)
        return child if child.peak > own.peak else own

    def is_unmeasured(self, device: str) -> bool:
        """True if some of the call phase's memory on this device was not seen."""
        return device in self.devices and self.devices[device].basis == "unmeasured"

    @property
    def caught_breaches(self) -> list[BudgetResult]:
        """The blocks that were over budget in a test that caught the error, and did not fail."""
        survived = self.outcome in ("passed", "xpassed", "skipped")
        return [b for b in self.budgets if survived and b.window and b.verdict == "exceeded"]


class Environment(TypedDict, total=False):
    """What a run's figures depend on. A library's key holds its version, if it is installed."""

    name: str
    summary: str
    dry_run: bool
    card: str | None
    python: str
    pytest_devmem: str
    cupy: str
    numpy: str
    torch: str
    models: str  # identifies the workspace models of a simulated card


class BaselineRun(Record, frozen=True):
    """What a run did with the baseline, apart from each test's own comparison."""

    compared: bool
    gone: tuple[str, ...] = ()  # entries whose file was collected whole, without them
    lost: tuple[str, ...] = ()  # entries whose file was skipped as a whole
    why_lost: dict[str, str] = {}  # by each of those, the skip's reason
    environments: tuple[str, ...] = ()  # all that the file has entries for


class RunResult(Record, frozen=True, omit_defaults=False):
    """How a run ended. A report that was written before its end has no `status`."""

    outcome: str  # passed, failed, stopped or unfinished
    status: int | None  # the process's exit status
    reasons: tuple[str, ...]
    started: str  # such as "2026-01-31 09:30:00 UTC"
    seconds: float

    @property
    def headline(self) -> str:
        """Such as "The run failed with status 1"."""
        if self.status is None:
            return "The run did not finish"
        return f"The run {self.outcome}" + (f" with status {self.status}" if self.status else "")

    @property
    def time(self) -> str:
        """When it began, and how long it took."""
        took = "" if self.status is None else f", and took {self.seconds:,.1f} s"
        return f"It began at {self.started}{took}."


class Report(Record, frozen=True):
    """The results of a run, sorted by node id."""

    environment: Environment
    tests: tuple[TestResult, ...]
    baseline: BaselineRun | None = None
    run: RunResult | None = None  # Version 1 of the JSON report did not record it.
