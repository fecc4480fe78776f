"""`merge`, `diff` and `html`: work on JSON reports, such as those of CI shards."""

import argparse
import sys
from pathlib import Path

from pytest_devmem.cli.arguments import AddParser, checked
from pytest_devmem.core.errors import FileRefused
from pytest_devmem.reports import diff, json_report
from pytest_devmem.reports.baseline import Tolerance, parse_tolerance
from pytest_devmem.reports.html import write_html


def add_commands(add: AddParser) -> None:
    merge = add("merge", help="join the JSON reports of shards")
    html = add("html", help="make the HTML page from JSON reports")
    for parser, run in ((merge, _merge), (html, _html)):
        parser.add_argument("reports", nargs="+", type=Path)
        parser.add_argument("-o", "--output", type=Path, required=True)
        parser.set_defaults(run=run)
    compare = add("diff", help="compare two JSON reports; exits with 1 if a peak grew")
    compare.add_argument("old", type=Path)
    compare.add_argument("new", type=Path)
    compare.add_argument("--markdown", action="store_true", help="for a pull request")
    compare.add_argument("--tolerance", type=checked(parse_tolerance), default=Tolerance())
    compare.set_defaults(run=_diff)


def _merge(chosen: argparse.Namespace) -> int:
    json_report.write_report(chosen.output, json_report.merge(chosen.reports))
    return 0


def _html(chosen: argparse.Namespace) -> int:
    if chosen.output.resolve() in [path.resolve() for path in chosen.reports]:
        raise FileRefused(f"the page would overwrite the report {chosen.output}")
    write_html(chosen.output, json_report.merge(chosen.reports))
    return 0


def _diff(chosen: argparse.Namespace) -> int:
    old, new = map(json_report.read_report, (chosen.old, chosen.new))
    names = [report.environment.get("name") for report in (old, new)]
    if names[0] != names[1]:
        print(f"warning: the environments differ: {names[0]!r} and {names[1]!r}", file=sys.stderr)
    found = diff.differences(old, new, chosen.tolerance)
    print(*(diff.as_markdown if chosen.markdown else diff.as_text)(found), sep="\n")
    return int(any(item.status == "grew" for item in found))
