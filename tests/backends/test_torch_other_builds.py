"""The dry run on PyTorch's CPU-only build, which cannot use the simulated card."""

import importlib.util

import pytest

from pytest_devmem.backends.torch import builds

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("torch") or bool(builds.cuda_release()),
    reason="needs a CPU-only build of PyTorch",
)


def test_cpu_work_is_judged_and_gpu_work_is_skipped(run_inner, pytester):
    pytester.makepyfile(
        test_on_import="import torch\nX = torch.ones(2).cuda()\ndef test_never_run(): pass"
    )
    result = run_inner("other_builds", "--devmem-gpus=2", "-rs")
    assert result.outcomes.pop("test_on_import") == "skipped"
    assert "test_on_import.py:1: dry run: PyTorch was asked for a GPU" in result.out
    result.assert_named_outcomes()


def test_a_guard_from_a_gpu_is_lost(run, pytester):
    """CuPy saves the guards, as a CUDA build would. One ends at a read, on the line that skips."""
    source = """
        import functools, os, torch
        DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
        ones = cp.ones if os.path.exists("saving") else functools.partial(torch.ones, device=DEVICE)

        def test_whole(): ones(MiB)
        def test_to_a_read(): float(ones(MiB).sum())
        def test_caught():
            try:
                ones(MiB)
            except RuntimeError:
                pass
    """
    (pytester.path / "saving").touch()
    assert len(run(source, "--devmem-save", cupy=True).baseline()) == 3
    (pytester.path / "saving").unlink()
    result = run(source, "--devmem-strict-compare", cupy=True)
    assert (result.ret, set(result.outcomes.values())) == (1, {"failed"})
    assert result.out.count("lost: test_it.py::") == 3
    assert "improved" not in result.out
