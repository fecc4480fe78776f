"""Verdicts on growth: per call of a function, and with the size of its input."""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence

from pytest_devmem.judge import messages
from pytest_devmem.judge.budgets import bounds, decide, explained, heed_unseen, judge
from pytest_devmem.judge.causes import with_causes
from pytest_devmem.model.budgets import Budget, Verdict
from pytest_devmem.model.measurement import Figure, Leak, Measurement, Site
from pytest_devmem.model.sizes import format_size
from pytest_devmem.model.text import counted, printable

Law = Callable[[float], float]


def parse_law(text: object) -> Law:
    """Reads "1", "log n", "n", "n log n", "n^2" and the like, with or without "O(...)"."""
    plain = (
        re.sub(r"[\s()]|^\s*o(?=\s*\()", "", str(text).lower()).replace("**", "^").replace("*", "")
    )
    match = re.fullmatch(r"1|(?P<n>n(\^(?P<power>\d(\.\d+)?))?)?(?P<log>logn)?", plain)
    if not plain or not match:
        raise ValueError(f"cannot parse growth law {text!r}: write '1', 'n', 'n log n' or 'n^2'")
    power = float(match["power"] or 1) if match["n"] else 0
    return lambda n: float(n**power * (math.log(max(n, 2)) if match["log"] else 1))


def exponent(small: float, large: float, before: int, after: int) -> float:
    """The k for which peak grows as n^k between two sizes."""
    if not before or not after:
        return math.inf if after else 0.0
    return math.log(after / before) / math.log(large / small)


def _furthest_over(before: Sequence[Site], after: Sequence[Site], ratio: float) -> tuple[Site, int]:
    """The site that is furthest over the law, and its earlier bytes."""
    earlier = {(site.file, site.line): site.bytes for site in before}

    def was(site: Site) -> int:
        return earlier.get((site.file, site.line), 0)

    site = max(after, key=lambda site: site.bytes - ratio * was(site))
    return site, was(site)


def judge_scaling(
    runs: Mapping[int, Measurement], at_most: str, tolerance: float, device: str
) -> Verdict:
    """`runs` maps each size to its measurement. `tolerance` is added to the law's exponent."""
    # Constant and lower terms matter least between the two largest sizes.
    small, large = sorted(runs)[-2:]
    last, law = runs[large], parse_law(at_most)
    ratio = law(large) / law(small) * (large / small) ** tolerance
    before, after = runs[small].on(device), last.on(device)

    # The limit follows from the earlier peak, so it is a range too. The law must hold against
    # its low end, and is broken only if the peak is over its high end.
    low, high = bounds(before.peak_range, trusted=last.trusted)
    outcome = decide(after.peak_range, int(ratio * low), trusted=last.trusted)
    if outcome == "exceeded":
        loosest = None if high is None else int(ratio * high)
        if decide(after.peak_range, loosest, trusted=last.trusted) != "exceeded":
            outcome = "undecided"

    power = exponent(small, large, before.peak, after.peak)
    lines = [f"{device} peak grows as n^{power:.2f}, against at most {at_most}"]
    if outcome == "undecided":
        lines[0] += ", but estimates leave both answers open"
    else:
        lines += [f"  n={n:,}: {format_size(runs[n].on(device).peak)}" for n in sorted(runs)]
    if outcome == "exceeded":
        site, was = _furthest_over(before.sites, after.sites, ratio)
        rate = f"n^{exponent(small, large, was, site.bytes):.2f}" if was else "new"
        lines.append(printable(f"grows fastest ({rate}): {site.parts[0].location}  {site.source}"))
    budget = Budget("scaling", int(ratio * before.peak))
    verdict = Verdict(budget, device, after.peak_range, outcome, last, text="\n".join(lines))
    return explained(heed_unseen(verdict))


def growth(kept: Sequence[Mapping[str, Leak]], device: str) -> int:
    """How much more was kept after the last call than after the first, if it keeps rising."""
    sizes = [leaks[device].size.value if device in leaks else 0 for leaks in kept]
    rises = [after > before for before, after in itertools.pairwise(sizes)]
    # One rise before the last call is a second first-use cost, such as a double buffer.
    return max(0, sizes[-1] - sizes[0]) if sum(rises) > 1 or rises[-1] else 0


def judge_repeats(
    kept: Sequence[Mapping[str, Leak]], measurement: Measurement, device: str
) -> Verdict:
    """`kept` holds what survived a collection after each call, by device."""
    grown, repeats = growth(kept, device), len(kept) - 1
    first = kept[0][device].sites if device in kept[0] else ()
    earlier = {(site.file, site.line): site.bytes for site in first}
    sites = [
        site
        for site in measurement.leak_on(device).sites
        if site.bytes > earlier.get((site.file, site.line), 0)
    ]
    lines = [
        f"{device} grew by {format_size(grown)} over {counted(repeats, 'call')} "
        f"({format_size(grown // repeats)} a call), not counting the first",
        "still live after a collection:",
        *messages.site_lines(sites),
    ]
    figure = Figure(grown, 0, None) if measurement.doubt else Figure.exactly(grown)
    verdict = judge(Budget("no_growth", 0), measurement, device, figure)
    return with_causes(verdict._replace(text="\n".join(lines)))
