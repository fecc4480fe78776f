"""Sizes as people write them, and as they like to read them."""

import math
import numbers
import re

_PREFIXES = "kmgtp"
_UNITS = (
    {"": 1, "b": 1, "byte": 1, "bytes": 1}
    | {f"{prefix}b": 1000**power for power, prefix in enumerate(_PREFIXES, 1)}
    | {f"{prefix}ib": 1024**power for power, prefix in enumerate(_PREFIXES, 1)}
)
_SIZE = re.compile(
    r"\+?(?P<number>[0-9.][0-9_,.]{0,60})(?P<exponent>e[+-]?[0-9]{1,2})?\s*(?P<unit>[a-z]*)"
)
_NUMBER = re.compile(r"([0-9]+(_[0-9]+)*|[1-9][0-9]{0,2}(,[0-9]{3})+)(\.[0-9]*)?|\.[0-9]+")
_EXAMPLES = "write a number of bytes, or text such as '512 MiB' or '1.5GB'"


def parse_size(size: object) -> int:
    """The bytes in `size`: a number, or text such as "512 MiB", "1.5GB" or "1e9".

    kB, MB and GB are powers of 1000, and KiB, MiB and GiB of 1024. Fractions of a byte are
    rounded down. Raises TypeError for anything but a number or text, and ValueError for a
    negative size or for text that is unclear, such as "4G".
    """
    if isinstance(size, str):
        return _parse_text(size)
    if isinstance(size, bool) or not isinstance(size, numbers.Real):
        raise TypeError(f"{size!r} is not a size: {_EXAMPLES}")
    if size < 0:
        raise ValueError(f"size {size!r} is negative: write 0 or more bytes")
    if isinstance(size, numbers.Integral):
        return int(size)
    if not math.isfinite(size):
        raise ValueError(f"size {size!r} is not a finite number: {_EXAMPLES}")
    return int(float(size))


def _parse_text(text: str) -> int:
    cleaned = text.strip().lower()
    if cleaned.startswith("-"):
        raise ValueError(f"size {text!r} is negative: write 0 or more bytes")
    match = _SIZE.fullmatch(cleaned)
    if not match:
        raise ValueError(f"cannot parse size {text!r}: {_EXAMPLES}")
    number, unit = match["number"], match["unit"]
    if not _NUMBER.fullmatch(number):
        if re.fullmatch(r"[0-9]+,[0-9]+", number):
            spelling = text.strip().replace(",", ".")
            raise ValueError(f"size {text!r} has a decimal comma: write {spelling!r}")
        raise ValueError(f"cannot parse size {text!r}: {_EXAMPLES}")
    if unit not in _UNITS:
        if unit[0] in _PREFIXES and unit[1:] in ("", "i"):
            prefix = unit[0].upper()
            raise ValueError(
                f"size {text!r} is ambiguous: write '{number} {prefix}iB' (powers of 1024) "
                f"or '{number} {prefix}B' (powers of 1000)"
            )
        raise ValueError(
            f"size {text!r} has an unknown unit: use B, kB, MB, GB, TB, KiB, MiB, GiB or TiB"
        )
    # In integers: as floats, 4.35 GB would come out a byte short.
    whole, _, decimals = number.replace(",", "").replace("_", "").partition(".")
    power = int((match["exponent"] or "e0")[1:]) - len(decimals)
    return int(int(whole + decimals) * _UNITS[unit] * 10 ** max(power, 0) // 10 ** max(-power, 0))


def bare_fraction(text: str) -> float | None:
    """The number in text such as "0.05": it has a fraction and no unit, so it cannot mean bytes."""
    try:
        number = float(text)
    except ValueError:
        return None
    return number if 0 < number < math.inf and number % 1 else None


def parse_count(count: object) -> int:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"{count!r} is not a count: write a whole number")
    if count < 0:
        raise ValueError(f"count {count!r} is negative: write 0 or more")
    return int(count)


def parse_positive(text: str) -> int:
    """A count from a command line. Raises ValueError unless it is from 1 to a million."""
    if not (text.isdecimal() and 1 <= int(text) <= 10**6):
        raise ValueError(f"{text!r} is not a whole number from 1 to 1000000")
    return int(text)


def format_size(size: int) -> str:
    """Three significant digits: "3.00 GiB", "512 MiB", "40 B"."""
    if abs(size) < 1024:
        return f"{size} B"
    power = min((abs(size).bit_length() - 1) // 10, 6)
    value = size / 1024**power
    decimals = 2 if abs(value) < 9.995 else 1 if abs(value) < 99.95 else 0
    return f"{value:.{decimals}f} {'KMGTPE'[power - 1]}iB"
