"""Two real ranks on the emulator, each on its own card."""

import copy
import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from pytest_devmem import Undecided


def of(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device="cuda")


def unknown(size):
    """A tensor of over 1 GiB is only sized, and so is what is computed from it."""
    return torch.ones(2**29, device="cuda")[:size] * 2


def collectives(rank):
    for op, result in {"SUM": 5, "PRODUCT": 6, "MAX": 3, "MIN": 2, "AVG": 2.5}.items():
        dist.all_reduce(x := of(rank + 2, dtype=torch.bfloat16), getattr(dist.ReduceOp, op))
        assert x.item() == result
    dist.all_reduce(x := of(rank + 2), dist._make_nccl_premul_sum(0.5))
    assert x.item() == 2.5
    dist.all_gather_into_tensor(x := of(0, 0, dtype=torch.int64), of(rank + 7, dtype=torch.int64))
    assert x.tolist() == [7, 8]
    dist.reduce_scatter_tensor(x := of(0), of(1, 10) * (rank + 1))
    assert x.item() == (3, 30)[rank]
    dist.all_to_all_single(x := of(0, 0), of(1, 2) + 10 * rank)
    assert x.tolist() == ([1, 11], [2, 12])[rank]
    dist.broadcast(x := of(rank), src=1)
    assert x.item() == 1
    dist.reduce(x := of(rank + 1), dst=1)
    assert x.item() == (1, 3)[rank]
    dist.gather(of(rank), gathered := None if rank else [of(9), of(9)])
    assert rank or torch.cat(gathered).tolist() == [0, 1]
    dist.all_gather_object(names := [None, None], f"rank {rank}" * (rank + 1))
    assert names == ["rank 0", "rank 1rank 1"]
    dist.barrier()


def pairs_and_groups(rank):
    # Each rank asks before either has sent.
    asking = dist.irecv(x := of(0), 1 - rank)
    dist.send(of(rank + 5), 1 - rank)
    asking.wait()
    assert x.item() == 6 - rank
    calls = [dist.P2POp(dist.irecv, x, 1 - rank), dist.P2POp(dist.isend, of(rank), 1 - rank)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    assert x.item() == 1 - rank
    alone, both = [dist.new_group([n]) for n in range(2)][rank], dist.new_group([0, 1])
    dist.all_reduce(x := of(rank + 1), group=alone)
    dist.all_reduce(x, group=both)
    assert x.item() == 3


def check_gradients(rank, wrap, gradients, *, splits_the_batch=True):
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    batch, model = torch.randn(6, 8), wrap(copy.deepcopy(whole).cuda())
    for _ in range(3):  # DDP rebuilds its buckets, and times itself, in the second round.
        whole(batch).square().mean().backward()
        model(
            (batch.chunk(2)[rank] if splits_the_batch else batch).cuda()
        ).square().mean().backward()
    for found, wanted in zip(gradients(model), whole.parameters(), strict=True):
        torch.testing.assert_close(found.cpu(), wanted.grad)


def parallel_models(rank):
    def plain(model):
        return [each.grad for each in model.parameters()]

    def gathered(model):
        return [each.full_tensor() for each in plain(model)]

    def summoned(model):
        with FullyShardedDataParallel.summon_full_params(model, with_grads=True):
            return [each.clone() for each in plain(model)]

    def by_tensor(model):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        return parallelize_module(model, init_device_mesh("cuda", (2,)), plan)

    check_gradients(rank, DistributedDataParallel, plain)
    check_gradients(rank, fully_shard, gathered)
    check_gradients(rank, lambda m: FullyShardedDataParallel(m, use_orig_params=True), summoned)
    check_gradients(rank, by_tensor, gathered, splits_the_batch=False)
    over_gloo = dist.new_group(backend="gloo")
    check_gradients(rank, lambda m: DistributedDataParallel(m, process_group=over_gloo), plain)


def all_of_these(rank):
    collectives(rank)
    pairs_and_groups(rank)
    parallel_models(rank)


def one_ranks_values_are_unknown(rank):
    over_gloo, results = dist.new_group(backend="gloo"), []
    for group in (None, over_gloo):
        results.append(x := unknown(2) if rank else of(1, 2))
        dist.all_reduce(x, group=group)
    dist.all_reduce(x := of(1))
    assert x.item() == 2
    for each in results:
        with pytest.raises(Undecided), torch.no_grad():
            each.tolist()
    os.close(os.open(f"unknown-on-{rank}", os.O_CREAT))


def rank_one_dies(rank, *, late=False):
    if late:
        dist.barrier()
    if rank:
        sys.exit()
    dist.all_reduce(of(1))


def rank_one_dies_late(rank):
    rank_one_dies(rank, late=True)


def ranks_disagree(rank):
    dist.all_reduce(of(*[1] * (rank + 1)))


def large_blocks(rank):
    dist.all_reduce(torch.empty((rank + 1) * 2**30, dtype=torch.uint8, device="cuda")[:8])


def main(rank, name, store, eager):
    device = torch.device("cuda", 0 if name == "collectives" else rank)
    torch.cuda.set_device(device)
    options = {"timeout": timedelta(seconds=60), "device_id": device if eager else None}
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2, **options)
    globals()[name](rank)
    dist.destroy_process_group()


@pytest.fixture
def spawn(tmp_path):
    def spawn(work, *, eager=False):
        torch.multiprocessing.spawn(main, (work.__name__, tmp_path / "store", eager), nprocs=2)

    return spawn


@pytest.mark.max_peak("256 MiB")
def test_passed_values_move_between_ranks(spawn):
    spawn(all_of_these, eager=True)


def test_skipped_unknown_values_stay_unknown(
    spawn,
):  # says: values that were not computed were read
    spawn(one_ranks_values_are_unknown)


def test_passed_they_were_unknown_on_both_ranks():
    assert os.path.exists("unknown-on-0") == os.path.exists("unknown-on-1") is True


@pytest.mark.parametrize(
    ("work", "text"),
    [
        (rank_one_dies, "rank 1 of the job ended before it joined"),
        (rank_one_dies_late, "rank 1 has ended or stopped"),
        (ranks_disagree, "the ranks disagree"),
        (collectives, "Duplicate GPU detected"),
    ],
)
def test_passed_nothing_hangs(spawn, work, text):
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match=text):
        spawn(work)


@pytest.mark.max_peak("1.5 GiB")
def test_failed_each_rank_has_the_budget():  # says: GPU:1 peak 2.00 GiB exceeds
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    subprocess.run([sys.executable, *launcher, "--local-addr=127.0.0.1", __file__], check=True)


def test_passed_one_process_with_both_cards():
    parts = [torch.full((3,), n + 1.0, device=f"cuda:{n}") for n in range(2)]
    torch.cuda.nccl.all_reduce(parts)
    assert [each.tolist() for each in parts] == [[3, 3, 3]] * 2


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    large_blocks(dist.get_rank())
    dist.destroy_process_group()
