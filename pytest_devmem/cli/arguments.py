"""What the commands share."""

import argparse
from collections.abc import Callable
from typing import TypeVar

Value = TypeVar("Value")
AddParser = Callable[..., argparse.ArgumentParser]


def checked(parse: Callable[[str], Value]) -> Callable[[str], Value]:
    """argparse would replace the reason with "invalid value"."""

    def convert(text: str) -> Value:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert
