"""Did it learn? Set the base model beside the tuned one, on held-out rows."""

import argparse
import json
import textwrap
from pathlib import Path

from ..finetune import Error, Run
from ..finetune.errors import refusing
from ..finetune.evaluation import Evaluation
from ..finetune.events import note
from .options import add_flags, given_flags, naming_flags

_SHARES = ("exact_match", "accuracy")
_LONGEST_PROMPT = 400
_START = b'{\n  "split": '
"""How a result begins, in its file."""


def run(words: list[str]) -> None:
    """Evaluate, and show the scores and the samples."""
    parser = argparse.ArgumentParser("mlx-nn-utils eval", description=__doc__)
    parser.add_argument("--adapter-path", default="adapters", help="The folder of the run")
    parser.add_argument("--data", help="A file or folder of held-out rows; by default the run's")
    parser.add_argument("--samples", type=int, default=16, help="The rows to show (default: 16)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="Write the result there too")
    names = "model", "memory_budget", "trust_remote_code", "reward_funcs", "reward_weights"
    add_flags(parser, names, with_defaults=False)
    flags = given_flags(parser, words)
    folder, samples, file = flags.pop("adapter_path"), flags.pop("samples"), flags.pop("json", None)
    if file and (file.is_dir() or not file.parent.is_dir()):
        raise Error(f"Cannot write --json {file}. Name a file in a folder that exists.")
    if file and file.is_file() and not file.read_bytes().startswith(_START[: file.stat().st_size]):
        raise Error(f"--json {file} would replace a file that eval did not write. Name another.")
    with naming_flags():
        result = Run.open(folder, **flags).evaluate(samples=samples)
    note(format_evaluation(result))
    if file:
        with refusing(f"Cannot write --json {file}", OSError):
            file.write_text(json.dumps(result, indent=2) + "\n")


def format_evaluation(result: Evaluation) -> str:
    """Give the samples, and then the table of scores."""
    lines = []
    for sample in result["samples"]:
        prompt = sample["prompt"]
        prompt = "[...] " * (len(prompt) > _LONGEST_PROMPT) + prompt[-_LONGEST_PROMPT:].strip()
        for name, text in (sample | {"prompt": prompt}).items():
            indented = textwrap.indent(text, " " * 10, lambda _: True)[10:]
            lines.append(f"{name.capitalize() + ':':10}{indented}")
        lines.append("")
    title = f"{result['rows']:,} {result['split']} rows"
    width = max(20, *map(len, result["base"]))
    lines.append(f"{title:{width}}{'base':>10}{'tuned':>10}")
    for name, before in result["base"].items():
        if before is not None and result["tuned"].get(name) is not None:
            style = "10.1%" if name in _SHARES else "10.3f"
            lines.append(
                f"{name.replace('_', ' '):{width}}{before:{style}}{result['tuned'][name]:{style}}"
            )
    return "\n".join(lines)
