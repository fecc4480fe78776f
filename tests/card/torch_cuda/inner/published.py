"""Workloads whose peaks have been published from real cards, with an A100's cuBLAS workspace.

1. benchmark/data/all_benchmark_data.csv in github.com/linkedin/Liger-Kernel, at ead96b6
2. erees.dev/transformer-memory
"""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy


def published(mebibytes):
    """The figures are given to a thousandth of a MiB. This allows two."""
    size = round(mebibytes * 2**20)
    return pytest.mark.max_peak(size + 2048, at_least=size - 2048, device="GPU:0")


@pytest.fixture(autouse=True)
def on_the_gpu():
    with torch.device("cuda"):
        yield


@published(20_480.125)  # 1
def test_passed_cross_entropy():
    logits = torch.randn(16384, 65536, requires_grad=True)
    target = torch.randint(65536, (16384,))
    for _ in range(2):
        cross_entropy(logits, target).backward()


@published(640.281)  # 1
def test_passed_layer_norm():
    _other, norm = nn.LayerNorm(8192), nn.LayerNorm(8192)
    x = torch.randn(4096, 8192, requires_grad=True)
    gradient = torch.randn_like(x)
    for _ in range(2):
        norm(x).backward(gradient, retain_graph=True)


@published(15_302.376)  # 1
def test_passed_linear_cross_entropy():
    _other, head = (nn.Linear(4096, 128256, bias=False, dtype=torch.bfloat16) for _ in range(2))
    x = torch.randn(16384, 4096, dtype=torch.bfloat16, requires_grad=True)
    target = torch.randint(128256, (16384,))
    for _ in range(2):
        cross_entropy(head(x), target).backward()


def nanogpt_block(width, context):
    sizes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block = nn.ModuleList(nn.Linear(*size, bias=False) for size in sizes)
    block.extend(nn.LayerNorm(width, bias=False) for _ in range(2))
    block.register_buffer("mask", torch.empty(context, context))
    return block


@published(522.448)  # 2
def test_passed_nanogpt_with_a_tied_head():
    width, context, words = 768, 1024, 50304
    with torch.device("meta"):
        tokens, head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
    tokens.weight = head.weight = nn.Parameter(torch.empty(words, width, device="cpu"))
    model = nn.ModuleList(nanogpt_block(width, context) for _ in range(12))
    model.extend([tokens, nn.Embedding(context, width), nn.LayerNorm(width, bias=False), head])
    model.cuda()
    assert head.weight is tokens.weight


@published(16.252)  # 2
def test_passed_the_smallest_product():
    a = torch.randn(2, 2, requires_grad=True)
    (a @ a).sum().backward()
