"""A process has one simulated card, and this one's is a dry run's. The emulator gets its own."""

import textwrap
from pathlib import Path

import pytest

from pytest_devmem.compute.cache import FOLDER_VARIABLE, default_folder
from pytest_devmem.compute.start import can_emulate

CACHE = default_folder()  # found now, since pytester gives each test another home folder


@pytest.fixture
def emulate(run, monkeypatch):
    """As `run`, under --devmem-emulate and with CuPy imported as `cp`."""
    if not can_emulate():
        pytest.skip("needs the extra `emulate`")
    monkeypatch.setenv(FOLDER_VARIABLE, str(CACHE))

    def emulate(source, *args):
        if isinstance(source, Path):
            return run(source.read_text(), "--devmem-emulate", *args)
        return run("import cupy as cp\n" + textwrap.dedent(source), "--devmem-emulate", *args)

    return emulate
