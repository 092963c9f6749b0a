#!/usr/bin/env python3
"""Train a small byte-level language model on a text file, alone or on several ranks.

python examples/train_lm.py README.md
mlx.launch -n 2 python examples/train_lm.py README.md
"""

import argparse
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from corpus import count, read_text, windows
from mlx.optimizers import AdamW, cosine_decay
from tqdm import trange

from mlx_nn_utils import make_train_step, policies


class LanguageModel(nn.Module):
    def __init__(self, length: int, width: int = 64, depth: int = 2) -> None:
        nn.Module.__init__(self)
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(length, width)
        self.body = nn.TransformerEncoder(depth, width, num_heads=4, dropout=0.1)

    def __call__(self, tokens: mx.array) -> mx.array:
        length = tokens.shape[1]
        x = self.tokens(tokens) + self.positions(mx.arange(length))
        logits: mx.array = self.tokens.as_linear(self.body(x, "causal"))
        return logits


def loss_fn(model: LanguageModel, batch: mx.array) -> tuple[mx.array, int, dict[str, mx.array]]:
    logits, targets = model(batch[:, :-1]), batch[:, 1:]
    loss = nn.losses.cross_entropy(logits, targets, reduction="mean")
    return loss, targets.size, {"accuracy": mx.equal(logits.argmax(-1), targets).mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--steps", type=count, default=200)
    parser.add_argument("--length", type=count, default=64, help="the bytes in a row")
    parser.add_argument("--batch-size", type=count, default=16, help="the rows on each rank")
    parser.add_argument("--micro-batches", type=count, default=2)
    options = parser.parse_args()
    batches = windows(read_text(options.text).encode(), options.batch_size, options.length)

    rank = mx.distributed.init().rank()
    mx.random.seed(0)  # Every rank starts from the same weights,
    model = LanguageModel(options.length)
    mx.random.seed(1 + rank)  # and draws its own dropout.
    step = make_train_step(
        model,
        loss_fn,
        AdamW(cosine_decay(3e-3, options.steps)),
        remat_policy=policies.nothing_saveable,
        micro_batches=options.micro_batches,
        max_grad_norm=1.0,
    )

    losses = []
    progress = trange(options.steps, unit="step", disable=rank > 0)
    for _ in progress:
        result = step(next(batches))
        losses.append(float(result.loss))
        accuracy = float(result.metrics["accuracy"])
        progress.set_postfix_str(f"loss {losses[-1]:.3f}, accuracy {accuracy:.0%}", refresh=False)
    if rank == 0:
        print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")


if __name__ == "__main__":
    main()
