"""The JSON report."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from pytest_devmem.errors import FileRefused
from pytest_devmem.files import read_json
from pytest_devmem.model.results import FAILED, BaselineRun, Report, TestResult, to_json
from pytest_devmem.reports import migration

VERSION = 2
NAME = "a JSON report"
# A formatter may have indented it, or sorted its keys.
START = re.compile(rb'\W*("version":\s*\d+,\s*)?"(environment"\s*:|baseline":\s*\{\s*"compared")')


class _File(Report, frozen=True, kw_only=True):
    version: int


def render(report: Report) -> Iterator[str]:
    """One test on each line, so that the file is never whole in memory, and grep works on it."""
    yield f'{{"version": {VERSION}, "environment": {json.dumps(report.environment)}, "tests": ['
    for index, test in enumerate(report.tests):
        yield f"{',' if index else ''}\n{json.dumps(to_json(test))}"
    baseline = f', "baseline": {json.dumps(to_json(report.baseline))}' if report.baseline else ""
    yield f"\n]{baseline}}}\n"


def read_report(path: Path) -> Report:
    stored = read_json(path, "report", _File, VERSION)
    report = Report(stored.environment, stored.tests, stored.baseline)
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
    names = {report.environment.get("name", ""): path for path, report in reports.items()}
    if len(names) > 1:
        listed = "; ".join(f"{path} is from '{name}'" for name, path in names.items())
        raise FileRefused(f"cannot merge reports from different environments: {listed}")
    tests = _with_own_ids(reports)
    environment = next(iter(reports.values())).environment
    runs = [report.baseline for report in reports.values() if report.baseline]
    baseline = BaselineRun(
        any(run.compared for run in runs),
        tuple(sorted({key for run in runs for key in run.gone})),
        tuple(sorted({key for run in runs for key in run.lost})),
    )
    ordered = tuple(tests[key] for key in sorted(tests))
    return Report(environment, ordered, baseline if runs else None)
