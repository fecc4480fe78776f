"""XSpace, StepStats and OpMetricsDb, serialised for xprof and TensorFlow's tools."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, final

from pytest_devmem.measure import runtime
from pytest_devmem.model.devices import CPU, NAMES
from pytest_devmem.model.text import printable
from pytest_devmem.profiler.chrome import HOST_TIMES, THINNED
from pytest_devmem.profiler.formats import new_message
from pytest_devmem.profiler.metrics import OpMetrics
from pytest_devmem.profiler.recording import MemoryEvent, Recording

_DATA_TYPES = {"float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int16": 5, "int8": 6}
_DATA_TYPES |= {"complex64": 8, "int64": 9, "bool": 10, "bfloat16": 14, "float16": 19}
_OP_FIELDS = """
    name long_name category provenance is_eager occurrences time_ps self_time_ps min_time_ps
    flops bytes_accessed dma_stall_ps deduplicated_name hlo_module_id""".split()


def _tf_name(name: str) -> str:
    """xprof drops an op whose name or type is not spelled as TensorFlow's are."""
    return re.sub(r"[^A-Za-z0-9_.]", "_", name).lstrip("_") or "op"


def _tf_op(op: OpMetrics) -> str:
    return f"{_tf_name(op.name)}:{op.category.capitalize()}"


@final
class _Plane:
    """Adds one device's events to an XSpace, and gives each name its id."""

    def __init__(self, space: Any, name: str) -> None:
        self._plane = space.planes.add(id=len(space.planes), name=name)
        self._lines: dict[int, Any] = {}
        self._events: dict[str, int] = {}
        self._stats: dict[str, int] = {}

    def _id(self, known: dict[str, int], table: Any, name: str) -> int:
        if name not in known:
            known[name] = len(known) + 1
            table.add(key=known[name], value={"id": known[name], "name": name})
        return known[name]

    def add(self, line: int, title: str, name: str, start: int, end: int, **stats: object) -> None:
        if line not in self._lines:
            self._lines[line] = self._plane.lines.add(id=line, name=title)
        event = self._lines[line].events.add(
            metadata_id=self._id(self._events, self._plane.event_metadata, name),
            offset_ps=1000 * start,
            duration_ps=1000 * (end - start),
        )
        for key, value in stats.items():
            kind = "str_value" if isinstance(value, str) else "int64_value"
            number = self._id(self._stats, self._plane.stat_metadata, key)
            event.stats.add(metadata_id=number, **{kind: value})


def xspace(recording: Recording) -> bytes:
    """Ops go on the plane of their device. xprof looks for all memory events on the host's."""
    space = new_message("XSpace", hostnames=["devmem"], warnings=[HOST_TIMES])
    space.warnings.extend([THINNED] if recording.recorder.thinned() else [])
    host = _Plane(space, "/host:CPU")
    planes = {CPU: host}
    for op, thread, start, end, _ in recording.timeline():
        if op.category == "region":  # xprof drops an op that holds others.
            host.add(thread, f"Thread {thread}", printable(op.name), start, end)
            continue
        device = op.device
        if device not in planes:
            planes[device] = _Plane(space, f"/device:{device}")
        title = f"Thread {thread}" if device == CPU else f"Stream #{thread}"
        long_name = printable(op.long_name)
        planes[device].add(
            thread, title, _tf_op(op), start, end, tf_op=_tf_op(op), long_name=long_name
        )

    memory = recording.memory()
    peaks: defaultdict[str, int] = defaultdict(int)
    for event in memory:
        peaks[event.device] = max(peaks[event.device], event.live)
    cards = runtime.current().cards
    card = cards.capacity if cards else None
    for event in memory:
        capacity = max(peaks[event.device], (event.device != CPU and card) or 0)
        host.add(
            0,
            "Memory",
            "MemoryDeallocation" if event.freed else "MemoryAllocation",
            event.time,
            event.time,
            allocator_name=event.device,
            bytes_allocated=event.live,
            bytes_available=capacity - event.live,
            bytes_reserved=0,
            peak_bytes_in_use=peaks[event.device],
            requested_bytes=event.size,
            allocation_bytes=event.size,
            addr=event.address,
            # Not as tf_op: xprof would count each such event as a call of the op.
            region_type=printable(event.op),
            shape=str(list(event.array.shape)).replace(" ", "") if event.array else "",
            data_type=_DATA_TYPES.get(event.array.dtype, 0) if event.array else 0,
        )
    return bytes(space.SerializeToString())


def step_stats(recording: Recording) -> bytes:
    """Each call of an op is a node, with the allocations that it made."""
    stats = new_message("StepStats")
    by_op: defaultdict[int, list[MemoryEvent]] = defaultdict(list)
    for event in recording.memory():
        by_op[event.op_serial].append(event)
    devices: dict[str, Any] = {}
    for op, thread, start, end, serial in recording.timeline():
        if op.device not in devices:
            devices[op.device] = stats.dev_stats.add(device=f"/device:{op.device}")
        name = _tf_name(op.name)
        node = devices[op.device].node_stats.add(
            node_name=name,
            timeline_label=f"{name} = {op.category.capitalize()}()",
            thread_id=thread,
            all_start_micros=start // 1000,
            op_end_rel_micros=(end - start) // 1000,
            all_end_rel_micros=(end - start) // 1000,
            all_start_nanos=start,
            op_end_rel_nanos=end - start,
            all_end_rel_nanos=end - start,
        )
        for device in sorted(
            {event.device for event in by_op[serial]} if serial else (), key=NAMES.index
        ):
            _add_memory(node, device, [e for e in by_op[serial] if e.device == device], end)
    return bytes(stats.SerializeToString())


def _add_memory(node: Any, device: str, events: list[MemoryEvent], end: int) -> None:
    used = node.memory.add(allocator_name=device)
    for event in events:
        change = -event.size if event.freed else event.size
        used.allocation_records.add(alloc_micros=event.time // 1000, alloc_bytes=change)
        if event.time <= end or not event.freed:
            used.total_bytes += max(change, 0)
            used.live_bytes += change
            used.peak_bytes = max(used.peak_bytes, used.live_bytes)
            used.allocator_bytes_in_use = event.live


def op_metrics_db(ops: Iterable[OpMetrics], **totals: object) -> bytes:
    """An unknown time is left out, which a reader of this format sees as 0."""
    database = new_message("OpMetricsDb", metrics_db=map(_op_fields, ops), **totals)
    return bytes(database.SerializeToString())


def _op_fields(op: OpMetrics) -> dict[str, Any]:
    fields = {name: getattr(op, name) for name in _OP_FIELDS}
    fields = {k: printable(v) if isinstance(v, str) else v for k, v in fields.items()}
    fields["memory_accessed_breakdown"] = [a._asdict() for a in op.memory_accessed_breakdown]
    dimensions = [d._replace(size=min(d.size, 2**31 - 1))._asdict() for d in op.layout.dimensions]
    fields["layout"] = {"dimensions": dimensions}
    if op.children:
        fields["children"] = {"metrics_db": [_op_fields(c) for c in op.children.metrics_db]}
    return {name: value for name, value in fields.items() if value is not None}
