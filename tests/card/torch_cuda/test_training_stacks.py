"""What training jobs are built from: many ranks, quantised weights, and layers to blame."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.torch_cuda

MODEL = """
import torch

def test_it():
    net = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, False, "cuda") for _ in range(5)))
    x = torch.empty(1024, 4096, device="cuda")
"""


def test_two_real_ranks(run_inner):
    run_inner("ranks", "--devmem-gpus=2", mode="--devmem-emulate").assert_named_outcomes()


@pytest.mark.parametrize("mode", ["--devmem-dry-run", "--devmem-emulate"])
def test_one_rank_for_all(run_inner, monkeypatch, mode):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    result = run_inner("mirrors", "--devmem-world-size=8", "--devmem-gpu=h100", mode=mode)
    result.assert_named_outcomes()


def test_the_example_counts_cards():
    """Weights, gradients and two moments are 96 GiB, and activations are 7 more on each card."""
    example = Path(__file__).parents[3] / "examples" / "how_many_cards.py"
    text = subprocess.check_output([sys.executable, example, "a100-40gb"], text=True)
    assert "2 x a100-40gb: it does not fit" in text
    assert text.endswith("a100-40gb: 4 cards\n")


@pytest.mark.skipif(
    not (find_spec("bitsandbytes") and find_spec("numba")), reason="needs bitsandbytes and Numba"
)
def test_libraries_with_their_own_kernels(run_inner):
    run_inner("foreign").assert_named_outcomes()


def test_layers(run_inner):
    run_inner("layers").assert_named_outcomes()


def test_a_comparison_names_roles_and_layers(run):
    run(MODEL + "    with torch.no_grad(): net(x)", "--devmem-dry-run", "--devmem-save")
    result = run(MODEL + "    net(x).sum().backward()", "--devmem-dry-run", "--devmem-compare")
    assert "roles that grew: gradients, 0 B to 320 MiB" in result.out
    assert "layers that grew: Sequential.*" in result.out
