"""Run on PyTorch's CPU-only build, in a dry run of their own."""

import contextlib
import io
import threading

import cupy as cp
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def each(**cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


def load():
    file = io.BytesIO()
    torch.save(torch.ones(2), file)
    torch.load(io.BytesIO(file.getvalue()), map_location="cuda")


def on_a_thread():
    def use():
        with contextlib.suppress(RuntimeError):
            torch.ones(2).cuda()

    thread = threading.Thread(target=use)
    thread.start()
    thread.join()


def by_default():
    with torch.device("cuda"):
        nn.Linear(2, 2)


USES = each(
    method=lambda: torch.ones(2).cuda(),
    to=lambda: torch.ones(2).to("cuda"),
    number=lambda: torch.ones(2).to(0),
    argument=lambda: torch.ones(2, device="cuda:1"),
    data=lambda: torch.tensor([1], device="cuda"),
    like=lambda: torch.zeros_like(torch.ones(2), device="cuda"),
    module=lambda: nn.Linear(2, 2).cuda(),
    module_to_number=lambda: nn.Linear(2, 2).to(0),
    default=by_default,
    load=load,
    thread=on_a_thread,
    pin=lambda: torch.ones(2).pin_memory(),
    generator=lambda: torch.Generator("cuda"),
    stream=lambda: torch.cuda.Stream(),
    event=lambda: torch.cuda.Event(),
    context=lambda: torch.cuda.device(0).__enter__(),
    statistics=lambda: torch.cuda.max_memory_allocated(),
    accelerator=lambda: torch.accelerator.max_memory_allocated(),
    parallel=lambda: nn.DataParallel(nn.Linear(2, 2)),
)


@USES
@pytest.mark.max_peak("1 GiB", device="GPU")
def test_skipped_use(case):  # says: pip install 'torch==
    case()


@USES
def test_skipped_caught(case):  # says: is no CUDA build
    with contextlib.suppress(Exception):
        case()


def test_skipped_expected_error():  # says: is no CUDA build
    with pytest.raises(RuntimeError):
        torch.empty(2**50, device="cuda")


@each(
    on_import=lambda: DEVICE == "cuda",
    available=lambda: torch.cuda.is_available(),
    count=lambda: torch.cuda.device_count() == 2,
    accelerator=lambda: torch.accelerator.is_available(),
    kind=lambda: torch.accelerator.current_accelerator().type == "cuda",
    module=lambda: torch.get_device_module() is torch.cuda,
    built=lambda: torch.backends.cuda.is_built(),
    cudnn=lambda: torch.backends.cudnn.is_available(),
    version=lambda: torch.version.cuda,
)
@pytest.mark.max_peak("1 GiB")
def test_skipped_choice_of_device(case):  # says: is no CUDA build
    torch.ones(2, device="cuda" if case() else "cpu")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the test's own reason")
def test_skipped_behind_skipif():  # says: is no CUDA build
    torch.ones(2).cuda()


@pytest.mark.devmem_trust_estimates
@pytest.mark.max_peak("1 GiB", device="GPU")
def test_skipped_trusted():  # says: is no CUDA build
    with contextlib.suppress(RuntimeError):
        torch.ones(2).cuda()


@pytest.mark.max_peak("1 GiB", device="GPU")
def test_failed_gpu_budget_on_cpu_work():  # says: nothing ran on a GPU, and PyTorch
    torch.ones(2, device="cpu" if "+cpu" in torch.__version__ else "cuda")


def test_failed_gpu_block_on_cpu_work(devmem):  # says: nothing ran on a GPU, and PyTorch
    with devmem.max_leak(0, device="GPU:1"):
        torch.ones(2)


@pytest.mark.max_peak(512, device="GPU")
def test_passed_cupy_beside_cpu_tensors():
    cp.empty(torch.ones(2).numel())


@pytest.mark.max_peak(0, device="GPU")
def test_passed_gpu_budget_with_no_tensors():
    cp.dtype("f4")


@pytest.mark.max_peak(3999)
def test_failed_cpu_budget():  # says: CPU:0 peak 3.91 KiB exceeds max_peak
    torch.empty(1000)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("optimiser", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.max_peak("1 MiB")
def test_passed_training_on_the_cpu(optimiser, reentrant):
    assert isinstance(torch.manual_seed(0), torch.Generator)
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(0)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4))
    step, before = optimiser(model.parameters(), lr=0.1).step, model[0].weight.clone()
    for batch in DataLoader(torch.randn(8, 4), batch_size=4, shuffle=True, pin_memory=True):
        with torch.autocast("cpu"), torch.random.fork_rng():
            loss = checkpoint(model, batch.requires_grad_(), use_reentrant=reentrant).exp().sum()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        step()
    assert not torch.equal(model[0].weight, before)


def test_passed_saving_and_profiling_on_the_cpu():
    file = io.BytesIO()
    with torch.profiler.profile():
        torch.save(nn.LSTM(2, 2)(torch.ones(3, 2))[0], file)
    assert torch.load(io.BytesIO(file.getvalue())).shape == (3, 2)


def test_passed_compiling_for_the_cpu():
    def work(x):
        return x + 2 if torch.cuda.is_available() else x

    assert torch.compile(work, backend="aot_eager", fullgraph=True)(torch.ones(1)).item() == 3


def test_passed_inductors_probe_for_a_gpu():
    from torch._inductor.codecache import CacheBase

    assert "device" not in CacheBase.get_system()
