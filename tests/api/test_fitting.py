"""`fits`, `max_reserved` and `largest_fit`, and the commands that size a script."""

import json
import subprocess
import sys

import numpy as np
import pytest

from pytest_devmem.model.budgets import make_budget
from pytest_devmem.model.cards import CARDS, card_named

GiB = 2**30


def test_on_a_card_with_its_reports(run_inner):
    flags = "--devmem-gpu=rtx-4090", "--devmem-gpus=2", "--devmem-report", "-v"
    result = run_inner("fitting", *flags, "--devmem-json=report.json", "--devmem-markdown=r.md")
    result.assert_named_outcomes()
    # 23.64 GiB, less 22.7 and the estimate of 0.61
    assert "fits (RTX-4090): ~23.3 GiB of 23.6 GiB, held, 337 MiB of headroom" in result.out
    assert "337 MiB of headroom" in (result.folder / "r.md").read_text()
    assert "GPU:0 ran out of the 23.6 GiB of fits('rtx-4090')" in result.out
    tests = result.report()
    for name in ("test_failed_above_the_range", "test_error_a_fixture_runs_out"):
        assert [each["verdict"] for each in tests[name]["budgets"]] == ["exceeded"]
        assert tests[name]["diagnosis"].startswith("a request for")
    child = tests["test_failed_a_child_shares_the_card"]
    assert [each["verdict"] for each in child["budgets"]] == ["exceeded"]
    assert tests["test_failed_reserved"]["devices"]["GPU:0"]["reserved"] == 3 * GiB


def test_bad_markers_and_no_gpu(run):
    source = """
        @pytest.mark.fits("rtx-4091")
        def test_error_unknown(): pass  # says: 'rtx-4091' is no size and no card: choose from h100

        @pytest.mark.fits("1 GiB", "l4")
        def test_error_two(): pass  # says: it takes one argument

        @pytest.mark.max_reserved("1 GiB", device="cpu")
        def test_error_on_the_host(): pass  # says: the host has no pool

        @pytest.mark.fits("l4")
        def test_skipped_card(): pass  # says: add --devmem-emulate --devmem-gpu=l4

        @pytest.mark.fits("8 GiB")
        def test_skipped_size(): pass  # says: no such device 'GPU'

        @pytest.mark.fits("l4")
        class TestOptOut:
            @pytest.mark.fits(None)
            def test_passed_opted_out(self): pass
    """
    run(source).assert_named_outcomes()


# The lowest total that PyTorch has printed for each, in GiB. docs/evidence.md has the sources.
LOWEST_TOTALS = {
    "Tesla T4": 14.56,
    "Tesla V100-SXM2-16GB": 15.78,
    "Tesla V100-PCIE-32GB": 31.72,
    "NVIDIA A10G": 22.19,
    "NVIDIA L4": 22.03,
    "NVIDIA GeForce RTX 3090": 23.56,
    "NVIDIA GeForce RTX 4090": 23.52,
    "NVIDIA GeForce RTX 5090": 31.37,
    "NVIDIA A100-SXM4-40GB": 39.38,
    "NVIDIA A100-SXM4-80GB": 79.14,
    "NVIDIA L40S": 44.40,
    "NVIDIA H100 80GB HBM3": 79.11,
    "NVIDIA H200": 139.72,
    "NVIDIA B200": 178.34,
}


def test_no_card_lets_a_job_pass_that_exceeds_its_total():
    assert {card_named(name) for name in LOWEST_TOTALS} == set(CARDS.values())
    for name, total in LOWEST_TOTALS.items():
        card = card_named(name)
        assert card.memory - card.overhead.high < card.memory - card.overhead.value < total * GiB
        assert make_budget("fits", name).limit == card.memory < (total + 0.25) * GiB
    assert card_named("NVIDIA GeForce RTX 4090 Laptop GPU") is card_named("H100 PCIe") is None


@pytest.mark.parametrize(
    ("peak", "answer", "most_trials"),
    [
        (lambda n: 4096 * n, 2**14, 14),
        (lambda n: 2**25 + 3 * n, 2**25 // 3, 30),
        (lambda n: n**2, 2**13, 24),
        (lambda n: n**3, 406, 18),
        (lambda n: (n // 1000 + 1) * 2**24, 3999, 30),
    ],
)
def test_the_search_on_the_host_stays_near_its_limit(dm, peak, answer, most_trials):
    tried = []

    def work(n):
        tried.append(n)
        np.empty(peak(n), "u1")

    assert dm.largest_fit(work, within=2**26) == answer
    assert len(tried) <= most_trials
    assert max(map(peak, tried)) <= 8 * 2**26


SCRIPT = """
import sys, cupy
size = int(sys.argv[-1].rpartition("=")[2])
open("made.txt", "w").write("by a trial")
x = cupy.empty(size << 30, "u1")
if "--log" in sys.argv:
    print(float(x[0]))
if "--crash" in sys.argv:
    raise KeyError("no such data")
"""


@pytest.fixture
def command(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)

    def command(line):
        (tmp_path / "made.txt").unlink(missing_ok=True)
        name, *rest = line.split()
        words = [sys.executable, "-m", "pytest_devmem", name, "--dry-run", *rest]
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)

    return command


@pytest.mark.parametrize(
    ("line", "status", "outcome", "text"),
    [
        (
            "--gpu l4 job.py 20",
            0,
            "passed",
            "20.3 GiB of 22.0 GiB, which leaves 1.76 GiB of headroom",
        ),
        ("--gpu l4 -m job --size=22", 1, "failed", "does not fit: GPU:0 ran out of the 22.0 GiB"),
        ("--gpu rtx-4090 job.py 23", 3, "skipped", "cannot tell whether it fits: GPU:0 memory"),
        ("--gpu l4 job.py --log 1", 3, "skipped", "add --trust-estimates"),
        ("--gpu l4 --trust-estimates job.py --log 1", 0, "passed", "it fits"),
        ("--gpu l4 job.py --crash 1", 1, "failed", "did not finish"),
    ],
)
def test_run(command, tmp_path, line, status, outcome, text):
    done = command(f"run --json r.json --html r.html {line}")
    assert (done.returncode, text in done.stdout) == (status, True), done
    assert ("it fits:" in done.stdout.replace("whether it fits", "")) == (status == 0)
    (result,) = json.loads((tmp_path / "r.json").read_text())["tests"]
    assert result["outcome"] == outcome
    assert "Memory report" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        ("--gpu l4 --low 19 job.py --size={n}", 0, "21\n"),
        ("--within 4GiB -m job {n}", 0, "3\n"),
        ("--gpu l4 job.py --log {n}", 3, "add --trust-estimates"),
        ("--gpu l4 job.py --crash {n}", 1, "KeyError: 'no such data'"),
        ("--gpu l4 --low 30 job.py {n}", 1, "even n=30 does not fit"),
        ("--gpu l4 job.py 8", 2, "put {n} into the arguments"),
        ("--within t4 job.py {n}", 2, "add --gpu=t4"),
        ("-m absent {n}", 2, "absent"),
    ],
)
def test_fit(command, line, status, text):
    done = command(f"fit {line}")
    assert done.returncode == status, done
    assert text in done.stderr if status else done.stdout == text
