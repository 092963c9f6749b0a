#!/usr/bin/env python3
"""Fine-tune a language model with LoRA on a text file, and save adapters for mlx-lm.

This is a script to start from. For mlx-lm's data formats and flags, use `mlx-nn-utils lora`.

python examples/finetune_lora.py book.txt
mlx.launch -n 2 python examples/finetune_lora.py book.txt
mlx_lm.generate --model HuggingFaceTB/SmolLM2-135M-Instruct --adapter-path adapters --prompt Hi
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
from corpus import count, read_text, windows
from mlx.optimizers import Adam
from mlx.utils import tree_flatten
from mlx_lm import load
from mlx_lm.tuner.utils import linear_to_lora_layers
from tqdm import trange

from mlx_nn_utils import checkpoint_inplace, lm, make_train_step


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 text file")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--adapter-path", type=Path, default=Path("adapters"), help="the folder to save to")
    add("--steps", type=count, default=100, help="the number of updates")
    add("--length", type=count, default=256, help="the tokens in a row")
    add("--batch-size", type=count, default=1, help="the rows in a step, on each rank")
    add("--micro-batches", type=count, default=1, help="the pieces that a batch is split into")
    add("--chunk-size", type=count, default=64, help="the tokens whose logits are alive at once")
    add("--rank", type=count, default=8, help="the rank of LoRA")
    add("--dropout", type=float, default=0.05, help="the dropout of LoRA")
    add("--learning-rate", type=float, default=5e-5, help="for Adam")
    options = parser.parse_args()
    if not 0 <= options.dropout < 1:
        parser.error(f"--dropout must be at least 0 and below 1, not {options.dropout}")
    return options


def load_model(name: str, lora: dict[str, Any]) -> tuple[Any, Any]:
    try:
        model, tokenizer = load(name)[:2]
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot load --model {name}: {error}") from None
    if mx.default_device() == mx.cpu:
        model.set_dtype(mx.float32)  # 16-bit matrix products are very slow on a CPU.
    model.freeze()
    mx.random.seed(0)  # Every rank starts from the same adapters,
    linear_to_lora_layers(model, len(model.layers), lora)
    mx.random.seed(1 + mx.distributed.init().rank())  # and draws its own dropout.
    for block in model.layers:
        checkpoint_inplace(block)
    mx.eval(model.parameters())
    return model.train(), tokenizer


def train(model: Any, batches: Iterator[mx.array], options: argparse.Namespace) -> list[float]:
    step = make_train_step(
        model,
        lm.make_loss(model, chunk_size=options.chunk_size),
        Adam(options.learning_rate),
        micro_batches=options.micro_batches,
        max_grad_norm=1.0,
    )
    lengths = mx.array([[0, options.length]] * options.batch_size)
    losses = []
    mx.reset_peak_memory()
    progress = trange(options.steps, unit="step", disable=mx.distributed.init().rank() > 0)
    for _ in progress:
        began = time.perf_counter()
        result = step(next(batches), lengths)
        losses.append(float(result.loss))
        speed = float(result.weight) / (time.perf_counter() - began)
        progress.set_postfix_str(
            f"loss {losses[-1]:.3f}, {speed:.0f} tokens/s, "
            f"peak {mx.get_peak_memory() / 2**20:.0f} MiB",
            refresh=False,
        )
    return losses


def save(model: Any, lora: dict[str, Any], folder: Path) -> None:
    """Write the two files that mlx-lm reads. Older ones stay whole until the new ones are."""
    config = {"fine_tune_type": "lora", "num_layers": len(model.layers), "lora_parameters": lora}
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        weights = dict(tree_flatten(model.trainable_parameters()))
        mx.save_safetensors(f"{staging}/adapters.safetensors", weights)
        Path(staging, "adapter_config.json").write_text(json.dumps(config, indent=2))
        for file in Path(staging).iterdir():
            file.replace(folder / file.name)


def main() -> None:
    options = parse_arguments()
    text = read_text(options.text)
    try:
        options.adapter_path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(f"Cannot make the folder for --adapter-path: {error}") from None
    lora = {"rank": options.rank, "scale": 20.0, "dropout": options.dropout}
    model, tokenizer = load_model(options.model, lora)
    tokens = tokenizer.encode(text, verbose=False)
    losses = train(model, windows(tokens, options.batch_size, options.length), options)
    if mx.distributed.init().rank() == 0:
        save(model, lora, options.adapter_path)
        fifth = max(len(losses) // 5, 1)
        first, last = sum(losses[:fifth]) / fifth, sum(losses[-fifth:]) / fifth
        print(f"The loss went from {first:.3f} to {last:.3f}. Saved to {options.adapter_path}.")


if __name__ == "__main__":
    main()
