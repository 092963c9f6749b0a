"""Ship what was trained: a merged and checked model for MLX or llama.cpp, or a PEFT adapter."""

import argparse

from ..finetune import Run
from ..finetune.events import note
from ..finetune.export import FORMATS, Exported
from .options import add_flags, given_flags, naming_flags


def run(words: list[str]) -> None:
    """Export, and show what was kept and how to run the result."""
    parser = argparse.ArgumentParser("mlx-nn-utils export", description=__doc__)
    parser.add_argument("--adapter-path", default="adapters", help="The folder of the run")
    parser.add_argument("--to", required=True, help="The folder to write; for gguf, the file")
    parser.add_argument("--format", choices=FORMATS, default="mlx", help="(default: mlx)")
    parser.add_argument("--bits", type=int, help="Those of each weight; by default the base's")
    parser.add_argument("--data", help="Rows to calibrate and check on; by default the run's")
    parser.add_argument("--overwrite", action="store_true", help="Replace the model at --to")
    add_flags(parser, ("model", "memory_budget", "trust_remote_code"), with_defaults=False)
    flags = given_flags(parser, words)
    how = {name: flags.pop(name, None) for name in ("to", "format", "bits", "overwrite")}
    with naming_flags():
        result = Run.open(flags.pop("adapter_path"), **flags).export(**how)
    note(format_export(result))


def format_export(result: Exported) -> str:
    """Give the check's figures, the place, and the lines that run what is there."""
    lines = [f"Wrote {result.path}."]
    if result.kept is not None:
        rows = f"{result.checked_on} rows" if result.checked_on else "built-in chats"
        lines = [
            f"The merge kept {result.kept:.1%} of the training.",
            f"Loss on {rows}: tuned {result.tuned_loss:.3f}, exported {result.loss:.3f}.",
            f"Wrote {result.path}, in {result.bits} bits.",
        ]
    lines += [f"In {program}:\n  {line}" for program, line in result.usage.items()]
    return "\n".join(lines)
