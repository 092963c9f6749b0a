"""Run the benchmarks, each beside its peers, and print a table of ratios."""

import argparse
import importlib
import sys
import time
from pathlib import Path

from .report import describe_machine, table

GROUPS = (
    "recompute",
    "heads",
    "scans",
    "training",
    "budget",
    "averaging",
    "finetune",
    "masking",
    "streaming",
    "long_context",
    "lengths",
    "data",
    "prefixes",
    "full",
    "learning",
    "offloading",
    "preferences",
    "grpo",
    "export",
)
"""The modules that have a ``run``. Keep each under 10 minutes on two cores."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bin/bench", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}")
    parser.add_argument("--rounds", type=int, default=3, help="how often to measure (default: 3)")
    parser.add_argument(
        "--plot",
        type=Path,
        default=Path("build/memory.svg"),
        help="where the group lengths draws; budget.svg goes beside it (default: %(default)s)",
    )
    options = parser.parse_args()
    if unknown := [group for group in options.groups if group not in GROUPS]:
        parser.error(f"there is no group {unknown[0]}; choose from {', '.join(GROUPS)}")
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {options.rounds}")
    if options.plot.suffix not in (".svg", ".png", ".pdf"):
        parser.error(f"--plot must end in .svg, .png or .pdf, unlike {options.plot}")
    return options


def main() -> None:
    options = parse_arguments()
    print(describe_machine(), flush=True)
    for group in options.groups or GROUPS:
        print(f"Running {group}...", file=sys.stderr)
        began = time.monotonic()
        module = importlib.import_module(f".{group}", __package__)
        drawn = {"lengths": [options.plot], "budget": [options.rounds, options.plot.parent]}
        figures = list(module.run(*drawn.get(group, [options.rounds])))
        print(f"\n### {group}\n\n{table(figures)}", flush=True)
        print(f"It took {(time.monotonic() - began) / 60:.1f} minutes.", file=sys.stderr)


if __name__ == "__main__":
    main()
