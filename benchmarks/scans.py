"""Scans, beside the loop and beside stock checkpointing."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.nn.utils import checkpoint as stock_checkpoint
from mlx.utils import tree_map

from mlx_nn_utils import ScannedModule, scan

from .measure import Figure, race
from .models import layers_loss, normal, transformer


def run(rounds: int) -> Iterator[Figure]:
    steps = {"the loop": _recurrence(_loop, 1024), "scan": _recurrence(scan, 1024)}
    result = race("1,024 steps", steps, rounds)
    yield result.figure("memory", "scan", "the loop", 1 / 12)
    yield result.figure("time", "scan", "the loop")
    steps = {"1,024 steps": steps["scan"], "10,240 steps": _recurrence(scan, 10_240)}
    yield race("scan", steps, rounds, None).figure("time", "10,240 steps", "1,024 steps", 13)

    x = normal(64, 32, 32)
    result = race("64 layers", {"stock": _stock(64, x), "ScannedModule": _scanned(64, x)}, rounds)
    yield result.figure("memory", "ScannedModule", "stock", 0.75)
    yield result.figure("time", "ScannedModule", "stock")
    steps = {f"{depth} layers": _scanned(depth, x[:4]) for depth in (64, 640)}
    yield race("ScannedModule", steps, rounds, None).figure("time", "640 layers", "64 layers", 13)


def _loop(fn: Any, carry: mx.array, xs: mx.array) -> tuple[mx.array, None]:
    for x in xs:
        carry, _ = fn(carry, x)
    return carry, None


def _recurrence(loop: Callable[..., Any], length: int) -> Callable[[], Any]:
    mx.random.seed(0)
    weight, start, xs = normal(64, 64), normal(256, 64), normal(length, 1, 64)

    def loss(weight: mx.array) -> Any:
        return loop(lambda h, x: (mx.tanh(h @ weight / 8 + x), None), start, xs)[0].square().mean()

    return partial(mx.value_and_grad(loss), weight)


def _stock(depth: int, x: mx.array) -> Callable[[], Any]:
    model = transformer(depth, x.shape[-1])
    loss = partial(layers_loss, [stock_checkpoint(layer) for layer in model.layers], x)

    def step() -> Any:
        value, gradients = nn.value_and_grad(model, loss)()
        return value, gradients["layers"]

    return step


def _scanned(depth: int, x: mx.array) -> Callable[[], Any]:
    model: nn.Module = ScannedModule(transformer(depth, x.shape[-1]).layers, segment_size=8)
    mx.eval(model.parameters())

    def step() -> Any:
        value, gradients = nn.value_and_grad(model, partial(layers_loss, [model], x))()
        return value, [tree_map(itemgetter(i), gradients["stacked"]) for i in range(depth)]

    return step
