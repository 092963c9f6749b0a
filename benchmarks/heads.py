"""Chunked losses and cut points, beside the plain loss."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_nn_utils import CutPoint, chunked_loss

from .measure import Figure, race
from .models import normal


def run(rounds: int) -> Iterator[Figure]:
    yield from _tied_head(rounds)
    yield from _many_heads(rounds)


def _tied_head(rounds: int) -> Iterator[Figure]:
    embedding = nn.Embedding(32_000, 128)
    tokens, targets = mx.random.randint(0, 32_000, (2, 1000))
    mx.eval(embedding.parameters(), tokens, targets)

    def head(hidden: mx.array, targets: mx.array) -> mx.array:
        return nn.losses.cross_entropy(embedding.as_linear(hidden), targets, reduction="sum")

    def chunked() -> Any:
        return chunked_loss(head, embedding(tokens), targets, chunk_size=32)

    def plain() -> mx.array:
        return head(embedding(tokens), targets)

    losses = {"plain": plain, "chunked_loss": chunked}
    steps = {name: nn.value_and_grad(embedding, loss) for name, loss in losses.items()}
    result = race("Tied head", steps, rounds)
    yield result.figure("memory", "chunked_loss", "plain", 1 / 5)
    yield result.figure("time", "chunked_loss", "plain", 1.1)
    result = race("Tied head, no gradient", losses, rounds)
    yield result.figure("time", "chunked_loss", "plain")


def _many_heads(rounds: int) -> Iterator[Figure]:
    x = normal(2048, 32)

    def step(count: int, cut: bool) -> Any:
        mx.random.seed(0)
        model = nn.Module()
        model.trunk, model.heads = nn.Linear(32, 32), [nn.Linear(32, 2048) for _ in range(count)]
        mx.eval(model.parameters())
        losses = [partial(_head_loss, head) for head in model.heads]
        return nn.value_and_grad(model, lambda: (_cut if cut else _summed)(model.trunk(x), losses))

    steps = {"plain": step(16, cut=False), "CutPoint": step(16, cut=True)}
    result = race("16 heads", steps, rounds)
    yield result.figure("memory", "CutPoint", "plain")
    yield result.figure("time", "CutPoint", "plain")
    steps = {"one plain head": step(1, cut=False), "CutPoint": steps["CutPoint"]}
    yield race("16 heads", steps, rounds, None).figure("memory", "CutPoint", "one plain head", 2)


def _head_loss(head: nn.Linear, hidden: mx.array) -> mx.array:
    return mx.logsumexp(head(hidden), -1).mean()


def _summed(hidden: mx.array, losses: list[Any]) -> Any:
    return sum(loss(hidden) for loss in losses)


def _cut(hidden: mx.array, losses: list[Any]) -> mx.array:
    cut = CutPoint(hidden)
    for loss in losses:
        cut.backward(loss)
    return cut.continue_backward()
