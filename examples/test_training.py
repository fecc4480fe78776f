"""Sizes a training step that needs more than 40 GiB, with no GPU."""

import pytest

torch = pytest.importorskip("torch")


def test_step(devmem):
    if not devmem.dry_run:
        pytest.skip("this would need a card of 80 GB")
    with devmem.measure() as step:
        blocks = [
            torch.nn.TransformerEncoderLayer(4096, 32, 16384, batch_first=True, device="cuda")
            for _ in range(8)
        ]
        model = torch.nn.Sequential(*blocks)
        optimiser = torch.optim.AdamW(model.parameters())
        tokens = torch.randn(8, 2048, 4096, device="cuda")
        for _ in range(2):  # the second step has the optimiser's state too
            optimiser.zero_grad()
            model(tokens).square().mean().backward()
            optimiser.step()
    assert 40 * 2**30 < step.peak < 80 * 2**30
