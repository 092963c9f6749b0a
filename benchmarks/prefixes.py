"""Whole commands on SmolLM2, on chats that all begin with the same long system prompt."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from mlx_lm import load

from .commands import every_trainer, race_commands
from .language_models import save_smol_lm
from .measure import Figure

_SHARED, _PROMPT, _REPLY = 256, 32, 16
"""The tokens of a row, with those of the chat template."""

_ROWS, _BATCH, _ITERATIONS = 64, 4, 4
_TARGETS = {"Prompt masked": ["--mask-prompt"], "All tokens": []}


def run(rounds: int) -> Iterator[Figure | str]:
    with tempfile.TemporaryDirectory() as name:
        model = Path(name)
        save_smol_lm(model)
        chats = _chats(load(name, lazy=True)[1])
        everything, one_batch = _write(model / "all", chats), _write(model / "one", chats[:_BATCH])
        for title, masking in _TARGETS.items():
            flags = ["--model", name, "--train", "--batch-size", str(_BATCH), *masking]
            flags += ["--num-layers", "16", "--steps-per-report", "1"]
            # This warms up too. It cuts off what only the peers take for targets: the newline after
            # the stop token, and in mlx-lm one token of padding.
            short = ["--iters", "1", "--max-seq-length", str(_SHARED + _PROMPT + _REPLY - 1)]
            check = race_commands(title, every_trainer([*flags, "--data", one_batch, *short]), 1)
            check.require_same_first_loss()
            commands = every_trainer([*flags, "--data", everything, "--iters", str(_ITERATIONS)])
            result = race_commands(title, [c for c in commands if c.name in check.outcomes], rounds)
            for peer in result.peers:
                yield result.figure("step time", 0.4, peer)
            yield result.figure("time")
            yield result.figure("total peak")
            yield from check.notes()


def _chats(tokenizer: Any) -> list[list[dict[str, str]]]:
    """Make chats of words that are one token each, so that the lengths are exact."""
    distinct = dict.fromkeys(topics["types"].split())
    words = [f" {w}" for w in distinct if w.isalpha() and len(tokenizer.encode(f" {w}")) == 1]
    random = np.random.default_rng(0)

    def add(chat: list[dict[str, str]], role: str, total: int, opens: str) -> list[dict[str, str]]:
        """Add a turn, so that ``total`` tokens come before the text of a turn by ``opens``."""
        turns = [*chat, {"role": role, "content": "The"}]
        tokens = tokenizer.apply_chat_template(turns)
        header = tokenizer.encode(f"<|im_start|>{opens}\n") if opens else []
        turns[-1]["content"] = "".join(random.choice(words, total - len(tokens + header) + 1))
        return turns

    system = add([], "system", _SHARED, "user")
    prompts = [add(system, "user", _SHARED + _PROMPT, "assistant") for _ in range(_ROWS)]
    return [add(prompt, "assistant", _SHARED + _PROMPT + _REPLY, "") for prompt in prompts]


def _write(folder: Path, chats: list[list[dict[str, str]]]) -> str:
    folder.mkdir()
    lines = (json.dumps({"messages": chat}) + "\n" for chat in chats)
    (folder / "train.jsonl").write_text("".join(lines))
    return str(folder)
