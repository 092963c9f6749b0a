"""Whole GRPO commands on SmolLM2: 8 completions of 32 tokens after a prompt of 240."""

import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from mlx_lm import load

from .commands import Command, mlx_lm_lora, ours, race_commands
from .language_models import save_smol_lm
from .measure import Figure

_GROUP, _PROMPT, _COMPLETION, _ITERATIONS = 8, 240, 32, 2
_SYSTEM, _TASK = "You are a teacher.", "Explain this at length:"

_REWARD = """
def spaces(completions, **kwargs):
    return [text.count(" ") + len(text) / 1000 for text in completions]
"""
_REGISTERING = """
from mlx_lm_lora.trainer.grpo_reward_functions import register_reward_function
register_reward_function()(spaces)
"""


def run(rounds: int) -> Iterator[Figure | str]:
    with tempfile.TemporaryDirectory() as name:
        save_smol_lm(folder := Path(name))
        _write_rows(folder / "train.jsonl", load(name, lazy=True)[1])
        (folder / "ours.py").write_text(_REWARD)
        (folder / "theirs.py").write_text(_REWARD + _REGISTERING)
        warm = race_commands("GRPO", _commands(folder, iterations=1, length=2), 1)
        commands = [
            c for c in _commands(folder, _ITERATIONS, _COMPLETION) if c.name in warm.outcomes
        ]
        title = f"{_GROUP} completions of {_COMPLETION} tokens after {_PROMPT}"
        result = race_commands(title, commands, min(rounds, 2))
    lengths = re.findall(r"completion length ([\d.]+)", result.outcomes["ours"][0].output)
    if min(map(float, lengths)) < 0.95 * _COMPLETION:
        raise AssertionError(f"Our completions ended early, after {lengths} tokens.")
    for quantity, target in {
        "time": 0.4,
        "CPU time": 0.4,
        "step time": 0.4,
        "total peak": 0.5,
    }.items():
        yield from (result.figure(quantity, target, peer) for peer in result.peers)
    yield from warm.notes()


def _commands(folder: Path, iterations: int, length: int) -> list[Command]:
    """Both train adapters of rank 8 on 16 blocks, without a reference, and get no budget."""
    flags = ["--model", str(folder), "--data", str(folder), "--train", "--train-mode", "grpo"]
    flags += ["--batch-size", "1", "--num-layers", "16", "--steps-per-report", "1", "--beta", "0"]
    flags += ["--iters", str(iterations), "--max-completion-length", str(length)]
    flags += ["--temperature", "1"]
    own = ["--num-generations", str(_GROUP), "--reward-funcs", f"{folder}/ours.py:spaces"]
    theirs = ["--group-size", str(_GROUP), "--reward-functions", "spaces"]
    theirs += ["--reward-functions-file", f"{folder}/theirs.py"]
    return [ours(flags + own), mlx_lm_lora(flags + theirs)]


def _write_rows(file: Path, tokenizer: Any) -> None:
    turns = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": _TASK}]
    room = _PROMPT - len(tokenizer.apply_chat_template(turns, add_generation_prompt=True))
    tokens = tokenizer.encode(" ".join(topics["types"].split()[:2000]))
    texts = (tokenizer.decode(tokens[i * room :][:room]).strip() for i in range(_ITERATIONS))
    rows = ({"system": _SYSTEM, "prompt": f"{_TASK} {text}", "answer": ""} for text in texts)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
