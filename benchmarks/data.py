"""An epoch of the lora command beside mlx_lm.lora, on chats of mixed lengths."""

import io
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from mlx_lm import lora

from mlx_nn_utils.commands.cli import main
from mlx_nn_utils.finetune import Config, trainer
from mlx_nn_utils.finetune.objectives import Key

from .language_models import save_random_llama
from .measure import Figure

_ROWS, _BATCH = 256, 4
_WORDS = (Path(__file__).parents[1] / "LICENSE").read_text().split() * 9


def run(rounds: int) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        save_random_llama(Path(folder), blocks=4, width=256, inner=768)
        _write_chats(Path(folder, "train.jsonl"))
        flags = ["--model", folder, "--data", folder, "--adapter-path", f"{folder}/adapters"]
        flags += f"--train --num-layers 4 --batch-size {_BATCH} --iters {_ROWS // _BATCH}".split()
        ours, theirs = (_padding(folder, mlx_lm_batches) for mlx_lm_batches in (False, True))
        yield Figure("Padding", "%", [ours], "mlx-lm", [theirs], 15 / theirs)
        contenders = partial(main, ["lora", *flags, "--overwrite"]), partial(_theirs, flags)
        # The first round compiles the kernels.
        _, *times = [[_seconds(each) for each in contenders] for _ in range(1 + rounds)]
        own, peer = map(list, zip(*times, strict=True))
        yield Figure("An epoch: time of the command", "s", own, "mlx_lm.lora", peer, 1 / 1.5)


def _write_chats(file: Path) -> None:
    sizes = np.random.default_rng(0).lognormal(2.1, 1.1, (_ROWS, 2)).astype(int).clip(1, 200)
    with file.open("w") as out:
        for pair in sizes:
            turns = zip(("user", "assistant"), pair, strict=True)
            messages = [{"role": role, "content": " ".join(_WORDS[:n])} for role, n in turns]
            print(json.dumps({"messages": messages}), file=out)


def _padding(folder: str, mlx_lm_batches: bool) -> float:
    config = Config(model=folder, data=folder, batch_size=_BATCH, iters=_ROWS // _BATCH)
    objective = trainer.prepare(config.replace(mlx_lm_batches=mlx_lm_batches), {}).objective
    batches = (objective.batch(None, rows, Key("train", 0)) for rows in objective.updates())
    positions = sum(batch[0].size for batch in batches)
    return float(100 * (1 - objective.sets["train"].given.sum() / positions))


def _theirs(flags: list[str]) -> None:
    with patch.object(sys, "argv", ["lora", *flags]):
        lora.main()


def _seconds(command: Callable[[], Any]) -> float:
    began = time.perf_counter()
    with redirect_stdout(io.StringIO()):
        if command():
            raise RuntimeError("The command failed.")
    return time.perf_counter() - began
