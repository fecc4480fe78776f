"""The profiler session."""

from collections.abc import Iterable
from typing import NoReturn, final

from pytest_devmem import _native
from pytest_devmem.backends import ensure_tracking
from pytest_devmem.measure import op_hooks, runtime
from pytest_devmem.measure.backend import Program
from pytest_devmem.measure.registry import registry
from pytest_devmem.measure.window import Window
from pytest_devmem.model.devices import CPU, NAMES, parse_device
from pytest_devmem.model.sizes import parse_count
from pytest_devmem.profiler import regions
from pytest_devmem.profiler.profile import Profile, Uploads
from pytest_devmem.profiler.programs import Programs
from pytest_devmem.profiler.recording import Recording
from pytest_devmem.profiler.timing import DeviceTimes, timer

MAX_EVENTS = 500_000
_BITS = {name: 1 << number for number, name in enumerate(NAMES)}


def _cache_hits() -> int:
    return sum(backend.program_cache_hits() for backend in registry.active)


@final
class DeviceProfilerSession:
    """Records ops and memory on every thread, from `create()` until `collect_data()`."""

    @classmethod
    def create(
        cls,
        *,
        devices: object = None,
        trace_host: bool = True,
        device_timing: bool = True,
        max_events: int = MAX_EVENTS,
    ) -> "DeviceProfilerSession":
        """`devices` is one device or several, by default all. `trace_host` adds or drops CPU:0.

        Past `max_events` ops or memory events the timeline is thinned; totals stay exact.
        Raises Unsupported if op hooks are turned off.
        """
        op_hooks.require("the profiler")
        ensure_tracking()
        if devices is None:
            names = set(NAMES)
        else:
            several = isinstance(devices, Iterable) and not isinstance(devices, str)
            listed = devices if several else [devices]
            names = {name for d in listed for name in registry.expand(parse_device(d))}  # type: ignore[attr-defined]
        names -= set() if trace_host else {CPU}
        return cls(names, device_timing, max(2, parse_count(max_events)))

    def __init__(self, devices: set[str], device_timing: bool, max_events: int) -> None:
        clocks = (backend.clock() for backend in registry.active if device_timing)
        self._clock = next(filter(None, clocks), None)
        self._default = next(iter(devices)) if len(devices) == 1 else None
        self._programs: list[Program] = []
        self._hits = _cache_hits()
        self._upload_time = self._first_upload = self._last_upload = 0
        self._regions = regions.RegionLog()
        self._window: Window | None = Window("profile")
        self._start, self._end = _native.now_ns(), 0
        mask = sum(map(_BITS.__getitem__, devices))
        self._recorder = _native.Recorder(mask, max_events, self._clock is not None)
        self._times = DeviceTimes(self._recorder)
        if self._clock:
            timer.attach(self._times, self._clock)
        regions.logs.append(self._regions)
        registry.program_listeners.append(self._programs.append)
        registry.upload_listeners.append(self._uploaded)

    def _uploaded(self, start: int, end: int) -> None:
        self._upload_time += end - start
        self._first_upload = self._first_upload or start
        self._last_upload = start

    def stop(self) -> None:
        """Ends the recording, and leaves the work of `collect_data` for later."""
        if self._window and not self._end:
            self._recorder.stop()
            self._end = _native.now_ns()
            regions.logs.remove(self._regions)
            registry.program_listeners.remove(self._programs.append)
            registry.upload_listeners.remove(self._uploaded)
            self._window.stop()

    def collect_data(self) -> Profile:
        """Stops the session. It can be called once."""
        self.stop()
        window, self._window, end = self._window, None, self._end
        if window is None:
            raise RuntimeError("collect_data() has already been called on this session")
        measurement = window.close(self._default)
        if self._clock:
            timer.detach(self._times)

        from_disk = sum(bool(program.cached) for program in self._programs)
        programs = Programs(tuple(self._programs), max(0, _cache_hits() - self._hits) + from_disk)
        simulated = runtime.current().simulated
        uploads = Uploads(1000 * self._upload_time, 1000 * (self._last_upload - self._first_upload))
        return Profile(
            Recording(
                self._recorder, self._start, end, self._regions, self._times, programs, simulated
            ),
            measurement,
            {usage.device: registry.reserved(usage.device) for usage in measurement.usages},
            Uploads(None, None) if simulated else uploads,
        )

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("a DeviceProfilerSession cannot be copied or pickled")
