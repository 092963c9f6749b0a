"""Averaging on two ranks, beside stock MLX, the gem and one bare reduction."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import SGD

from mlx_nn_utils import GradientAverager, average_gradients, make_train_step
from ruby_parity.running import gem

from .measure import Figure, race
from .models import normal
from .ranks import can_shape, run_ring, shaped_link

_MIXED = "630 small leaves of two dtypes"
_TREES = {
    _MIXED: [(4096, "float32"), (4096, "bfloat16")] * 315,
    "630 small leaves": [(4096, "float32")] * 630,
    "208 MiB in 52 leaves": [(2**20, "float32")] * 52,
    "6 blocks of large leaves": [(n, "float32") for n in (2304 * 768, 2304, 3072 * 768)] * 6,
    "64 MiB of float16": [(2**20, "float16")] * 32,
    "One leaf of 1 KiB": [(256, "float32")],
}


def run(rounds: int) -> Iterator[Figure]:
    command = [sys.executable, "-m", __name__]
    figures = [Figure(**fields) for fields in run_ring([*command, "trees", str(rounds)])]
    yield from figures
    yield from _beside_the_gem(figures)
    if not can_shape():
        print("Skipping the 2 Gbit/s link: it needs Linux, root and iproute2.", file=sys.stderr)
        return
    with shaped_link("2gbit") as hosts:
        yield from (
            Figure(**fields) for fields in run_ring([*command, "link", str(rounds)], 2, hosts)
        )


def _beside_the_gem(figures: list[Figure]) -> Iterator[Figure]:
    if (runner := gem.find("auto")) is None:
        print("Skipping the gem: it is not installed.", file=sys.stderr)
        return
    ours = next(f for f in figures if f.what == f"{_MIXED}: time of average_gradients").ours
    script = str(Path(__file__).with_name("averaging.rb"))
    theirs = run_ring([*runner[:-1], script, json.dumps(_TREES[_MIXED]), str(len(ours))])
    if theirs["means"] != [1.5] * len(_TREES[_MIXED]):
        raise AssertionError(f"The gem's mean of 1 and 2 is {set(theirs['means'])}.")
    yield Figure(f"{_MIXED}: time of average_gradients", "ms", ours, "the gem", theirs["times"])


def _line_up() -> None:
    mx.eval(mx.distributed.all_sum(mx.array(0)))


def _trees(rounds: int) -> Iterator[Figure]:
    rank = mx.distributed.init().rank()
    for title, leaves in _TREES.items():
        tree = [mx.full(size, rank + 1, getattr(mx, dtype)) for size, dtype in leaves]
        flat = mx.zeros(sum(leaf.nbytes for leaf in tree) // 4)
        mx.eval(tree, flat)
        ways: Any = {
            "stock": partial(nn.average_gradients, tree),
            "average_gradients": partial(average_gradients, tree),
            "GradientAverager": partial(GradientAverager(), tree),
        }
        result = race(title, ways, 7 * rounds, 0, _line_up)
        yield result.figure("time", "GradientAverager", "stock", 1 / 3 if title == _MIXED else 1)
        yield result.figure("time", "average_gradients", "stock", 1)
        ways = {"one bare reduction": partial(mx.distributed.all_sum, flat), **ways}
        del ways["stock"], ways["average_gradients"]
        result = race(title, ways, 3 * rounds, None, _line_up)
        yield result.figure("time", "GradientAverager", "one bare reduction")


def _link(rounds: int) -> Iterator[Figure]:
    """Whole steps on 96 MiB of weights, with about as much backward pass as traffic."""
    mx.random.seed(1 + mx.distributed.init().rank())
    x = normal(224, 1024)
    steps = {
        "stock": _stock_step(_mlp(), x),
        "make_train_step": _our_step(_mlp(), x, None),
        "a bfloat16 wire": _our_step(_mlp(), x, GradientAverager(communication_type=mx.bfloat16)),
    }
    result = race("2 Gbit/s link", steps, 2 * rounds, start=_line_up)
    yield result.figure("time", "make_train_step", "stock", 1 / 1.15)
    yield result.figure("time", "a bfloat16 wire", "stock")
    model = _mlp()
    parts: Any = {
        "computing": partial(nn.value_and_grad(model, _loss), model, x),
        "traffic": partial(nn.average_gradients, model.parameters()),
    }
    result = race("2 Gbit/s link", parts, rounds, None, _line_up)
    yield result.figure("time", "traffic", "computing")


def _mlp() -> nn.Module:
    mx.random.seed(0)
    return nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(24)))


def _loss(model: Any, x: mx.array) -> mx.array:
    for layer in model.layers:
        x = x + mx.maximum(layer(x), 0) / 8
    return x.square().mean()


def _our_step(model: nn.Module, x: mx.array, averager: GradientAverager | None) -> Any:
    step = make_train_step(model, _loss, SGD(1e-3), averager=averager)
    return lambda: (step(x), model.parameters())[1]


def _stock_step(model: nn.Module, x: mx.array) -> Any:
    optimizer = SGD(1e-3)
    state = [model.state, optimizer.state]

    @partial(mx.compile, inputs=state, outputs=state)
    def step(x: mx.array) -> None:
        gradients = nn.value_and_grad(model, _loss)(model, x)[1]
        optimizer.update(model, nn.average_gradients(gradients))

    return lambda: (step(x), model.parameters())[1]


if __name__ == "__main__":
    part = {"trees": _trees, "link": _link}[sys.argv[1]]
    print(json.dumps([asdict(figure) for figure in part(int(sys.argv[2]))]))
