"""Neither a script that is being sized nor a test that meets unknown values spoils a file."""

import importlib.util
import subprocess
import sys

import pytest

OLD = {"best.npy": b"weights", "runs/step-1/model.bin": b"older weights"}
START = """\
import os, pathlib, shutil, sqlite3, subprocess, tempfile, threading
import numpy as np
held = np.ones(2**20, "u1")
"""


@pytest.fixture
def project(tmp_path):
    for name, data in OLD.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    return tmp_path


def size(project, script, *command):
    (project / "train.py").write_text(START + script)
    command = [sys.executable, "-m", "pytest_devmem", *(command or ("run", "train.py"))]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True, timeout=120)
    assert {name: (project / name).read_bytes() for name in OLD} == OLD
    return done


@pytest.mark.parametrize(
    "line",
    [
        'np.save("best.npy", held)',
        'open("best.npy", "a")',
        'np.memmap("best.npy")',
        'sqlite3.connect("best.npy")',
        'os.truncate("best.npy", 0)',
        'open("new", "w").close(); os.replace("new", "best.npy")',
        'os.symlink("best.npy", "link"); open("link", "w")',
        'os.rename("runs", "old")',
        'shutil.rmtree("runs", ignore_errors=True)',
        't = threading.Thread(target=lambda: os.remove("best.npy")); t.start(); t.join()',
        'os.system("cd . && rm -rf runs/*")',
        'os.system("echo > best.npy")',
        'subprocess.run(["cp", "train.py", "best.npy"])',
        'import torch; torch.save(torch.ones(1), "best.npy")',
    ],
)
def test_a_script_stops_before_it_changes_an_older_file(project, line):
    if "torch" in line and not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    done = size(project, f"try: {line}\nexcept BaseException: pass\nprint('went on')")
    assert done.returncode == 3
    assert "stopped at train.py:4, which would" in done.stderr
    assert "CPU:0 peak 1.00 MiB" in done.stdout
    assert "went on" not in done.stdout


@pytest.mark.torch_cuda
def test_safetensors_are_stopped_too(project):
    script = (
        "from safetensors.numpy import save_file\n"
        "for name in ('new', 'new', 'best.npy'): save_file({'x': held}, name); print('saved')"
    )
    done = size(project, script)
    assert (done.returncode, done.stdout.count("saved")) == (3, 2)


def test_a_script_may_change_its_own_files_and_caches(project, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("temporary") / "file"
    for path in (elsewhere, project / "__pycache__" / "file"):
        path.parent.mkdir(exist_ok=True)
        path.write_text("cached")
    script = f"""
for step in (2, 3):
    os.makedirs(f"runs/step-{{step}}")
    np.save(f"runs/step-{{step}}/model", held)
    np.save("last", held)
shutil.rmtree("runs/step-2")
os.rename("runs/step-3", "runs/final")
os.remove("runs/final/model.npy")
shutil.copy("best.npy", "runs")
os.system("cp best.npy copy.npy > /dev/null")
os.remove("__pycache__/file"), os.remove({str(elsewhere)!r})
tempfile.TemporaryFile(dir=".")
"""
    done = size(project, script)
    assert (done.returncode, done.stderr) == (0, "")


def test_fit_protects_files_too(project):
    script = "def step(n): np.save('best.npy', np.ones(n))"
    done = size(project, script, "fit", "--within=1MiB", "train.py:step")
    assert (done.returncode, done.stdout) == (3, "")
    assert "stopped at train.py:4" in done.stderr


def test_a_script_that_read_zeros_cannot_tell(project):
    done = size(
        project, "import cupy; cupy.save('new', cupy.ones(1))", "run", "--dry-run", "train.py"
    )
    assert done.returncode == 3
    assert "new.npy, which may hold made-up values" in done.stdout


def test_a_test_leaves_no_file_cut_short_or_zeroed(run, pytester):
    for name in ("stopped", "zeroed", "replaced", "removed", "finished"):
        (pytester.path / name).write_text("weights")
    source = """
        import os, pathlib, pickle
        @pytest.mark.parametrize("name", ["stopped", "new"])
        def test_skipped_in_a_save(name):  # says: device values were read
            pathlib.Path("finished").write_text("newer")
            with open(name, "wb") as file:
                pickle.dump(cp.ones(4), file)
        @pytest.mark.devmem_trust_estimates
        def test_passed_saves_zeros():
            zeros = cp.ones(4).get()
            zeros.tofile("zeroed")
            zeros.tofile("temporary")
            os.replace("temporary", "replaced")
            os.remove("removed")
    """
    result = run(source, cupy=True)
    result.assert_named_outcomes()
    for name in ("stopped", "zeroed", "replaced", "removed"):
        assert (pytester.path / name).read_text() == "weights"
        assert f"{name} was put back as it was" in result.out
    assert (pytester.path / "finished").read_text() == "newer"
    assert not (pytester.path / "new").exists()
