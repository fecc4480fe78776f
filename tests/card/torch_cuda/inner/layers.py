"""Blame by layer and by role, on the simulated card."""

import pytest
import torch
from torch import nn
from torch.distributed._tools.mem_tracker import MemTracker

MiB = 2**20


def stack(depth=4):
    """Each matrix is 4 MiB."""
    return nn.Sequential(*(nn.Linear(1024, 1024, False, "cuda") for _ in range(depth)))


def test_passed_the_bytes_are_memtrackers(devmem):
    with devmem.measure() as m:
        net = nn.Sequential(*(nn.Linear(1024, 1024, False, "cuda") for _ in range(2)), nn.Tanh())
        net.extend([nn.Linear(1024, 4096, False, "cuda"), nn.Sigmoid()])
        x = torch.empty(2048, 1024, device="cuda")
        _y = net(x)
    with (tracker := MemTracker()):
        net(x)
    for index, layer in enumerate(net):
        stats = tracker.memory_tracking[layer]
        ours = m.modules[f"Sequential.{index}"]
        assert ours.get("parameters", 0) == stats.parameter_mem
        assert ours.get("activations", 0) == stats.output_mem * (index != 1)  # Tanh freed that.


@pytest.mark.max_peak("1 MiB")
def test_failed_a_widened_layer():  # says: layers.2.dropout: activations
    net = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 6)
    net.layers[2] = nn.TransformerEncoderLayer(256, 4, 16384, batch_first=True)
    net.cuda()(torch.randn(8, 256, 256, device="cuda")).sum().backward()


def test_passed_repeats_are_folded(devmem):
    with devmem.measure() as m:
        net = stack()
        optimiser = torch.optim.SGD(net.parameters(), momentum=0.9)
        net(torch.empty(1, 1024, device="cuda")).sum().backward()
        optimiser.step()
    assert m.modules["Sequential.*"] == dict.fromkeys(
        ("parameters", "gradients", "optimiser_state"), 16 * MiB
    )


@pytest.mark.max_peak("1 MiB")
def test_failed_a_lost_no_grad():  # says: backward pass that never ran
    stack()(torch.empty(8192, 1024, device="cuda"))


def test_failed_a_running_sum(devmem):  # says: total
    net, total = stack(), 0

    def step():
        nonlocal total
        total += net(torch.empty(4096, 1024, device="cuda")).square().mean()

    devmem.assert_no_growth(step, repeats=5)


def test_passed_dynamo_compiles_the_same_graph(devmem):
    graphs = []

    def compile_and_run():
        torch._dynamo.reset()
        model = torch.compile(stack(), backend=lambda g, _: graphs.append(g.code) or g)
        model(torch.empty(1, 1024, device="cuda"))

    compile_and_run()
    with devmem.max_peak("1 GiB"):
        compile_and_run()
    assert graphs[0] == graphs[1]
    assert [graph.count("nn.linear(") for graph in graphs] == [4, 4]
