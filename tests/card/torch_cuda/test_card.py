"""PyTorch's CUDA build on the simulated card, beside CuPy."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.torch_cuda

CARDS = ["--devmem-gpu=l4", "--devmem-gpu-memory=1GiB", "--devmem-gpus=2"]


@pytest.mark.parametrize("mode", ["--devmem-dry-run", "--devmem-emulate"])
def test_the_shared_card(run_inner, mode):
    pytest.importorskip("cupy")
    result = run_inner("card", *CARDS, mode=mode)
    result.assert_named_outcomes()
    assert "were read at test_it.py:" in result.messages["test_skipped_at_a_read[backward]"]
    assert (
        "compute the values with --devmem-emulate"
        in result.messages["test_skipped_at_a_read[item]"]
    )


def test_compilers(run_inner):
    run_inner("compilers").assert_named_outcomes()


def test_inductor_on_the_emulator(run_inner):
    result = run_inner("compilers", "-k", "inductor or step", mode="--devmem-emulate")
    result.assert_named_outcomes()


def test_cudas_rules_on_captures_and_launches(run_inner):
    run_inner("rules").assert_named_outcomes()


def test_pytorch_may_be_imported_first_and_use_expandable_segments(run, pytester, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    pytester.makepyfile(early="import torch")
    source = """
        import torch

        @pytest.mark.max_peak("900 MiB", at_least="900 MiB")
        def test_passed_a_freed_block_is_no_gap():
            torch.empty(600 * MiB, dtype=torch.uint8, device="cuda")
            _kept = torch.empty(900 * MiB, dtype=torch.uint8, device="cuda")
            assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
            assert torch.cuda.memory_reserved() == 900 * MiB
            with pytest.raises(torch.OutOfMemoryError):
                torch.empty(200 * MiB, dtype=torch.uint8, device="cuda")
    """
    run(source, "-pearly", "--devmem-dry-run", "--devmem-gpu-memory=1GiB").assert_named_outcomes()


def test_pytorch_must_not_have_counted_the_real_gpus(run, pytester):
    pytester.makepyfile(early="import torch; torch.cuda.is_available()")
    result = run("def test_it(): pass", "-pearly", "--devmem-dry-run")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "PyTorch used CUDA before the dry run could start" in result.out


def test_a_script(tmp_path):
    (tmp_path / "script.py").write_text("import torch; torch.ones(2**30, device='cuda') * 2")
    command = [sys.executable, "-m", "pytest_devmem", "run", "--dry-run", tmp_path / "script.py"]
    assert "8.00 GiB" in subprocess.check_output(command, text=True)


def test_what_pools_hold(run_inner):
    run_inner("pools").assert_named_outcomes()


def test_the_async_pool_keeps_its_high_water_mark(run, monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "backend:cudaMallocAsync")
    source = """
        import torch
        def test_passed_it():
            torch.empty(GiB, dtype=torch.uint8, device="cuda")
            assert torch.cuda.max_memory_allocated() == GiB
            torch.cuda.reset_peak_memory_stats()
            assert torch.cuda.max_memory_allocated() == 0
    """
    run(source, "--devmem-dry-run").assert_named_outcomes()
