"""`tools/gpu-visit --compare`. The figures here are arithmetic, and are not from a GPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from gpu import figures, recording, supervisor
from gpu.main import main
from gpu.parts import PARTS

from pytest_devmem import _native
from pytest_devmem.errors import Unsupported

MiB, GiB = 2**20, 2**30
ROOT = Path(__file__).parents[2]
CARD = {"name": "none", "memory": 16 * GiB, "multiprocessors": 40, "capability": [7, 5]}


@pytest.fixture
def compare(tmp_path, capsys):
    def compare(workloads, version=2, **head):
        document = {"version": version, "cupy": "14", "card": CARD, "workloads": workloads, **head}
        (tmp_path / "figures.json").write_text(json.dumps(document))
        status = main(["--compare", str(tmp_path / "figures.json")])
        return status, "".join(capsys.readouterr())

    return compare


def test_a_wrong_peak_in_a_file_of_version_1(compare):
    # A transposed identity of 2,048 rows has as many values and indices, and one more row start.
    status, out = compare(
        {
            "v + 1": {"peak": 16 * MiB},
            "cp.zeros(1000)": {"peak": 1},
            "csr.T.tocsr()": {"peak": 2 * 8192 + 8704},
        },
        version=1,
    )
    assert status == 1
    assert "WRONG         cp.zeros(1000): real 1, dry 8,192" in out
    assert "(from 25088 to" in out
    assert "3 workloads, 1 exact, 1 wrong" in out


def test_allocations_workspaces_and_attributes_are_compared(compare):
    status, out = compare(
        {
            "x = cp.ones(1000, 'i4'); cp.sort(x)": {"peak": 4096 + 512},
            "x = cp.ones(8192, 'i4'); cp.sort(x)": {"peak": GiB},
            "x = cp.ones(8192, 'f4'); x.reshape(8,-1).sum(1)": {"error": "a fault"},
            "cp.zeros(1000)": {"peak": 8192, "blocks": [[8192, "zeros", 1], [512, "zeros", 2]]},
            "attributes(named)": {"value": {"WarpSize": 64, "MultiProcessorCount": 40}},
        }
    )
    assert status == 1
    assert "in bounds     x = cp.ones(1000, 'i4')" in out
    assert "WRONG         x = cp.ones(8192, 'i4')" in out
    assert "WRONG         cp.zeros(1000): allocation 2 is real 512, dry None" in out
    assert "WRONG         attributes(named): WarpSize is 64, dry 32\n" in out
    assert "5 workloads, 0 exact, 3 wrong, 1 not compared" in out


def test_only_our_own_queries_run_and_nothing_compared_is_no_success(compare, tmp_path):
    status, out = compare({f"open({str(tmp_path / 'made')!r}, 'w')": {"peak": 0}})
    assert (status, (tmp_path / "made").exists()) == (3, False)
    assert "it has left the corpus" in out


@pytest.mark.parametrize(
    "mark", [{"rehearsal": True}, {"card": {**CARD, "name": "T4 (simulated)"}}]
)
def test_a_rehearsal_is_not_taken_for_a_card(compare, mark):
    status, out = compare({"v + 1": {"peak": 16 * MiB}}, **mark)
    assert status == 2
    assert "is from a rehearsal" in out


@pytest.mark.parametrize(
    ("head", "message"),
    [
        ({"version": 3}, "its format version 3 is newer than 2"),
        ({"version": 0}, "$.version"),
        ({"card": {**CARD, "memory": -1}}, "$.card.memory"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(compare, head, message):
    status, out = compare({}, **head)
    assert status == 2
    assert message in out


def test_a_query_is_in_one_part_only():
    queries = [query for part in PARTS.values() for query in part.queries]
    assert len(queries) == len(set(queries))
    assert len(PARTS["cupy"].queries) >= 100


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", [name for name in PARTS if PARTS[name].library == "cupy"])
def test_no_set_up_reads_a_value(name, cp, outside_blocks):
    """A dry run would read zeros, and go on with other inputs than a card's."""
    exec(PARTS[name].setup, {})
    assert outside_blocks.doubt is None


def test_nothing_starts_after_the_deadline(tmp_path):
    found = figures.Figures(figures.CardFacts(**CARD), "14", {})
    recording.record(tmp_path / "figures.json", found, "cufft", PARTS["cufft"].queries, deadline=0)
    assert (found.workloads, list(tmp_path.iterdir())) == ({}, [])


def test_a_worker_that_cannot_start_is_not_blamed_on_a_query():
    with pytest.raises(Unsupported, match="KeyError: 'absent'"):
        next(supervisor.outcomes(supervisor.Job("absent", ("1",))))


def test_the_commands_work_in_a_checkout_after_an_ordinary_install(tmp_path):
    checkout, installed = (tmp_path / name / "pytest_devmem" for name in ("checkout", "site"))
    # A checkout has the folder of the module's sources, and an install has the module instead.
    for copy, left_out in ((checkout, "*.so"), (installed, "_native")):
        shutil.copytree(ROOT / "pytest_devmem", copy, ignore=shutil.ignore_patterns(left_out))
    shutil.copy(_native.__file__, installed)
    script = tmp_path / "script.py"
    script.write_text("import numpy, pytest_devmem.api as api; numpy.empty(2**20); print(api)")
    # With -S, the import hook of an editable install stays out of it.
    path = [str(installed.parent), *(entry for entry in sys.path if entry.endswith("-packages"))]
    out = subprocess.check_output(
        [sys.executable, "-S", "-m", "pytest_devmem", "run", script],
        cwd=checkout.parent,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(path)},
        text=True,
    )
    assert str(installed / "api") in out
    assert "script.py:1" in out


@pytest.mark.parametrize("path", sorted((ROOT / "tests" / "data" / "gpu").glob("*.json")))
def test_against_figures_from_a_real_gpu(path):
    assert main(["--compare", str(path)]) == 0
