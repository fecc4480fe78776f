"""Windows: they open and stop, and then join every source's figures in a Measurement."""

import dataclasses
import functools
import gc
import itertools
import threading
from typing import NamedTuple, final

from pytest_devmem import _native
from pytest_devmem.measure import groups, op_hooks, runtime, scope
from pytest_devmem.measure.backend import External
from pytest_devmem.measure.explain.leaks import find_leaks
from pytest_devmem.measure.registry import registry
from pytest_devmem.measure.sites import op_name
from pytest_devmem.measure.usages import Detail, RowReader
from pytest_devmem.measure.watches import Watches, add_leak, combine
from pytest_devmem.model.caveats import Unseen
from pytest_devmem.model.devices import CPU, EACH_GPU, NAMES
from pytest_devmem.model.measurement import (
    IDLE,
    Figure,
    Leak,
    Measurement,
    Span,
    Usage,
    by_line,
)

_NO_OPS = (Unseen(CPU, op_hooks.OFF, "op"), Unseen(EACH_GPU, op_hooks.OFF, "op"))
_with_curves: list[_native.Window] = []  # the open windows that keep a timeline


def gpus_used() -> tuple[str, ...]:
    """The GPUs that the current scope has allocated on, fixtures included."""
    mask = _native.touched()
    return tuple(NAMES[n] for n in range(1, mask.bit_length()) if mask >> n & 1) if mask > 1 else ()


class PlainFigures(NamedTuple):
    """The host's figures, in bytes."""

    peak: int
    retained: int


class _Raw(NamedTuple):
    rows: list[_native.UsageRow]
    reports: list[External | Unseen]
    leaks: tuple[Leak, ...] | None
    gpus: tuple[str, ...]  # those that the scope had used
    spans: tuple[Span, ...]


_IDLE_FIGURES = PlainFigures(0, 0)


