"""`tools/gpu-visit`, rehearsed on the emulator. Its build takes minutes, and is left out."""

import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from gpu import figures, recording
from gpu.main import main
from gpu.parts import PARTS

from pytest_devmem.errors import FileRefused

ROOT = Path(__file__).parents[2]
CUPY_PARTS = [name for name, part in PARTS.items() if part.library == "cupy"]
WILD = 'cp.RawKernel(\'extern "C" __global__ void k(int* x) { *x = 1;}\', "k")((1,), (1,), (8,))'


def visit(folder, *arguments):
    command = [sys.executable, ROOT / "tools" / "gpu-visit", folder, *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.usefixtures("emulate")
def test_a_rehearsal_in_two_commands(tmp_path, capsys):
    out, options = tmp_path / "out", ["--rehearse", "--no-build", f"--work={tmp_path / 'work'}"]
    status, said = visit(out, "tests", "device", "--sample=1", *options)
    assert status == 0, said
    (test,) = json.loads((out / "rehearsal-tests.json").read_text()).values()
    assert test["outcome"] == "passed"

    # A changed figure shows that the second command keeps what the first recorded.
    path = out / "rehearsal-figures.json"
    first = figures.read(path)
    assert first.workloads["runtime.memGetInfo()"].value == [(81091 - 830) << 20, 81091 << 20]
    first.workloads["runtime.memGetInfo()"] = figures.Outcome(value="kept")
    figures.write(path, first)
    status, said = visit(out, *CUPY_PARTS, "--sample=2", *options)
    assert status == 0, said
    assert "Nothing ran on a card" in said
    assert sorted(file.name for file in out.iterdir()) == [path.name, "rehearsal-tests.json"]
    found = figures.read(path)
    assert (found.rehearsal, len(found.workloads)) == (True, 2 * len(CUPY_PARTS))
    assert found.workloads["runtime.memGetInfo()"].value == "kept"
    assert found.workloads["cp.zeros(1000)"].blocks == (figures.Block(8192, "zeros", 1),)
    assert any(
        name.endswith("_bufferSize") for o in found.workloads.values() for name, _ in o.answers
    )

    assert main(["--compare", str(path)]) == 2
    assert main(["--compare", str(path), "--rehearse"]) == 0
    assert "0 wrong, 0 not compared" in capsys.readouterr().out


@pytest.mark.usefixtures("emulate")
def test_an_error_a_fault_and_a_crash_each_cost_one_query(tmp_path):
    path = tmp_path / "figures.json"
    crash = "import os, signal; os.kill(os.getpid(), signal.SIGKILL)"
    queries = ["cp.empty(64)", "1 / 0", WILD, "cp.empty(128)", crash, "cp.empty(256)"]
    recording.record(path, recording.begin(path, rehearse=True), "cccl", queries)
    found = figures.read(path).workloads
    assert [found[query].peak for query in queries if not found[query].error] == [512, 1024, 2048]
    assert "ZeroDivisionError" in found["1 / 0"].error
    assert "cudaErrorIllegalAddress" in found[WILD].error
    assert "status -9" in found[crash].error


@pytest.mark.usefixtures("emulate")
def test_a_rehearsal_does_not_add_to_a_cards_file(tmp_path):
    path = tmp_path / "figures.json"
    card = {"name": "none", "memory": 1, "multiprocessors": 1, "capability": [9, 0]}
    figures.write(
        path, msgspec.convert({"card": card, "cupy": "14", "workloads": {}}, figures.Figures)
    )
    with pytest.raises(FileRefused, match=r"is from none .* this is H100 \(simulated\)"):
        recording.begin(path, rehearse=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "there is no GPU here"),
        (["fft"], f"choose from build, tests, {', '.join(PARTS)}\n"),
        (["--seconds=0"], "not a whole number from 1"),
        (["--wheels=docs"], "there are no wheels in"),
        (["--rehearse"], "must not be stored with the tests"),
    ],
)
def test_refusals(arguments, message, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    folder = ROOT / "tests" / "data" / "gpu" / "refused"
    status, said = visit(folder, *arguments)
    assert (status, folder.exists()) == (2, False)
    assert message in said
