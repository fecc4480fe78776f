"""PyTorch's own ways to start children, on the emulator with two cards."""

import subprocess
import sys

import pytest
import torch

MiB = 2**20


def rank_of(rank):
    assert torch.ones((1 + rank) * MiB, dtype=torch.uint8, device=rank)[-1] == 1


def test_passed_spawned_ranks(devmem):
    with devmem.measure() as m:
        torch.multiprocessing.spawn(rank_of, nprocs=2)
    assert (m["GPU:0"].peak, m["GPU:1"].peak) == (MiB + 512, 2 * MiB + 512)


@pytest.mark.max_peak("1 MiB", device="GPU")
def test_failed_torchrun(tmp_path):  # says: rank.py:2
    script = tmp_path / "rank.py"
    script.write_text("import torch\ntorch.empty(2**20, device='cuda')\n")
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", "--standalone", script], check=True
    )


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.ones(2 * MiB).sum()


def test_passed_a_loaders_workers(devmem):
    total = torch.zeros((), device="cuda")
    with devmem.measure() as m:
        for batch in torch.utils.data.DataLoader(Samples(), num_workers=2, pin_memory=True):
            total += batch.cuda().sum()
    assert total == 8 * MiB
    assert [child.peak // MiB for child in m.children] == [8, 8]


def test_passed_a_fork_after_the_first_use_is_refused():
    torch.ones(1, device="cuda")
    with pytest.raises(Exception, match="Cannot re-initialize CUDA in forked subprocess"):
        torch.multiprocessing.start_processes(rank_of, start_method="fork")
