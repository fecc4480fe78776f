"""PyTorch on an A10G, which reports 22.19 GiB."""

import pytest
import torch
import torchvision
from torch import nn

from pytest_devmem import BudgetExceeded

MiB, GiB = 2**20, 2**30


def block(gib):
    return torch.empty(int(gib * GiB), dtype=torch.uint8, device="cuda")


def test_passed_it_runs_out_where_the_card_did():
    """meta-pytorch/torchtune pull 229: float32 Llama 2 7B was refused with 21.81 GiB allocated."""
    shapes = [(32000, 4096)] + 32 * (4 * [(4096, 4096)] + 3 * [(11008, 4096)])
    weights = []
    with pytest.raises(torch.OutOfMemoryError, match=r"172\.00 MiB.* capacity of 22\.19 GiB"):
        weights.extend(torch.empty(shape, device="cuda") for shape in shapes)
    assert torch.cuda.memory_allocated() / GiB == pytest.approx(21.81, abs=0.2)


@pytest.mark.fits("a10")
def test_passed_the_cache_goes_before_the_range():
    block(10)
    block(11.8)


@pytest.mark.fits("a10")
def test_failed_a_graph_keeps_its_pool():  # says: OutOfMemoryError
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        block(12).zero_()
    block(12)


left_behind = []


def test_passed_an_earlier_one_leaves_gaps():
    block(8)
    left_behind.extend([block(0.01), block(1e-6)])


@pytest.mark.max_reserved(GiB + 22 * MiB, at_least=GiB + 22 * MiB)
def test_passed_reserved_is_what_it_would_be_alone():
    """PyTorch takes 2 MiB for a small tensor, and 20 MiB for one of under 10 MiB."""
    _ = block(1e-6), block(0.005), block(1)


def test_passed_reserved_is_pytorchs_own_figure(devmem):
    left_behind.clear()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with devmem.max_reserved("1 GiB") as m:
        for size in range(1, 8):
            block(size / 100)
    assert m.peak < m.reserved == torch.cuda.max_memory_reserved()


def convolve():
    """The input and the output take 1 GiB each, and the workspace's estimate as much as both."""
    x = torch.empty(16, 64, 512, 512, device="cuda")
    nn.functional.conv2d(x, torch.empty(64, 64, 1, 1, device="cuda"))


@pytest.mark.max_peak("4.1 GiB")
def test_passed_a_convolution_with_its_estimate():
    convolve()


@pytest.mark.max_peak("3 GiB")
def test_skipped_only_without_its_workspace():  # says: the workspace of cuDNN convolution
    convolve()


@pytest.mark.devmem_trust_estimates
def test_passed_the_workspace_is_named_as_the_cause(devmem):
    x = torch.empty(8, 64, 512, 512, device="cuda")
    cause = r"cause: without a convolution's workspace of 1.00 GiB"
    with pytest.raises(BudgetExceeded, match=cause), devmem.max_peak("1 GiB"):
        nn.functional.conv2d(x, torch.empty(64, 64, 1, 1, device="cuda"))


@pytest.mark.fits("3 GiB")
def test_passed_pytorch_falls_back_to_no_workspace():
    convolve()


class UNet(nn.Module):
    def __init__(self, widths=(3, 64, 128, 256)):
        super().__init__()

        def stage(narrow, wide):
            return nn.Sequential(
                nn.Conv2d(narrow, wide, 3, padding=1), nn.BatchNorm2d(wide), nn.ReLU()
            )

        self.down = nn.ModuleList(map(stage, widths, widths[1:]))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * w, w // 2, 2, 2) for w in widths[:0:-1])

    def forward(self, x):
        skips = []
        for stage in self.down:
            skips.append(x := nn.functional.max_pool2d(stage(x), 2))
        for stage in self.up:
            x = stage(torch.cat([x, skips.pop()], 1))
        return x


@pytest.mark.parametrize("make", [torchvision.models.resnet50, UNet, torchvision.models.vit_b_16])
def test_passed_training_steps_get_a_verdict(devmem, make):
    with torch.device("meta"):
        model = make()

    def step():
        model.to_empty(device="cuda")
        optimiser, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
        with torch.autocast("cuda", torch.float16):
            loss = model(torch.empty(32, 3, 224, 224, device="cuda")).float().mean()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        model.to_empty(device="meta")

    with devmem.max_peak("8 GiB") as m:
        step()
    assert GiB < m.peak_low <= m.peak_high < 1.5 * m.peak_low
    with pytest.raises(BudgetExceeded), devmem.max_peak(0.95 * m.peak_low):
        step()


@pytest.mark.max_peak("32 MiB")
def test_passed_a_small_inverse():
    torch.linalg.inv(torch.eye(3, device="cuda"))
