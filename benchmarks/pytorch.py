"""What observing PyTorch costs, and how fast a step is sized. It needs the CUDA build."""

import statistics
from pathlib import Path

from features import results
from harness import costs, execute, pytest, ratio, row, write

EXAMPLE = str(Path(__file__).parent.parent / "examples" / "test_training.py")

# Builds 24 layers of 1.2 billion weights in all, and runs a step of AdamW. The time leaves out the
# imports, and with them those that PyTorch makes at an optimiser's first step.
SIZING = """
    import contextlib, sys, time
    ours = sys.argv[1] == "ours"
    if ours:
        import pytest_devmem
        from pytest_devmem.card.start import start_dry_run
        start_dry_run()
    else:
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.distributed._tools.mem_tracker import MemTracker
    import torch

    def size(layers):
        with pytest_devmem.Devmem().measure() if ours else FakeTensorMode():
            options = {"batch_first": True, "dropout": 0, "device": "cuda" if ours else "cpu"}
            blocks = [torch.nn.TransformerEncoderLayer(2048, 16, 8192, **options) for _ in range(layers)]
            model = torch.nn.Sequential(*blocks)
            optimiser = torch.optim.AdamW(model.parameters())
            tokens = torch.randn(4, 2048, 2048, device=options["device"])
            tracker = contextlib.nullcontext() if ours else MemTracker()
            if not ours:
                tracker.track_external(model, optimiser, tokens)
            with tracker:
                model(tokens).square().mean().backward()
                optimiser.step()

    size(1)
    start = time.process_time()
    size(24)
    print("RESULT", time.process_time() - start)
"""


def torch_overhead():
    plain, theirs, ours = results("""
        import torch, pytest_devmem
        from timer import fastest
        layers = [torch.nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(4)]
        model, x = torch.nn.Sequential(*layers), torch.randn(8, 128, 64)
        def step():
            model(x).sum().backward()
            model.zero_grad()
        plain = fastest(step, 3, rounds=9)
        theirs = fastest(step, 3, lambda: torch.profiler.profile(profile_memory=True))
        print("RESULT", plain, theirs, fastest(step, 3, pytest_devmem.Devmem().measure, rounds=9))
    """).results
    beside = f"PyTorch's profiler {theirs / plain:.2f}x"
    row("PyTorch: a transformer step on the CPU", ours / plain, 1.3, beside=beside)


def torch_sizing():
    script = write("sizing.py", SIZING)
    variants = {name: [script, name] for name in ("ours", "theirs")}
    pairs = [costs(variants) for _ in range(3)]
    ours, theirs = (execute(arguments) for arguments in variants.values())
    row(
        "PyTorch: sizing a transformer step, MemTracker's time against ours",
        statistics.median(pair["theirs"] / pair["ours"] for pair in pairs),
        3,
        beside=f"{theirs.results[0]:.2f} s against {ours.results[0]:.2f} s; "
        f"with imports {theirs.cpu_seconds:.1f} s against {ours.cpu_seconds:.1f} s",
        at_least=True,
    )
    beside = f"MemTracker {theirs.resident / 1e9:.2f} GB"
    row("the same: resident memory", ours.resident / 1e9, 1.5, " GB", beside)
    seconds = execute(["-m", "pytest", "-pdevmem", f"{EXAMPLE}::test_step"]).seconds
    row("PyTorch: sizing a step of over 40 GiB, the whole run", seconds, 10, " s")


# The same work on the emulator and on the CPU. Imports and a first round are left out.
VALUES = """
    import sys, time
    device, work = sys.argv[1:]
    from pytest_devmem import Devmem
    from pytest_devmem.compute.start import start_emulation
    if device == "cuda":
        start_emulation()
    import torch, torchvision

    model, images = torchvision.models.resnet18().to(device), torch.randn(8, 3, 128, 128).to(device)
    optimiser, x = torch.optim.SGD(model.parameters(), 0.01), torch.ones(4, device=device)
    def step():
        model(images).square().mean().backward()
        optimiser.step(), optimiser.zero_grad()
    def adds():
        for _ in range(20_000):
            x + x

    with Devmem().measure():
        globals()[work]()
        start = time.process_time()
        for _ in range(10):
            globals()[work]()
        print("RESULT", time.process_time() - start)
"""
LLAMA = """
    import time, pytest, torch
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

    @pytest.mark.max_peak("80 GiB")
    def test_two_steps():
        start = time.process_time()
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(LlamaConfig(), dtype=torch.bfloat16)
        optimiser, words = torch.optim.AdamW(model.parameters()), torch.ones(2, 1024).long().cuda()
        mask = (torch.arange(1024) < torch.tensor([[1024], [700]])).long().cuda()
        for _ in range(2):
            model(words, mask, labels=words).loss.backward()
            optimiser.step(), optimiser.zero_grad()
        print("RESULT", time.process_time() - start)
"""


def torch_values():
    script = write("values.py", VALUES)
    for name, work, target in (("a ResNet-18 step", "step", 1.5), ("a tiny add", "adds", 6)):
        found = ratio([script, "cpu", work], [script, "cuda", work], 3)
        row(f"PyTorch on the emulator: {name}, against the CPU", found, target)
    run = execute(pytest(write("test_llama.py", LLAMA), "-s", "-pdevmem", "--devmem-emulate"))
    beside = f"with imports {run.cpu_seconds:.1f} s"
    row("building a 7B Llama, and two steps with a padded mask", run.results[0], 10, " s", beside)
    row("the same: resident memory", run.resident / 1e9, 2.5, " GB")
