"""PyTorch's CUDA build on the emulator."""

import re
import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.torch_cuda
INNER = Path(__file__).with_name("inner")
README = Path(__file__).parents[3] / "README.md"


@pytest.fixture
def emulated(run_inner, emulate):
    return lambda name, *args: run_inner(name, *args, mode="--devmem-emulate")


def test_values_are_the_cpus_and_figures_are_a_dry_runs(emulated, run, pytester, monkeypatch):
    shutil.copy(INNER / "replayed_reads.py", pytester.path)
    monkeypatch.setenv("REPLAYED_READS", str(pytester.path / "reads"))
    flags = "-p", "replayed_reads", "--devmem-gpus=2", "--devmem-json=report.json"
    result = emulated("values", *flags)
    result.assert_named_outcomes()
    with_values = result.report()

    dry = run(None, "--devmem-dry-run", *flags, "-k", "not cupy and not assumed and not errors")
    dry.assert_named_outcomes()
    for name, test in dry.report().items():
        for device in {*test["devices"], *with_values[name]["devices"]}:
            found, expected = (each["devices"][device] for each in (with_values[name], test))
            for figure in ("peak", "retained", "allocations", "ops"):
                assert found.get(figure) == expected.get(figure), (name, device, figure)


def test_the_readmes_example_passes(run):
    examples = re.findall(r"```python\n(.*?)```", README.read_text(), re.DOTALL)
    (source,) = (each for each in examples if "import torch" in each)
    assert run(source, "--devmem-emulate").outcomes == {"test_the_loss_falls": "passed"}


def test_what_is_unknown(emulated):
    emulated("unknown").assert_named_outcomes()


def test_models(emulated):
    pytest.importorskip("transformers")
    emulated("models").assert_named_outcomes()


def test_the_users_limit_is_one_on_each_tensor_and_needs_no_cupy(run, pytester):
    hidden = ("cupy", "llvmlite", "scipy")
    pytester.makepyfile(only_torch=f"import sys; sys.modules.update(dict.fromkeys({hidden}))")
    source = """
        import torch
        def test_passed_within():
            held = torch.empty(GiB, device="cuda")
            assert torch.ones(2 * MiB, device="cuda").sum() == 2 * MiB
        def test_skipped_over():  # says: --devmem-emulate-limit is 8.00 MiB
            torch.ones(2 * MiB + 1, device="cuda").sum().item()
    """
    flags = "-p", "only_torch", "--devmem-emulate", "--devmem-emulate-limit=8MiB"
    run(source, *flags).assert_named_outcomes()


def test_a_baseline_guards_a_loop_that_logs_its_loss(run, monkeypatch):
    source = """
        import os, torch
        def test_train():
            model, x = torch.nn.Linear(256, 256, device="cuda"), torch.randn(4096, 256, device="cuda")
            optimiser = torch.optim.AdamW(model.parameters())
            for _ in range(3):
                loss = model(x).square().mean()
                loss.backward(), optimiser.step()
                optimiser.zero_grad(set_to_none="KEEP" not in os.environ)
                print(loss.item())
    """
    assert run(source, "--devmem-emulate", "--devmem-save").ret == 0
    monkeypatch.setenv("KEEP", "1")
    result = run(None, "--devmem-emulate", "--devmem-compare", "--devmem-tolerance=0")
    assert "GPU:0 peak grew" in result.messages["test_train"]


def test_a_dry_run_trusts_no_read_that_decides_a_size(run):
    pytest.importorskip("transformers")
    source = """
        import torch, transformers
        pytestmark = pytest.mark.devmem_trust_estimates
        def test_skipped_a_mask():  # says: as they decide a size; --devmem-emulate computes them
            x = torch.ones(4, device="cuda")
            x[x > 0]
        @pytest.mark.parametrize("beams", [1, 2])
        def test_skipped_generate(beams):  # says: when generate() ends; --devmem-emulate
            config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_head=1, n_layer=1, eos_token_id=0)
            model = transformers.GPT2LMHeadModel(config).cuda()
            model.generate(torch.ones(1, 2).long().cuda(), max_new_tokens=2, num_beams=beams)
    """
    run(source, "--devmem-dry-run").assert_named_outcomes()
