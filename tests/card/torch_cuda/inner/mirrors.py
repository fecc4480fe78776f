"""Rank 0 of eight H100s, with expandable segments."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

MiB, GiB = 2**20, 2**30


@pytest.fixture(autouse=True, params=["lazy", "eager"])
def world(request):
    eager = (
        torch.device("cuda", int(os.environ["LOCAL_RANK"])) if request.param == "eager" else None
    )
    dist.init_process_group("cpu:gloo,cuda:nccl", device_id=eager)
    yield
    dist.destroy_process_group()


def net(device="cuda"):
    """Eight matrices of 256 MiB."""
    return nn.Sequential(*(nn.Linear(8192, 8192, bias=False, device=device) for _ in range(8)))


def train(model):
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(3):
        model(torch.empty(1, 8192, device="cuda")).sum().backward()
        optimiser.step()
        optimiser.zero_grad()


def in_mib(parts, *names):
    return [parts[name] // MiB for name in names]


def test_passed_ddp(devmem):
    with devmem.max_peak("10.1 GiB") as m:
        train(DistributedDataParallel(net()))
    # The gradients are there twice, the second time in the buckets.
    assert in_mib(m.composition, "parameters", "gradients", "optimiser_state") == [2048, 4096, 4096]


def test_passed_fsdp2(devmem):
    with devmem.max_peak("2.1 GiB") as m:
        model = net("meta")
        for each in (*model, model):
            fully_shard(each)
        train(model.to_empty(device="cuda"))
    assert m.composition["activations"] < MiB
    assert m.composition["parameters"] > m.modules["Sequential.*"]["parameters"] // 2 >= 96 * MiB


@pytest.mark.parametrize("world", ["eager"], indirect=True)  # DTensor caches a mesh's groups.
def test_passed_two_dimensions(devmem):
    mesh = init_device_mesh("cuda", (4, 2), mesh_dim_names=("data", "tensor"))
    plan = {str(n): (ColwiseParallel, RowwiseParallel)[n % 2]() for n in range(8)}
    with devmem.max_peak("2 GiB") as m:
        model = parallelize_module(net("meta"), mesh["tensor"], plan)
        for each in (*model, model):
            fully_shard(each, mesh=mesh["data"])
        train(model.to_empty(device="cuda"))
    assert in_mib(m.composition, "optimiser_state") == [2 * 2048 // 8]


def test_passed_the_buffers_count_in_fits(devmem):
    dist.all_reduce(torch.empty(1, device="cuda"))
    with devmem.fits("h100") as m:
        dist.all_reduce(torch.empty(2 * GiB, dtype=torch.uint8, device="cuda"))
    (used,) = m.occupied
    # 256 MiB, as much for the switch, and 36 connections of 12 MiB
    assert (used.figure.value - used.context.value) // MiB == pytest.approx(2048 + 944, abs=20)


@pytest.mark.max_peak("80 GiB")
def test_skipped_the_buffers_may_fill_the_card():  # says: NCCL's own buffers
    dist.all_reduce(torch.empty(77 * GiB, dtype=torch.uint8, device="cuda"))


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_passed_peers_do_as_this_rank_does(devmem, device):
    assert (dist.get_rank(), dist.get_world_size()) == (0, 8)
    if device == "cuda" and not devmem.emulated:
        return
    dist.all_reduce(x := torch.tensor([1.5], device=device))
    dist.all_reduce(x, dist.ReduceOp.MAX)
    dist.all_reduce(x, group=dist.new_group([0, 4]))
    dist.all_gather(parts := [torch.zeros_like(x) for _ in range(8)], x)
    assert torch.cat(parts).tolist() == [1.5 * 8 * 2] * 8
    dist.all_gather_object(names := [None] * 8, "mine", dist.new_group(backend="gloo"))
    assert names == ["mine"] * 8
    dist.barrier()


def test_skipped_another_stages_values():  # says: a rank that does not run
    dist.recv(x := torch.zeros(1, device="cuda"), 1)
    x.item()  # says: device values were read
