#!/usr/bin/env python3
"""Train a small byte-level language model on a text file, alone or on several ranks.

It validates on the text's last tenth. It saves at the end and on Ctrl-C, and --resume goes on.

python examples/train_lm.py README.md
mlx.launch -n 2 python examples/train_lm.py README.md
"""

import argparse
import signal
import threading
from functools import reduce
from itertools import islice
from operator import add
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from corpus import count, read_text, windows
from mlx.optimizers import AdamW, cosine_decay
from tqdm import tqdm

from mlx_nn_utils import make_eval_step, make_train_step, policies

VALIDATION_BATCHES = 4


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


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--steps", type=count, default=200)
    parser.add_argument("--length", type=count, default=64, help="the bytes in a row")
    parser.add_argument("--batch-size", type=count, default=16, help="the rows on each rank")
    parser.add_argument("--micro-batches", type=count, default=2)
    parser.add_argument("--validate-every", type=count, default=50, metavar="STEPS")
    parser.add_argument(
        "--folder", type=Path, default=Path("saved-run"), help="its save is replaced"
    )
    parser.add_argument("--resume", action="store_true", help="go on from the save in --folder")
    return parser.parse_args()


def split(text: bytes, length: int) -> tuple[bytes, bytes]:
    """Give the training and the validation text. A very short text has to serve as both."""
    end = len(text) - max(len(text) // 10, length + 1)
    return (text[:end], text[end:]) if end > length else (text, text)


def on_any_rank(flag: bool) -> bool:
    return bool(mx.distributed.all_sum(mx.array(int(flag))))


def main() -> None:
    options = parse_arguments()
    texts = split(read_text(options.text).encode(), options.length)
    batches, held_out = (windows(text, options.batch_size, options.length) for text in texts)
    validation = list(islice(held_out, VALIDATION_BATCHES))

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
    evaluate = make_eval_step(model, loss_fn, micro_batches=options.micro_batches)
    try:
        losses = step.load(options.folder)["losses"] if options.resume else []
    except (FileNotFoundError, ValueError) as error:
        raise SystemExit(f"Cannot resume. {error}") from None

    # With a flag in place of an exception, the loop knows just how many steps were made.
    interrupted = threading.Event()
    signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    remaining = islice(batches, len(losses), options.steps)
    progress = tqdm(remaining, total=options.steps, initial=len(losses), disable=rank > 0)
    for batch in progress:
        result = step(batch)
        losses.append(float(result.loss))
        accuracy = float(result.metrics["accuracy"])
        progress.set_postfix_str(f"loss {losses[-1]:.3f}, accuracy {accuracy:.0%}", refresh=False)
        if len(losses) % options.validate_every == 0 or len(losses) == options.steps:
            loss = float(reduce(add, map(evaluate, validation)).loss)
            if rank == 0:
                progress.write(f"After {len(losses)} steps, the validation loss is {loss:.3f}.")
        if on_any_rank(interrupted.is_set()):
            break
    progress.close()
    step.save(options.folder, {"losses": losses})
    if rank == 0:
        print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")
        cure = " Go on with --resume." if len(losses) < options.steps else ""
        print(f"Saved step {len(losses)} in {options.folder}.{cure}")


if __name__ == "__main__":
    main()
