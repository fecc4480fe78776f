import enum
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NamedTuple, SupportsIndex, TypeVar, final

_Argument = TypeVar("_Argument")
_Result = TypeVar("_Result")
_Token = TypeVar("_Token")

# Rows. Sites and op names are numbers, which `site` and `name_text` resolve.
class Shape(NamedTuple):
    kind: int  # the character of NumPy's dtype kind
    itemsize: int
    dims: tuple[int, ...]

class Amount(NamedTuple):
    bytes: int
    low: int
    high: int
    unmodelled: int  # the bytes without modelled workspaces

class GroupRow(NamedTuple):
    site: int
    op: int
    shape: Shape | None
    bytes: int
    blocks: int
    callers: int  # a chain of sites, which `callers` resolves
    thread: int  # its native id; 0 for the thread that opened the window
    collected: bool  # The cycle collector freed them.

class PointRow(NamedTuple):
    event: int
    bytes: int
    by_line: tuple[int, ...]
    site: int
    op: int
    freed: bool

class TimelineRow(NamedTuple):
    lines: list[int]  # one site of each
    points: list[PointRow]
    events: int

class OpTotals(NamedTuple):
    category: int
    occurrences: int
    flops: int
    read: int
    written: int
    allocated: int
    workspace: int
    peak: Amount

class NamedOpRow(NamedTuple):
    name: str
    category: str
    occurrences: int
    flops: int
    accessed: int
    allocated: int
    workspace: int
    peak: Amount

class GuessRow(NamedTuple):
    name: int
    site: int
    op: int
    size: Amount
    unbounded: bool
    allocations: int  # that a card's repeats may add
    transferred: int  # likewise
    at_high: bool  # Its block was live when the peak's high bound was reached.

class UsageRow(NamedTuple):
    device: int
    peak: Amount
    live: int
    total: int
    allocations: int
    allocations_low: int
    transferred: int
    transferred_low: int
    estimated: bool
    slack: int | None  # added to the high bound; None if there is no bound
    at_peak: list[GroupRow]
    retained: list[GroupRow]
    ops: list[NamedOpRow]  # those that allocated the most first
    timeline: TimelineRow | None
    purposes: list[int]  # the peak's bytes by `Purpose`; empty if it held no tensor
    guesses: list[GuessRow]
    fullest: int  # the most that the device held, with the blocks from before the window
    fullest_high: int
    thread_peaks: int | None  # the sum of each thread's own peak; None if only the opener allocated

class LiveRow(NamedTuple):
    device: int
    address: int
    size: Amount
    site: int
    op: int
    shape: Shape | None
    imported: bool
    callers: int

class DeviceStats(NamedTuple):
    current: int
    peak: int
    num_allocs: int
    largest_alloc_size: int

class Extent(NamedTuple):
    serial: int
    address: int
    size: int

class SiteRow(NamedTuple):
    file: str
    line: int
    function: str
    end_line: int
    column: int
    end_column: int

class MemoryRow(NamedTuple):
    tick: int
    time: int
    device: int
    freed: bool
    op_serial: int
    address: int
    size: int
    live: int
    op: int
    shape: Shape | None

class VariantRow(NamedTuple):
    name: int
    site: int
    region: int
    device: int
    eager: bool
    composite: bool
    inputs: list[Shape | None]
    output: Shape | None
    totals: OpTotals
    time: int
    min_time: int
    stall: int

class OpRow(NamedTuple):
    serial: int
    variant: int
    start: int
    end: int
    thread: int

class OverwriteRow(NamedTuple):
    site: int
    size: int
    before: bool
    after: bool

# The BFC allocator
@final
class AddressSpace:
    def __init__(self, capacity: SupportsIndex | None = None) -> None: ...
    @property
    def capacity(self) -> int | None: ...
    @property
    def used(self) -> int: ...

