"""JSON reports of version 1 open whole. tests/data/README.md says who wrote them."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from pytest_devmem import load_report, reports
from pytest_devmem.cli import main
from pytest_devmem.model.results import BaselineRun, ChangeResult, ProcessResult
from pytest_devmem.model.tolerance import Tolerance
from pytest_devmem.reports import diff, html, json_report, junit, markdown, terminal

STORED = Path(__file__).parents[1] / "data" / "version-1"
FIRST = STORED / "3a9bb09" / "report.json"
SAME, GROWN = STORED / "c0b42b2" / "same.json", STORED / "c0b42b2" / "grown.json"
MiB = 2**20


def holds(new, old):
    """True if `new` has all of `old`. A key with an empty value may be left out."""
    if isinstance(old, dict):
        return all(holds(new[k], v) if k in new else not v for k, v in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize(
    ("path", "name", "peak"),
    [(FIRST, "test_naive", 6144 * MiB), (GROWN, "test_blocks", 6 * MiB)],
    ids=["3a9bb09", "c0b42b2"],
)
def test_it_opens_whole_and_is_shown_in_every_format(tmp_path, path, name, peak):
    report = json_report.read_report(path)
    reports.write(json_report, tmp_path / "again.json", report)
    assert json_report.read_report(tmp_path / "again.json") == report
    again = load_report(tmp_path / "again.json")
    assert again["version"] == 2
    assert holds(again["tests"], json.loads(path.read_text())["tests"])

    assert name in "".join(terminal.report_lines(report.tests))
    assert name in "".join(markdown.render(report))
    assert str(peak) in "".join(html.render(report))
    (test,) = [test for test in report.tests if test.nodeid.endswith(name)]
    assert ("devmem.GPU:0.peak", peak) in junit.properties(test)
    assert diff.differences(report, report, Tolerance(0)) == []


def test_reports_of_both_commits_merge_and_diff(tmp_path, capsys):
    merged = tmp_path / "merged.json"
    assert main(["merge", str(SAME), str(FIRST), "-o", str(merged)]) == 0
    assert len(json_report.read_report(merged).tests) == 4 + 5
    assert main(["diff", str(FIRST), str(merged)]) == 0
    assert main(["diff", str(SAME), str(GROWN)]) == 1
    out, err = capsys.readouterr()
    assert (out.splitlines()[0], "\n4 grew\n" in out, err) == ("4 new", True, "")
    assert "grew: test_it.py::test_read  GPU:0  2.00 MiB -> 4.00 MiB" in out


def first_with(tmp_path, peak=400 * MiB, **keys):
    """3a9bb09's report, with keys that it wrote in other runs added to its first test."""
    document = json.loads(FIRST.read_text())
    document["tests"][0] |= keys
    document["tests"][0]["devices"]["GPU:0"]["peak"] = peak
    (tmp_path / "edited.json").write_text(json.dumps(document))
    return json_report.read_report(tmp_path / "edited.json")


def test_what_3a9bb09_left_out_is_filled_in(tmp_path):
    report = first_with(tmp_path, baseline={"status": "grew", "peaks": {"GPU:0": MiB}})
    chunked, agree = report.tests[0], report.tests[3]
    assert report.environment["name"] == "dry run H100, cupy 14, numpy 2"
    assert (report.environment["models"], report.baseline) == ("unknown", BaselineRun(True))
    assert chunked.baseline.changes == (ChangeResult("GPU:0", "grew", MiB, 400 * MiB, None),)
    assert {item.device for item in chunked.advice} == {"GPU:0"}
    assert chunked.budgets[0].window_index is None
    assert agree.budgets[0].window_index == 1
    assert "baseline:grew" in "".join(html.render(report))

    unseen = first_with(tmp_path, unmeasured=["why"]).tests[0]
    assert {usage.basis for usage in unseen.devices.values()} == {"unmeasured"}


@pytest.mark.parametrize(("keys", "status"), [({}, "grew"), ({"doubt": "a read"}, "undecided")])
def test_growth_past_a_read_of_3a9bb09_is_undecided(tmp_path, keys, status):
    old, new = json_report.read_report(FIRST), first_with(tmp_path, 800 * MiB, **keys)
    assert [item.status for item in diff.differences(old, new, Tolerance())] == [status]


def test_a_results_process_is_kept_and_is_no_difference(tmp_path):
    old = json_report.read_report(SAME)
    new = replace(old, tests=tuple(replace(t, process=ProcessResult("gw0", 7)) for t in old.tests))
    reports.write(json_report, tmp_path / "new.json", new)
    first = json.loads((tmp_path / "new.json").read_text())["tests"][0]
    assert first["process"] == {"name": "gw0", "pid": 7}
    assert diff.differences(old, new, Tolerance(0)) == []