@final
class Window:
    """A span of time whose allocations are measured. It is open until `close`.

    With `curve` it keeps the live bytes over time, and so does a `charted` one inside it. With
    `stacks` it records the callers of each site, and which blocks the cycle collector frees.
    Without `costs`, its ops may lack their flops and the bytes that they access. `samples` is the
    number of times that `sample_leaks` will be called. A window that is opened for other code is
    given that code's `owner`: its scope, and the ledger's id for its thread.
    """

    _raw: _Raw | None = None

    def __init__(
        self,
        label: str = "",
        *,
        curve: bool = False,
        charted: bool = False,
        stacks: bool = False,
        costs: bool = True,
        samples: int = 0,
        owner: tuple[scope.Scope, int] | None = None,
    ) -> None:
        self.label, self._stacks = label, stacks
        self._older_threads = groups.thread_names() if threading.active_count() > 1 else {}
        self._outer = _with_curves[-1] if _with_curves else None
        self._began = self._outer.events() if self._outer else []
        if stacks:
            _follow_collections()
        # A backend's watch reports only once, so each sample needs a watch of its own.
        self._watches = [Watches() for _ in range(samples + 1)]
        self._unseen: list[Unseen] = []  # by the samples' watches
        self._older_pools = registry.older_pools()
        curve_too = curve or (charted and self._outer is not None)
        self.native = _native.Window(curve_too, stacks, costs, owner[1] if owner else 0)
        if curve:
            _with_curves.append(self.native)
        self.scope = owner[0] if owner else scope.join()

    def snapshot(self, default: str | None = None) -> Measurement:
        """The ledger's figures so far. The window stays open."""
        return self._measure(self._raw_figures(self.native.snapshot(op_name), [], None), default)

    def sample_leaks(self) -> dict[str, Leak]:
        """What survives a collection now, by device. The window stays open."""
        leaks = find_leaks(self.native, explain=False)
        for report in self._watches.pop().stop():
            if isinstance(report, External):
                leaks = add_leak(leaks, report)
            elif report not in self._unseen:
                self._unseen.append(report)
        return {leak.device: leak for leak in leaks}

    def stop(self, *, leaks: bool = False) -> None:
        """Ends the window. Its figures are still raw, and `close` works them out."""
        if self._raw:
            return
        try:
            found = find_leaks(self.native) if leaks else None
            runtime.poll()
            self.native.stop()
            reports = self._watches.pop().stop()
            reports += [unseen for unseen in self._unseen if unseen not in reports]
            while self._watches:  # An exception has cut the samples short.
                self._watches.pop().stop()
            self._raw = self._raw_figures(self.native.close(op_name), reports, found)
        finally:
            self._release()

    def _raw_figures(
        self,
        rows: list[_native.UsageRow],
        reports: list[External | Unseen],
        leaks: tuple[Leak, ...] | None,
    ) -> _Raw:
        spans = self._spans() if self._outer else ()
        return _Raw(rows, [*registry.unseen, *reports], leaks, gpus_used(), spans)

    @property
    def plain_figures(self) -> PlainFigures | None:
        """Those of a stopped window in which one thread used only the host, and all was seen.

        Nothing that happens later bears on such a window, so its `close` can wait.
        """
        if not (raw := self._raw) or raw.reports or raw.gpus or runtime.current().cards:
            return None
        if not raw.rows:
            return _IDLE_FIGURES
        row = raw.rows[0]
        is_plain = len(raw.rows) == 1 and not (row.device or row.modules or row.thread_peaks)
        return PlainFigures(row.peak.bytes, row.live) if is_plain else None

    def close(
        self, default: str | None = None, *, leaks: bool = False, detail: Detail = Detail.LINES
    ) -> Measurement:
        """`default` names the devices to judge, in place of those that the scope used."""
        self.stop(leaks=leaks)
        assert self._raw
        measurement = self._measure(self._raw, default, detail)
        spans = self._raw.spans
        return dataclasses.replace(measurement, spans=spans) if spans else measurement

    def _release(self) -> None:
        if self.native in _with_curves:
            _with_curves.remove(self.native)
        scope.release(self.scope)

    def with_garbage(self, measurement: Measurement) -> Measurement:
        """Runs a collection, and adds the peak's blocks that it frees to each `Usage.collected`.

        `measurement` is what `close` gave. None of its figures changes.
        """
        freed = dict(zip(NAMES, self.native.collect(), strict=False))

        def completed(usage: Usage) -> Usage:
            earlier = [part for site in usage.collected for part in site.parts]
            now = groups.parts_of(freed.get(usage.device, ()), stacks=self._stacks)
            return usage._replace(collected=by_line([*earlier, *now]))

        return dataclasses.replace(measurement, usages=tuple(map(completed, measurement.usages)))

    def _spans(self) -> tuple[Span, ...]:
        ends = self._outer.events() if self._outer else []
        begins = itertools.chain(self._began, itertools.repeat(0))
        return tuple(span for span in map(Span, NAMES, begins, ends) if span.end)

    def _measure(
        self, raw: _Raw, default: str | None, detail: Detail = Detail.LINES
    ) -> Measurement:
        rows, reports, leaks, used, _ = raw
        simulated = runtime.current().simulated
        if not (rows or reports or default or leaks or simulated or used):
            return _nothing(self.label, registry.gpu_count(), _unseen_ops())

        reader = RowReader(self.scope, self._older_threads, self._older_pools, stacks=self._stacks)
        ran_backward = any(op.name == "backward" for row in rows if row.purposes for op in row.ops)
        usages = {NAMES[r.device]: reader.usage(r, detail, ran_backward=ran_backward) for r in rows}
        unseen = [*_unseen_ops()]
        for item in reports:
            if isinstance(item, Unseen):
                unseen.append(item)
                continue
            _native.touch(1 << NAMES.index(item.device))
            used = gpus_used()
            usages[item.device] = combine(usages.get(item.device), item)
            leaks = None if leaks is None else add_leak(leaks, item)
        judged = registry.expand(default) if default else _in_use(usages, used)
        for name in judged:
            usages[name] = usages.get(name) or reader.blank(name)
        for name in [name for item in unseen if not item.only for name in _hidden(item)]:
            usage = usages.get(name, Usage(name))
            usages[name] = usage._replace(basis="unmeasured", peak_high=None)
        return Measurement(
            tuple(usages.values()),
            judged,
            reader.blank(NAMES[1]) if simulated else IDLE,
            self.label,
            self.scope.doubt,
            tuple(self.scope.assumptions),
            tuple(unseen),
            leaks or (),
            registry.gpu_count(),
            self.scope.trusted,
            device_named=default is not None,
            context=Figure(*runtime.room().context) if simulated and runtime.room().bytes else None,
        )


def _in_use(usages: dict[str, Usage], used: tuple[str, ...]) -> tuple[str, ...]:
    """The devices of a budget that names none: the scope's GPUs, and the host if it did the work.

    A fixture's array on a GPU must not take the budget away from a window that works on the host.
    """
    working = [name for name, usage in usages.items() if name != CPU and usage.allocations]
    gpus = tuple(sorted({*used, *working}, key=NAMES.index)) if working else used
    if gpus and (working or usages.get(CPU, IDLE).is_only_scalars):
        return gpus
    return (*gpus, CPU)


@functools.lru_cache(maxsize=8)
def _nothing(label: str, gpus: int, unseen: tuple[Unseen, ...]) -> Measurement:
    """Most tests of most suites allocate no array, so they share one measurement."""
    return Measurement((IDLE,), (CPU,), IDLE, label, unmeasured=unseen, gpus=gpus)


def _unseen_ops() -> tuple[Unseen, ...]:
    return () if op_hooks.enabled() else _NO_OPS


def _hidden(unseen: Unseen) -> list[str]:
    """The devices to show as unmeasured. If we know of no GPU, there may still be a first one."""
    if unseen.device != EACH_GPU:
        return [unseen.device]
    return list(NAMES[1 : max(registry.gpu_count(), 1) + 1])


@functools.cache
def _follow_collections() -> None:
    """The callback stays: removing it in a collection would lose the news of that one's end."""
    gc.callbacks.append(_native.note_collection)