@final
class Chunk:
    @property
    def region(self) -> int: ...
    @property
    def offset(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def address(self) -> int: ...

@final
class AllocatorStats:
    @property
    def bytes_in_use(self) -> int: ...
    @property
    def peak_bytes_in_use(self) -> int: ...
    @property
    def num_allocs(self) -> int: ...
    @property
    def largest_alloc_size(self) -> int: ...
    @property
    def pool_bytes(self) -> int: ...
    @property
    def peak_pool_bytes(self) -> int: ...
    @property
    def largest_free_chunk(self) -> int: ...
    @property
    def fragmentation(self) -> float: ...

@final
class BFCAllocator:
    def __init__(
        self,
        space: AddressSpace,
        memory_limit: SupportsIndex | None = None,
        allow_growth: bool = True,
        garbage_collection: bool = False,
        fragmentation_fraction: float = 0.0,
    ) -> None: ...
    def allocate(self, size: SupportsIndex) -> Chunk | None: ...
    def deallocate(self, chunk: Chunk | None) -> None: ...
    def stats(self) -> AllocatorStats: ...
    def clear_stats(self) -> None: ...
    def release_free_regions(self) -> int: ...
    def check_integrity(self) -> None: ...

# The ledger. Device 0 is the host, and n + 1 is GPU n.
@final
class Window:
    def __init__(
        self, with_curve: bool, with_stacks: bool = False, with_costs: bool = True
    ) -> None: ...
    @property
    def with_stacks(self) -> bool: ...
    def stop(self) -> None: ...  # The figures can still be read, with `close`.
    def close(self, op_name: Callable[[int], str] | None = None) -> list[UsageRow]: ...
    def snapshot(self, op_name: Callable[[int], str], /) -> list[UsageRow]: ...
    def collect_when_doubled(self, least: int, /) -> None: ...
    def pause(self) -> None: ...
    def resume(self) -> None: ...
    def history(self, device: int, /) -> list[tuple[int, int]] | None: ...
    def events(self) -> list[int]: ...  # of each device's timeline
    def survivors(self) -> list[LiveRow]: ...
    def collect(self) -> list[list[GroupRow]]: ...  # by device: what that frees of the peak

@final
class Booking:
    def __init__(self, device: int, address: int, size: int) -> None: ...
    def release(self) -> None: ...

def stop_counting_ops() -> None: ...
def exit_with_failure() -> None: ...  # once the interpreter has shut down
def live_groups(device: int, /) -> list[GroupRow]: ...
def callers(chain: int, /) -> list[int]: ...  # innermost first
def note_collection(phase: str, info: object, /) -> None: ...  # for `gc.callbacks`
def exchange_skipped_paths(prefixes: list[bytes], /) -> list[bytes]: ...
def memory_info(device: int, /) -> DeviceStats: ...
def reset_stats(device: int, /) -> None: ...
def reset_all_stats() -> None: ...
def touched() -> int: ...
def touch(devices: int, /) -> None: ...
def exchange_touched(devices: int, /) -> int: ...
def ever_touched() -> int: ...
def track_transfer(device: int, size: int, source: int, target: int, ns: int, /) -> None: ...
def gpu_block_at(address: int, /) -> Extent | None: ...
def gpu_array_at(address: int, /) -> Shape | None: ...
def gpu_blocks() -> list[Extent]: ...
def gpu_bytes_among(serials: Sequence[tuple[int, int]], largest: int, /) -> int: ...
def next_serial() -> int: ...
def set_in_doubt(in_doubt: bool, /) -> None: ...
def mark_estimated(device: int, slack: int | None) -> None: ...
def expect_workspace(request: int, size: int, low: int, high: int, /) -> None: ...
def name_workspace(name: str, unbounded: bool, /) -> None: ...
def may_repeat(device: int, name: str, size: int, allocations: int, moved: int, /) -> None: ...
def live_guesses(device: int, /) -> list[GuessRow]: ...
def on_refusal(listener: Callable[[GuessRow, str], None], /) -> None: ...  # with the library
def cancel_workspace() -> None: ...

# Sites and ops
class Role(enum.Enum):
    user = 0
    library = 1
    skipped = 2
    runner = 3

class Category(enum.Enum):
    none = 0
    creation = 1
    copy = 2
    transfer = 3
    elementwise = 4
    reduction = 5
    sort = 6
    fft = 7
    linalg = 8
    kernel = 9

class Importing(enum.Enum):
    nothing = 0
    project = 1
    library = 2

@final
class Untracked:
    def __init__(self) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *args: object) -> None: ...

class Cost(enum.Enum):
    none = 0
    elementwise = 1
    reduce = 2
    matmul = 3
    fft = 4
    move = 5
    gather = 6
    in_place = 7
    opaque = 8
    address = 9
    exported = 10

@final
class OpSpec:
    def __init__(
        self,
        name: str,
        category: Category,
        cost: Cost,
        *,
        inputs: int = ...,
        name_attribute: str | None = None,
        eager: bool = True,
        on_gpu: bool = False,
        listener: Callable[[Any, int], object] | None = None,
    ) -> None: ...

