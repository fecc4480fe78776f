"""What the rules produce: a change, or the obstacle to one."""

import ast
from typing import NamedTuple

from pytest_devmem.measure.sites import short_path
from pytest_devmem.model.text import printable
from pytest_devmem.profiler.trace import Change

LEAST_GAIN = 0.01  # as a share of the peak


class Obstacle(Exception):
    """Why a rule proposes nothing. Its text is shown to the user."""


class Edit(NamedTuple):
    """Puts `text` in place of the lines from `start` up to, but not including, `stop`."""

    start: int
    stop: int
    text: str


class Proposal(NamedTuple):
    """A change whose gain is not yet known. `changes` is its effect on the live bytes."""

    kind: str
    file: str
    line: int
    text: str
    edits: tuple[Edit, ...]
    changes: list[Change]
    subject: frozenset[ast.AST]  # Proposals whose subjects overlap are ways to make one change.
    is_joined: bool = False

    def goes_with(self, other: "Proposal") -> bool:
        """True if both changes can be made, and their gains then add up.

        Kinds are not mixed: an op in place gives an array a second name, which `del` would miss.
        """
        alike = self.kind == other.kind in ("in_place", "free_earlier") and self.file == other.file
        return alike and not self.subject & other.subject

    def joined(self, other: "Proposal") -> "Proposal":
        """Both changes as one."""
        return self._replace(
            text=f"{self.text}; at line {other.line}, {other.text}",
            edits=self.edits + other.edits,
            changes=self.changes + other.changes,
            subject=self.subject | other.subject,
            is_joined=True,
        )


def living(size: int, start: int, end: int) -> list[Change]:
    """The changes that add `size` bytes between two ticks. A negative size takes them away."""
    return [(start, size), (end, -size)]


class Advice(NamedTuple):
    """One change to `file`, and the peak that it alone would give on `device`."""

    kind: str  # free_earlier, in_place, promotion or hoist
    file: str
    line: int
    peak_after: int
    message: str
    edits: tuple[Edit, ...]
    device: str = ""

    @property
    def changes_results(self) -> bool:
        """True if the change trades precision for memory. All other advice keeps the results."""
        return self.kind == "promotion"

    def __str__(self) -> str:
        return printable(f"{short_path(self.file)}:{self.line}: {self.message}")

    def applied_to(self, source: str) -> str:
        """The text of `file` with this change made."""
        lines = [f"{line}\n" for line in source.removesuffix("\n").split("\n")]
        for start, stop, text in sorted(self.edits, reverse=True):
            lines[start - 1 : stop - 1] = [text]
        return "".join(lines)


class Review(NamedTuple):
    """The advice for one device or, if there is none, the reasons, one a line."""

    advice: tuple[Advice, ...] = ()
    why_none: str = ""
