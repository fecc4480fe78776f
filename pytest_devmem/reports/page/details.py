"""All that the page shows of a test once it is opened.

A large suite's stacks and timelines would take hundreds of megabytes as plain JSON. So tests are
compressed in batches, and the browser unpacks only the batch of the test that is being looked at.
"""

import base64
import json
import operator
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence

from pytest_devmem.baseline.changes import change
from pytest_devmem.collector import no_collection
from pytest_devmem.judge.callers import caller_lines
from pytest_devmem.model.composition import left_out, title
from pytest_devmem.model.results import (
    BudgetResult,
    ChangeResult,
    DeviceResult,
    FrameResult,
    SiteResult,
    TestResult,
    TimelineResult,
    WindowResult,
    to_json,
)
from pytest_devmem.model.sizes import format_size
from pytest_devmem.reports import budgets
from pytest_devmem.reports.page import rows

BATCH = 250
Data = dict[str, object]


def batches(tests: Sequence[TestResult]) -> Iterator[str]:
    """Each is the Base64 of deflated JSON, with up to `BATCH` tests and the frames they share."""
    for start in range(0, len(tests), BATCH):
        with no_collection():
            text = _Batch().as_json(tests[start : start + BATCH])
        yield base64.b64encode(zlib.compress(text.encode())).decode()


def _differences(values: Sequence[int]) -> list[int]:
    return [*map(operator.sub, values, (0, *values))]


def _notes(test: TestResult) -> list[str]:
    notes = [f"{test.doubt}; what came later is not certain"] if test.doubt else []
    notes += [*test.assumptions, *(f"unmeasured: {why}" for why in test.unseen)]
    notes += budgets.caught(test.caught_breaches)
    notes += [
        f"on {device} the driver lost {format_size(size)} more, outside all allocators"
        for device, size in test.outside.items()
        if size
    ]
    return list(dict.fromkeys(notes))


def _labels(test: TestResult) -> Iterator[str]:
    """The blocks of a loop share their label, so each gets its number too."""
    totals, seen = Counter(window.label for window in test.windows), Counter[str]()
    for label in (window.label for window in test.windows):
        seen[label] += 1
        yield f"{label}, {seen[label]:,} of {totals[label]:,}" if totals[label] > 1 else label


def _advice(test: TestResult) -> dict[str, list[str]]:
    """By device."""
    found: dict[str, list[str]] = {}
    for item in test.advice:
        found.setdefault(item.device, []).append(item.text)
    return found


def _change(item: ChangeResult) -> Data:
    allowed = ""
    if item.limit is not None:
        sign = ">" if item.after > item.limit else "≤"
        allowed = f"{item.after:,} {sign} {item.limit:,} B allowed"
    return {
        **to_json(item),
        "device": item.subject,
        "change": change(item.before, item.after) if item.before != item.after else "",
        "exactly": allowed,
    }


def _baseline(test: TestResult) -> Data | None:
    if test.baseline is None:
        return None
    return {
        "status": test.baseline.status,
        "reason": test.baseline.reason,
        "next": test.baseline.next_step,
        "withoutWorkspaces": test.baseline.without_workspaces,
        "changes": [_change(item) for item in test.baseline.changes],
    }


