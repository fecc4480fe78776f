"""The hooks that this plugin adds to pytest."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_devmem.measure.backend import Backend
    from pytest_devmem.model.measurement import Measurement


def pytest_devmem_backends() -> "Iterable[Backend] | None":
    """Return backends to add. Called once, when tracking starts."""


def pytest_devmem_measured(item: pytest.Item, measurement: "Measurement") -> None:
    """Called after each measured test's call phase, in the process that ran it."""
