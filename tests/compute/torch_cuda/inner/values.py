"""PyTorch's CUDA tensors on the emulator, against the same work on the CPU."""

import copy
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def flat(results):
    if isinstance(results, nn.utils.rnn.PackedSequence):
        return [results.data]
    if isinstance(results, torch.Tensor):
        return [results]
    return [each for part in results if part is not None for each in flat(part)]


def results_on(device, work, inputs):
    """The results, the gradients of the inputs and parameters, and the buffers."""
    work = copy.deepcopy(work).to(device) if isinstance(work, nn.Module) else work
    given = [x.to(device, copy=True).requires_grad_(x.is_floating_point()) for x in inputs]
    results = flat(work(*given))
    differentiable = [each for each in results if each.requires_grad]
    if differentiable:
        sum(each.sin().sum() for each in differentiable).backward()
    state = list(work.buffers()) if isinstance(work, nn.Module) else []
    leaves = [*given, *(work.parameters() if isinstance(work, nn.Module) else ())]
    return [*results, *state, *(each.grad for each in leaves)]


def agrees(work, *inputs):
    found, expected = (results_on(device, work, inputs) for device in ("cuda", "cpu"))
    assert_close(found, expected, check_device=False, rtol=1e-4, atol=1e-4)


def ints(*shape, high=5):
    return torch.randint(high, shape)


class Packed(nn.LSTM):
    def forward(self, x):
        return super().forward(nn.utils.rnn.pack_padded_sequence(x, [5, 3, 2]))


class Padded(nn.TransformerEncoderLayer):
    def forward(self, x):
        padding = torch.arange(5, device=x.device) > torch.tensor([[4], [2]], device=x.device)
        return super().forward(x, src_key_padding_mask=padding)


