"""The JSON report."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from pytest_devmem.errors import FileRefused
from pytest_devmem.files import read_json
from pytest_devmem.model.results import FAILED, BaselineRun, Report, TestResult, to_json
from pytest_devmem.model.runs import joined
from pytest_devmem.reports import migration, sharing
from pytest_devmem.reports.sharing import VERSION

NAME = "a JSON report"
# A formatter may have indented it, or sorted its keys.
START = re.compile(
    rb'\W*("version":\s*\d+,\s*)?'
    rb'"(environment"\s*:|baseline":\s*\{\s*"compared"|run":\s*\{\s*"outcome")'
)


class _File(Report, frozen=True, kw_only=True):
    version: int


def render(report: Report) -> Iterator[str]:
    """One test on each line, so that the file is never whole in memory, and grep works on it."""
    run = f'"run": {json.dumps(to_json(report.run))}, ' if report.run else ""
    yield f'{{"version": {VERSION}, {run}"environment": {json.dumps(report.environment)}'
    packer = sharing.Packer()
    yield ', "tests": ['
    yield from _on_lines(sharing.compact(packer.pack(to_json(test))) for test in report.tests)
    yield '], "shared": {'
    for index, (key, table) in enumerate(packer.tables.items()):
        yield f'{", " if index else ""}"{key}": ['
        yield from _on_lines(table)
        yield "]"
    baseline = f', "baseline": {json.dumps(to_json(report.baseline))}' if report.baseline else ""
    yield f"}}{baseline}}}\n"


def _on_lines(items: Iterable[str]) -> Iterator[str]:
    yield from (f"{',' if index else ''}\n{item}" for index, item in enumerate(items))
    yield "\n"


def read_report(path: Path) -> Report:
    """Raises FileRefused, which names the cause, if it is no report."""
    stored = read_json(path, "report", _File, VERSION, sharing.expanded)
    report = Report(stored.environment, stored.tests, stored.baseline, stored.run)
    return migration.from_version_1(report) if stored.version == 1 else report


def _with_own_ids(reports: Mapping[Path, Report]) -> dict[str, TestResult]:
    """Of several results with one id, the worst keeps it. The others add their file's name."""
    alike: dict[str, list[tuple[TestResult, Path]]] = {}
    for path, report in reports.items():
        for test in report.tests:
            known = alike.setdefault(test.nodeid, [])
            if not any(replace(test, process=other.process) == other for other, _ in known):
                known.append((test, path))
    tests = {}
    for nodeid, results in alike.items():
        (tests[nodeid], _), *others = sorted(results, key=lambda each: _gravity(each[0]))
        for test, path in others:
            name = nodeid
            while name in alike or name in tests:
                name = f"{name} ({path.name})"
            tests[name] = replace(test, nodeid=name)
    return tests


def _gravity(test: TestResult) -> tuple[bool, int]:
    return test.outcome not in FAILED, -sum(usage.peak for usage in test.devices.values())


def merge(paths: Iterable[Path]) -> Report:
    """Joins the shards of one run. No result is dropped, unless another is just like it."""
    reports = {path: read_report(path) for path in paths}
    # A shard that ended before its first test has no environment, and still fails the whole.
    begun = {path: r for path, r in reports.items() if r.tests or r.environment} or reports
    names = {report.environment.get("name", ""): path for path, report in begun.items()}
    if len(names) > 1:
        listed = "; ".join(f"{path} is from '{name}'" for name, path in names.items())
        raise FileRefused(f"cannot merge reports from different environments: {listed}")
    tests = _with_own_ids(reports)
    environment = next(iter(begun.values())).environment
    runs = [report.baseline for report in reports.values() if report.baseline]
    baseline = BaselineRun(
        any(run.compared for run in runs),
        tuple(sorted({key for run in runs for key in run.gone})),
        tuple(sorted({key for run in runs for key in run.lost})),
        {key: why for run in runs for key, why in run.why_lost.items()},
        tuple(dict.fromkeys(name for run in runs for name in run.environments)),
    )
    ordered = tuple(tests[key] for key in sorted(tests))
    ends = [report.run for report in reports.values() if report.run]
    # The others cannot vouch for a shard whose end was not recorded.
    is_known = len(ends) == len(reports) or any(end.status != 0 for end in ends)
    ending = joined(ends) if is_known else None
    return Report(environment, ordered, baseline if runs else None, ending)
