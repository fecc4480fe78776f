"""What observing PyTorch costs, and how fast a step is sized. It needs the CUDA build."""

import statistics
from pathlib import Path

from features import results
from harness import costs, execute, row, write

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
