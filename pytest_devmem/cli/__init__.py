"""`python -m pytest_devmem`."""

import argparse
import sys
from collections.abc import Sequence

from pytest_devmem.cli import fit, report_tools, run
from pytest_devmem.errors import FileRefused, Undecided, Unsupported
from pytest_devmem.model.text import printable


def main(arguments: Sequence[str] | None = None) -> int:
    """0 is success, 1 a finding, 2 a mistake in the input, and 3 a dry run that cannot tell."""
    parser = argparse.ArgumentParser(prog="python -m pytest_devmem")
    commands = parser.add_subparsers(required=True, metavar="command")
    for module in (run, fit, report_tools):
        module.add_commands(commands.add_parser)
    chosen = parser.parse_args(arguments)
    try:
        return int(chosen.run(chosen))
    except (FileRefused, Unsupported, Undecided) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 3 if isinstance(error, Undecided) else 2
