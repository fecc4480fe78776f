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


@pytest.mark.parametrize(
    "trust", [False, pytest.param(True, marks=pytest.mark.devmem_trust_estimates)]
)
def test_skipped_inductor(trust):  # says: torch.compile for CUDA tensors is not simulated
    torch.compile(lambda x: x.sin() + 1)(ones(8))


def test_skipped_at_a_read_in_compiled_code():  # says: device values were read
    torch.compile(lambda x: x.sum().item(), backend="eager")(ones(8))


def test_passed_compiled_for_the_cpu():
    assert torch.compile(lambda x: x * 2, backend="aot_eager")(torch.ones(2)).tolist() == [2, 2]
