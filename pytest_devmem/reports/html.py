"""One page that needs no network. The data is embedded, and the page's scripts draw it."""

import functools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_devmem.baseline.summary import summarise, why_nothing_compared
from pytest_devmem.model.results import Report
from pytest_devmem.model.sizes import format_size
from pytest_devmem.model.text import counted, printable
from pytest_devmem.reports import budgets, top_ops
from pytest_devmem.reports.page import details, rows

if TYPE_CHECKING:
    from jinja2 import Template

NAME = "an HTML report"
START = re.compile(rb"\W*doctype html>.*<title>Memory report</title>", re.DOTALL)
_OPS = 15


@functools.cache
def _template() -> "Template":
    import jinja2

    loader = jinja2.FileSystemLoader(Path(__file__).with_name("page"))
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(
        size=format_size, counted=counted, printable=printable, number="{:,}".format
    )
    return environment.get_template("report.html")


def render(report: Report) -> Iterator[str]:
    tests, run = report.tests, report.baseline
    summary = summarise(tests, run) if run else None
    statuses = summary.statuses if summary and run and run.compared else {}
    ops = top_ops.of_run(tests)
    return _template().generate(
        run=report.run,
        environment=report.environment,
        not_compared=run and why_nothing_compared(run, report.environment.get("name", "")),
        groups=[
            ("outcome", "Tests", rows.outcomes(tests)),
            ("budget", "Budgets", budgets.counts(tests)),
            ("baseline", "Baseline", statuses),
        ],
        tones=rows.TONES,
        baseline=summary,
        unmeasured=Counter(reason for test in tests for reason in test.unseen).most_common(),
        notes=dict.fromkeys(note for test in tests for note in test.notes),
        ops=ops[:_OPS],
        more_ops=len(ops[_OPS:]),
        data={"columns": rows.columns(report), "tones": rows.TONES, "batch": details.BATCH},
        batches=details.batches(tests),
    )
