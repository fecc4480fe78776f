"""Sizes a transformer's training step, with no GPU. It needs PyTorch."""

import pytest

torch = pytest.importorskip("torch")
GiB = 2**30


@pytest.fixture(autouse=True)
def simulated(devmem):
    if not devmem.dry_run:
        pytest.skip("this would need a card of 80 GB")


def train(batch, width):
    blocks = [
        torch.nn.TransformerEncoderLayer(
            width, width // 128, 4 * width, batch_first=True, device="cuda"
        )
        for _ in range(8)
    ]
    model = torch.nn.Sequential(*blocks)
    optimiser = torch.optim.AdamW(model.parameters())
    tokens = torch.randn(batch, 2048, width, device="cuda")
    for _ in range(2):  # The second step has the optimiser's state too.
        optimiser.zero_grad()
        model(tokens).square().mean().backward()
        optimiser.step()


def test_step(devmem):
    with devmem.measure() as step:
        train(batch=8, width=4096)
    assert 40 * GiB < step.peak < 80 * GiB


@pytest.mark.skipif(not torch.version.cuda, reason="needs PyTorch's CUDA build, but no GPU")
def test_the_largest_batch_for_a_card_of_24_gib(devmem):
    batch = devmem.largest_fit(lambda batch: train(batch, width=1024), within="24 GiB")
    print(f"a batch of {batch} fits")
    with devmem.fits("24 GiB"):
        train(batch, width=1024)
