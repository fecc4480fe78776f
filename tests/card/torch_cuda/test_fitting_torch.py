"""Whether PyTorch's jobs fit, as tests and as scripts."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.torch_cuda

TRAINING = """
import sys, torch
from torch import nn

def train(rank):
    weights = [nn.Parameter(torch.empty(2**28, device="cuda")) for _ in range(2)]
    optimisers = [torch.optim.SGD([each], lr=0.1, foreach=False) for each in weights]
    while True:
        batch = torch.empty(int(sys.argv[1]), 2**28, device="cuda")
        for number, optimiser in enumerate(optimisers):
            print("step", number, flush=True)
            optimiser.step()
        del batch

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2) if "--spawn" in sys.argv else train(0)
"""


def test_on_a_card(run_inner):
    run_inner("fitting", "--devmem-gpu=a10").assert_named_outcomes()


@pytest.mark.parametrize(
    ("line", "steps", "text"),
    [
        ("run --steps 3 train.py 8", 3, "holds at most 10.3 GiB of 22.0 GiB"),
        ("run --steps 2 train.py 8 --spawn", 4, "it fits"),
        ("fit --steps 1 --low 18 train.py {n}", 0, "19\n"),
    ],
)
def test_a_script_that_never_ends_is_sized(tmp_path, line, steps, text):
    (tmp_path / "train.py").write_text(TRAINING)
    name, *rest = line.split()
    words = [sys.executable, "-m", "pytest_devmem", name, "--dry-run", "--gpu=l4", *rest]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert (done.returncode, text in done.stdout) == (0, True), done
    assert done.stdout.count("step 0") == done.stdout.count("step 1") == steps
