"""The terminal table, JSON, Markdown and the command line."""

import json
import math
import subprocess
import sys
from pathlib import Path

from pytest_devmem.model.text import width

ROOT = Path(__file__).parents[2]
NASTY = ["</script><script>window.hacked=1</script>", "a|b\"c'd/e", "測試の名前" * 9, "\x1b[31mred"]
SUITE = f"""
    @pytest.mark.parametrize("name", {NASTY!r})
    def test_id(name): np.empty(100)  # <img src=x onerror="window.hacked=1">

    @pytest.mark.max_peak("4 MiB")
    def test_large(devmem):
        with devmem.max_peak("2 MiB", label="load"):
            x = np.empty(MiB, "u1")
        np.empty(2 * MiB, "u1")

    @pytest.mark.max_peak("1 KiB")
    def test_over(): np.empty(2048, "u1")
"""
RAW_IDS = "-odisable_test_id_escaping_and_forfeit_all_rights_to_community_support=true"


def cli(*arguments, cwd=None):
    command = [sys.executable, "-m", "pytest_devmem", *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd)


def test_the_table(run):
    result = run(SUITE, "--devmem-report", RAW_IDS)
    lines = result.out.split(" devmem report ")[1].split("\n===")[0].splitlines()[2:]
    rows = [line.split() for line in lines]
    assert rows[1][2:] == ["peak", "budget", "used", "retained", "allocs", "top", "site"]
    assert rows[2] == "test_large 3.00 MiB 4.00 MiB 75% 0 B 2 test_it.py:12".split()
    assert rows[3] == "load 1.00 MiB 2.00 MiB 50% 1.00 MiB 1 test_it.py:11".split()
    assert rows[4][:6] == "test_over 2.00 KiB 1.00 KiB 200%!".split()
    assert (
        len({width(line.split("test_it.py:")[0]) for line in lines if "test_it.py:" in line}) == 1
    )
    assert "\nThe run failed with status 1: 1 test failed. It began at 2" in result.out
    assert all(width(line) <= 80 and line.isprintable() for line in lines)
    assert "top ops" in result.out
    assert "max_peak (load): 1.00 MiB of 2.00 MiB, held" in run(None, "--devmem-report", "-v").out


def test_the_json_report(run):
    report = run(SUITE, "--devmem-json=deep/report.json", "-pxdist", "-n2").report(
        "deep/report.json"
    )
    large = report["test_large"]
    assert (len(report), large["outcome"], report["test_over"]["outcome"]) == (
        6,
        "passed",
        "failed",
    )
    budget = {"kind": "max_peak", "device": "CPU:0", "limit": 4 << 20, "value": 3 << 20}
    assert large["budgets"][0] == {**budget, "verdict": "held"}
    usage = large["devices"]["CPU:0"]
    figures = [
        usage[key] for key in ("peak", "peak_low", "peak_high", "total", "retained", "basis")
    ]
    assert figures == [3 << 20] * 4 + [0, "measured"]
    assert usage["sites"][0].items() >= {"file": "test_it.py", "line": 12, "blocks": 1}.items()
    assert [(op["name"], op["occurrences"]) for op in usage["ops"]] == [("empty", 2)]
    assert (large["windows"][0]["label"], usage["curve"]) == (
        "load",
        [1 << 20, 3 << 20, 1 << 20, 0],
    )


def test_the_reason_for_an_outcome(run):
    source = """
        @pytest.mark.xfail
        def test_no_reason(): assert False
        @pytest.mark.xfail(reason="known", strict=True)
        def test_strict(): pass
        def test_skip(): pytest.skip("not \\x1bnow\\nor ever")
        def test_long(): raise ValueError("x" * 1000)
    """
    report = run(source, "--devmem-json=report.json", "-pxdist", "-n1").report()
    assert {name: test.get("reason") for name, test in report.items()} == {
        "test_no_reason": None,
        "test_strict": "[XPASS(strict)] known",
        "test_skip": r"not \x1bnow",
        "test_long": "ValueError: ".ljust(500, "x") + "...",
    }


