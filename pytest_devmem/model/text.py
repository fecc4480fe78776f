"""Small pieces of wording, and users' text made safe to print."""

import re
import unicodedata
from collections.abc import Iterable


def printable(text: str) -> str:
    """Escapes what a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def markdown_text(text: str) -> str:
    """Escapes what Markdown would act on. Entities are text in every dialect, also in a table."""
    # These cannot start markup, and leaving them keeps the file readable: an underscore inside
    # a word, and a colon that starts neither an :emoji: nor a link.
    markup = r"""[\\`*\[\]<>&|~!#@$"']|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<![^\W_]|:):(?=\w)"""
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", printable(text))


def width(text: str) -> int:
    """The columns that `text` takes in a terminal."""
    if text.isascii():
        return len(text)
    return sum(
        0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1
        for c in text
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def tally(counts: Iterable[tuple[str, int]]) -> str:
    """Such as "1 grew, 20 same". Words with a count of 0 are left out."""
    return ", ".join(f"{count:,} {word}" for word, count in counts if count)
