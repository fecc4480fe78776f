"""Whole models: figures from real cards, and the libraries that people build models with."""

from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.torch_cuda


def test_published_figures(run_inner, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:2:16:8")
    run_inner("published", "--devmem-gpu=a100-80gb").assert_named_outcomes()


@pytest.mark.skipif(
    not all(map(find_spec, ("accelerate", "peft", "torchvision", "transformers"))),
    reason="needs accelerate, peft, torchvision and transformers",
)
def test_models_from_libraries(run_inner, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    run_inner("ecosystem").assert_named_outcomes()


def test_the_example(run):
    example = Path(__file__).parents[3] / "examples" / "test_training.py"
    result = run(example.read_text(), "--devmem-dry-run")
    assert list(result.outcomes.values()) == ["passed", "passed"], result.out
