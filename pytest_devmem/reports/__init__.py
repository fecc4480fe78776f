"""One module for each format. They only read `TestResult`s.

To add a format that is written to a file, write a module that fits `Reporter`, and name it in an
option in `plugin/options.py`.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from pytest_devmem.files import check_replaceable, write_atomically
from pytest_devmem.model.results import Report


class Reporter(Protocol):
    """A format that is written to a file. A module with these members is one."""

    NAME: str  # such as "a JSON report"
    START: re.Pattern[bytes]  # matches the start of its own files, the only ones it may replace

    def render(self, report: Report) -> Iterable[str]:
        """The file's text, in pieces."""


def check(reporter: Reporter, path: Path) -> None:
    """Raises FileRefused if `path` cannot be written, or holds something else."""
    check_replaceable(path, reporter.NAME, reporter.START)


def write(reporter: Reporter, path: Path, report: Report) -> None:
    check(reporter, path)
    write_atomically(path, reporter.render(report))
