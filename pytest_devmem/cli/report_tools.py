"""`merge`, `diff` and `html`: work on JSON reports, such as those of CI shards."""

import argparse
import sys
from pathlib import Path

from pytest_devmem.cli.arguments import AddParser, checked
from pytest_devmem.model.runs import one_line
from pytest_devmem.model.tolerance import Tolerance, parse_tolerance
from pytest_devmem.reports import diff, html, json_report, write


def add_commands(add: AddParser) -> None:
    merge = add("merge", help="join the JSON reports of shards")
    page = add("html", help="make the HTML page from JSON reports")
    for parser, reporter in ((merge, json_report), (page, html)):
        parser.add_argument("reports", nargs="+", type=Path)
        parser.add_argument("-o", "--output", type=Path, required=True)
        parser.set_defaults(run=_write, reporter=reporter)
    compare = add("diff", help="compare two JSON reports; exits with 1 if a peak grew")
    compare.add_argument("old", type=Path)
    compare.add_argument("new", type=Path)
    compare.add_argument("--markdown", action="store_true", help="for a pull request")
    compare.add_argument("--tolerance", type=checked(parse_tolerance), default=Tolerance())
    compare.set_defaults(run=_diff)


def _write(chosen: argparse.Namespace) -> int:
    write(chosen.reporter, chosen.output, json_report.merge(chosen.reports))
    return 0


def _diff(chosen: argparse.Namespace) -> int:
    old, new = map(json_report.read_report, (chosen.old, chosen.new))
    was_cut_short = False
    for path, report in ((chosen.old, old), (chosen.new, new)):
        if report.run and report.run.status not in (0, 1):
            was_cut_short = True
            print(f"warning: {path} may lack tests. {one_line(report.run)}", file=sys.stderr)
    names = [report.environment.get("name", "") for report in (old, new)]
    if names[0] != names[1]:
        print(f"warning: the environments differ: {names[0]!r} and {names[1]!r}", file=sys.stderr)
    found = diff.differences(old, new, chosen.tolerance)
    print(*(diff.as_markdown if chosen.markdown else diff.as_text)(found), sep="\n")
    statuses = {item.status for item in found}
    if "grew" in statuses:
        return 1
    return 3 if "unmeasured" in statuses or was_cut_short else 0
