"""The two ways in which a PTX module is refused."""


class PtxSyntaxError(ValueError):
    """The text is not valid PTX."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line} of the PTX: {problem}")
        self.line = line


class UnsupportedPtx(Exception):
    """The module uses something that the emulator does not serve. The message names it."""
