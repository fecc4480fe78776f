"""PyTorch's part of a visit to a card."""

from pathlib import Path

import pytest
from gpu import comparison, figures, recording
from gpu.parts import PARTS
from msgspec.structs import replace

from pytest_devmem.compute.start import can_emulate

pytestmark = pytest.mark.torch_cuda

QUERIES = PARTS["torch"].queries


@pytest.mark.skipif(not can_emulate(), reason="needs the extra `emulate`")
def test_a_rehearsal_of_a_convolution_and_of_attention(tmp_path):
    path = tmp_path / "rehearsal.json"
    queries = [next(q for q in QUERIES if word in q) for word in ("x+1", "Conv2d", "FLASH")]
    recording.record(path, recording.begin(path, rehearse=True), "torch", queries)
    add, convolution, attention = figures.read(path).workloads.values()
    assert add.blocks == (figures.Block(4 * 1024 * 1024, "add", 1),)
    assert (convolution.error, attention.error) == ("", "")
    assert convolution.blocks[0].size == 32 * 64 * 112 * 112 * 4  # its output
    assert attention.blocks[0].size == 8 * 8 * 512 * 64 * 2


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[1] / "data/gpu").glob("*.json")))
def test_against_figures_from_a_real_gpu(path):
    real = figures.read(path)
    assert not real.simulated
    workloads = {query: found for query, found in real.workloads.items() if query in QUERIES}
    if not workloads:
        pytest.skip("the file has no figures of PyTorch")
    assert comparison.status(comparison.compare(replace(real, workloads=workloads))) == 0
