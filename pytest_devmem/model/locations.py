"""Places in the user's code, and the types of arrays."""

from typing import NamedTuple


class Location(NamedTuple):
    """An expression in a source file. A backend needs to give only `file` and `line`.

    Columns count UTF-8 bytes. They are -1 where they are unknown, as on Python 3.10.
    """

    file: str
    line: int
    function: str = ""
    end_line: int = 0
    column: int = -1
    end_column: int = -1
    path: str = ""  # the file as reports show it: relative, so that two checkouts agree
    source: str = ""  # the lines from `line` to `end_line`
    installed: bool = False  # It is in an installed package or the standard library.

    def __str__(self) -> str:
        return f"{self.path or self.file}:{self.line}"

    @property
    def text(self) -> str:
        """The first line, whole."""
        return self.source.partition("\n")[0].rstrip()

    @property
    def expression(self) -> str:
        """The expression's own text, or "" where the columns are unknown."""
        if self.column < 0:
            return ""
        data = self.source.encode(errors="replace")
        last_line = data.rfind(b"\n", 0, -1) + 1
        return data[self.column : last_line + self.end_column].decode(errors="replace")


class ArrayType(NamedTuple):
    """An array's dtype and shape. It prints as `float32[2,3]`."""

    dtype: str
    shape: tuple[int, ...]
    itemsize: int

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"
