"""However a run ends, its reports say so, and no budget drops out of them."""

import json
import re
from html import unescape

import pytest

from pytest_devmem import load_report
from pytest_devmem.cli import main

NAMES = {"json": "r.json", "html": "r.html", "markdown": "r.md"}
OUTPUTS = [f"--devmem-{kind}={name}" for kind, name in NAMES.items()]
GOOD = "def test_good(): np.empty(9)\n"
DIES = GOOD + "def test_dies(): __import__('os')._exit(9)"
INTERRUPTED = GOOD + "def test_a(): raise KeyboardInterrupt\ndef test_b(): pass"
SETS_A_STATUS = "def pytest_sessionfinish(session): session.exitstatus = 7"


@pytest.mark.parametrize(
    ("source", "conftest", "flags", "status", "reason"),
    [
        (GOOD + "def test_bad(): assert 0", "", [], 1, "1 test failed"),
        ("def test_bad(): assert 0\n" + GOOD, "", ["-x"], 1, "only 1 of 2 tests ran"),
        (DIES, "", ["-pxdist", "-n1"], 1, "1 test failed"),
        (DIES, "", [], None, "crashed or was killed"),
        (INTERRUPTED, "", [], 2, "only 1 of 3 tests ran"),
        ("def test_it(): pytest.exit('enough', 6)", "", [], 6, "interrupted: enough"),
        ("import absent", "", [], 2, "ModuleNotFoundError: No module named 'absent'"),
        ("pytest.importorskip('absent')", "", [], 5, "no test was run"),
        (GOOD, "", ["nosuch.py"], 4, "not found: nosuch.py"),
        (GOOD, "", ["--no-such-flag"], 4, "unrecognized arguments"),
        (GOOD, "", ["--devmem-max-peak=lots"], 4, "--devmem-max-peak"),
        (GOOD, "", ["-odevmem_report=maybe"], 4, "devmem_report"),
        (GOOD, "", ["--devmem-compare"], 4, "there is no baseline"),
        (GOOD, "import absent", [], 4, "No module named 'absent'"),
        (GOOD, "def pytest_runtestloop(): 1 / 0", [], 3, "internal error: division by zero"),
        (GOOD, SETS_A_STATUS, [], 7, "a plugin or a hook"),
    ],
)
def test_each_way_to_fail_replaces_the_last_reports(
    run, pytester, source, conftest, flags, status, reason
):
    old = '{"version": 2, "environment": {}, "tests": []}'
    (pytester.path / "r.json").write_text(old)
    (pytester.path / "r.md").write_text("## Memory report\n\n**The run passed.**")
    pytester.makeconftest(conftest)
    pytester.makepyfile(test_it=f"import numpy as np, pytest\n{source}")
    assert pytester.runpytest_subprocess("-pdevmem", *OUTPUTS, *flags).ret == (status or 9)
    ending = load_report(pytester.path / "r.json")["run"]
    assert ending["status"] == status
    assert reason in "; ".join(ending["reasons"])
    for name in ("r.html", "r.md"):
        text = unescape((pytester.path / name).read_text())
        assert (f"with status {status}." if status else "The run did not finish.") in text
        assert all(each in text for each in (*ending["reasons"], ending["started"]))


def test_lost_guards_fail_every_report(run, pytester):
    pytester.makepyfile(test_other=f"import numpy as np\n{GOOD}")
    run(GOOD, "--devmem-save")
    result = run(f"pytest.importorskip('absent')\n{GOOD}", "--devmem-strict-compare", *OUTPUTS)
    (reason,) = load_report(result.folder / "r.json")["run"]["reasons"]
    assert "guards were lost, of 1 test: its file was skipped: could not import 'absent'" in reason
    assert "error" in result.outcomes.values()  # in JUnit's report
    assert "next: make the test run again, or drop its guard with" in result.out

    result = run("def test_good(): pytest.skip('needs data')", "--devmem-compare")
    assert re.search(r"lost: test_it.py::test_good .*skipped: needs data", result.out)
    assert "COMPARED" not in run("import absent", "--devmem-compare").out


