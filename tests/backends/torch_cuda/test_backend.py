"""The backend that observes PyTorch's CUDA allocator. It is the one that runs on a card."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.torch_cuda


def test_cuda_tensors(run_inner, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:1")
    result = run_inner("backend", "--devmem-gpus=2", "--devmem-gpu-memory=8GiB")
    result.assert_named_outcomes()
    assert "held by module global test_it.KEPT" in result.messages["test_failed_leak"]
    assert "ops:\n  cpu: 1 call" in result.messages["test_failed_download"]


def test_importing_pytorch_inside_the_test(run):
    source = """
        @pytest.mark.parametrize("turn", [1, 2])
        @pytest.mark.max_peak("100 MiB")
        def test_failed_late(turn):  # says: peak 4.00 GiB exceeds
            pytest.importorskip("torch").empty(GiB, device="cuda")
    """
    result = run(source, "--devmem-dry-run")
    result.assert_named_outcomes()
    assert all("peak 4.00 GiB exceeds" in message for message in result.messages.values())


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync", "cudaMallocAsync allocator cannot"),
        ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1", "with caching off"),
    ],
)
def test_other_allocators_are_unmeasured(run, monkeypatch, variable, value, reason):
    monkeypatch.setenv(variable, value)
    source = """
        @pytest.mark.max_peak("1 GiB")
        def test_failed_budget(): pytest.importorskip("torch").empty(9, device="cuda")  # says: is unmeasured: PyTorch's

        def test_passed_no_budget(): pytest.importorskip("torch").empty(9, device="cuda")
    """
    result = run(source, "--devmem-dry-run", "--devmem-report")
    result.assert_named_outcomes()
    assert reason in result.messages["test_failed_budget"]


def test_a_pluggable_allocator_is_unmeasured(run):
    source = """
        import ctypes, torch
        WORD = ctypes.c_void_p
        allocate = ctypes.CFUNCTYPE(WORD, WORD, WORD, WORD)(lambda size, device, stream: 2**61)
        free = ctypes.CFUNCTYPE(None, WORD, WORD, WORD, WORD)(lambda *args: None)
        addresses = (ctypes.cast(function, WORD).value for function in (allocate, free))
        torch._C._cuda_changeCurrentAllocator(torch._C._cuda_customAllocator(*addresses))

        @pytest.mark.max_peak("1 GiB")
        def test_failed_budget(): torch.empty(9, device="cuda")  # says: pluggable allocator cannot be observed

        def test_passed_no_budget(devmem):
            with devmem.profile():
                assert torch.empty(9, device="cuda").data_ptr() == 2**61
    """
    result = run(source, "--devmem-dry-run", "--devmem-report")
    result.assert_named_outcomes()
    assert "pluggable allocator cannot be observed" in result.messages["test_failed_budget"]


def test_the_tests_for_a_card(run):
    tests = Path(__file__).parents[2] / "gpu" / "on_hardware.py"
    result = run(tests.read_text(), "--devmem-dry-run", "-k", "pytorch")
    assert list(result.outcomes.values()) == ["passed"] * 3, result.out