def add_path_rule(prefix: bytes, role: Role, category: Category, /) -> None: ...
def role_of_file(file: bytes, /) -> Role: ...
def skip_code(code: CodeType, /) -> None: ...
def importing() -> Importing: ...
def set_importing(what: Importing, /) -> None: ...
def bracket(
    function: Callable[[_Argument], _Result],
    before: Callable[[_Argument], _Token],
    after: Callable[[_Token], object],
    /,
) -> Callable[[_Argument], _Result]: ...
def alias_name(name: str, to: str, category: Category, /) -> None: ...
def name_text(name: int, /) -> str: ...
def current_site() -> int: ...
def current_op() -> int: ...
def site(site: int, /) -> SiteRow: ...
def stack(stack: int, /) -> list[int]: ...
def hook_function(target: object, spec: OpSpec) -> bool: ...
def hook_instance(target: object, spec: OpSpec, /) -> bool: ...
def hook_slot(target: type, slot: str, spec: OpSpec, /) -> bool: ...
def redirect(function: object, target: Callable[..., object], /) -> Callable[..., Any]: ...
def add_array_type(
    array_type: type,
    describe: Callable[[Any], tuple[int, int, str, int, tuple[int, ...]] | None],
    /,
) -> None: ...

# Profiler sessions
@final
class Recorder:
    def __init__(self, device_mask: int, cap: int, device_timing: bool, /) -> None: ...
    def stop(self) -> None: ...
    def thinned(self) -> bool: ...
    def variants(self) -> list[VariantRow]: ...
    def memory(self) -> list[MemoryRow]: ...
    def peaks(self) -> list[MemoryRow]: ...
    def ops(self) -> list[OpRow]: ...
    def trace(
        self,
        device: int,
        step: type[tuple[object, ...]],
        use: type[tuple[object, ...]],
        buffer: type[tuple[object, ...]],
        describe_step: Callable[[int, int], tuple[object, ...]],
        describe_origin: Callable[[int, int, Any], tuple[object, ...]],
        /,
    ) -> tuple[tuple[Any, ...], tuple[Any, ...], int]: ...
    def take_timed(self) -> list[tuple[int, int]]: ...

def now_ns() -> int: ...
def recording() -> bool: ...
def thread_number() -> int: ...
def exchange_region(region: int, /) -> int: ...
def mark_pointer_use(address: int, /) -> bool: ...
def set_device_timer(timer: object) -> None: ...

# Host memory
def track_numpy(api: object, major: int, /) -> None: ...
def foreign_handler_count() -> int: ...
def wrap_host_allocator(alloc: int, free: int, /) -> tuple[int, int]: ...
def set_host_debug(guard: bool, nan: bool, /) -> None: ...
def take_overwrites() -> list[OverwriteRow]: ...

# CuPy
@final
class CupyAllocator:
    def __init__(
        self, upstream: Callable[[int], Any], grow: Callable[[CupyAllocator, int, int], Any] | None
    ) -> None: ...
    def __call__(self, size: int, /) -> Any: ...
    @property
    def upstream(self) -> Callable[[int], Any]: ...
    def obtain(self, size: int, /) -> Any: ...
    def retire(self) -> None: ...
    def release_free_regions(self) -> None: ...
    def describe(self, size: int, /) -> str: ...

def connect_cupy(
    memory: object, array: type, dtype: type, device: int, stream: int, capturing: int, /
) -> None: ...
def set_gpu_adaptor(adaptor: Callable[[Callable[[int], Any], int], Any] | None) -> None: ...

# PyTorch
class Purpose(enum.Enum):
    none = 0
    parameters = 1
    buffers = 2
    gradients = 3
    optimiser_state = 4
    activations = 5
    backward_temporaries = 6
    optimiser_temporaries = 7
    workspace = 8
    cache = 9

def init_tensors(grad_enabled: int, /) -> None: ...
def set_purpose(address: int, purpose: Purpose, /) -> None: ...
def set_stepping(stepping: bool, /) -> None: ...
def cached_tensors() -> list[int]: ...
def observe_torch_allocator(variable: int, /) -> bool: ...
def observe_torch_calls(folder: bytes, /) -> bool: ...
def torch_allocator_is_observed() -> bool: ...
def unreported_torch_blocks() -> int: ...

# PyTorch's allocation of exactly `request` bytes is a modelled workspace with these bounds: this
# thread's next one in the running op or, with `lasting`, every one.
def model_request(
    request: int, low: int, high: int | None, lasting: bool, name: str = ""
) -> None: ...

# Analysis
def pack(intervals: list[tuple[int, int, int]], /) -> list[int]: ...