IMAGES, STEPS = (2, 4, 6, 6), (5, 3, 4)
LAYERS = {
    "convolution": (lambda: nn.Conv2d(4, 6, 3, stride=2), IMAGES),
    "depthwise": (lambda: nn.Conv2d(4, 8, 3, groups=4), IMAGES),
    "transposed": (lambda: nn.ConvTranspose2d(4, 2, 3), IMAGES),
    "batch norm": (lambda: nn.BatchNorm2d(4), IMAGES),
    "batch norm in evaluation": (lambda: nn.BatchNorm2d(4).eval(), IMAGES),
    "batch norm with no weights": (lambda: nn.BatchNorm1d(4, affine=False), (3, 4)),
    "instance norm": (lambda: nn.InstanceNorm2d(4, track_running_stats=True), IMAGES),
    "rms norm": (lambda: nn.RMSNorm([6, 6]), IMAGES),
    "log sigmoid": (nn.LogSigmoid, IMAGES),
    "lstm": (lambda: nn.LSTM(4, 6, 2, bidirectional=True), STEPS),
    "projected lstm": (lambda: nn.LSTM(4, 6, 2, proj_size=3, batch_first=True), STEPS),
    "packed lstm": (lambda: Packed(4, 6), STEPS),
    "gru": (lambda: nn.GRU(4, 6, 2, bias=False), STEPS),
    "rnn": (lambda: nn.RNN(4, 6, nonlinearity="relu"), STEPS),
    "lstm cell": (lambda: nn.LSTMCell(4, 6), (3, 4)),
    "gru cell": (lambda: nn.GRUCell(4, 6), (3, 4)),
    "transformer": (lambda: Padded(16, 2, 8, 0.0, batch_first=True), (2, 5, 16)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_passed_a_layer(name):
    make, shape = LAYERS[name]
    agrees(make(), torch.randn(shape))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_passed_bags_of_embeddings(mode):
    agrees(nn.EmbeddingBag(5, 3, mode=mode, padding_idx=1), ints(9), torch.tensor([0, 4, 4, 7]))


OPS = {
    "numbers": lambda x: (x + 2, 2**x, x % 2, torch.searchsorted(x.detach()[0].sort()[0], 0.1)),
    "a mask": lambda x: x[x > 0],
    "unique": lambda x: (x > 0).long().sum(1).unique(return_counts=True),
    "unique rows": lambda x: (x > 0).long().unique(dim=0),
    "unique truths": lambda x: (x > 0).unique(),
    "runs": lambda x: (x > 0).long().unique_consecutive(),
    "repeats": lambda x: x.repeat_interleave((x[0] > 0).long() + 1, 0),
    "in place on a view": lambda x: x.clone().t().addmm_(x, x, beta=2),
    "into a strided result": lambda x: torch.cumsum(x.detach(), 0, out=torch.empty_like(x).t()),
    "conjugates": lambda x: (torch.fft.fft(x).conj() @ x.cfloat()).imag,
    "a solve": lambda x: torch.linalg.solve(x + 4 * torch.eye(4, device=x.device), x),
    "sampling": lambda x: F.grid_sample(x[None, None], x.view(1, 2, 4, 2), align_corners=True),
    "a sparse operand": lambda x: x.detach().to_sparse().to_dense(),
}


@pytest.mark.parametrize("name", OPS)
def test_passed_an_op(name):
    agrees(OPS[name], torch.randn(4, 4))


def test_passed_ctc():
    labels, lengths = ints(4, high=3).int() + 1, ([6, 6], [2, 2])
    agrees(lambda x: F.ctc_loss(x.log_softmax(2), labels, *lengths), torch.randn(6, 2, 4))


def test_passed_torchvision():
    from torchvision import ops

    corners = torch.rand(20, 2) * 4
    boxes = torch.cat([corners, corners + 3], 1)
    agrees(lambda b, s: ops.nms(b.detach(), s.detach(), 0.4), boxes, torch.rand(20))
    agrees(lambda x, b: ops.roi_align(x, [b.detach()], 2), torch.randn(1, 2, 8, 8), boxes)


BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda each: each.name)
def test_passed_attention(backend):
    def attend(*inputs):
        if inputs[0].is_cpu:
            return F.scaled_dot_product_attention(*inputs, is_causal=True)
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(
                *(x.half() for x in inputs), is_causal=True
            ).float()

    inputs = torch.randn(3, 2, 2, 8, 16).half().float()
    found, expected = (results_on(device, attend, inputs) for device in ("cuda", "cpu"))
    assert_close(found, expected, check_device=False, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda each: each.name)
def test_passed_attention_drops_the_same_weights_in_both_passes(backend):
    """With the identity for values, the output is the weights, and their gradient is its sums."""
    queries = torch.randn(1, 1, 16, 16, device="cuda").half()
    values = torch.eye(16, device="cuda").half()[None, None].requires_grad_()
    with sdpa_kernel(backend):
        weights = F.scaled_dot_product_attention(queries, queries / 8, values, dropout_p=0.5)
    weights.sum().backward()
    assert 0.3 < (weights == 0).float().mean() < 0.7
    assert_close(values.grad[..., 0], weights.sum(2), rtol=1e-2, atol=1e-2)


def test_passed_dropout_between_recurrent_layers():
    """The slope along one direction matches the gradient only if both passes drop the same."""
    layers, x = nn.GRU(4, 4, 2, dropout=0.5).double().cuda(), torch.randn(STEPS).double().cuda()

    def total(x):
        torch.manual_seed(1)
        return layers(x)[0].sum()

    total(x.requires_grad_()).backward()
    assert_close((total(x + 1e-7) - total(x)) / 1e-7, x.grad.sum(), rtol=1e-4, atol=1e-4)
    assert layers(x)[0].sum() != layers(x)[0].sum()


OPTIMISERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.05, momentum=0.9),
    "adamw": lambda p: torch.optim.AdamW(p, 0.01),
    "fused": lambda p: torch.optim.AdamW(p, 0.01, fused=True),
}


def losses_on(device, optimiser, *, dtype=None, checkpointed=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 5)).to(
        device
    )
    x, labels = torch.randn(32, 8).to(device), ints(32).to(device)
    steps = OPTIMISERS[optimiser](model.parameters())
    scaler, losses = torch.amp.GradScaler(device, 256.0, enabled=dtype is torch.half), []
    for _ in range(8):
        with torch.autocast(device, dtype, enabled=dtype is not None):
            logits = checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)
            loss = F.cross_entropy(logits, labels)
        scaler.scale(loss).backward()
        scaler.unscale_(steps)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(steps), scaler.update(), steps.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("optimiser", OPTIMISERS)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.half], ids=str)
def test_passed_training(optimiser, dtype):
    found = losses_on("cuda", optimiser, dtype=dtype, checkpointed=True)
    assert found == pytest.approx(losses_on("cpu", optimiser), rel=0.02 if dtype else 1e-4)
    assert found[-1] < 0.9 * found[0]


