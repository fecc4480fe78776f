"""Op metrics, with the fields of TensorFlow's op_metrics.proto. Times are in picoseconds."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, final

READ, WRITE = 1, 2
HOST_SPACE, DEVICE_SPACE = 0, 1


class MemoryAccessed(NamedTuple):
    operation_type: int
    memory_space: int
    bytes_accessed: int


class Dimension(NamedTuple):
    size: int
    alignment: int = 1
    semantics: int = 0


class Layout(NamedTuple):
    dimensions: tuple[Dimension, ...] = ()  # of the result, last axis first


@final
class OpMetricsDb(Mapping[str, "OpMetrics"]):
    """Ops by name. Each has a variant for every site and signature."""

    def __init__(self, variants: Iterable["OpMetrics"] = ()) -> None:
        groups: defaultdict[tuple[str, bool], list[OpMetrics]] = defaultdict(list)
        for variant in variants:
            groups[variant.name, variant.category == "region"].append(variant)
        merged = {
            f"{name} (region)" if is_region and (name, False) in groups else name: _merge(group)
            for (name, is_region), group in groups.items()
        }
        self._ops = dict(sorted(merged.items(), key=lambda item: -item[1].bytes_allocated))

    def __getitem__(self, name: str) -> "OpMetrics":
        if name not in self._ops:
            raise KeyError(f"no op {name!r} ran; these did: {', '.join(self._ops) or 'none'}")
        return self._ops[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._ops)

    def __len__(self) -> int:
        return len(self._ops)

    def __repr__(self) -> str:
        return f"OpMetricsDb({', '.join(self._ops)})"

    @property
    def metrics_db(self) -> list["OpMetrics"]:
        return [variant for op in self._ops.values() for variant in op.variants]


@final
@dataclass(frozen=True)
class OpMetrics:
    """The times are those of the op's device, and None where that device was not timed."""

    name: str
    long_name: str
    category: str
    provenance: str
    device: str
    occurrences: int
    time_ps: int | None
    self_time_ps: int | None
    min_time_ps: int | None
    host_time_ps: int
    dma_stall_ps: int | None = 0
    is_eager: bool = True
    flops: int = 0
    memory_accessed_breakdown: tuple[MemoryAccessed, ...] = ()
    layout: Layout = field(default_factory=Layout)
    hlo_module_id: int = 0
    bytes_allocated: int = 0
    peak_bytes: int = 0  # the most that one occurrence held at once
    workspace_bytes: int = 0  # allocated and freed inside the op
    children: OpMetricsDb = field(default_factory=OpMetricsDb, repr=False)
    variants: tuple["OpMetrics", ...] = field(default=(), repr=False)

    @property
    def deduplicated_name(self) -> str:
        return self.name

    @property
    def bytes_read(self) -> int:
        return self._accessed(READ)

    @property
    def bytes_written(self) -> int:
        return self._accessed(WRITE)

    @property
    def bytes_accessed(self) -> int:
        return self.bytes_read + self.bytes_written

    def _accessed(self, kind: int) -> int:
        return sum(a.bytes_accessed for a in self.memory_accessed_breakdown if a[0] == kind)


def total(values: Iterable[int | None]) -> int | None:
    """None if any part is unknown."""
    listed = list(values)
    return None if None in listed else sum(filter(None, listed))


def summed_accesses(ops: Iterable[OpMetrics]) -> tuple[MemoryAccessed, ...]:
    sums: defaultdict[tuple[int, int], int] = defaultdict(int)
    for op in ops:
        for kind, space, size in op.memory_accessed_breakdown:
            sums[kind, space] += size
    return tuple(MemoryAccessed(*key, size) for key, size in sorted(sums.items()))


def _merge(variants: Sequence[OpMetrics]) -> OpMetrics:
    """What cannot be added up comes from the variant that allocated most."""
    ordered = sorted(variants, key=lambda op: (-op.bytes_allocated, -op.occurrences))
    shortest = [op.min_time_ps for op in ordered]
    return dataclasses.replace(
        ordered[0],
        occurrences=sum(op.occurrences for op in ordered),
        time_ps=total(op.time_ps for op in ordered),
        self_time_ps=total(op.self_time_ps for op in ordered),
        min_time_ps=None if None in shortest else min(time or 0 for time in shortest),
        host_time_ps=sum(op.host_time_ps for op in ordered),
        dma_stall_ps=total(op.dma_stall_ps for op in ordered),
        is_eager=all(op.is_eager for op in ordered),
        flops=sum(op.flops for op in ordered),
        memory_accessed_breakdown=summed_accesses(ordered),
        bytes_allocated=sum(op.bytes_allocated for op in ordered),
        peak_bytes=max(op.peak_bytes for op in ordered),
        workspace_bytes=sum(op.workspace_bytes for op in ordered),
        children=OpMetricsDb(child for op in ordered for child in op.children.metrics_db),
        variants=tuple(ordered),
    )
