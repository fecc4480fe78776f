"""Which builds of PyTorch run on the simulated card. Only their `version.py` is read."""

import sys

import pytest

from pytest_devmem.backends.torch import builds


@pytest.mark.parametrize(
    ("version", "cuda", "reason"),
    [
        ("2.11.0+cu128", "12.8", None),
        ("2.14.1", "13.0", None),
        ("2.13.0+cpu", None, "PyTorch 2.13.0+cpu is no CUDA build"),
        ("2.9.1", "12.8", "PyTorch 2.9.1 is not supported (2.11 to 2.14 are, for CUDA 12 and 13)"),
        ("2.15.0a0+git1", "13.0", "PyTorch 2.15.0a0+git1 is not supported"),
        ("2.14.1", "14.0", "PyTorch 2.14.1 is not supported"),
    ],
)
def test_why_a_build_is_not_simulated(tmp_path, monkeypatch, request, version, cuda, reason):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text("raise ImportError")
    (tmp_path / "torch" / "version.py").write_text(
        f"__all__ = ['__version__', 'cuda']\n__version__ = {version!r}\n"
        f"cuda: Optional[str] = {cuda!r}\n"
    )
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    builds._field.cache_clear()
    request.addfinalizer(builds._field.cache_clear)
    found = builds.why_not_traced()
    assert found is None if reason is None else found.startswith(reason)