def test_one_bad_shard_fails_the_whole(run, capsys):
    folder = run(GOOD, "--devmem-json=a.json").folder
    run(None, "--devmem-json=b.json", "--devmem-compare")
    paths = [str(folder / name) for name in ("a.json", "b.json", "both.json")]
    assert main(["merge", *paths[:2], "-o", paths[2]]) == 0
    merged = load_report(paths[2])
    assert (merged["run"]["status"], len(merged["tests"])) == (4, 1)
    assert main(["diff", *paths[:2]]) == 3
    assert "b.json may lack tests" in capsys.readouterr().err


def test_no_budget_passes_for_more_than_it_is(run):
    source = """
        @pytest.fixture
        def reads(): return float(cp.ones(1).sum())

        @pytest.mark.max_leak(0)
        def test_stops(): float(cp.ones(1).sum())
        @pytest.mark.max_leak(0)
        def test_raises(): raise ValueError
        @pytest.mark.max_peak(1)
        def test_fixture(reads): pass
        @pytest.mark.skip
        @pytest.mark.max_peak(lambda: 1)
        def test_skipped(): pass
        @pytest.mark.max_peak(1)
        def test_nothing(): pass
        @pytest.mark.devmem_trust_estimates
        @pytest.mark.max_peak("1 GiB")
        def test_trusted(): cp.empty(MiB).sort()
    """
    result = run(source, *OUTPUTS, "--devmem-report", cupy=True)
    budgets = {name: test["budgets"][0] for name, test in result.report("r.json").items()}
    for name in ("test_stops", "test_fixture"):
        assert "values were read" in budgets[name]["unjudged"]
        assert "--devmem-emulate" in budgets[name]["next_step"]
        assert budgets[name]["next_step"] in result.messages[name]
    assert budgets["test_raises"]["unjudged"] == "the test raised an exception"
    assert budgets["test_skipped"]["unjudged"] == "the test did not run"
    assert "saw no allocation" in budgets["test_nothing"]["caution"]
    summary = (result.folder / "r.md").read_text()
    assert "**Budgets:** 4 not judged, 2 held" in summary
    for text in (summary, result.out):
        assert "held on trust" in text
        assert "saw no allocation" in text


def test_an_upcast_has_not_moved(run):
    source = """
        def test_it():
            x = np.ones((64, 4096), "f4")
            mean = x.mean(axis=0)
            np.ones(300_000, "f4")
    """
    run(source, "--devmem-save")
    result = run(source.replace("x.mean", "x.astype('f8').mean"), "--devmem-compare")
    assert "astype" in result.messages["test_it"]
    assert "only moved" not in result.out


def test_frames_and_lines_are_stored_once(run):
    chain = "".join(f"def f{n + 1}(n): return f{n}(n)\n" for n in range(50))
    source = (
        "def f0(n): return [np.ones(n) * 2 + 1 for _ in range(5)]  # the line\n"
        f"{chain}@pytest.mark.parametrize('n', range(1, 101))\ndef test_it(n): f50(n)"
    )
    result = run(source, "--devmem-json=report.json")
    text = (result.folder / "report.json").read_text()
    assert (text.count("# the line"), len(text) < 100 * 2000) == (1, True)
    (site,) = result.report()["test_it[7]"]["devices"]["CPU:0"]["sites"]
    assert site["source"].endswith("# the line")
    assert site["stacks"][0]["frames"][-1]["function"] == "test_it"

    damaged = json.loads(text)
    damaged["shared"]["frames"] = []
    (result.folder / "report.json").write_text(json.dumps(damaged))
    with pytest.raises(Exception, match=r"cannot read the report .* do not match its tests"):
        result.report()