class _Batch:
    """Turns tests into data for the scripts, in which a frame is its index in `frames`."""

    def __init__(self) -> None:
        self.frames: dict[FrameResult, int] = {}
        self._routes: dict[tuple[FrameResult, ...], list[str]] = {}

    def as_json(self, tests: Sequence[TestResult]) -> str:
        data = {"tests": [*map(self.test, tests)], "frames": to_json(list(self.frames))}
        return json.dumps(data, separators=(",", ":"), check_circular=False)

    def _frames(self, frames: Sequence[FrameResult]) -> list[int]:
        return [self.frames.setdefault(frame, len(self.frames)) for frame in frames]

    def test(self, test: TestResult) -> Data:
        declared = sorted(budgets.declared(test), key=budgets.severity)
        return {
            "reason": test.reason,
            "process": test.process.name if test.process else "main",
            "diagnosis": test.diagnosis,
            "notes": _notes(test),
            "budgets": [self._budget(test, budget) for budget in declared],
            "baseline": _baseline(test),
            "devices": {d: self._usage(test.devices[d]) for d in rows.devices_in_order(test)},
            "windows": [*map(self._window, test.windows, _labels(test))],
            "advice": _advice(test),
            "noAdvice": test.no_advice,
        }

    def _budget(self, test: TestResult, budget: BudgetResult) -> Data:
        window, label = budgets.window_index(test, budget), budgets.window_label(test, budget)
        # The call phase's advice has a section of its own.
        advised = label is None and budget.device in (*_advice(test), *test.no_advice)
        is_whole_peak = budget.kind == "max_peak" and not budget.op and budget.has_figure
        # The explanation of `assert_no_growth` ends with a list that `leaked` holds too.
        text = budget.text.partition("\n")[0] if budget.leaked else budget.text
        return {
            "name": budgets.name(test, budget),
            "kind": budget.kind,
            "device": budget.device,
            "status": budget.status,
            "verdict": budgets.verdict(budget),
            "tone": rows.TONES[rows.colour_word(budget)],
            "headroom": budgets.headroom(budget),
            "next": budget.next_step,
            "lines": self._sites(budget.lines),
            "figures": budgets.against(budget),
            "excess": budgets.excess(budget),
            "exactly": budgets.exactly(budget),
            "range": budgets.judged_range(budget),
            "share": rows.share(budget),
            "why": budgets.why(budget),
            "text": text,
            "causes": budget.causes,
            "advice": "" if advised else budget.advice,
            "leaked": self._sites(budget.leaked),
            "window": window,
            "hasUsage": not budget.unjudged and budgets.usage_of(test, budget) is not None,
            "line": budget.limit if is_whole_peak else None,  # to draw on the chart
        }

    def _window(self, window: WindowResult, label: str) -> Data:
        devices = {device: self._usage(usage) for device, usage in window.devices.items()}
        return {"label": label, "spans": window.spans, "devices": devices}

    def _usage(self, usage: DeviceResult) -> Data:
        return {
            "basis": usage.basis,
            "peak": usage.peak,
            "bounds": (usage.peak_low, usage.peak_high) if usage.basis == "estimated" else None,
            "retained": usage.retained,
            "total": usage.total,
            "allocations": usage.allocations,
            "transferred": usage.transferred,
            "composition": [(title(part), size) for part, size in usage.composition.items()],
            "leftOut": left_out(usage.composition),
            "reserved": usage.reserved,
            "modules": [
                (path, [(title(role), size) for role, size in roles.items()])
                for path, roles in usage.modules.items()
            ],
            "sites": self._sites(usage.sites),
            "retainedSites": self._sites(usage.retained_sites),
            "ops": [(o.name, o.occurrences, o.bytes_allocated, o.peak_bytes) for o in usage.ops],
            "timeline": self._timeline(usage.curve, usage.timeline),
        }

    def _sites(self, sites: Sequence[SiteResult]) -> list[Data]:
        return [
            {
                "place": site.place,
                "source": site.source,
                "bytes": site.bytes,
                "blocks": site.blocks,
                "arrays": [
                    (f"{a.op} {a.type or 'buffer'}", a.bytes, a.holder) for a in site.arrays
                ],
                "callers": self._callers(site),
                "stacks": [(s.bytes, self._frames(s.frames), s.merged) for s in site.stacks],
            }
            for site in sites
        ]

    def _callers(self, site: SiteResult) -> list[str]:
        """The lines for a site with one stack name no size, so the tests of a suite share them."""
        if len(site.stacks) != 1:
            return caller_lines([site])[0][0]
        if (frames := site.stacks[0].frames) not in self._routes:
            self._routes[frames] = caller_lines([site])[0][0]
        return self._routes[frames]

    def _timeline(self, curve: Sequence[int], timeline: TimelineResult | None) -> Data | None:
        """The chart's bands. With no `timeline`, the whole curve is one band.

        From point to point a line's bytes change by one of a few sizes. So each row is stored as
        its steps, and a step as its index in `steps`, which compresses far better than the bytes.
        """
        if not curve:
            return None
        if timeline and len(timeline.events) != len(curve):
            timeline = None
        by_line = timeline.by_line if timeline else ()
        rest = [total - sum(known) for total, *known in zip(curve, *by_line, strict=True)]
        steps: dict[int, int] = {}
        bands = [
            [steps.setdefault(step, len(steps)) for step in _differences(row)]
            for row in (*by_line, rest)
        ]
        data: Data = {"bands": bands, "steps": list(steps)}
        if timeline is None:
            return data
        frames, ops = zip(*timeline.origins, strict=True)
        return data | {
            "length": timeline.length,
            "lines": self._frames(timeline.lines),
            "events": _differences(timeline.events),
            "origins": list(zip(self._frames(frames), ops, strict=True)),
            "originOf": timeline.origin_of,
            "freed": [*map(int, timeline.freed)],
        }