# Emulated kernels. A launch returns why the kernel failed, or None.
def kernel_services() -> list[tuple[str, int]]: ...
def launch_kernel(
    code: int,
    shape: int,
    data: int,
    grid: tuple[int, int, int],
    block: tuple[int, int, int],
    shared_bytes: int,
    arguments: list[bytes],
    block_seconds: float,
    launch_seconds: float,
    /,
) -> str | None: ...

# The simulated cards. A kind of memory has its number in cudaMemoryType.
class AllocationRow(NamedTuple):
    start: int
    size: int
    device: int
    kind: int

@final
class Streams:
    def create(self, flags: int, priority: int, /) -> int: ...
    def destroy(self, stream: int, /) -> None: ...
    def settings(self, stream: int, /) -> tuple[int, int]: ...
    def begin_capture(self, stream: int, mode: int, /) -> int: ...
    def end_capture(self, stream: int, /) -> tuple[int, int]: ...
    def graph_of(self, stream: int, /) -> int: ...
    def capture_status(self, stream: int, /) -> tuple[int, int]: ...
    def record(self, event: int, stream: int, flags: int, /) -> int: ...
    def wait(self, stream: int, event: int, flags: int, /) -> int: ...
    def forget_event(self, event: int, /) -> None: ...
    def admit(self, stream: int, /) -> int: ...
    def check_unsafe_call(self) -> int: ...
    def check_not_captured(self, stream: int, /) -> int: ...
    def check_event_read(self, event: int, /) -> int: ...
    def query_stream(self, stream: int, /) -> int: ...
    def query_event(self, event: int, /) -> int: ...
    def query_device(self) -> int: ...

@final
class LaunchLimits:
    def __init__(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        threads: int,
        shared_bytes: int,
        shared_bytes_on_request: int,
    ) -> None: ...

@final
class SharedCard:
    def __init__(
        self, gpus: int, capacity: int | None, total: int, limits: LaunchLimits
    ) -> None: ...
    @property
    def streams(self) -> Streams: ...
    @property
    def gpus(self) -> int: ...
    def charge(self, device: int, size: int, /) -> bool: ...
    def refund(self, device: int, size: int, /) -> None: ...
    def used(self, device: int, /) -> int: ...
    def add(self, start: int, size: int, device: int, kind: int, /) -> None: ...
    def remove(self, start: int, /) -> None: ...
    def find(self, address: int, /) -> AllocationRow | None: ...
    def placed(self) -> list[AllocationRow]: ...
    def back_with(self, start: int, end: int, /) -> None: ...
    def free_and_total(self) -> tuple[int, int]: ...
    def request_shared(self, kernel: int, size: int, static_shared: int, /) -> bool: ...
    def most_dynamic_shared(self, kernel: int, static_shared: int, /) -> int: ...
    def launch_problem(
        self,
        kernel: int,
        grid: Sequence[int],
        block: Sequence[int],
        dynamic_shared: int,
        static_shared: int,
        most_threads: int,
        /,
    ) -> str: ...

class StandInKind(enum.Enum):
    keep = 0
    unsimulated = 1
    succeed = 2
    launch = 3
    write = 4
    handle = 5
    python = 6

def simulated_device() -> int: ...
def set_simulated_device(device: int, /) -> None: ...
def simulated_device_entry() -> int: ...
def new_handle() -> int: ...
def add_stand_in(
    pattern: str, kind: StandInKind, value: int, data: bytes, function: Callable[..., object] | None
) -> None: ...
def add_runtime_stand_ins(card: SharedCard, /) -> None: ...
def attach_to_torch(folder: bytes, lend: Callable[[int], object], /) -> None: ...
def take_deferred_error() -> BaseException | None: ...
def native_callers() -> str: ...

# PyTorch's ops on the emulator
def follow_launches(on_stray: Callable[[], object], /) -> bool: ...  # False if it cannot
def note_launch() -> int: ...
def enter_op() -> bool: ...  # False inside an op that has launched, and then it is not entered
def leave_op() -> bool: ...  # whether it has launched
def op_has_launched() -> bool: ...
def unwrapped_tensor(age: int, /) -> Any: ...  # 0 is the last number that reached Python

# Function pointers
def make_trampoline(target: Callable[..., object], arguments: str, result: str, /) -> int: ...
def rebind(prefix: bytes, old: int, new: int, /) -> int: ...
def memory_file(name: str, /) -> int: ...
def read_capsule(capsule: object, /) -> tuple[int, str]: ...
def aim_capsule(capsule: object, address: int, /) -> None: ...
def watch_file_changes(ask: Callable[[str, int, bytes], bool] | None) -> None:
    """`ask` gets the kind of change, a folder as in `openat` and the path. False refuses it."""