def test_passed_seeds_repeat_and_the_hosts_generator_is_left_alone():
    def draws():
        return [torch.rand(4, device="cuda"), F.dropout(torch.ones(64, device="cuda"))]

    on_host, first, second = torch.get_rng_state(), draws(), draws()
    assert torch.equal(torch.get_rng_state(), on_host)
    assert not any(map(torch.equal, first, second))
    torch.manual_seed(0)
    assert_close(draws(), first)
    own = [torch.Generator("cuda").manual_seed(seed) for seed in (1, 1, 2)]
    a, b, c = (torch.randperm(50, generator=each, device="cuda").tolist() for each in own)
    assert (a, sorted(c)) == (b, list(range(50)))
    assert a != c


def test_passed_a_checkpoint_drops_the_same_items_again():
    x = torch.ones(64, device="cuda", requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=False)
    y.sum().backward()
    assert_close(x.grad, y)


def test_passed_a_graph_computes_at_each_replay():
    x, total, graph = (
        torch.ones(2, 2, device="cuda"),
        torch.ones(2, 2, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    x @ x  # cuBLAS starts outside the capture.
    with torch.cuda.graph(graph):
        total.addmm_(x * 2, x, beta=3)
        noise = torch.rand(4, device="cuda")
    assert total.tolist() == [[1, 1], [1, 1]]
    graph.replay()
    first = noise.clone()
    x.fill_(2)
    graph.replay()
    assert total[0, 0] == 3 * (3 * 1 + 4) + 16
    assert not torch.equal(noise, first)


def test_passed_threads_streams_and_devices():
    results, x = [], torch.arange(4.0, device="cuda:0")

    def work():
        with torch.cuda.stream(torch.cuda.Stream(1)):
            torch.cuda._sleep(1)
            results.append((x.to("cuda:1") * 2).cpu().pin_memory().to(0, non_blocking=True))

    thread = threading.Thread(target=work)
    thread.start(), thread.join()
    assert (results[0] + x).tolist() == [0, 3, 6, 9]


def test_passed_memory_shared_with_cupy():
    import cupy as cp

    tensor, array = torch.arange(4.0, device="cuda"), cp.arange(4.0)
    cp.from_dlpack(tensor)[1:] *= 2
    torch.from_dlpack(array).add_(tensor)
    assert (tensor.tolist(), array.tolist()) == ([0, 2, 4, 6], [0, 3, 6, 9])


def test_passed_errors_and_warnings_are_a_cards():
    x = torch.zeros(3, 3, device="cuda")
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        torch.linalg.inv(x)
    with pytest.raises(RuntimeError, match="device-side assert"):
        x[torch.tensor([3], device="cuda")]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        x[:1].var(0)
    assert len(caught) == 1


def test_passed_assumed_values_stay_in_step(devmem):
    small, large = torch.ones(1, device="cuda"), torch.ones(2**29, device="cuda")
    with devmem.assume_values(1.0, 7.0):
        assert (small.item(), large.sum().item()) == (1, 7)


@pytest.mark.max_peak(64, device="CPU")
def test_passed_the_cpus_scratch_is_not_charged():
    images = torch.ones(8, 8, 64, 64, device="cuda", dtype=torch.half)
    F.conv2d(images, torch.ones(8, 8, 3, 3, device="cuda", dtype=torch.half)).sort()


def test_passed_an_encoder_nests_its_padded_rows():
    layer = nn.TransformerEncoderLayer(16, 2, 8, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval().requires_grad_(False), torch.randn(2, 5, 16)
    padding = torch.arange(5) > torch.tensor([[4], [2]])
    expected = model(x, src_key_padding_mask=padding)
    found = model.cuda()(x.cuda(), src_key_padding_mask=padding.cuda())
    assert_close(found.cpu(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("optimiser", [torch.optim.SGD, torch.optim.SparseAdam])
def test_passed_sparse_gradients(optimiser):
    def trained(device):
        table = nn.Embedding.from_pretrained(torch.ones(5, 3), False, sparse=True).to(device)
        table(torch.tensor([3, 1, 3], device=device)).sum().backward()
        optimiser(table.parameters(), 0.1).step()
        return table.weight.cpu()

    assert_close(trained("cuda"), trained("cpu"))


def test_passed_pytorchs_profiler_sees_each_op_once():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.ones(1, device="cuda").sin()
    assert [event.name for event in profile.events()].count("aten::sin") == 1
