"""torch.compile, Triton and extensions in a dry run. Each test's name says how it must end."""

import pytest
import torch
import triton
import triton.language as tl

MiB = 2**20


def ones(*shape):
    return torch.ones(*shape, device="cuda")


@triton.jit
def double(source, target, size: tl.constexpr):
    at = tl.arange(0, size)
    tl.store(target + at, 2 * tl.load(source + at))


@pytest.mark.max_peak(1024, at_least=1024)
def test_passed_a_triton_kernel():
    double[(1,)](ones(128), ones(128), 128)


def test_skipped_a_triton_kernel_on_pinned_memory():  # says: Triton kernel on host memory
    double[(1,)](ones(128), torch.empty(128, pin_memory=True), 128)


def test_skipped_a_compiled_kernels_registers():  # says: n_regs is not simulated
    assert double[(1,)](ones(128), ones(128), 128).n_regs


def test_skipped_autotuning():  # says: autotuning is not simulated
    configs = [triton.Config({"size": size}) for size in (64, 128)]
    triton.autotune(configs, key=[])(double)[(1,)](ones(128), ones(128))


@pytest.mark.max_peak(12 * MiB, at_least=12 * MiB)
def test_passed_compiled_with_no_code_generation():
    torch.compile(lambda x: x.sin() + 1, backend="aot_eager")(ones(MiB))


def chain(x):
    return x.sin().cos() + 1


def test_passed_inductor_fuses_temporaries_away(devmem):
    x = ones(64 * MiB)
    with devmem.measure() as eager:
        chain(x)
    with devmem.max_peak("400 MiB") as compiled:
        torch.compile(chain)(x)
    assert (eager.peak, compiled.peak) == (512 * MiB, 256 * MiB)


@pytest.mark.max_peak(257 * MiB)
def test_skipped_timing_a_kernel_may_take_more():  # says: by timing kernels
    torch.compile(chain)(ones(32 * MiB))


@pytest.mark.max_peak("1 GiB")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune"])
def test_passed_a_compiled_training_step(mode):
    torch._dynamo.reset()
    layer = torch.nn.Linear(1023, 1023, device="cuda", dtype=torch.half)
    step = torch.compile(lambda x: layer(x).relu().sum(), mode=mode)
    for _ in range(3):
        layer.zero_grad()
        step(ones(1023, 1023).half()).backward()
    assert layer.weight.grad.shape == (1023, 1023)


def test_skipped_what_inductors_kernels_write():  # says: were read
    torch.compile(chain)(ones(8)).tolist()


def test_passed_the_users_cache_is_untouched(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compile(lambda x: x.tan() + 2)(ones(8))
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_skipped_at_a_read_in_compiled_code():  # says: device values were read
    torch.compile(lambda x: x.sum().item(), backend="eager")(ones(8))


def test_passed_compiled_for_the_cpu():
    assert torch.compile(lambda x: x * 2, backend="aot_eager")(torch.ones(2)).tolist() == [2, 2]
