"""How much a peak may grow before that counts."""

import re
from typing import NamedTuple

from pytest_devmem.model.sizes import bare_fraction, parse_size


class Tolerance(NamedTuple):
    """With both parts, growth must pass both to count."""

    share: float = 0.01
    bytes: int = 0

    def slack(self, peak: int) -> int:
        return max(round(peak * self.share * 1000) // 1000, self.bytes)


def parse_tolerance(text: str) -> Tolerance:
    """Reads "5%", "1MiB" or both. Raises ValueError."""
    percent = re.search(r"(?<![\d.-])(?<!^\d,)(\d{1,6}(?:\.\d+)?|\.\d+)\s*%", text)
    rest = text
    if percent:
        rest = text[: percent.start()] + text[percent.end() :]
        rest = re.sub(r"^(\s|[,+;]|and|or)+|(\s|[,+;]|and|or)+$", "", rest)
    if (number := bare_fraction(rest)) is not None:
        spelling = f"{100 * number if number < 1 else number:g}%"
        raise ValueError(
            f"{rest.strip()} has no unit: write '{spelling}', or a size such as '1MiB'"
        )
    try:
        if re.search(r"\d,\d+\s*%", text):
            raise ValueError("a percentage takes a decimal point, not a comma")
        size = parse_size(rest) if rest or not percent else 0
    except ValueError as error:
        raise ValueError(f"write '5%', '1MiB' or '5%,1MiB' ({error})") from None
    return Tolerance(float(percent[1]) / 100 if percent else 0, size)
