"""Tries the rules on the blocks at the peak, and ranks what they propose by replaying the trace."""

from collections import Counter
from typing import NamedTuple, final

from pytest_devmem.model.sizes import format_size
from pytest_devmem.model.text import printable
from pytest_devmem.profiler.advice.finding import LEAST_GAIN, Advice, Obstacle, Proposal, Review
from pytest_devmem.profiler.advice.flow import Flows
from pytest_devmem.profiler.advice.free_earlier import free_earlier
from pytest_devmem.profiler.advice.hoist import hoist
from pytest_devmem.profiler.advice.in_place import in_place
from pytest_devmem.profiler.advice.program import TracedRun
from pytest_devmem.profiler.advice.promotion import promotion
from pytest_devmem.profiler.trace import Buffer, Moment, Trace

RULES = (free_earlier, in_place, hoist, promotion)
_MOST_SHOWN, _MOST_BLOCKS, _MOST_JOINED = 3, 12, 3
_LONGEST = 400  # characters; nobody would merge a longer rewrite


class _Outcome(NamedTuple):
    """A proposal, the peak that it would leave, and when that is first reached."""

    proposal: Proposal
    peak: int
    tick: int


class _Attempt(NamedTuple):
    """What the rules made of the `size` bytes that were allocated in the same way as `buffer`."""

    buffer: Buffer
    size: int
    proposals: list[Proposal]
    obstacles: list[str]


@final
class Search:
    """Finds the advice for one trace."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._flows = trace, Flows(TracedRun(trace))
        self._goal = (1 - LEAST_GAIN) * trace.peak
        self._attempts: dict[int, list[_Attempt]] = {}
        self._outcomes: dict[object, _Outcome] = {}

    def review(self) -> Review:
        attempts = self._attempts_at(self._trace.first_peak)
        outcomes = [self._replay(each) for attempt in attempts for each in attempt.proposals]
        if not any(outcome.peak <= self._goal for outcome in outcomes):
            moved = [each for each in outcomes if each.tick != self._trace.first_peak.tick]
            outcomes = [self._continued(outcome) for outcome in moved[:_MOST_SHOWN]]
        if best := self._best(outcomes):
            return Review(tuple(map(self._advice, best)))
        return Review(why_none=self._reasons(attempts))

    def _attempts_at(self, moment: Moment) -> list[_Attempt]:
        if moment.tick not in self._attempts:
            groups: dict[tuple[int, str], list[Buffer]] = {}
            for buffer in moment.live:
                if buffer.step >= 0:
                    stack = self._trace.steps[buffer.step].stack
                    groups.setdefault((id(stack), buffer.op), []).append(buffer)
            sized = [(group[0], sum(each.size for each in group)) for group in groups.values()]
            self._attempts[moment.tick] = [
                self._attempt(buffer, size, moment)
                for buffer, size in sorted(sized, key=lambda pair: -pair[1])[:_MOST_BLOCKS]
                if size >= LEAST_GAIN * self._trace.peak
            ]
        return self._attempts[moment.tick]

    def _attempt(self, buffer: Buffer, size: int, moment: Moment) -> _Attempt:
        attempt = _Attempt(buffer, size, [], [])
        for rule in RULES:
            try:
                for proposal in rule(self._flows, buffer, moment):
                    if len(proposal.text) > _LONGEST:
                        attempt.obstacles.append("the rewrite would be too long to read")
                    else:
                        attempt.proposals.append(proposal)
            except Obstacle as obstacle:
                attempt.obstacles.append(str(obstacle))
            except RecursionError:
                attempt.obstacles.append("its expression nests too deeply")
        return attempt

    def _replay(self, proposal: Proposal) -> _Outcome:
        key = proposal.file, proposal.edits
        if key not in self._outcomes:
            trace = self._trace
            levels = trace.levels_with(proposal.changes) if proposal.changes else trace.levels
            peak = max(levels)
            self._outcomes[key] = _Outcome(proposal, peak, levels.index(peak))
        return self._outcomes[key]

    def _continued(self, outcome: _Outcome) -> _Outcome:
        """Where a peak is reached at several lines, it takes a change at each to lower it."""
        for _ in range(_MOST_JOINED - 1):
            if outcome.peak <= self._goal:
                break
            first, attempts = outcome.proposal, self._attempts_at(self._trace.moment(outcome.tick))
            others = (each for attempt in attempts for each in attempt.proposals)
            joined = [self._replay(first.joined(each)) for each in others if first.goes_with(each)]
            outcome = min([outcome, *joined], key=lambda each: (each.peak, -each.tick))
        return outcome

    def _best(self, outcomes: list[_Outcome]) -> list[_Outcome]:
        """Of the ways to make one change, only the first that gives the lowest peak is kept."""
        best: list[_Outcome] = []
        for outcome in sorted(outcomes, key=lambda o: (o.peak, o.proposal.kind == "promotion")):
            new = outcome.proposal
            rivals = (each.proposal for each in best if each.proposal.kind == new.kind)
            if outcome.peak <= self._goal and not any(r.subject & new.subject for r in rivals):
                best.append(outcome)
        return best[:_MOST_SHOWN]

    def _advice(self, outcome: _Outcome) -> Advice:
        proposal, peak, _ = outcome
        verb = "; together they lower" if proposal.is_joined else " lowers"
        sizes = f"{format_size(peak)}, from {format_size(self._trace.peak)}"
        message = f"{proposal.text}{verb} the peak to {sizes}"
        place = proposal.file, proposal.line
        return Advice(proposal.kind, *place, peak, message, proposal.edits, self._trace.device)

    def _reasons(self, attempts: list[_Attempt]) -> str:
        """A line for each of the largest blocks, with what stood in the way of a change."""
        sizes: Counter[tuple[str, str, str]] = Counter()
        for buffer, size, proposals, obstacles in attempts:
            why = self._why_no_gain(proposals) or "; ".join(dict.fromkeys(obstacles))
            why = why or "no safe change to it lowers the peak by 1%"
            sizes[str(buffer.location), buffer.op, why] += size
        lines = [
            printable(f"{place}: {format_size(size)} from {op}: {why}")
            for (place, op, why), size in sizes.most_common(_MOST_SHOWN)
        ]
        return "\n".join(lines) or "no line holds as much as 1% of the peak"

    def _why_no_gain(self, proposals: list[Proposal]) -> str:
        ticks = {self._replay(each).tick for each in proposals} - {self._trace.first_peak.tick}
        step = self._trace.moment(min(ticks)).step if ticks else -1
        if step < 0:
            return ""
        where = self._trace.steps[step].location
        return f"it could be saved, but the peak would then be about as high at {where}"