def test_the_markdown_summary(run):
    run(SUITE, "--devmem-save", RAW_IDS)
    grown = SUITE.replace("(100)", "(200)")
    folder = run(grown, "--devmem-compare", "--devmem-markdown=summary.md", RAW_IDS).folder
    text = (folder / "summary.md").read_text()
    assert "**Against the baseline:** 4 grew, 1 new, 1 same" in text
    assert "**Budgets:** 1 exceeded, 2 held" in text
    assert "| CPU:0 max" in text
    assert "| 2.00 KiB | 1.00 KiB |" in text
    assert not {"<", "\x1b"} & set(text)
    for table in (part for part in text.split("\n\n") if part.startswith("|")):
        assert len({row.count("|") for row in table.splitlines()}) == 1


def test_merge_and_diff(run):
    folder = run(SUITE, "--devmem-json=a.json", "-k", "test_id", RAW_IDS).folder
    run(None, "--devmem-json=b.json", "-k", "not test_id")
    assert cli("merge", "a.json", "b.json", "-o", "old.json", cwd=folder).returncode == 0
    assert len(json.loads((folder / "old.json").read_text())["tests"]) == 6
    same = cli("diff", "old.json", "old.json", cwd=folder)
    assert (same.returncode, same.stdout) == (0, "no change\n")

    run(SUITE.replace("(100)", "(200)").replace("2048", "1"), "--devmem-json=new.json", RAW_IDS)
    text = cli("diff", "old.json", "new.json", cwd=folder)
    assert (text.returncode, text.stdout.splitlines()[0]) == (1, "4 grew, 1 improved")
    assert "\x1b" not in text.stdout
    markdown = cli("diff", "old.json", "new.json", "--markdown", cwd=folder).stdout
    assert "<" not in markdown
    assert {line.count("|") for line in markdown.splitlines()[2:]} == {8}
    assert "| 800 B | 1.56 KiB | +800 B, +100.0% |" in markdown


def test_the_tools_refuse_bad_input(tmp_path):
    stored = ROOT / "tests" / "data" / "version-1" / "3a9bb09"
    other = json.loads((stored / "report.json").read_text())
    other["environment"]["name"] = "elsewhere"
    (tmp_path / "other.json").write_text(json.dumps(other))
    for arguments, cause in [
        (["merge", stored / "report.json", "other.json", "-o", "x"], "different environments"),
        (
            ["merge", stored / "devmem-baseline.json", "-o", "x"],
            "missing required field `environment`",
        ),
        (["diff", "missing.json", "other.json"], "missing.json: No such file"),
        (["html", "other.json", "-o", "other.json"], "holds something other than an HTML report"),
        (["run", "missing.py"], "no script"),
    ]:
        done = cli(*arguments, cwd=tmp_path)
        assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


def test_run_and_fit(tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, cupy as cp\n"
        "def square(n): return cp.ones((n, n), 'f4')\n"
        "if __name__ == '__main__':\n"
        "    square(int(sys.argv[1])) * 2\n"
    )
    done = cli("run", "--dry-run", "script.py", "65536", cwd=tmp_path)
    assert "GPU:0 peak 32.0 GiB (34,359,738,368 B, traced)" in done.stdout, done.stderr
    assert "script.py:2" in done.stdout
    done = cli("fit", "--dry-run", "script.py:square", "--within=4GiB", cwd=tmp_path)
    # An H100's context may take 1 GiB, and a pool hands out blocks of 512 B.
    assert done.stdout == f"{math.isqrt(3 * 2**30 // 4)}\n", done.stderr


def test_the_examples(run):
    result = run(None, ROOT / "examples", "--devmem-json=report.json", "-pno:cacheprovider")
    assert result.ret == 0
    assert "GPU:0 peak 6.00 GiB exceeds max_peak 2.50 GiB" in result.out
    usages = [usage for test in result.report().values() for usage in test["devices"].values()]
    named = sum(
        op["bytes_allocated"] for u in usages for op in u.get("ops", ()) if op["name"] != "other"
    )
    assert all(sum(op["bytes_allocated"] for op in u.get("ops", ())) == u["total"] for u in usages)
    assert named >= 0.99 * sum(usage["total"] for usage in usages)
