"""The dry run on PyTorch's CPU-only build, whose "cuda" tensors are fakes."""

import importlib.util
from pathlib import Path

import pytest

from pytest_devmem.backends.torch import builds

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("torch") or bool(builds.cuda_release()),
    reason="needs a CPU-only build of PyTorch",
)
CASES = Path(__file__).with_name("torch_fakes_cases.py").read_text()


def test_fake_tensors_in_a_dry_run(run):
    result = run(CASES, "--devmem-gpus=2", "--devmem-gpu-memory=16GiB", "--devmem-dry-run")
    result.assert_named_outcomes()
    for name, message in result.messages.items():
        if name.startswith("test_failed_over"):
            assert "BudgetExceeded" in message, name
        elif name.startswith("test_skipped_sound"):
            assert message.startswith("undecided"), name
        elif name.startswith("test_skipped_read"):
            assert "device values were read" in message, name
        elif name.startswith("test_skipped_unserved"):
            assert "is not simulated" in message, name
            assert "`pip install torch` on Linux" in message, name
    assert "[2, 8] X [2, 8]" in result.messages["test_failed_shapes"]
