"""The train step, beside one written by hand."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import Adam

from mlx_nn_utils import make_train_step
from mlx_nn_utils.trees import nbytes

from .measure import Figure, race
from .models import layers_loss, normal, transformer


def run(rounds: int) -> Iterator[Figure]:
    x = normal(8, 256, 128)
    result = race("Step", {"by hand": _by_hand(x), "make_train_step": _ours(x)}, 2 * rounds)
    yield result.figure("time", "make_train_step", "by hand", 1.05)
    yield result.figure("memory", "make_train_step", "by hand", 1.05)

    x = normal(1, 2, 128)
    result = race("Step on 2 tokens", {"by hand": _by_hand(x), "make_train_step": _ours(x)}, 100)
    yield result.figure("time", "make_train_step", "by hand", 1.25)
    steps = {"a bare trainer": _of_trainer(x, 0), "one with 30,000 records": _of_trainer(x, 30_000)}
    yield race("Step on 2 tokens", steps, 20).figure(
        "time", "one with 30,000 records", "a bare trainer", 1.5
    )

    batch = normal(32, 128, 128)
    splits = {"the whole batch": _ours(batch), "8 micro-batches": _ours(batch, 8)}
    result = race("Step", splits, rounds, 1e-3)
    yield result.figure("memory", "8 micro-batches", "the whole batch")
    one = race("Step", {"one": _ours(batch[:4])}, rounds).samples["one"]["memory"]
    accumulator = nbytes(_model().parameters()) / 2**20
    eight = result.samples["8 micro-batches"]["memory"]
    peer = [peak + accumulator for peak in one]
    yield Figure("Step: memory of 8 micro-batches", "MiB", eight, "one, plus the sums", peer, 1.2)


def _model() -> nn.Module:
    return transformer(8, 128)


def _loss(model: Any, x: mx.array) -> mx.array:
    return layers_loss(model.layers, x)


def _twice_warm(step: Callable[[], Any]) -> Callable[[], Any]:
    mx.eval(step())
    return step


def _ours(x: mx.array, micro_batches: int = 1) -> Callable[[], Any]:
    step = make_train_step(_model(), _loss, Adam(1e-4), micro_batches=micro_batches)
    return _twice_warm(lambda: step(x).loss)


class _Trainer:
    def __init__(self, records: int) -> None:
        self.scale, self.data = 1.0, [{"id": i} for i in range(records)]

    def loss(self, model: Any, x: mx.array) -> mx.array:
        return self.scale * _loss(model, x)


def _of_trainer(x: mx.array, records: int) -> Callable[[], Any]:
    step = make_train_step(_model(), _Trainer(records).loss, Adam(1e-4))
    return _twice_warm(lambda: step(x).loss)


def _by_hand(x: mx.array) -> Callable[[], Any]:
    model, optimizer = _model(), Adam(1e-4)
    state = [model.state, optimizer.state, mx.random.state]

    @partial(mx.compile, inputs=state, outputs=state)
    def compiled(x: mx.array) -> Any:
        loss, gradients = nn.value_and_grad(model, _loss)(model, x)
        optimizer.update(model, gradients)
        return loss

    def step() -> Any:
        loss = compiled(x)
        mx.eval(loss, state)
        return loss

    return _twice_warm(step)
