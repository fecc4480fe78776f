"""What to change, and the peak that the change would give.

The trace says when memory was used, and the source says whether a change is safe. `flow` follows
every path of a function, and takes whatever is not in `vocabulary` to do its worst. Each rule
proposes a change only where that shows it to be safe, and otherwise raises the `Obstacle`.
"""

import sys

from pytest_devmem.profiler.advice.finding import Review
from pytest_devmem.profiler.advice.search import Search
from pytest_devmem.profiler.trace import Trace


def review(trace: Trace) -> Review:
    """The best few changes that each lower the peak by 1% or more, or why there is none."""
    if sys.version_info < (3, 11):
        return Review(why_none="Python 3.10 does not say which expression of a line ran")
    if not trace.peak or not trace.steps:
        return Review(why_none=f"no op allocated on {trace.device} while it was recorded")
    if len({step.thread for step in trace.steps}) > 1:
        return Review(why_none="several threads ran ops, whose order may differ in another run")
    return Search(trace).review()
