"""Which of a baseline's entries a run collected, and what became of the others."""

from collections.abc import Iterable
from typing import final

from pytest_devmem.baseline.keys import file_of
from pytest_devmem.model.results import Record


class Missing(Record, frozen=True):
    """The keys of entries that no collected test has, by the reason."""

    gone: tuple[str, ...] = ()  # Their file was collected whole.
    skipped: dict[str, str] = {}  # Each has the reason why it does not run.  # noqa: RUF012
    elsewhere: tuple[str, ...] = ()  # Their file was not looked at, or does not exist.
    renamed: dict[str, str] = {}  # from a node id to its test's key  # noqa: RUF012
    left_out: str = "no test was collected"  # what makes the run partial, or "" if it is whole


@final
class Inventory:
    """What pytest has collected so far. Paths are written as they are in keys."""

    def __init__(self) -> None:
        self.tests: list[tuple[str, str]] = []  # the key that each is stored under, and its own
        self.files: dict[str, bool] = {}  # whether each collector in the file has passed
        self.skipped: dict[str, str] = {}  # files and folders, with the reasons
        self.without_parameters: set[str] = set()  # the keys of tests, up to their "["

    def missing(self, stored: Iterable[str], left_out: str, *, narrowed: bool) -> Missing:
        """A `narrowed` run may have collected only part of a file."""
        gone, skipped, elsewhere = [], {}, []
        for key in sorted({*stored} - dict(self.tests).keys()):
            path = f"{file_of(key)}/"
            reasons = (why for name, why in self.skipped.items() if path.startswith(f"{name}/"))
            if (why := next(reasons, None)) is not None:
                skipped[key] = f"its file was skipped: {why}"
            elif key.partition("[")[0] in self.without_parameters:
                skipped[key] = "its list of parameters is empty"
            elif self.files.get(file_of(key)) and not narrowed:
                gone.append(key)
            else:
                elsewhere.append(key)
        renamed = {old: key for old, key in self.tests if old != key}
        return Missing(tuple(gone), skipped, tuple(elsewhere), renamed, left_out)
