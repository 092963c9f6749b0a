"""Choosing a command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from . import check

_FINE_TUNING = {
    "lora": ("lora", "fine-tune as mlx_lm.lora does, within a memory budget"),
    "eval": ("evaluate", "did it learn? Set the base model beside the tuned one"),
    "export": ("export", "ship it: a merged model for MLX or llama.cpp, or an adapter for PEFT"),
}
"""The commands that need the lora extra, each with its module, which is imported when it runs."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and give the exit status."""
    words = sys.argv[1:] if argv is None else list(argv)
    if words and words[0] in _FINE_TUNING:
        return _fine_tuning(words[0], words[1:])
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
    for name, (_, summary) in _FINE_TUNING.items():
        commands.add_parser(name, help=summary)
    return check.run(parser.parse_args(words).compile)


def _fine_tuning(name: str, words: list[str]) -> int:
    try:
        command = importlib.import_module(f"{__package__}.{_FINE_TUNING[name][0]}")
        from .console import run_command
    except ImportError as error:
        print(
            f"mlx-nn-utils {name} needs the lora extra, with mlx-lm 0.32 and so Python 3.11 or "
            f'later ({error}). In a clone, run: pip install -U mlx-lm ".[lora]"',
            file=sys.stderr,
        )
        return 2
    return run_command(name, command.run, words)
