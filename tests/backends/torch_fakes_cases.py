"""Run by test_torch_fakes.py, in a process of their own. A name says how its test must end."""

import contextlib
import copy
import io
import threading

import cupy as cp
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from pytest_devmem.errors import EndlessRead

MiB, GiB = 2**20, 2**30
attention = functional.scaled_dot_product_attention


def each(**cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


def ones(*shape, **options):
    return torch.ones(shape or (2, 8), device="cuda", **options)


def halves(*shape, **options):
    return ones(*shape, dtype=torch.bfloat16, **options)


def autocast(function, *args, **kwargs):
    with torch.autocast("cuda", torch.bfloat16):
        return function(*args, **kwargs)


def layer():
    return nn.Linear(8, 8).cuda()


def test_passed_sizes(devmem):
    with devmem.measure() as m:
        x = torch.ones(GiB, device="cuda")
        y = x[::2] * 2
        z = torch.ones(100).to("cuda:1")
        c = cp.empty(GiB, "u1")
    assert (x.device, y.is_cuda, z.device.index, c.size) == (torch.device("cuda", 0), True, 1, GiB)
    assert (m[0].peak, m[0].peak_low, m[1].peak, m[1].transferred) == (7 * GiB, 7 * GiB, 512, 400)
    assert (m.basis, m.peak_high) == ("estimated", None)


def test_passed_training_with_an_optimiser_made_before_the_move(devmem):
    model = nn.Linear(1024, 1024, bias=False)
    optimiser = torch.optim.Adam(model.parameters())
    with devmem.measure() as m:
        model.cuda()(ones(4, 1024)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
    assert m.retained == 4 * 4 * MiB  # the weights, their gradient, and two moments
    assert m.peak_low == 5 * 4 * MiB  # and the root of the second moment


def test_passed_tied_weights(devmem):
    table, head = nn.Embedding(1024, 256), nn.Linear(256, 1024, bias=False)
    head.weight = weight = table.weight
    weight.tag = "kept"
    with devmem.measure() as m:
        model = nn.ModuleList([table, head]).to(0).cuda()
    assert m.peak == MiB
    result = head(table(ones(3).long()))
    result.sum().backward(retain_graph=True)
    twin = copy.deepcopy(model.half())
    assert table.weight is head.weight is weight is not twin[0].weight is twin[1].weight
    assert (weight.tag, weight.dtype, weight.grad.dtype) == ("kept", torch.half, torch.half)
    assert isinstance(twin[0].weight, nn.Parameter)


@pytest.mark.devmem_trust_estimates
@pytest.mark.parametrize(("file", "turns"), [("/transformers/generation/a.py", 12), ("b.py", 50)])
def test_passed_only_generation_is_stopped_early(file, turns):
    names = {"done": torch.zeros(1, device="cuda"), "turns": 0}
    with contextlib.suppress(EndlessRead):
        exec(compile("while turns < 50 and not done: turns += 1", file, "exec"), names)
    assert names["turns"] == turns


@pytest.mark.devmem_trust_estimates
def test_passed_a_round_trip_gives_zeros_and_gradients():
    model, host = layer().cpu(), torch.ones(3, requires_grad=True)
    assert (type(model.weight), model.weight.sum().item()) == (nn.Parameter, 0)
    host.cuda().sum().backward()
    assert host.grad.tolist() == [0, 0, 0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_passed_autocast_and_checkpoints(reentrant):
    model = layer()
    y = autocast(checkpoint, model, ones(requires_grad=True), use_reentrant=reentrant)
    y.sum().backward()
    assert (y.dtype, model.weight.grad.is_cuda) == (torch.bfloat16, True)
    assert autocast(y.softmax, -1).dtype == torch.float32


def test_passed_a_gpu_is_found_and_used():
    with torch.device(torch.accelerator.current_accelerator()), torch.cuda.device(1):
        made = [nn.Linear(2, 2).weight, torch.tensor([1]), torch.arange(2)]
    assert {tensor.device for tensor in made} == {torch.device("cuda", 1)}
    assert torch.ones(2).type_as(ones()).is_cuda
    assert (torch.accelerator.is_available(), torch.cuda.device_count()) == (True, 2)


def test_passed_cpu_work_is_real():
    seen, x = [], ones(requires_grad=True)
    x.register_hook(lambda _: seen.append(torch.ones(3).sum().item()))
    x.sum().backward()
    assert seen == [3]
    assert torch.ones_like(x, device="cpu").sum().item() == 16
    assert autocast(torch.mm, torch.ones(2, 2), torch.ones(2, 2)).dtype == torch.float32
    assert isinstance(torch.default_generator, torch.Generator)


def test_passed_cpu_work_compiles():
    def work(x):
        return functional.dropout(x, 0.0) + torch.cuda.device_count()

    assert torch.compile(work, backend="eager", fullgraph=True)(torch.ones(1)).item() == 3


@each(
    creation=lambda: ones(MiB),
    upload=lambda: torch.ones(MiB).cuda(),
    data=lambda: torch.as_tensor(np.ones(MiB, "f4"), device=0),
    result=lambda: ones(1024, 1) @ ones(1, 1024),
    layout=lambda: ones(512, 1024).T.contiguous(),
    cast=lambda: halves(768, 1024).float(),
    autocast=lambda: autocast(torch.mm, ones(2048, 1), ones(1, 1024)),
    gradient=lambda: ones(512, 1024, requires_grad=True).sum().backward(),
    out=lambda: torch.mm(ones(1024, 1), ones(1, 1024), out=ones(0)),
    deepcopy=lambda: copy.deepcopy(ones(512, 1024)),
    before_a_read=lambda: ones(MiB).sum().item(),
)
@pytest.mark.max_peak(4 * MiB - 1, device="GPU:0")
def test_failed_over_by_a_plain_block(case):
    case()


@pytest.mark.max_peak(MiB, op="mm")
def test_failed_over_in_an_op():
    torch.mm(ones(1024, 1), ones(1, 1024))


def learned_bias():
    q = halves(16, 16, 512, 64, requires_grad=True)
    return attention(q, q, q, attn_mask=halves(1, 16, 512, 512, requires_grad=True))


def unequal_heads():
    """CUDA's kernel writes its result in the layout that is asked for here."""
    q = halves(1, 16, 2048, 192)
    return attention(q, q, halves(1, 16, 2048, 256)).transpose(1, 2).contiguous()


def gather_backward():
    x = ones(1024, 6144, requires_grad=True)
    x.gather(1, ones(1024, 1, dtype=torch.long)).sum().backward()


def fused_inference():
    """CUDA's fused layer has one hidden tensor of 32 MiB, and the CPU's route has two."""
    with torch.no_grad():
        model = nn.TransformerEncoderLayer(8, 2, 2048, batch_first=True, device="cuda")
        model.eval()(ones(64, 64, 8))


@each(
    learned_bias=learned_bias,  # 16 MiB in, a bias of 8 MiB, and 16 MiB out
    unequal_heads=unequal_heads,  # 28 MiB in and 16 MiB out
    gather_backward=gather_backward,  # 24 MiB, and its gradient
    fused_inference=fused_inference,
    rms_norm=lambda: functional.rms_norm(halves(3072, 4096, requires_grad=True), [4096]),
    cpu_autocast=lambda: autocast(functional.pad, halves(48, 510, 510), [1] * 4, "reflect"),
)
def test_skipped_sound_budget(devmem, case):
    with devmem.max_peak("49 MiB") as m:
        case()
    assert m.peak > 49 * MiB


def test_passed_a_full_card():
    with pytest.raises(torch.OutOfMemoryError):
        ones(5 * GiB)


def setitem(x):
    torch.zeros(2)[0] = x[0]


def offload(x):
    with torch.autograd.graph.save_on_cpu():
        x.requires_grad_().sin()


@each(
    item=lambda x: x.sum().item(),
    cpu=lambda x: x.cpu(),
    truth=lambda x: bool(x[0]),
    tolist=lambda x: x.tolist(),
    text=str,
    setitem=setitem,
    copy=lambda x: torch.zeros(2).copy_(x),
    size=lambda x: torch.zeros(x[0].long()),
    data=lambda x: torch.tensor([x[0]]),
    equal=lambda x: torch.equal(x, x),
    save=lambda x: torch.save(x, io.BytesIO()),
    module=lambda x: layer().cpu(),
    offload=offload,
)
def test_skipped_read(case):
    case(torch.tensor([1.0, 2.0], device="cuda"))


def load():
    file = io.BytesIO()
    torch.save(torch.ones(2), file)
    torch.load(io.BytesIO(file.getvalue()), map_location="cuda")


def on_a_thread():
    thread = threading.Thread(target=ones().cpu)
    thread.start(), thread.join()


@each(
    statistics=lambda: torch.cuda.max_memory_allocated(),
    reset=lambda: torch.cuda.reset_peak_memory_stats(),
    nonzero=lambda: ones().nonzero(),
    mask=lambda: ones()[ones() > 0],
    load=load,
    pin=lambda: torch.ones(2).pin_memory(),
    generator=lambda: torch.Generator("cuda"),
    event=lambda: torch.cuda.Event(),
    nvtx=lambda: torch.cuda.nvtx.range_push("a"),
    legacy=lambda: torch.cuda.FloatTensor(2),
    sparse=lambda: nn.Embedding(9, 2, sparse=True).cuda()(ones().long()).sum().backward(),
    half_fft=lambda: torch.fft.rfft(ones().half()),
    address=lambda: ones().data_ptr(),
    cupy_from_torch=lambda: cp.asarray(ones()),
    cupy_to_torch=lambda: torch.as_tensor(cp.ones(2), device="cuda"),
    thread=on_a_thread,
    compiled=lambda: torch.compile(layer(), backend="eager")(ones()),
    compiled_move=lambda: torch.compile(lambda x: x.cuda(), backend="eager")(torch.ones(2)),
    maybe_full=lambda: attention(*[halves(1, 1, 2**16, 8)] * 2, halves(1, 1, 2**16, 16)),
)
def test_skipped_unserved(case):
    case()


def test_passed_attention_with_a_kernel_that_only_cuda_has(devmem):
    q = ones(1, 1, 1024, 64)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION), devmem.measure() as m:
        attention(q, q, q, dropout_p=0.1)
    assert m.peak < 1024 * 1024 * 4  # no matrix of scores


def test_failed_shapes():
    ones() @ ones()


def test_failed_numpy_without_a_copy():
    ones().numpy()


def test_failed_assertion_that_prints_a_tensor():
    x = ones()
    assert x is None
