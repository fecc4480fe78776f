"""What a profiler session returns."""

from functools import cached_property
from typing import Any, NamedTuple, final

from pytest_devmem.collector import no_collection
from pytest_devmem.errors import Undecided
from pytest_devmem.measure.explain.floor import Floor, floor
from pytest_devmem.model.measurement import Measurement
from pytest_devmem.model.sizes import parse_size
from pytest_devmem.profiler import chrome, protos
from pytest_devmem.profiler.advice import review
from pytest_devmem.profiler.advice.finding import Advice, Review
from pytest_devmem.profiler.metrics import OpMetricsDb
from pytest_devmem.profiler.placement import Plan, plan
from pytest_devmem.profiler.programs import Programs
from pytest_devmem.profiler.recording import Recording
from pytest_devmem.profiler.trace import Buffer, Trace


class PrecisionStats(NamedTuple):
    compute_16bit_ps: int
    compute_32bit_ps: int


class Uploads(NamedTuple):
    duration_ps: int | None
    start_gaps_ps: int | None


@final
class Profile:
    """The ops, buffers and programs that a profiler session recorded.

    `measurement` holds the session's figures, and `programs` what was compiled or planned.
    `thinned` is True if the timeline passed `max_events`; totals are exact even then. Times
    are in picoseconds. A `device` argument is by default the one with the largest peak.
    """

    def __init__(
        self,
        recording: Recording,
        measurement: Measurement,
        reserved: dict[str, int | None],
        uploads: Uploads,
    ) -> None:
        self._recording, self._reserved = recording, reserved
        self._traces: dict[str, Trace] = {}
        self._reviews: dict[str, Review] = {}
        self.measurement = measurement
        self.programs: Programs = recording.programs
        self.thinned = recording.recorder.thinned()
        self.total_time_ps = 1000 * (recording.end - recording.start)
        self.total_host_infeed_enq_duration_ps = uploads.duration_ps
        self.total_host_infeed_enq_start_timestamp_ps_diff = uploads.start_gaps_ps

    @property
    def peak(self) -> int:
        """The most bytes that were live at once."""
        return self.measurement.peak

    @cached_property
    def ops(self) -> OpMetricsDb:
        """Every op and region by name, at whatever depth it ran."""
        return OpMetricsDb([*self._recording.variants, *self._recording.region_metrics.values()])

    @property
    def total_op_time_ps(self) -> int:
        """The sum of the self times that are known."""
        return sum(op.self_time_ps or 0 for op in self.ops.metrics_db)

    @property
    def precision_stats(self) -> PrecisionStats:
        """The time of ops with flops, by the width of their first operand."""

        def time_in(*dtypes: str) -> int:
            ops = (op for op in self._recording.variants if op.flops)
            return sum(op.time_ps or 0 for op in ops if _first_dtype(op.long_name) in dtypes)

        return PrecisionStats(time_in("float16", "bfloat16"), time_in("float32", "complex64"))

    def trace(self, device: object = None) -> Trace:
        """The buffer intervals of one device: by default, the judged one."""
        name = self.measurement.device if device is None else self.measurement[device].device
        if self.thinned:
            raise ValueError("the timeline was thinned, so buffers are missing: raise max_events")
        if name not in self._traces:
            with no_collection():
                self._traces[name] = self._recording.trace(name)
        return self._traces[name]

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        """Each block's allocation, uses and free."""
        return self.trace().buffers

    def advice_for(self, device: object = None) -> tuple[Advice, ...]:
        """Up to three changes that lower the peak. It is empty where none is known to be safe."""
        return self._review(device).advice

    def why_no_advice(self, device: object = None) -> str:
        """The reasons why `advice_for` is empty, one a line, or "" if it is not."""
        return self._review(device).why_none

    def _review(self, device: object) -> Review:
        if self.thinned:
            return Review(why_none="the timeline was thinned, so buffers are missing")
        if self._unsure():
            return Review(why_none="a real run may use its buffers differently from this dry run")
        trace = self.trace(device)
        if trace.device not in self._reviews:
            with no_collection():
                self._reviews[trace.device] = review(trace)
        return self._reviews[trace.device]

    @cached_property
    def advice(self) -> tuple[Advice, ...]:
        """`advice_for` the default device."""
        return self.advice_for()

    def plan(self, capacity: object, device: object = None) -> Plan:
        """Picks idle buffers to park in host memory, so that the peak fits the size `capacity`.

        Raises `Undecided` after a dry run's read, and ValueError if the timeline was thinned.
        """
        if self._unsure():
            raise Undecided("no plan: a real run may use its buffers differently from this dry run")
        with no_collection():
            return plan(self.trace(device), parse_size(capacity))

    def floor(self, device: object = None) -> Floor:
        """The live peak, the size of a best-fit packing, and what the pool reserved."""
        trace = self.trace(device)
        with no_collection():
            intervals = [(buffer.start, buffer.end, buffer.size) for buffer in trace.buffers]
            return floor(intervals, self._reserved.get(trace.device))

    def _unsure(self) -> bool:
        return self.measurement.doubt is not None and not self.measurement.trusted

    def to_chrome_trace(self) -> dict[str, Any]:
        """For Perfetto or chrome://tracing, once saved as JSON."""
        return chrome.chrome_trace(self._recording)

    def to_xspace(self) -> bytes:
        """A serialized XSpace, for xprof. Like the two below, it needs the extra `protobuf`."""
        return protos.xspace(self._recording)

    def to_step_stats(self) -> bytes:
        """A serialized StepStats, in TensorFlow's format."""
        return protos.step_stats(self._recording)

    def to_op_metrics_db(self) -> bytes:
        """A serialized OpMetricsDb, in which an unknown time reads as 0."""
        return protos.op_metrics_db(
            self._recording.top_level(),
            total_time_ps=self.total_time_ps,
            total_op_time_ps=self.total_op_time_ps,
            precision_stats=self.precision_stats._asdict(),
            total_host_infeed_enq_duration_ps=self.total_host_infeed_enq_duration_ps,
            total_host_infeed_enq_start_timestamp_ps_diff=(
                self.total_host_infeed_enq_start_timestamp_ps_diff
            ),
        )


def _first_dtype(long_name: str) -> str:
    return long_name.partition("(")[2].partition("[")[0]
