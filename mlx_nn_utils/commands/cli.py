"""Choosing a command."""

import argparse
from collections.abc import Sequence

from . import check


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and give the exit status."""
    parser = argparse.ArgumentParser(prog="mlx-nn-utils")
    commands = parser.add_subparsers(dest="command", required=True)
    checking = commands.add_parser(
        "check",
        help="is the library exact on this device, and what does it save?",
        description=check.__doc__,
        epilog="Exit status: 0 if every gradient is right, 1 if one is wrong or a tool fails.",
    )
    checking.add_argument(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="also check under mx.compile; by default on a GPU only, since a CPU takes minutes",
    )
    return check.run(parser.parse_args(argv).compile)
