"""How well 8-bit state and 16-bit weights learn, beside float32 AdamW."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.optimizers import AdamW, cosine_decay, join_schedules, linear_schedule
from mlx.utils import tree_map
from mlx_lm import load

from examples.smol_lm import download
from mlx_nn_utils import make_train_step
from mlx_nn_utils.optimizers import AdamW8bit

from .language_models import random_llama, smol_lm
from .measure import Figure

_TEXT = "\n".join(dict.fromkeys(p for text in topics.values() for p in text.split("\n\n")))
_HELD_OUT = 8


class _MasterAdamW(AdamW):
    """Updates float32 copies, and gives them rounded: the best that 16-bit weights can do."""

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: Any) -> Any:
        master = state.get("master", parameter.astype(mx.float32))
        state["master"] = super().apply_single(gradient.astype(mx.float32), master, state)
        return state["master"].astype(parameter.dtype)


_CONTENDERS = (
    ("AdamW8bit, float32", AdamW8bit, mx.float32, 1.01),
    ("AdamW8bit, bfloat16", AdamW8bit, mx.bfloat16, 1.01),
    ("AdamW, bfloat16 and master weights", _MasterAdamW, mx.bfloat16, None),
    ("AdamW, bfloat16 in a stock loop", AdamW, mx.bfloat16, None),
)


@dataclass(frozen=True)
class Task:
    """A float32 model, and pairs of inputs and targets, of which the first are held out."""

    title: str
    model: nn.Module
    logits: Callable[[mx.array], mx.array]
    batches: list[tuple[mx.array, mx.array]]
    rates: tuple[float, float]

    def loss(self, weights: Any, inputs: mx.array, targets: mx.array) -> mx.array:
        self.model.update(tree_map(lambda w: w.astype(mx.float32), weights))
        return nn.losses.cross_entropy(self.logits(inputs), targets, reduction="mean")

    def held_out_loss(self, weights: Any) -> float:
        losses = [float(self.loss(weights, *batch)) for batch in self.batches[:_HELD_OUT]]
        return 1000 * sum(losses) / _HELD_OUT

    def train(
        self, start: Any, kind: type[AdamW], dtype: mx.Dtype, rate: float, in_a_step: bool = False
    ) -> float:
        steps = len(self.batches) - _HELD_OUT
        warm_up = steps // 10
        parts = [linear_schedule(0, rate, warm_up), cosine_decay(rate, steps - warm_up)]
        optimizer = kind(join_schedules(parts, [warm_up]), bias_correction=True)
        weights = _cast(start, dtype)
        if in_a_step:
            holder = nn.Module()
            holder["weights"] = weights
            step = make_train_step(
                holder, lambda m, *x: self.loss(m.weights, *x), optimizer, compile=False
            )
            for batch in self.batches[_HELD_OUT:]:
                step(*batch)
            return self.held_out_loss(holder["weights"])
        for batch in self.batches[_HELD_OUT:]:
            weights = optimizer.apply_gradients(mx.grad(self.loss)(weights, *batch), weights)
            mx.eval(weights, optimizer.state)
        return self.held_out_loss(weights)


def run(rounds: int) -> Iterator[Figure]:
    for make in (from_scratch, fine_tune):
        yield from compare(make())


def compare(task: Task) -> Iterator[Figure]:
    start = _cast(task.model.trainable_parameters(), mx.bfloat16)
    before = task.held_out_loss(start)
    for rate in task.rates:
        title, peer = f"{task.title}, rate {rate:.0e}", task.train(start, AdamW, mx.float32, rate)
        yield Figure(f"{title}: AdamW, float32", "", [peer], "untrained", [before])
        for name, kind, dtype, target in _CONTENDERS:
            loss = task.train(start, kind, dtype, rate)
            yield Figure(f"{title}: {name}", "", [loss], "float32 AdamW", [peer], target)
        loss = task.train(start, AdamW, mx.bfloat16, rate, in_a_step=True)
        name = "AdamW, bfloat16 in make_train_step"
        yield Figure(f"{title}: {name}", "", [loss], "float32 AdamW", [peer], 1.01)


def from_scratch() -> Task:
    model = random_llama(blocks=2, width=64, inner=192, vocabulary=256)
    rows = _batches(list(_TEXT.encode()), steps=300, rows=8, length=64)
    return Task("From scratch", model, model, [(x[:, :-1], x[:, 1:]) for x in rows], (3e-3, 1e-4))


def fine_tune() -> Task:
    model, tokenizer = smol_lm().freeze(), load(download(), lazy=True)[1]
    body = model.model
    frozen, last = body.layers[:-1], body.layers[-1].unfreeze()

    def features(tokens: mx.array) -> Any:
        x = body.embed_tokens(tokens)
        for block in frozen:
            x = block(x, "causal")
        mx.eval(x)
        return x

    def logits(x: mx.array) -> Any:
        return body.embed_tokens.as_linear(body.norm(last(x, "causal")))

    rows = _batches(tokenizer.encode(_TEXT), steps=60, rows=2, length=32)
    batches = [(features(x[:, :-1]), x[:, 1:]) for x in rows]
    return Task("SmolLM2", model, logits, batches, (1e-3, 2e-5))


def _batches(tokens: list[int], steps: int, rows: int, length: int) -> list[mx.array]:
    """Shuffle rows that do not overlap. Each is used once."""
    count, width = (steps + _HELD_OUT) * rows, length + 1
    every = np.reshape(tokens[: len(tokens) // width * width], (-1, width))
    chosen = np.random.default_rng(0).permutation(every)[:count]
    return [mx.array(batch) for batch in chosen.reshape(steps + _HELD_OUT, rows, width)]


def _cast(weights: Any, dtype: mx.Dtype) -> Any:
    return tree_map(lambda w: w.astype(dtype), weights)
