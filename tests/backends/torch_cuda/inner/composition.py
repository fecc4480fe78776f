"""What peaks are made of, against arithmetic. Each thread's cuBLAS workspace is set to 4 MiB."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

MiB = 2**20


def build(device):
    return nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(3))).to(device)


def batch(rows, device="cuda"):
    return torch.ones(rows, 1024, device=device)


def in_mib(measurement):
    assert sum(measurement.composition.values()) == measurement.peak
    return {part: size // MiB for part, size in measurement.composition.items() if size >= MiB}


def train(device="cuda", **options):
    model = build(device)
    optimiser = torch.optim.AdamW(model.parameters(), **options)
    for _ in range(2):
        model(batch(4, device)).sum().backward()
        optimiser.step()
        optimiser.zero_grad()


TRAINED = {"parameters": 12, "gradients": 12, "optimiser_state": 24}


def test_passed_the_peak_in_a_step(devmem):
    with devmem.measure() as m:
        train()
    # The default route takes the square root of all second moments at once.
    assert in_mib(m) == {**TRAINED, "optimiser_temporaries": 12, "workspace": 8}


def test_passed_a_fused_step(devmem):
    with devmem.measure() as m:
        train(fused=True)
    assert in_mib(m) == {**TRAINED, "workspace": 8}
    assert {site.file for site in m.sites} == {__file__}


def test_passed_on_the_host(devmem):
    with devmem.measure() as m:
        train("cpu", fused=True)
    assert in_mib(m) == TRAINED


def test_passed_the_peak_in_a_backward_pass(devmem):
    with devmem.measure() as m:
        model = build("cuda")
        gradient = batch(8192)
        model(batch(8192)).backward(gradient)
    # In the middle layer: the model's input, its output, the given gradient and this layer's
    # input are live. So are the gradients of this layer's output and input, and of two weights.
    assert in_mib(m) == {
        "parameters": 12,
        "activations": 4 * 32,
        "backward_temporaries": 2 * 32,
        "gradients": 2 * 4,
        "workspace": 8,
    }


@pytest.mark.parametrize("reentrant", [False, True])
def test_passed_recomputed_activations(devmem, reentrant):
    x, gradient = batch(1024).requires_grad_(), batch(1024)
    y = checkpoint(nn.Sequential(*(nn.SiLU() for _ in range(6))), x, use_reentrant=reentrant)
    with devmem.measure() as m:
        y.backward(gradient)
    assert in_mib(m)["activations"] == (24 if reentrant else 20)
    assert {site.file for site in m.sites} == {__file__}


def test_passed_recomputed_ops_have_a_line(devmem):
    y = checkpoint(nn.Tanh(), batch(4).requires_grad_(), use_reentrant=True).sum()
    with devmem.profile() as p:
        y.backward()
    assert p.ops["tanh"].provenance.startswith(Path(__file__).name)


def test_passed_a_closure_is_no_part_of_the_step(devmem):
    weight = nn.Parameter(batch(1024))
    optimiser = torch.optim.SGD([weight], lr=0.1)
    with devmem.measure() as m:
        optimiser.step(lambda: weight.exp().exp().sum().backward())
    assert in_mib(m) == {"activations": 8, "backward_temporaries": 4}


def test_passed_copies_casts_and_buffers(devmem):
    with devmem.measure() as m:
        model = build("cuda")
        model.register_buffer("mask", batch(512))
        models = [model, copy.deepcopy(model).half(), copy.deepcopy(model)]
    assert (len(models), in_mib(m)) == (3, {"parameters": 30, "buffers": 5})


def test_passed_loaded_state(devmem):
    weight = nn.Parameter(batch(1024))
    weight.grad = batch(1024)
    with devmem.measure() as m:
        torch.optim.Adagrad([weight], foreach=False).step()
    assert in_mib(m)["optimiser_state"] == 4


def test_passed_parameters_can_be_swapped():
    a, b = nn.Linear(4, 4).cuda(), nn.Linear(4, 8).cuda()
    torch.utils.swap_tensors(a.weight, b.weight)
    assert a.weight.shape == (8, 4)


def test_passed_nothing_to_tell(devmem):
    with devmem.measure() as m:
        batch(1024).sum()
    assert m.composition == {}


@pytest.mark.max_peak("1 MiB")
def test_failed_product():  # says: exceeds max_peak
    torch.ones(64, 64, device="cuda") @ torch.ones(64, 64, device="cuda")


@pytest.mark.max_peak("50 MiB")
def test_failed_training():  # says: exceeds max_peak
    train()
