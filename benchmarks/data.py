"""An epoch of the lora command beside its peers, on chats of mixed lengths."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mlx_nn_utils.finetune import Config, trainer
from mlx_nn_utils.finetune.objectives import Key

from .commands import every_trainer, race_commands
from .language_models import save_random_llama
from .measure import Figure

_ROWS, _BATCH = 256, 4
_WORDS = (Path(__file__).parents[1] / "LICENSE").read_text().split() * 9


def run(rounds: int) -> Iterator[Figure | str]:
    with tempfile.TemporaryDirectory() as folder:
        save_random_llama(Path(folder), blocks=4, width=256, inner=768)
        _write_chats(Path(folder, "train.jsonl"))
        flags = ["--model", folder, "--data", folder]
        flags += f"--train --num-layers 4 --batch-size {_BATCH} --iters {_ROWS // _BATCH}".split()
        ours, theirs = (_padding(folder, mlx_lm_batches) for mlx_lm_batches in (False, True))
        yield Figure("Padding", "%", [ours], "mlx-lm", [theirs], 15 / theirs)
        kernels = Path(folder, "kernels")
        first = race_commands("An epoch, with no kernels cached", every_trainer(flags), 1, kernels)
        yield from (first.figure("time", 1, peer) for peer in first.peers)
        later = race_commands("An epoch", every_trainer(flags), rounds, kernels)
        yield from (later.figure("time", 1 / 1.5, peer) for peer in later.peers)
        yield from first.notes()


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
