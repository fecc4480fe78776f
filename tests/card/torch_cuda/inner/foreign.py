"""Libraries that have kernels of their own, or look for the card by themselves."""

import bitsandbytes as bnb
import torch
from cuda import core
from numba import cuda

MiB = 2**20


def test_passed_weights_of_four_bits(devmem):
    layer = bnb.nn.Linear4bit(4096, 4096, False, compress_statistics=False, quant_type="nf4")
    with devmem.max_peak("80 MiB"):
        layer.cuda()
    # Half a byte each, a float for each block of 64, and the table of 16 values
    assert torch.cuda.memory_allocated() == 8 * MiB + 1 * MiB + 512
    layer(torch.empty(8, 4096, device="cuda", requires_grad=True)).sum().backward()


def test_passed_a_paged_optimiser(devmem):
    weight = torch.nn.Parameter(torch.empty(64 * MiB, device="cuda"))
    weight.grad = torch.empty_like(weight)
    with devmem.max_peak("132 MiB", at_least="128 MiB", device="GPU"):  # two states of one byte
        bnb.optim.PagedAdamW8bit([weight]).step()


def test_skipped_numba():  # says: numba calls the CUDA driver by itself
    cuda.to_device([1.0])


def test_skipped_cuda_core():  # says: cuda.core or cuda.bindings calls the CUDA driver
    core.Device()
