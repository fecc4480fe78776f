"""What the emulator does not compute for PyTorch, and what a test that trusts estimates is told."""

import pytest
import torch
import triton
import triton.language as tl
from torch import nn

MiB, GiB = 2**20, 2**30
trusting = pytest.mark.devmem_trust_estimates


def ones(size):
    return torch.ones(size // 4, device="cuda")


def test_passed_a_small_job_computes_large_tensors():
    _filler = ones(64 * GiB)
    assert ones(128 * MiB)[-4:].sum() == 4


def test_passed_a_large_fill_is_there_whatever_comes_first():
    import cupy as cp

    written, shared, drawn = ones(8 * MiB), ones(8 * MiB), torch.empty(2 * MiB, device="cuda")
    written[0] = 3
    torch.manual_seed(0)
    drawn.normal_()
    torch.manual_seed(0)
    assert torch.equal(torch.empty_like(drawn).normal_().cpu(), drawn.cpu())
    assert (written[:2].tolist(), cp.from_dlpack(shared)[-1]) == ([3, 1], 1)


def test_passed_a_large_job_keeps_its_small_tensors():
    held, mask = ones(64 * GiB), torch.tensor([1, 1, 0]).cuda()
    held *= 2
    assert mask.cumsum(0).tolist() == [1, 2, 2]
    held[:2] = 5
    assert held[:2].tolist() == [5, 5]


def test_skipped_a_large_job_sizes_its_large_tensors():  # says: once a test holds 1.00 GiB
    _held = ones(GiB)
    ones(8 * MiB).sum().item()


@pytest.fixture(scope="module")
def large_model():
    return [ones(GiB // 2) for _ in range(3)]


@pytest.mark.parametrize("turn", [1, 2])
def test_skipped_a_fixture_counts_for_its_users(large_model, turn):  # says: once a test holds
    ones(8 * MiB).sum().item()


def test_passed_but_not_for_other_tests():
    assert ones(8 * MiB).sum() == 2 * MiB


@triton.jit
def store_one(pointer):
    tl.store(pointer, 1.0)


def test_skipped_triton():  # says: (Triton's kernels are not computed)
    given, other = ones(4), ones(4)
    store_one[(1,)](given)
    assert other.item() == 1
    (given + other).item()


def test_skipped_an_op_that_the_cpu_lacks():  # says: batch_norm_stats has no form for the CPU
    torch.batch_norm_stats(ones(16).view(2, 2), 1e-5)[0].tolist()


def test_skipped_a_kernel_outside_any_op():  # says: no op of PyTorch's
    x = ones(4)
    torch.cuda.jiterator._create_jit_fn("template <typename T> T f(T x) { return -x; }")(x).item()


@pytest.mark.devmem_emulate(False)
def test_skipped_a_plain_dry_run():  # says: device values were read
    ones(4).item()


@trusting
@pytest.mark.max_peak("7 GiB")
def test_failed_a_mask_selects_everything():  # says: exceeds max_peak
    x = ones(2 * GiB)
    assert x[x > 0].numel() == int((x > 0).sum()) == x.numel()


@trusting
def test_passed_other_sizes_take_their_worst_case():
    from torchvision.ops import nms

    x = ones(2 * GiB)[:40]
    assert (len(x.unique()), len(x.view(10, 4).unique(dim=0))) == (40, 10)
    assert len(nms(x.view(10, 4), x[:10], 0.5)) == 10
    assert (x[:3] > 0).nonzero().tolist() == [[0], [1], [2]]


@trusting
def test_skipped_a_size_with_no_worst_case():  # says: trust cannot replace them
    x = ones(2 * GiB)[:4]
    x.repeat_interleave(x.long())


@trusting
def test_passed_a_loss_that_is_logged_clipped_and_scaled():
    model, scaler = nn.Linear(2**14, 2**14, device="cuda"), torch.amp.GradScaler()
    optimiser = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        loss = model(ones(2**16)).log().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        scaler.step(optimiser), scaler.update()
        assert not loss.isnan()
    assert [state["step"] for state in optimiser.state.values()] == [2, 2]
