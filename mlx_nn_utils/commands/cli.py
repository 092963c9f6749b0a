"""Choosing a command."""

import argparse
import sys
from collections.abc import Sequence

from . import check


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and give the exit status."""
    words = sys.argv[1:] if argv is None else list(argv)
    if words[:1] == ["lora"]:
        return _lora(words[1:])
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
    commands.add_parser("lora", help="fine-tune as mlx_lm.lora does, within a memory budget")
    return check.run(parser.parse_args(words).compile)


def _lora(words: list[str]) -> int:
    try:
        from ..finetune.main import run
    except ImportError as error:
        print(
            f"mlx-nn-utils lora needs mlx-lm 0.32, which needs Python 3.11 or later ({error}). "
            "Run: pip install -U mlx-lm tqdm",
            file=sys.stderr,
        )
        return 2
    return run(words)
